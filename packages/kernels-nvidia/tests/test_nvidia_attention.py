"""The FlashInfer wrappers: when they are selected, what they hand over, and what they make of the result."""

import functools
import inspect
import math
from itertools import product

import attrs
import pytest
import torch

import tokenspeed_kernel as tk
from tokenspeed_kernel.numerics.check import Status, check_kernel
from tokenspeed_kernel.numerics.definition import get_definition
from tokenspeed_kernel.ops.attention import formats, traits
from tokenspeed_kernel.ops.attention.flashinfer import kernels, plans
from tokenspeed_kernel.platform import builtin_platform, library_failures
from tokenspeed_kernel.registry import KernelRegistry, load_builtin_kernels
from tokenspeed_kernel.selection import select_kernel

BF16 = torch.bfloat16
OWN_TRAITS = {
    "mha_prefill": traits.mha_prefill(32, 8, 128),
    "mha_extend_with_kvcache": traits.mha_extend(32, 8, 128, 64, is_causal=True),
    "mha_decode_with_kvcache": traits.mha_decode(32, 8, 128, 64, 1),
    "mla_prefill": traits.mla_prefill(16, 16, 192, 128, is_causal=True),
}


def selected(mode="mha_prefill", platform="h100", dtype=BF16, selection=None, **changed):
    load_builtin_kernels()
    wanted = OWN_TRAITS[mode] | traits.option_traits() | changed
    options = {"platform": builtin_platform(platform), "traits": wanted, **(selection or {})}
    return select_kernel("attention", mode, formats.signature(mode, dtype), **options).spec.solution


def test_only_a_prefill_without_gluon_goes_to_flashinfer_unasked(h100_without_gluon):
    without = {"platform": h100_without_gluon}
    assert {selected(mode) for mode in OWN_TRAITS} == {"gluon"}
    assert [selected(mode, selection=without) for mode in OWN_TRAITS] == ["flashinfer", "triton", "triton", "triton"]
    assert {selected(mode, selection={"solution": "flashinfer"}) for mode in OWN_TRAITS} == {"flashinfer"}
    call = {"head_dim": 256, "sliding_window": True, "return_lse": True, "graph_capture": True}
    assert [selected(**call), selected(selection=without, **call)] == ["gluon", "flashinfer"]


@pytest.mark.parametrize(
    "call",
    [
        *({option: True} for option in ("support_logit_cap", "support_scales")),
        {"head_dim": 256, "support_sinks": True},
        {"dtype": torch.float8_e4m3fn},
    ],
    ids=str,
)
def test_prefills_that_flashinfer_lacks_go_to_gluon_or_else_to_triton(h100_without_gluon, call):
    assert [selected(**call), selected(selection={"platform": h100_without_gluon}, **call)] == ["gluon", "triton"]


@pytest.mark.parametrize(
    "call",
    [
        *({"platform": name} for name in ("a100", "l40s", "b200", "rtx5090")),
        {"head_dim": 96},
        {"selection": {"objective": "determinism"}},
    ],
    ids=str,
)
def test_other_prefills_go_to_triton(call):
    assert selected(**call) == "triton"


@pytest.mark.parametrize(
    ("mode", "changed"),
    [
        ("mha_extend_with_kvcache", {"graph_capture": True}),
        ("mha_extend_with_kvcache", {"sliding_window": True}),
        ("mla_prefill", {"graph_capture": True}),
        ("mha_decode_with_kvcache", {"sliding_window": True}),
        ("mha_decode_with_kvcache", {"return_lse": True}),
        ("mha_decode_with_kvcache", {"q_len": 2}),
    ],
)
def test_what_a_wrapper_cannot_honour_is_refused(mode, changed):
    with pytest.raises(tk.NoKernelFoundError):
        selected(mode, selection={"solution": "flashinfer"}, **changed)


def test_no_wrapper_reaches_fa3_in_a_release_whose_epilogue_races(h100_without_gluon):
    h100 = h100_without_gluon
    old = {"platform": attrs.evolve(h100, runtime_features=h100.runtime_features - {"lib:flashinfer_fa3"})}
    assert selected(head_dim=256, selection=old) == "triton"
    for mode in "mha_prefill", "mha_extend_with_kvcache", "mla_prefill":
        with pytest.raises(tk.NoKernelFoundError, match=r"needs flashinfer-python 0\.7\.7 or later"):
            selected(mode, selection=old | {"solution": "flashinfer"})
    assert selected("mha_decode_with_kvcache", selection=old | {"solution": "flashinfer"}) == "flashinfer"


def verify(kernel, case_name, device):
    spec = KernelRegistry.get().get_by_name(kernel)
    signature = formats.signature(spec.mode, BF16)
    cases = get_definition("attention", spec.mode).hazards(spec, signature, builtin_platform("cpu"))
    result = check_kernel(spec, signature, next(case for case in cases if case.name == case_name), device=device)
    assert result.status is Status.PASSED, result.reason


@pytest.mark.parametrize(
    ("kernel", "case"),
    [
        (f"flashinfer_{kernel}", case)
        for kernel, cases in {
            "mha_prefill": ["every option", "empty requests", "NaN request", "strided", "softmax_scale=-0.2"],
            "mla_prefill": ["empty requests", "not causal", "heads first"],
            "mha_extend": ["empty requests", "not causal", "wild page ids", "strided"],
            "mha_decode": ["every option", "empty requests", "strided"],
        }.items()
        for case in cases
    ],
)
def test_the_ops_hazards(flashinfer, device, kernel, case):
    verify(kernel, case, device)


