"""The built-in kernels' launch configurations are right, and tuning reaches them through the public ops."""

import pytest
import torch

import tokenspeed_kernel as tk
from tokenspeed_kernel.numerics.check import check_launches
from tokenspeed_kernel.numerics.definition import Case, get_definition
from tokenspeed_kernel.numerics.harness.classes import class_of
from tokenspeed_kernel.platform import builtin_platform, platform_for_device
from tokenspeed_kernel.registry import KernelRegistry, load_builtin_kernels
from tokenspeed_kernel.selection import SelectionPolicy, TuningFile, set_selection_policy

HEADS = {"num_q_heads": 4, "num_kv_heads": 1, "head_dim": 32, "page_size": 4}
EXPERTS = {"num_experts": 16, "top_k": 2, "hidden_size": 256, "intermediate_size": 128}


@pytest.mark.parametrize(
    ("name", "form", "shape"),
    [
        ("triton_mm_splitk", "bf16", {"M": 5, "N": 33, "K": 528}),
        ("triton_mm_fp8_blockscale_splitk", "fp8-block", {"M": 67, "N": 33, "K": 528}),
        ("triton_mha_decode_balanced", "bf16", {"kv_lens": [70, 0, 3], **HEADS}),
        pytest.param("triton_mm_fp8_scaled", "fp8-channel", {"M": 777, "N": 2100, "K": 528}, marks=pytest.mark.gpu),
        pytest.param(
            "triton_fp8_moe_apply", "bf16", {"tokens": 50, "weight_dtype": "fp8", **EXPERTS}, marks=pytest.mark.gpu
        ),
    ],
)
def test_each_launch_is_right_on_a_ragged_call_of_its_class(device, name, form, shape):
    load_builtin_kernels()
    spec, platform = KernelRegistry.get().get_by_name(name), platform_for_device(device)
    op = get_definition(spec.family, spec.mode)
    signature = op.formats(platform)[form]
    found = class_of(op, signature, shape)
    # The interpreter takes an H100's tiles, whose ways of splitting are what there is to test.
    card = builtin_platform("h100") if platform.is_cpu else platform
    configs = spec.launch_configs(signature, {**found.options, **found.largest}, card)
    results = check_launches(spec, signature, Case(shape), configs, device=device)
    assert {(result.status, result.reason) for result in results} == {("passed", "")}


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "default", "reduce-overhead"])
def test_a_product_is_tuned_for_real_in_eager_and_compiled_code(tmp_path, monkeypatch, mode):
    monkeypatch.setenv("TOKENSPEED_KERNEL_TUNING_FILE", str(path := tmp_path / "tuning.json"))
    A, B = (torch.randn(rows, 1024, device="cuda").bfloat16() for rows in (13, 512))
    torch.compiler.reset()
    product = torch.compile(tk.mm, mode=mode, fullgraph=True) if mode else tk.mm
    set_selection_policy(SelectionPolicy("autotune"))
    try:
        for _ in range(4):
            torch.testing.assert_close(
                product(A.normal_(), B), (A.double() @ B.double().T).bfloat16(), atol=0.1, rtol=0.01
            )
    finally:
        set_selection_policy(SelectionPolicy())
    (measurement,) = TuningFile(path).read().values()
    assert {trial.status for trial in measurement.trials if trial.kernel != "torch_mm"} == {"timed"}
    assert any(trial.config for trial in measurement.trials)
