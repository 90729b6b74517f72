"""Loading a peer's library, package or source file, from the peers' folder or from the environment."""

from __future__ import annotations

import ast
import functools
import importlib
import importlib.util
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from scoreboard.peers import wheels
from tokenspeed_kernel.platform import current_platform


class PeerMissing(Exception):
    """It is not installed, which is no fault of its own."""


def file(name: str) -> Path:
    if not (path := wheels.folder() / name).is_file():
        raise PeerMissing(f"there is no {path}")
    return path


def _open_site() -> None:
    """It goes last, so that it replaces nothing that is installed."""
    if (site := str(wheels.folder() / wheels.SITE)) not in sys.path:
        sys.path.append(site)


def versions() -> dict[str, str]:
    """Those of the releases that have been fetched. From here on their packages can be imported."""
    _open_site()
    return {
        name: wheels.VERSIONS[name]
        for name, places in wheels.CONTENTS.items()
        if name != "pyelftools" and any((wheels.folder() / place).exists() for place in places.values())
    }


@functools.cache
def package(name: str) -> Any:
    """Imports it without selection's knowledge, to which the vendor libraries are hidden."""
    _open_site()
    if importlib.util.find_spec(name.partition(".")[0]) is None:
        raise PeerMissing(f"there is no package {name}")
    return importlib.import_module(name)


@functools.cache
def ops(namespace: str) -> Any:
    """The operators of one of vLLM's or SGLang's compiled libraries."""
    torch.ops.load_library(str(file(wheels.LIBRARIES[namespace])))
    return getattr(torch.ops, namespace)


def _defined_name(statement: ast.stmt) -> str | None:
    match statement:
        case ast.FunctionDef(name=name) | ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
            return name
    return None


def _is_foreign_import(statement: ast.stmt) -> bool:
    """An import of anything but vLLM."""
    match statement:
        case ast.Import([ast.alias(module), *_]) | ast.ImportFrom(module=str(module), level=0):
            return module.partition(".")[0] != "vllm"
    return False


def excerpt(path: Path, names: Iterable[str], given: Mapping[str, object]) -> Any:
    """A module of these definitions from a file, and of those in it that they use.

    Importing the file would import all of vLLM. `given` stands in for what the definitions take from there.
    """
    tree = ast.parse(path.read_bytes(), path)
    definitions = {name: each for each in tree.body if (name := _defined_name(each)) and name not in given}
    pending, needed = list(names), set[str]()
    if absent := [name for name in pending if name not in definitions]:
        raise ImportError(f"{path} does not define {absent[0]}")
    while pending:
        if (name := pending.pop()) in definitions and name not in needed:
            needed.add(name)
            pending += [node.id for node in ast.walk(definitions[name]) if isinstance(node, ast.Name)]
    tree.body = [each for each in tree.body if _is_foreign_import(each) or _defined_name(each) in needed]
    module = ModuleType(path.stem)
    vars(module).update(given)
    # The code keeps its file and line numbers, by which Triton finds a kernel's source.
    exec(compile(tree, path, "exec", dont_inherit=True), vars(module))
    return module


def _vllm_stand_ins() -> dict[str, object]:
    """What vLLM's own helpers answer with its default settings, on this card."""
    triton, platform = package("triton"), current_platform()
    capability = 10 * platform.arch_version.major + platform.arch_version.minor
    return {
        "triton": triton,
        "tl": package("triton.language"),
        "logger": SimpleNamespace(warning_once=lambda *_: None),
        "envs": SimpleNamespace(VLLM_BATCH_INVARIANT=False),
        "current_platform": SimpleNamespace(
            is_cuda=lambda: True,
            is_rocm=lambda: False,
            is_device_capability=lambda wanted: wanted == capability,
            is_device_capability_family=lambda wanted: wanted // 10 == capability // 10,
        ),
        "enable_swap_ab": lambda block_m, block_n: capability == 90 and block_m < 64 <= block_n,
        "has_triton_kernels": lambda: True,
        "is_torch_equal_or_newer": lambda version: torch.__version__ >= version,
        "next_power_of_2": triton.next_power_of_2,
        "num_compute_units": lambda _: platform.sm_count,
    }


@functools.cache
def vllm_function(module: str, name: str) -> Any:
    """A function of one of vLLM's Python files, with its Triton kernels."""
    return getattr(excerpt(file(wheels.SOURCES[module]), [name], _vllm_stand_ins()), name)
