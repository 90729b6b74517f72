"""The norms, activations and Hadamard transform as a caller meets them. Their definitions hold the kernels' values."""

import json
import math

import pytest
import torch
from torch.nn import functional

import tokenspeed_kernel as tk
from tokenspeed_kernel.platform import Platform
from tokenspeed_kernel.profiling import shape_capture
from tokenspeed_kernel.registry import KernelRegistry, Priority, load_builtin_kernels, register_kernel

EPS = 1e-6


@pytest.fixture
def normal(device):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape, dtype=torch.float32: torch.randn(shape, generator=generator).to(device, dtype)


@pytest.fixture
def spy():
    """Puts a kernel that runs the op's reference above all others, and gives the list of its calls."""
    load_builtin_kernels()

    def register(family, mode, **declared):
        registry, calls = KernelRegistry.get(), []
        reference, signatures = (
            registry.get_impl(f"torch_{mode}"),
            registry.get_by_name(f"torch_{mode}").format_signatures,
        )

        @register_kernel(
            family, mode, name="spy", solution="spy", signatures=signatures, priority=Priority.PLUGIN, **declared
        )
        def kernel(*args, **call):
            calls.append(call)
            return reference(*args, **{name: value for name, value in call.items() if name != "enable_pdl"})

        return calls

    yield register
    KernelRegistry.reset()


def norm(x, weight):
    return functional.rms_norm(x, weight.shape, weight, EPS)


def swiglu(x):
    gate, up = x.chunk(2, -1)
    return functional.silu(gate) * up


CALLS = {
    "layernorm.rmsnorm": lambda x, w, **how: tk.rmsnorm(x, w, EPS, x, **how),
    "layernorm.qk_rmsnorm": lambda x, w, **how: tk.qk_rmsnorm(x, x[:, :16], w[:8], w[8:16], EPS, **how),
    "layernorm.rmsnorm_quantize_fp8": lambda x, w, **how: tk.rmsnorm_quantize_fp8(x, w, EPS, x, group_size=16, **how),
    "activation.silu_and_mul": lambda x, w, **how: (tk.silu_and_mul(x, **how),),
    "activation.gelu_and_mul": lambda x, w, **how: (tk.gelu_and_mul(x, **how),),
    "activation.gelu_tanh_and_mul": lambda x, w, **how: (tk.gelu_tanh_and_mul(x, **how),),
    "activation.swiglu_oai": lambda x, w, **how: (tk.swiglu_oai(x, **how),),
    "activation.act_and_mul_quantize_fp8": lambda x, w, **how: tk.act_and_mul_quantize_fp8(x, **how),
    "transform.hadamard_transform": lambda x, w, **how: (tk.hadamard_transform(x, **how),),
}


@pytest.mark.parametrize("op", CALLS)
def test_no_tokens_launch_nothing_and_only_a_kernel_with_pdl_hears_of_it(normal, spy, op):
    x, weight = normal(3, 32), normal(32)
    calls = spy(*op.split("."))
    full, empty = CALLS[op](x, weight, enable_pdl=True), CALLS[op](x[:0], weight)
    assert [(t.shape, t.dtype) for t in empty] == [(t[:0].shape, t.dtype) for t in full]
    assert len(calls) == 1 and "enable_pdl" not in calls[0]

    KernelRegistry.reset()
    load_builtin_kernels()
    calls = spy(*op.split("."), features={"pdl"})
    hints = {"enable_pdl": False}, {"enable_pdl": True}, {}
    for how in *hints, {"solution": "reference"}, {"override": f"torch_{op.split('.')[1]}"}:
        CALLS[op](x, weight, **how)
    assert [call.get("enable_pdl") for call in calls] == [None, True, op.startswith("layernorm") or None]


@pytest.mark.parametrize("op", CALLS)
def test_parameters_and_inference_mode(normal, op):
    x, weight = normal(2, 32, dtype=torch.bfloat16).requires_grad_(), torch.nn.Parameter(normal(32).bfloat16())
    results = CALLS[op](x, weight)
    assert not any(t.requires_grad for t in (*results, *CALLS[op](x, weight, solution="reference")))
    with torch.inference_mode():
        again = CALLS[op](x.clone(), weight)
    assert all(torch.equal(a.float(), b.float()) for a, b in zip(results, again, strict=True))


