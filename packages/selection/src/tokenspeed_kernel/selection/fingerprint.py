"""What a stored result holds for: a device, the libraries' versions and a digest of the kernel's code."""

from __future__ import annotations

import ast
import contextlib
import functools
import hashlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from importlib.machinery import PathFinder
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType
from typing import Any

from tokenspeed_kernel.platform import PlatformInfo, installed_libraries
from tokenspeed_kernel.platform.environment import version_of
from tokenspeed_kernel.platform.libraries import LIBRARIES
from tokenspeed_kernel.registry import KernelRegistry, KernelSpec


def device_key(platform: PlatformInfo) -> str:
    """The number of SMs tells a partition from the whole card. A CPU's cores vary with each process's affinity."""
    if platform.is_cpu:
        return platform.device_name + (" (interpreter)" if "runtime:triton_interpreter" in platform.features else "")
    return f"{platform.device_name} {architecture_key(platform)}, {platform.sm_count} SMs)"


def architecture_key(platform: PlatformInfo) -> str:
    """The part of `device_key` that the GPUs of one architecture share."""
    return f"({platform.vendor} {platform.arch}"


@functools.cache
def library_versions() -> Mapping[str, str]:
    """Those of torch and of the kernel libraries, none of which is imported."""
    versions = {name: version for name, version in installed_libraries().items() if LIBRARIES[name].part_of is None}
    return {"torch": torch, **versions} if (torch := version_of("torch")) else versions


def versions_agree(measured: Mapping[str, str]) -> bool:
    """A library that only one side has does not count: its kernels are simply absent on the other."""
    return all(measured.get(name, version) == version for name, version in library_versions().items())


def libraries_of(spec: KernelSpec) -> set[str]:
    names = {feature.removeprefix("lib:") for feature in spec.capability.required_features} & LIBRARIES.keys()
    return {LIBRARIES[name].part_of or name for name in names}


# These layers are no part of any kernel, the libraries are known by their versions, and Python's own files differ
# between its releases.
_UNHASHED = (
    *(f"tokenspeed_kernel.{name}." for name in ("platform", "signature", "registry", "selection", "profiling")),
    *(f"{name}." for name in ("torch", *LIBRARIES, *sys.stdlib_module_names)),
)


def source_digest(name: str) -> str:
    """Covers the kernel's file, and each file of the same top-level package that it imports, however indirectly."""
    parts, files = [], set[str]()
    for piece in _pieces(KernelRegistry.get().get_impl(name)):
        if piece is None or isinstance(piece, bool | int | float | str):
            parts.append(repr(piece))
            continue
        if inspect.ismodule(piece):
            files |= _files_behind(piece.__name__)
            continue
        named = piece if hasattr(piece, "__qualname__") else type(piece)
        parts += [named.__qualname__, *_bytecode(getattr(piece, "__code__", None))]
        files |= _files_behind(getattr(named, "__module__", None) or "")
    return _digest("\n".join([*parts, *sorted(files)]).encode(errors="replace"))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _pieces(impl: Any, depth: int = 3) -> Iterator[Any]:
    """A callable, the callables and modules that it holds, and the arguments that are bound to it."""
    if isinstance(impl, functools.partial):
        for piece in (impl.func, *impl.args, *impl.keywords.values()):
            yield from _pieces(piece, depth)
        return
    yield impl
    held: list[Any] = []
    if inspect.isfunction(impl):
        held += [*(impl.__defaults__ or ()), *(impl.__kwdefaults__ or {}).values()]
        for cell in impl.__closure__ or ():
            with contextlib.suppress(ValueError):  # an empty cell
                held.append(cell.cell_contents)
    elif callable(impl) and not isinstance(impl, type):
        # An object's other attributes may change as it runs.
        held += filter(inspect.isfunction, getattr(impl, "__dict__", {}).values())
    for piece in held if depth else ():
        if callable(piece) or inspect.ismodule(piece):
            yield from _pieces(piece, depth - 1)


def _bytecode(code: object) -> Iterator[str]:
    """For a function without a file, as in a notebook."""
    if isinstance(code, CodeType) and not Path(code.co_filename).is_file():
        yield from (code.co_code.hex(), *code.co_names)
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from _bytecode(constant)
            elif not isinstance(constant, frozenset):  # whose order differs between processes
                yield repr(constant)


def _files_behind(module: str) -> set[str]:
    """Import statements are read, not run: what a process happens to have imported must not matter."""
    digests, seen, waiting = set(), {module}, [module]
    while waiting:
        name = waiting.pop()
        if not f"{name}.".startswith(_UNHASHED) and (path := _locate(name)[0]):
            digest, imported = _read(name, path, _stamp(path))
            digests.add(digest)
            waiting += imported - seen
            seen |= imported
    return digests


def _locate(name: str) -> tuple[str | None, list[str]]:
    """A module's file and, for a package, its folders."""
    if (module := sys.modules.get(name)) is not None:
        return getattr(module, "__file__", None), list(getattr(module, "__path__", ()))
    folders = _locate(name.rpartition(".")[0])[1] if "." in name else []
    spec = PathFinder.find_spec(name.rpartition(".")[2], folders) if folders else None
    return (spec.origin, list(spec.submodule_search_locations or ())) if spec else (None, [])


def _stamp(path: str) -> object:
    try:
        status = Path(path).stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


@functools.lru_cache(maxsize=4096)
def _read(name: str, path: str, stamp: object) -> tuple[str, frozenset[str]]:
    """A file's digest and imports, read again only when it has changed."""
    try:
        source = Path(path).read_bytes()
    except OSError:
        return "", frozenset()
    package = name if Path(path).stem == "__init__" else name.rpartition(".")[0]
    imported = set()
    with contextlib.suppress(SyntaxError, ValueError, ImportError):  # A compiled module, or a script's relative import.
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), package)
                if base.partition(".")[0] == name.partition(".")[0]:
                    members = (f"{base}.{alias.name}" for alias in node.names)
                    imported |= {member if _locate(member)[0] else base for member in members}
    return _digest(source), frozenset(each for each in imported if each.partition(".")[0] == name.partition(".")[0])
