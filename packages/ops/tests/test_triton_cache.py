"""Triton's disk cache, when its folder cannot be written or its files are damaged."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tokenspeed_kernel.ops import triton_cache
from tokenspeed_kernel.registry import load_builtin_kernels

triton = pytest.importorskip("triton")


def fill(out):
    triton.language.store(out, 1.0)


@pytest.fixture
def build(monkeypatch, tmp_path):
    """Compiles a kernel for an H100, with the cache in `tmp_path`. Gives its binary, and whether that was cached."""
    load_builtin_kernels()
    hits = []
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda cache_hit, **_: hits.append(cache_hit))

    def build():
        source = triton.compiler.ASTSource(triton.runtime.JITFunction(fill), {"out": "*fp32"})
        return triton.compile(source, triton.backends.compiler.GPUTarget("cuda", 90, 32)).kernel, hits[-1]

    return build


DAMAGE = {
    "emptied": lambda path: path.write_bytes(b""),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "deleted": Path.unlink,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("files", ["*", "fill.cubin", "fill.json", "__grp__*"])
def test_a_damaged_entry_is_built_again(build, tmp_path, files, damage):
    binary, _ = build()
    for path in list(tmp_path.glob(f"*/{files}")):
        DAMAGE[damage](path)
    assert [build(), build()] == [(binary, False), (binary, True)]


def test_a_home_that_cannot_be_written_gives_a_temporary_cache_and_one_warning(build, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.delenv("TRITON_CACHE_DIR")
    monkeypatch.setenv("TRITON_HOME", str(tmp_path / "file"))
    with pytest.warns(UserWarning, match="cannot be written.* Set TRITON_CACHE_DIR") as caught:
        assert [build()[1], build()[1]] == [False, True]
    assert len(caught) == 1
    assert os.stat(triton_cache._instead_of(triton.knobs.cache.dir).name).st_mode & 0o077 == 0


def test_a_read_only_cache_is_read_and_a_damaged_entry_in_it_is_built_elsewhere(build, monkeypatch, tmp_path):
    binary, replace = build()[0], os.replace

    def refuse(source, target):
        if Path(target).is_relative_to(tmp_path):
            raise PermissionError(target)
        replace(source, target)

    monkeypatch.setattr(os, "replace", refuse)
    assert build() == (binary, True)
    next(tmp_path.glob("*/fill.cubin")).write_bytes(b"")
    with pytest.warns(UserWarning, match="cannot be written"):
        assert build() == (binary, False)


def run(code, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_CACHE_DIR"} | variables
    child = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=300)
    assert child.returncode == 0, child.stderr
    return child


def test_a_programs_own_cache_manager_stays():
    code = "import triton, tokenspeed_kernel.ops.triton_cache; print(triton.knobs.cache.manager_class.__name__)"
    assert run(code, TRITON_CACHE_MANAGER="triton.runtime.cache:FileCacheManager").stdout == "FileCacheManager\n"


RMSNORM = """
import torch, tokenspeed_kernel as tk
x = torch.full((4, 256), 3.0, device="cuda")
assert torch.allclose(tk.rmsnorm(x, x[0], 1e-6, solution="triton"), x)
"""


@pytest.mark.gpu
def test_rmsnorm_runs_in_triton_without_a_home_and_from_an_emptied_cache(tmp_path):
    assert run(RMSNORM, TRITON_HOME=os.devnull).stderr.count("cannot be written, so this process") == 1
    run(RMSNORM, TRITON_HOME=str(tmp_path))
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    for path in files:
        path.write_bytes(b"")
    run(RMSNORM, TRITON_HOME=str(tmp_path))
    assert files and all(path.stat().st_size for path in files)