@pytest.mark.parametrize("leading", [[(5,), (7,), (8,)], [(2, 3), (1, 7), (4, 2)], [(31,), (32,), (17,)], [(1,), (2,)]])
def test_lengths_of_one_shape_class_give_the_same_rows(normal, leading):
    def results(x):
        residual, how = x.flip(-1), {"solution": "reference"}
        return (
            *tk.rmsnorm(x, weight, EPS, residual, residual_out=residual, **how),
            tk.silu_and_mul(x, **how),
            tk.silu_and_mul(x, torch.empty_like(x)[..., :16], **how),
            tk.quantize_fp8(x, 0.5, **how),
            *tk.quantize_fp8_with_scale(x, "token_group", 16, column_major_scales=True, **how),
            *tk.rmsnorm_quantize_fp8(x, weight, EPS, x, group_size=16, **how),
            *tk.act_and_mul_quantize_fp8(x, group_size=16, scale_encoding="packed_ue8m0", **how),
        )

    weight, inputs = normal(32), [normal(*axes, 32) for axes in leading]
    for x, shared in [(x, results(x)) for x in inputs]:
        Platform.reset()  # which drops every plan
        for got, wanted in zip(shared, results(x), strict=True):
            assert got.stride() == wanted.stride() and torch.equal(got.double(), wanted.double())


def test_calls_are_recorded_with_their_own_sizes(normal, tmp_path):
    with shape_capture(tmp_path / "shapes.json"):
        for tokens in 2, 3:
            tk.silu_and_mul(normal(tokens, 2, 16), solution="reference")
        tk.qk_rmsnorm(normal(2, 24), normal(2, 8), normal(8), normal(8), EPS, solution="reference")
    shapes = [record["shape_params"] for record in json.loads((tmp_path / "shapes.json").read_text())]
    heads = {"tokens": 2, "num_q_heads": 3, "num_kv_heads": 1, "head_dim": 8}
    assert shapes == [{"M": 4, "K": 8}, {"M": 6, "K": 8}, heads]


@pytest.mark.parametrize("shape", [(16,), (2, 3, 16)])
def test_leading_axes_are_kept_and_inputs_are_untouched(normal, shape):
    x, residual, weight = normal(*shape[::-1]).permute(*reversed(range(len(shape)))), normal(*shape), normal(16)
    before = x.clone(), residual.clone()
    results = (*tk.rmsnorm(x, weight, EPS, residual), tk.rmsnorm(x, weight, EPS, gemma=True), tk.silu_and_mul(x))
    torch.testing.assert_close(results, (norm(x + residual, weight), x + residual, norm(x, 1 + weight), swiglu(x)))
    assert all(result.is_contiguous() for result in (*results, tk.hadamard_transform(x)))
    assert torch.equal(x, before[0]) and torch.equal(residual, before[1])


def test_the_sum_is_normalised_before_it_is_rounded(device):
    x = torch.full((1, 8), 60000.0, dtype=torch.float16, device=device)
    normed, total = tk.rmsnorm(x, torch.ones_like(x[0]), EPS, x)
    assert (normed == 1).all() and total.isinf().all()


# Where x, residual, out and residual_out lie in one buffer of [4, 3, 64], and of which the kernel gets a copy.
PLACES = {
    "in place": (lambda b: (b[0], b[1], b[0], b[1]), ""),
    "in place, in column slices": (lambda b: (b[..., :16], b[..., 16:32]) * 2, ""),
    "the sum over x": (lambda b: (b[0], b[1], b[2], b[0]), ""),
    "swapped": (lambda b: (b[0], b[1], b[1], b[0]), "residual"),
    "x is its own residual": (lambda b: (b[0], b[0], b[0], b[1]), "residual"),
    "one row later": (lambda b: (b[0, :2], b[1, :2], b[0, 1:], b[1, 1:]), "x residual"),
    "transposed over the inputs": (lambda b: (b[0, :, :3], b[1, :, :3], b[0, :, :3].T, b[1, :, :3].T), "x residual"),
    "rows with no one stride": (lambda b: tuple(b[:, :2].split(16, -1)), "x residual out residual_out"),
}


