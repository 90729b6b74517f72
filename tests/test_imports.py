"""Importing has no side effects, and the ops work when a library is missing or broken."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

PACKAGES = Path(__file__).parents[1] / "packages"
CHECK_MM = """
import torch, tokenspeed_kernel as tk
def check_mm(device):
    a = torch.ones(2, 32, device=device, dtype=torch.bfloat16)
    assert tk.mm(a, a).tolist() == [[32, 32], [32, 32]]
    assert tk.quantize_fp8_with_scale(a)[0].float().max() == 448
DEVICE = "cuda" if torch.cuda.device_count() else "cpu"
"""


def run(*code, first_on_path=None, **variables):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"} | variables
    if first_on_path:
        environment["PYTHONPATH"] = os.pathsep.join([str(first_on_path), environment.get("PYTHONPATH", "")])
    script = "\n".join(map(textwrap.dedent, code))
    child = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr[-4000:]
    return child


def test_every_module_imports_without_touching_a_gpu_a_vendor_library_or_a_file(tmp_path):
    modules = {
        ".".join(path.relative_to(source).with_suffix("").parts).removesuffix(".__init__")
        for source in PACKAGES.glob("*/src")
        for path in source.rglob("*.py")
        if path.stem != "__main__"
    }
    assert len(modules) > 100
    run(
        CHECK_MM,
        f"""
        import importlib, os, sys
        with torch.device("meta"):  # A module that computed with tensors would do so on the user's default device.
            for name in {sorted(modules)}:
                importlib.import_module(name)
        assert not torch.cuda.is_initialized()
        assert not {{"deep_gemm", "flashinfer", "aiter"}} & sys.modules.keys()
        assert not os.listdir(os.environ["HOME"])
        if os.fork() == 0:
            check_mm(DEVICE)
            os._exit(0)
        assert os.wait()[1] == 0
        """,
        HOME=str(tmp_path),
    )


def test_the_low_layers_do_not_import_torch():
    run("import sys, tokenspeed_kernel.selection, tokenspeed_kernel.plugins; assert 'torch' not in sys.modules")


def test_ops_run_and_kernels_register_without_triton():
    run(
        "import sys; sys.modules['triton'] = None",
        CHECK_MM,
        """
        check_mm(DEVICE)
        from tokenspeed_kernel.registry import KernelRegistry
        assert KernelRegistry.get().get_by_name("triton_mm")
        """,
    )


def test_a_triton_that_fails_to_import_is_reported_once(tmp_path, device):
    (tmp_path / "triton").mkdir()
    (tmp_path / "triton" / "__init__.py").write_text("raise ImportError('built for another libc')")
    child = run(CHECK_MM, "check_mm(DEVICE); check_mm(DEVICE)", first_on_path=tmp_path, TRITON_INTERPRET="1")
    # On a GPU, the warning that a reference runs gives the cause too.
    assert child.stderr.count("built for another libc") == 1 + (device.type == "cuda")


@pytest.mark.gpu
def test_without_a_c_compiler_triton_drops_out(tmp_path):
    child = run(CHECK_MM, "check_mm(DEVICE); check_mm(DEVICE)", CC="/bin/false", TRITON_CACHE_DIR=str(tmp_path))
    assert child.stderr.count("will not be selected: its driver did not start") == 1
    assert child.stderr.count("Other ops that need the same") == 1  # the warning that a reference runs


def test_the_generated_lists_are_current():
    script = PACKAGES.parent / "scripts" / "generate_lists.py"
    child = subprocess.run([sys.executable, script, "--check"], capture_output=True, text=True)
    assert (child.returncode, child.stdout) == (0, ""), child.stderr
