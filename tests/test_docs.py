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
from markdown_it import MarkdownIt

import tokenspeed_kernel
from tokenspeed_kernel.cli import main

ROOT = Path(__file__).parents[1]
RELEASED = ROOT / "tests" / "released"
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [*MANUAL, *sorted(ROOT.glob("packages/*/README.md")), ROOT / "README.md"]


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


def tokens_of(page):
    for block in MarkdownIt("commonmark").enable("table").parse(page.read_text()):
        yield from block.children or [block]


def resolves(link, folder, page=None):
    name, _, anchor = link.partition("#")
    target = folder / name if name else page
    if not anchor or not target.exists():
        return target.exists()
    prose = re.sub(r"^```.*?^```", "", target.read_text(), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_examples_run():
    assert [page for page in MANUAL if "```python" not in page.read_text()] == []
    run_examples(PAGES)


@pytest.mark.gpu
def test_the_examples_that_need_a_gpu_run():
    run_examples(PAGES, gpu=True)


def test_the_signatures_hold():
    for page in PAGES:
        assert_signatures_hold(page)


def test_every_op_is_in_the_manual():
    words = set(re.findall(r"\w+", " ".join(page.read_text() for page in ROOT.glob("docs/ops/*.md"))))
    assert set(tokenspeed_kernel.__all__) - words == set()


def test_the_links_resolve():
    broken = [
        (page, link)
        for page in [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"]
        for token in tokens_of(page)
        if (link := token.attrs.get("href") or token.attrs.get("src"))
        and "://" not in link
        and not resolves(link, page.parent, page)
    ]
    assert broken == []


def test_the_pages_that_source_files_name_exist():
    folders = ["packages", "benchmarks", "examples", "scripts"]
    broken = [
        (path, link)
        for path in [ROOT / "pyproject.toml", *(path for name in folders for path in (ROOT / name).rglob("*.py"))]
        for link in re.findall(r"\b(?:docs|packages)/[\w/-]+\.md(?:#[\w-]+)?", path.read_text())
        if not resolves(link, ROOT)
    ]
    assert broken == []


def test_the_modules_and_scripts_that_pages_name_exist():
    text = " ".join(page.read_text() for page in PAGES)
    modules = set(re.findall(r"`(tokenspeed_kernel(?:\.\w+)+)", text))
    paths = set(re.findall(r"\b(?:benchmarks|examples|scripts)/[\w/.-]*\w", text))
    assert [name for name in modules if not exists(name)] == []
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_flags_in_the_examples_exist(capsys, monkeypatch):
    text = "\n".join(page.read_text() for page in PAGES)
    for command, rest in re.findall(r"\btskernel ([a-z]+) ([^`#\n]*)", text):
        if flags := set(re.findall(r"(?<!\S)--?[a-z][a-z-]*", rest)):
            assert flags - help_of(f"tokenspeed_kernel.cli {command}", capsys, monkeypatch) == set(), command


def test_the_ops_and_kernels_in_the_examples_exist():
    text = "\n".join(page.read_text() for page in PAGES)
    names = set(re.findall(r"\btskernel (?:list|explain|verify|bench|compile|tune) (?!acme)([a-z][\w.]*)", text))
    assert names and [name for name in names if main(["list", name]) != 0] == []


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
