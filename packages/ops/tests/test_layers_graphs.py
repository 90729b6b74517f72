"""The norms, activations and Hadamard transform under `torch.compile`, and in CUDA graphs."""

import pytest
import torch

import tokenspeed_kernel as tk

K = 64


def inputs(tokens, device, seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = (tokens, K), (tokens, K), (K,), (tokens, K // 2)
    return [torch.randn(shape, generator=generator).to(device, torch.bfloat16) for shape in shapes]


def fresh(x, residual, weight, _, eps, **how):
    normed, total = tk.rmsnorm(x, weight, eps, residual, gemma=True, **how)
    return (
        total,
        *tk.qk_rmsnorm(normed[:, :48], normed[:, 48:].unflatten(1, (2, 8)), weight[:8], weight[8:16], eps, **how),
        tk.swiglu_oai(normed, alpha=1.5, limit=None, **how),
        tk.gelu_and_mul(tk.gelu_tanh_and_mul(tk.hadamard_transform(normed, scale=0.125, **how), **how), **how),
    )


def in_place(x, residual, weight, out, eps, **how):
    tk.rmsnorm(x, weight, eps, residual, x, residual_out=residual, **how)
    tk.silu_and_mul(x, out, **how)
    tk.rmsnorm(x[:, :16], weight[:16], eps, out=x[:, :16], **how)
    return tk.rmsnorm_quantize_fp8(x, weight, eps, residual, residual_out=residual, group_size=16, **how)


def quantized(x, residual, weight, _, eps, **how):
    return (
        *tk.rmsnorm_quantize_fp8(x[None], weight, eps, **how),
        *tk.rmsnorm_quantize_fp8(x, weight, eps, residual, scale=0.25, **how),
        *tk.act_and_mul_quantize_fp8(x, "swiglu_oai", scale=weight[0].abs(), **how),
        *tk.act_and_mul_quantize_fp8(x, limit=1.0, group_size=16, scale_encoding="packed_ue8m0", **how),
    )


def assert_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
        assert torch.equal(result.double(), wanted.double())


@pytest.mark.parametrize("layer", [fresh, in_place, quantized])
def test_a_full_graph_matches_eager_at_any_number_of_tokens(device, layer):
    """On a GPU, Inductor also asserts the strides that tracing promised. On a CPU it would need a C++ compiler."""
    torch.compiler.reset()
    backend, how = ("inductor", {}) if device.type == "cuda" else ("aot_eager", {"solution": "reference"})
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    for tokens in 1, 17, 6:
        given, twins = inputs(tokens, device), inputs(tokens, device)
        given[2].requires_grad_()
        with torch.compiler.set_stance("fail_on_recompile" if tokens == 6 else "default"):
            results = compiled(*given, 1e-6, **how)
        assert_same([*results, *given], [*layer(*twins, 1e-6, **how), *twins])


@pytest.mark.parametrize(
    "options",
    [
        (None, "float32", None, None),
        (16, "float32", None, None),
        (16, "ue8m0", None, True),
        (16, "packed_ue8m0", None, None),
    ],
)
def test_tracing_promises_the_scales_layout(device, options):
    tk.act_and_mul_quantize_fp8  # noqa: B018 (importing it defines the op)
    arguments = (inputs(5, device)[0], "silu", None, None, options[0], None, *options[1:], False, None, "reference")
    torch.library.opcheck(torch.ops.tskernel.act_and_mul_quantize_fp8, arguments, test_utils="test_faketensor")


@pytest.mark.gpu
@pytest.mark.parametrize("enable_pdl", [False, True])
@pytest.mark.parametrize("layer", [fresh, in_place, quantized])
def test_a_cuda_graph_replays_on_new_values(device, layer, enable_pdl):
    captured, graph = inputs(17, device), torch.cuda.CUDAGraph()
    layer(*captured, 1e-6, enable_pdl=enable_pdl)
    with torch.cuda.graph(graph):
        results = layer(*captured, 1e-6, enable_pdl=enable_pdl)
    for seed in 1, 2:
        twins = inputs(17, device, seed)
        for tensor, values in zip(captured, twins, strict=True):
            tensor.copy_(values)
        graph.replay()
        assert_same([*results, *captured], [*layer(*twins, 1e-6), *twins])
