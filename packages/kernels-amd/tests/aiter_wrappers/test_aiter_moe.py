"""aiter's expert layers, on the stand-in."""

import copy
import functools

import attrs
import pytest
import torch

import tokenspeed_kernel as tk
from tokenspeed_kernel.numerics.definition import Case
from tokenspeed_kernel.ops.moe import aiter as wrapper
from tokenspeed_kernel.ops.moe import formats
from tokenspeed_kernel.selection import kernel_override

from .checks import assert_meets_definition, assert_passes, spec_of

FUSED = "fused_moe.fused_moe"
GPT_OSS = {"activation": "swiglu", "alpha": 1.702, "limit": 7.0, "beta": 1.0, "internal_activation_dtype": "fp8"}
# Each kernel, a chip that it runs on, and the options that make a case one that it does not refuse.
KERNELS = {
    "unquant_moe_apply": ("mi300x", {"weight_dtype": "unquant"}),
    "fp8_moe_apply_fnuz": ("mi300x", {"weight_dtype": "fp8", "interleaved": False}),
    "fp8_moe_apply": ("mi355x", {"weight_dtype": "fp8", "interleaved": False}),
    "mxfp4_moe_apply": ("mi355x", {"weight_dtype": "mxfp4", **GPT_OSS}),
}


def verify(kernel, tokens, **options):
    shape = {"tokens": tokens, "num_experts": 6, "top_k": 3, "hidden_size": 288, "intermediate_size": 160}
    assert_passes(spec_of(kernel), formats.signature(torch.bfloat16), [Case(shape, KERNELS[kernel][1] | options)])


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_layer_meets_its_definition(simulate, kernel):
    chip, needed = KERNELS[kernel]
    simulate(chip)

    def adapted(cases):
        # The formats share all code but their weights' layout, so the quantized ones take a third of the cases.
        cases = cases if kernel == "unquant_moe_apply" else cases[::3]
        return [attrs.evolve(case, options={**case.options, **needed}) for case in cases]

    assert_meets_definition(kernel, least=10, adapted=adapted)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("ids", ["repeated", "absent"])
def test_ids_that_aiters_sort_cannot_take(simulate, kernel, ids):
    simulate(KERNELS[kernel][0])
    verify(kernel, 5, topk_ids=ids, ep_size=2, ep_rank=1)


def test_gpt_oss_at_a_batch_that_aiter_rounds_to_fp8(simulate):
    simulate("mi355x")
    verify("mxfp4_moe_apply", 256, topk_ids="distinct", bias="bf16", interleaved=True)


@pytest.mark.parametrize("kernel", ["fp8_moe_apply", "mxfp4_moe_apply"])
def test_large_weights_and_batches_go_in_parts(simulate, monkeypatch, kernel):
    aiter, limit = simulate("mi355x"), 512 * 512 * (4 if kernel == "fp8_moe_apply" else 2)
    monkeypatch.setattr(wrapper, "_MAX_WEIGHT_BYTES", limit)
    monkeypatch.setattr(wrapper, "MAX_BYTES", 32 * 4 * 512 * 2)
    verify(kernel, 40)
    assert {len(call["w1"]) for call in aiter.calls_of(FUSED)} == {4, 2}
    assert max(len(call["hidden_states"]) for call in aiter.calls_of(FUSED)) == 32


def checkpoint(seed=0):
    """Block FP8 parameters, with negative zeros and the largest values among them."""
    generator, w = torch.Generator().manual_seed(seed), torch.nn.Module()
    w.top_k, parameter = 2, functools.partial(torch.nn.Parameter, requires_grad=False)
    for name, rows, columns in ("w13", 256, 256), ("w2", 256, 128):
        values = (torch.randn(3, rows, columns, generator=generator) * 200).clamp(-448, 448)
        values[:, :, ::7] = -0.0
        setattr(w, f"{name}_weight", parameter(values.to(torch.float8_e4m3fn)))
        scales = (torch.rand(3, rows // 128, columns // 128, generator=generator) + 0.5) / 3000
        setattr(w, f"{name}_weight_scale_inv", parameter(scales))
    return w


def run(plan, w):
    x = torch.randn(4, 259, generator=torch.Generator().manual_seed(0)).bfloat16()
    return tk.moe_apply(plan, x[:, 3:], w, x[:, :3]).float()


def assert_as_reference(plan, w, original):
    expected = run(tk.moe_plan("fp8", solution="reference"), original)
    assert (run(plan, w) - expected).norm() < 0.08 * expected.norm()


def test_a_converted_module_survives_a_copy_and_a_reload(simulate):
    aiter, plan, w = simulate("mi300x"), tk.moe_plan("fp8", solution="aiter"), checkpoint()
    tk.moe_process_weights(plan, w)
    tk.moe_process_weights(plan, w)
    assert_as_reference(plan, copy.deepcopy(w), checkpoint())
    assert aiter.calls_of(FUSED)[-1]["expert_mask"] is None

    w.load_state_dict(checkpoint(seed=1).state_dict())
    tk.moe_process_weights(plan, w)
    assert_as_reference(plan, w, checkpoint(seed=1))


def test_every_e4m3fn_value_keeps_its_meaning_on_gfx942(simulate):
    aiter, w = simulate("mi300x"), checkpoint()
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)
    w.w13_weight.view(3, -1, 256).copy_(codes)
    w.w13_weight_scale_inv.fill_(1)
    tk.moe_process_weights(tk.moe_plan("fp8", solution="aiter"), w)
    keywords = aiter.calls_of(FUSED)[-1]
    stored = keywords["w1"][0].float().view(-1, 16, 16)[:16, 0].flatten() * keywords["w1_scale"][0, 0, 0]
    torch.testing.assert_close(stored, codes.float(), atol=0, rtol=0, equal_nan=True)


def test_if_aiter_does_not_build_another_kernel_gets_the_weights(simulate):
    def fail(*_, **__):
        raise RuntimeError("hipcc not found")

    aiter, w = simulate("mi300x"), checkpoint()
    with kernel_override("moe", "apply", "aiter"):  # Like a plan that tuning has decided, this one is left open.
        plan = tk.moe_plan("fp8")
    aiter.functions[FUSED] = fail
    with pytest.warns(UserWarning, match="hipcc"):
        tk.moe_process_weights(plan, w)
    for name, tensor in checkpoint().state_dict().items():
        assert torch.equal(getattr(w, name).view(torch.uint8), tensor.view(torch.uint8))
    assert_as_reference(plan, w, checkpoint())


def test_interleaved_fp8_rows_are_refused(simulate):
    simulate("mi355x")
    w = checkpoint()
    w.w13_input_layout = "interleaved"
    with pytest.raises(ValueError, match=r'interleaved FP8 rows.*solution="triton"'):
        tk.moe_process_weights(tk.moe_plan("fp8", solution="aiter"), w)


@pytest.mark.parametrize("changed", [{"alpha": 1.0}, {"limit": 10.0}, {"beta": 0.0}])
def test_another_swiglu_than_gpt_osss_is_refused(simulate, changed):
    simulate("mi355x")
    with pytest.raises(AssertionError, match="refuses the layer"):
        verify("mxfp4_moe_apply", 1, **changed)