@pytest.mark.parametrize(
    ("kernel", "case"),
    [
        *product(["mha_extend", "mha_decode"], ["missing pages", "lengths past the table"]),
        *product(
            ["mha_prefill", "mla_prefill", "mha_extend"],
            ["padding before the first offset", "offsets outside", "falling offsets"],
        ),
    ],
)
def test_flashinfer_is_kept_inside_the_tensors(flashinfer, device, kernel, case):
    verify(f"flashinfer_{kernel}", case, device)


def operands(device, tokens=12):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(tokens, 1, 64, generator=generator).to(device, BF16) for _ in "qkv"]


def run(qkv, offsets, on_device=None, **options):
    bounds = torch.tensor(on_device or offsets, dtype=torch.int32, device=qkv[0].device)
    return tk.mha_prefill(*qkv, bounds, offsets, 12, return_lse=True, **options)


def assert_right(result, qkv, offsets, **options):
    expected = run(qkv, offsets, solution="reference", **options)
    torch.testing.assert_close(result, expected, atol=0.02, rtol=1e-4)


def count(flashinfer, method):
    return sum(name.endswith(method) for name, _ in flashinfer.calls)


def test_scores_below_flashinfers_mask_do_not_let_masked_keys_in(flashinfer, device):
    q, k, v = operands(device)
    qkv = q.fill_(32), k.fill_(-32), v
    assert_right(run(qkv, [0, 12]), qkv, [0, 12])
    assert count(flashinfer, "run") == 1


def test_a_scale_near_zero_does_not_let_masked_keys_in(flashinfer, device):
    qkv = operands(device)
    assert_right(run(qkv, [0, 12], softmax_scale=1e-5), qkv, [0, 12], softmax_scale=1e-5)


def test_sound_rows_keep_flashinfers_output(flashinfer, device, monkeypatch):
    def constant(self, out, lse, **_):
        out.fill_(7), lse.fill_(3)

    monkeypatch.setattr(flashinfer.BatchPrefillWithRaggedKVCacheWrapper, "run", constant)
    out, lse = run(operands(device, 140), [0, 63, 63, 130])
    assert (out[:130] == 7).all() and (out[130:] == 0).all()
    assert lse.flatten().tolist() == pytest.approx([3 * math.log(2)] * 130 + [-math.inf] * 10)


def test_lengths_that_changed_under_a_plan_are_followed(flashinfer, device):
    """As in a graph replay, the device holds other offsets than those that were planned."""
    qkv = operands(device)
    assert_right(run(qkv, [0, 3, 8, 12], on_device=[0, 3, 5, 10]), qkv, [0, 3, 5, 10])


@pytest.mark.parametrize("solution", ["flashinfer", "reference"])
@pytest.mark.parametrize("stale", [[0, 0, 0], [0, 5, 7], [0, 2, 12]], ids=str)
def test_the_offsets_on_the_device_count(flashinfer, device, solution, stale):
    qkv = operands(device)
    assert_right(run(qkv, stale, on_device=[0, 5, 10], solution=solution), qkv, [0, 5, 10])


def test_layers_share_a_plan_unless_their_options_differ(flashinfer, device):
    qkv = operands(device)
    for options in [{}, {"window_left": 2}, {"softmax_scale": 0.5}] * 2:
        assert_right(run(qkv, [0, 5, 12], **options), qkv, [0, 5, 12], **options)
    assert (count(flashinfer, "plan"), count(flashinfer, "run")) == (3, 6)


def test_only_a_captured_plan_outlives_later_ones():
    store = plans.PlanStore()
    captured, eager = store.get("captured", object), store.get("eager", object)
    assert store.for_graph("captured") is captured and store.for_graph("new") is None
    for key in range(100):
        store.get(key, object)
    assert store.for_graph("captured") is captured and store.get("eager", object) is not eager


def test_nothing_is_planned_or_loaded_during_capture(flashinfer, device, monkeypatch):
    monkeypatch.setattr(kernels, "is_capturing", lambda tensor: True)
    qkv = operands(device)
    assert_right(run(qkv, [0, 5, 12]), qkv, [0, 5, 12])
    verify("flashinfer_mha_decode", "LSE base", device)
    assert not flashinfer.calls


def test_without_a_working_nvcc_the_next_kernel_runs(flashinfer, device, monkeypatch):
    def plan(self, **_):
        raise RuntimeError("Could not find nvcc")

    monkeypatch.setattr(flashinfer.BatchPrefillWithRaggedKVCacheWrapper, "plan", plan)
    qkv = operands(device)
    with pytest.warns(Warning, match="Could not find nvcc"):
        assert_right(run(qkv, [0, 12]), qkv, [0, 12])
    assert "flashinfer" in library_failures()


def test_an_error_from_a_variant_that_has_run_is_raised(flashinfer, device, monkeypatch):
    run(operands(device), [0, 12])
    monkeypatch.setattr(flashinfer.BatchPrefillWithRaggedKVCacheWrapper, "run", None)
    with pytest.raises(TypeError):
        run(operands(device), [0, 12])
    assert not library_failures()


def test_every_call_binds_to_flashinfers_own_signature(installed, flashinfer, device):
    for kernel in "mha_prefill", "mha_extend", "mha_decode":
        verify(f"flashinfer_{kernel}", "LSE base", device)
    assert len({name for name, _ in flashinfer.calls}) == 9
    for name, keywords in flashinfer.calls:
        function = functools.reduce(getattr, name.split("."), installed)
        inspect.signature(function).bind(*["self"] * name.count("."), **keywords)
