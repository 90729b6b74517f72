"""Mocked GPUs, a scratch site-packages and child processes for the platform tests."""

import importlib
import os
import subprocess
import sys
import textwrap
from importlib.machinery import PathFinder
from types import SimpleNamespace

import pytest
import torch

from tokenspeed_kernel.platform import Platform, topology


@pytest.fixture(autouse=True)
def _fresh_platform():
    Platform.reset()
    yield
    Platform.reset()


@pytest.fixture
def sysfs(tmp_path, monkeypatch):
    """Writes files into an empty stand-in for /sys."""
    monkeypatch.setattr(topology, "_SYSFS", tmp_path / "sys")

    def write(name, text):
        path = tmp_path / "sys" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    return write


@pytest.fixture
def gpus(monkeypatch, sysfs):
    """Makes torch report one GPU per dict. Each is an H100 but for the given properties; None removes one."""
    h100 = {
        "name": "NVIDIA H100 80GB HBM3",
        "major": 9,
        "minor": 0,
        "gcnArchName": "NVIDIA H100 80GB HBM3",
        "total_memory": 81079 << 20,
        "multi_processor_count": 132,
        "max_threads_per_multi_processor": 2048,
        "shared_memory_per_block": 49152,
        "shared_memory_per_multiprocessor": 233472,
        "L2_cache_size": 50 << 20,
        "memory_clock_rate": 2619000,
        "memory_bus_width": 5120,
    }

    def install(*devices, hip=None, current=0):
        found = []
        for index, changes in enumerate(devices):
            fields = {**h100, "pci_domain_id": 0, "pci_bus_id": 0x1A + index, "pci_device_id": 0, **changes}
            found.append(SimpleNamespace(**{name: value for name, value in fields.items() if value is not None}))
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(found))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(found))
        monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
        monkeypatch.setattr(torch.cuda, "get_device_properties", found.__getitem__)

    monkeypatch.setitem(sys.modules, "pynvml", None)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    return install


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Hides every real kernel library, and installs files that raise if they are imported."""
    root = tmp_path / "site"
    root.mkdir()
    monkeypatch.syspath_prepend(root)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: PathFinder.find_spec(name, [str(root)]))
    monkeypatch.setenv("FLASHINFER_WORKSPACE_BASE", str(tmp_path / "workspace"))

    def install(*names, text="raise AssertionError('imported')"):
        for name in names:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
        importlib.invalidate_caches()

    return install


@pytest.fixture
def run_python():
    def run(code):
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        done = subprocess.run([sys.executable, "-c", textwrap.dedent(code)], env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run
