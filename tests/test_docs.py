"""The manual is true to the code, and what the released manual showed still works."""

import inspect
import math
import os
import pkgutil
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tokenspeed_kernel

ROOT = Path(__file__).parents[1]
RELEASED = ROOT / "tests" / "released"


def run_examples(pages, *, gpu=False):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    if not gpu:
        environment |= {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    command = [sys.executable, ROOT / "tests" / "run_examples.py", *(["--gpu"] if gpu else []), *pages]
    done = subprocess.run(command, env=environment | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def exists(dotted_name):
    try:
        pkgutil.resolve_name(dotted_name)
    except (ImportError, AttributeError):
        return False
    return True


def help_of(command, capsys, monkeypatch):
    module, *words = command.split()
    monkeypatch.setattr(sys, "argv", [module, *words, "--help"])
    with pytest.raises(SystemExit):
        runpy.run_module(module, run_name="__main__")
    return set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", capsys.readouterr().out))


def listed_signatures(page):
    """The ops' signatures in a page's `text` blocks. Each starts a line, and goes on in indented ones."""
    for block in re.findall(r"^```text\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL):
        for listing in re.finditer(r"^(\w+)\(.*(\n[ )].*)*", block, re.MULTILINE):
            if listing[1] in tokenspeed_kernel.__all__:
                source, scope = re.sub(r"#.*", "", listing[0]).strip(), {"torch": torch, **vars(math)}
                exec(f"def {source}: ...", scope)
                yield listing[1], inspect.signature(scope[listing[1]])


def assert_signatures_hold(page):
    """A listing may leave out trailing and keyword-only arguments, and defaults."""
    for name, listed in listed_signatures(page):
        real = inspect.signature(getattr(tokenspeed_kernel, name)).parameters
        for place, shown in enumerate(listed.parameters.values()):
            if shown.kind is shown.VAR_KEYWORD:
                continue
            assert shown.name in real, f"{name} has no {shown.name}"
            assert shown.default in (shown.empty, real[shown.name].default), f"{name}: the default of {shown.name}"
            if shown.kind is shown.POSITIONAL_OR_KEYWORD:
                assert (list(real)[place], real[shown.name].kind) == (shown.name, shown.kind), f"{name}: {shown.name}"


def test_the_released_examples_run():
    run_examples([RELEASED / "examples.md"])


@pytest.mark.gpu
def test_the_released_examples_that_need_a_gpu_run():
    run_examples([RELEASED / "examples.md"], gpu=True)


def test_the_released_signatures_hold():
    assert len(list(listed_signatures(RELEASED / "examples.md"))) > 25
    assert_signatures_hold(RELEASED / "examples.md")


def test_the_released_import_paths_exist():
    assert [name for name in (RELEASED / "names.txt").read_text().split() if not exists(name)] == []


@pytest.mark.parametrize("line", (RELEASED / "flags.txt").read_text().splitlines(), ids=lambda line: line.split(":")[0])
def test_the_released_flags_exist(line, capsys, monkeypatch):
    command, flags = line.split(":")
    assert set(flags.split()) - help_of(command, capsys, monkeypatch) == set()
