"""Imports go down the layers only, and every member declares what it imports."""

import ast
import functools
import graphlib
import importlib.metadata
import importlib.util
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PACKAGE = "tokenspeed_kernel"
# Members of one height never import each other.
HEIGHT = {
    "platform": 0,
    "signature": 1,
    "registry": 2,
    "selection": 3,
    "ops": 4,
    "transformers": 5,
    "kernels-nvidia": 6,
    "kernels-amd": 6,
    "numerics": 6,
}
# Imported inside functions only, by code that works without them or that runs only where they were detected.
OPTIONAL = {"torch", "triton", "deep_gemm", "flashinfer", "aiter", "pynvml"}


class Import(NamedTuple):
    where: str
    module: str
    eager: bool  # Runs when the importing module is imported.


def source_files(member):
    src = ROOT / "packages" / member / "src"
    for path in sorted(src.rglob("*.py")):
        yield ".".join(path.relative_to(src).with_suffix("").parts).removesuffix(".__init__"), path


@functools.cache
def owners():
    return {module: member for member in HEIGHT for module, _ in source_files(member)}


def imports_in(node, package, where, eager=True):
    if isinstance(node, ast.Import):
        yield from (Import(f"{where}:{node.lineno}", alias.name, eager) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        for alias in node.names:
            submodule = f"{base}.{alias.name}"
            yield Import(f"{where}:{node.lineno}", submodule if submodule in owners() else base, eager)
    typing_only = isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test)
    deferred = typing_only or isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    for child in ast.iter_child_nodes(node):
        yield from imports_in(child, package, where, eager and not deferred)


@functools.cache
def imports_of(member):
    found = []
    for module, path in source_files(member):
        package = module if path.name == "__init__.py" else module.rpartition(".")[0]
        found += imports_in(ast.parse(path.read_text(encoding="utf-8")), package, path.relative_to(ROOT))
    return found


def declared(member):
    project = tomllib.loads((ROOT / "packages" / member / "pyproject.toml").read_text())["project"]
    return {canonicalize_name(Requirement(text).name) for text in project["dependencies"]}


def sibling_imports(member):
    return [
        (found, owners()[found.module]) for found in imports_of(member) if owners().get(found.module, member) != member
    ]


def test_every_member_has_a_height():
    assert {path.parent.name for path in ROOT.glob("packages/*/pyproject.toml")} == set(HEIGHT)


def test_import_linter_contracts_hold():
    pytest.importorskip("importlinter")
    # Importing the root package is what joins the members' folders. The linter gets a process of its own because it
    # changes sys.path and logging.
    program = f"import sys, {PACKAGE}; from importlinter import cli; sys.exit(cli.lint_imports(no_cache=True))"
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("member", HEIGHT)
def test_members_import_only_lower_members(member):
    upward = [
        f"{found.where} imports {found.module} of {owner}"
        for found, owner in sibling_imports(member)
        if HEIGHT[owner] >= HEIGHT[member]
    ]
    assert not upward


@pytest.mark.parametrize("member", HEIGHT)
def test_no_modules_import_each_other_in_a_circle(member):
    """Imports inside functions and for type checking count too."""
    modules = {str(path.relative_to(ROOT)): module for module, path in source_files(member)}
    graph = graphlib.TopologicalSorter()
    for found in imports_of(member):
        graph.add(modules[found.where.rpartition(":")[0]], found.module)
    graph.prepare()  # raises CycleError, with the circle


@pytest.mark.parametrize("member", HEIGHT)
def test_members_depend_only_on_lower_members(member):
    siblings = {name.removeprefix("tskernel-") for name in declared(member) if name.startswith("tskernel-")}
    assert not {sibling for sibling in siblings if HEIGHT[sibling] >= HEIGHT[member]}


@pytest.mark.parametrize("member", HEIGHT)
def test_imported_members_are_declared(member):
    dependencies = declared(member)
    missing = [
        f"{found.where} needs tskernel-{owner}"
        for found, owner in sibling_imports(member)
        if f"tskernel-{owner}" not in dependencies
    ]
    assert not missing


@pytest.mark.parametrize("member", HEIGHT)
def test_imported_libraries_are_declared(member):
    dependencies = declared(member)
    missing = []
    for found in imports_of(member):
        library = found.module.partition(".")[0]
        if library == PACKAGE or library in sys.stdlib_module_names or (library in OPTIONAL and not found.eager):
            continue
        if not dependencies & {canonicalize_name(name) for name in distributions().get(library, [library])}:
            missing.append(f"{found.where} needs {library}")
    assert not missing


distributions = functools.cache(importlib.metadata.packages_distributions)


def test_the_import_scan_sees_relative_lazy_and_submodule_imports():
    source = "from .. import selection\nif TYPE_CHECKING:\n    import torch\ndef f():\n    from yaml import load\n"
    assert list(imports_in(ast.parse(source), f"{PACKAGE}.registry", "x.py")) == [
        Import("x.py:1", f"{PACKAGE}.selection", True),
        Import("x.py:3", "torch", False),
        Import("x.py:5", "yaml", False),
    ]


def private_names(tree):
    """Those that are looked up on an object or imported, and those that the code itself defines."""
    used, defined = set(), {"_asdict", "_fields", "_replace"}
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr=name, ctx=ast.Store()) | ast.Name(name, ast.Store()) | ast.FunctionDef(name):
                defined.add(name)
            case ast.Attribute(attr=name) | ast.Call(ast.Name("getattr" | "hasattr"), [_, ast.Constant(name), *_]):
                used.add(name)
    for found in imports_in(tree, PACKAGE, ""):
        used |= set(found.module.split(".") if found.module.startswith(("torch", "triton")) else ())
    return {name for name in used if name.startswith("_") and not name.endswith("__")}, defined


def test_the_internals_modules_alone_touch_private_names_of_other_libraries():
    trees = {module: ast.parse(path.read_bytes()) for member in HEIGHT for module, path in source_files(member)}
    assert "_scaled_mm" in private_names(trees.pop(f"{PACKAGE}.ops.internals"))[0]
    assert "_forward_hooks" in private_names(trees.pop(f"{PACKAGE}.integrations.transformers.internals"))[0]
    names = {module: private_names(tree) for module, tree in trees.items()}
    allowed = set().union(*(defined for _, defined in names.values())) | {"_data"}  # of os.environ
    assert not {module: used - allowed for module, (used, _) in names.items() if used - allowed}
