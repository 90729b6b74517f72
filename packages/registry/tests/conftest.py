"""An empty registry for each test, and a folder of kernel modules, providers and plugins that only it sees."""

import importlib
import sys
import textwrap

import pytest

from tokenspeed_kernel.registry import KernelRegistry, providers

PRELUDE = """\
from tokenspeed_kernel.registry import register_kernel
from tokenspeed_kernel.signature import format_signatures

def kernel(name, impl=None, dtype="bf16", **fields):
    signatures = format_signatures("x", "dense", dtype)
    return register_kernel("f", "m", name=name, solution="s", signatures=signatures, **fields)(impl or (lambda: name))
"""


@pytest.fixture(autouse=True)
def registry():
    saved = KernelRegistry._instance
    KernelRegistry.reset()
    yield KernelRegistry.get()
    KernelRegistry.reset()
    KernelRegistry._instance = saved


class Site:
    """Writes importable modules, whose names must start with ``fake``. Each can call ``kernel(name, ...)``."""

    def __init__(self, root):
        self.root = root
        self.write("fake_helpers.py", PRELUDE)

    def write(self, path, text):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        importlib.invalidate_caches()

    def module(self, path, body):
        self.write(f"{path}.py", "from fake_helpers import kernel\n" + textwrap.dedent(body))

    def provider(self, name, *modules):
        self.write(f"fake_providers/{name}.py", f"KERNEL_MODULES = {modules!r}")

    def distribution(self, package, **entry_points):
        lines = "".join(f"{name} = {value}\n" for name, value in entry_points.items())
        self.write(f"{package}-1.2.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.2\n")
        self.write(f"{package}-1.2.dist-info/entry_points.txt", f"[tokenspeed_kernel.plugins]\n{lines}")

    def plugin(self, name, body):
        """An installed plugin whose entry point runs ``body``."""
        self.module(f"fake_{name}", "def register():\n" + textwrap.indent(textwrap.dedent(body), "    "))
        self.distribution(f"{name}_pkg", **{name: f"fake_{name}:register"})


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(providers, "NAMESPACE", "fake_providers")
    before = set(sys.modules)
    yield Site(tmp_path)
    for name in set(sys.modules) - before:
        if name.startswith("fake"):
            del sys.modules[name]


@pytest.fixture
def names():
    """The current registry's kernel names, in registration order."""
    return lambda: [spec.name for spec in KernelRegistry.get().list_kernels()]