@pytest.mark.parametrize("place", PLACES)
def test_rmsnorm_outputs_may_lie_anywhere(normal, spy, place):
    views, copies = PLACES[place]
    buffer, calls = normal(4, 3, 64), spy("layernorm", "rmsnorm")
    x, residual, out, residual_out = views(buffer)
    weight, expected = normal(x.shape[-1]), buffer.clone()
    views(expected)[2].copy_(norm(x + residual, weight))
    views(expected)[3].copy_(x + residual)
    results = tk.rmsnorm(x, weight, EPS, residual, out, residual_out=residual_out)
    assert results[0] is out and results[1] is residual_out
    torch.testing.assert_close(buffer, expected)
    given = {"x": x, "residual": residual, "out": out, "residual_out": residual_out}
    assert [name for name in given if calls[0][name].data_ptr() != given[name].data_ptr()] == copies.split()


def test_an_activation_may_overwrite_its_gate(normal, spy):
    x, calls = normal(3, 32), spy("activation", "silu_and_mul")
    expected, apart = swiglu(x), normal(3, 40)[:, 8::2]
    for out in apart, x[:, :16]:
        assert tk.silu_and_mul(x, out) is out
        torch.testing.assert_close(out, expected)
    assert calls[0]["out"] is apart and calls[1]["x"].data_ptr() != x.data_ptr()


def test_a_norm_may_overwrite_the_buffer_that_holds_its_weight(normal, spy):
    x, calls = normal(3, 16), spy("layernorm", "rmsnorm")
    expected = norm(x, x[0])
    torch.testing.assert_close(tk.rmsnorm(x, x[0], EPS, out=x), expected)
    assert calls[0]["weight"].data_ptr() != x.data_ptr()


def test_qk_rmsnorm_takes_slices_of_a_projection_with_or_without_a_head_axis(normal):
    qkv, q_weight, k_weight = normal(3, 72), normal(12), normal(12)
    q, k, _ = qkv.split([48, 12, 12], 1)
    expected = norm(q.view(3, 4, 12), q_weight), norm(k, k_weight)
    results = tk.qk_rmsnorm(q.view(3, 4, 12), k, q_weight, k_weight, EPS)
    torch.testing.assert_close(results, expected)
    assert all(result.is_contiguous() for result in results)


def test_swiglu_oai_clips_the_gate_from_above_and_up_both_ways(device):
    x = torch.tensor([9.0, -9.0, math.nan, 1.0, -9.0, 9.0, 1.0, math.nan], device=device)

    def expected(gate, up, alpha):
        gate, up = x.new_tensor([*gate, math.nan, math.nan]), x.new_tensor([*up, 0, 0])
        return gate * torch.sigmoid(alpha * gate) * (up + 1)

    for options, wanted in (
        ({}, expected([7, -9], [-7, 7], 1.702)),
        ({"alpha": 0.5, "limit": 2}, expected([2, -9], [-2, 2], 0.5)),
        ({"limit": None}, expected([9, -9], [-9, 9], 1.702)),
    ):
        torch.testing.assert_close(tk.swiglu_oai(x, **options), wanted, equal_nan=True, atol=0, rtol=1e-5)


def test_hadamard_is_in_sylvester_order_and_inverts_itself(normal, device):
    signs = [[(-1.0) ** (i & j).bit_count() for j in range(8)] for i in range(8)]
    assert tk.hadamard_transform(torch.eye(8, device=device)).tolist() == signs
    x = normal(2, 2, 64)
    torch.testing.assert_close(tk.hadamard_transform(tk.hadamard_transform(x, scale=1 / 8), scale=1 / 8), x)
    assert torch.equal(tk.hadamard_transform(x[..., :1], scale=2), 2 * x[..., :1])
