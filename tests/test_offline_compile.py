"""The Triton kernels compile for each GPU, fit its shared memory and use its matrix instruction. No GPU is needed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tokenspeed_kernel.platform import builtin_platform

pytest.importorskip("triton")


@pytest.mark.parametrize(
    ("name", "bf16", "fp8"),
    [
        ("h100", "wgmma.mma", "e4m3"),
        ("a100", "mma.sync", None),
        ("l40s", "mma.sync", "e4m3"),
        ("b200", "tcgen05.mma", "f8f6f4"),
        ("rtx5090", "mma.sync", "e4m3"),
        ("mi300x", "v_mfma", "fp8_fp8"),
        ("mi355x", "v_mfma", "f8f6f4"),
    ],
)
def test_real_launches_compile(name, bf16, fp8):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("offline_compile.py"), name]
    child = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr[-4000:]
    report = json.loads(child.stdout)

    limit = builtin_platform(name).max_shared_memory_per_block
    assert all(kernel["shared"] <= limit for kernels in report.values() for kernel in kernels)
    for form, instruction in [("bf16", bf16)] + [("channel", fp8), ("block", fp8)] * bool(fp8):
        products = [kernel for kernel in report[form] if kernel["name"] in ("skinny_kernel", "tiled_kernel")]
        assert len(products) >= 2
        assert all(instruction in "".join(kernel["matrix"]) for kernel in products), products
    # Only AMD has a matrix instruction for full float32. Any other would drop to TF32.
    assert all(used.endswith("_f32") for kernel in report["fp32"] for used in kernel["matrix"]), report["fp32"]
    sweeps = [kernel for kernel in report["attention"] if kernel["name"].endswith("attention_kernel")]
    assert len(sweeps) == 3
    assert all(kernel["matrix"] for kernel in sweeps), sweeps
    assert bf16 in sweeps[0]["matrix"][0]
    for label in "moe unquant", "moe mxfp4", "microscaled":
        assert any(bf16 in "".join(kernel["matrix"]) for kernel in report[label]), report[label]
    # gfx942's FP8 is another type than the checkpoints', so there the weights are widened, as on an A100.
    on_fp8 = [fp8 in kernel["matrix"][0] for kernel in report["moe fp8"] if kernel["name"] == "_project_fp8_kernel"]
    assert on_fp8 == ([] if name in ("a100", "mi300x") else [True, True])
    assert {"_rmsnorm_kernel", "_rope_kernel", "_draw_kernel"} <= {kernel["name"] for kernel in report["decoder"]}
    if name == "h100":
        assert len(report["decoder batch 1 to 64"]) <= 4
        assert 0 < len(report["moe batch 1 to 64"]) <= 12
        assert [kernel["unset"] for kernel in report["attention, narrow values"]] == [[]]
        assert not any(kernel["unset"] for kernels in report.values() for kernel in kernels)
        assert 0 < len(report["batch 1 to 64"]) <= 12
        assert report["batch 1 to 64 again"] == []
