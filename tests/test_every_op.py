"""Every public op is traced by `torch.compile(fullgraph=True)`, and can be captured in a CUDA graph.

A GPU runs the kernels that selection chooses, under Inductor. A CPU runs the references, and generates no code.
"""

from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.backends.registry import lookup_backend
from torch.utils._pytree import tree_leaves

import tokenspeed_kernel as tk
from tokenspeed_kernel.numerics.classes import class_of
from tokenspeed_kernel.ops.gemm import fp8_utils
from tokenspeed_kernel.ops.tuning import shape_class
from tokenspeed_kernel.platform import platform_for_device
from tokenspeed_kernel.profiling import read_shapes, shape_capture
from tokenspeed_kernel.workloads import captured_workloads

OPS = {name: getattr(module, name) for module in (tk, fp8_utils) for name in module.__all__}
RUN_NO_KERNEL = {"FusedSetKVBufferArg", "NoKernelFoundError", "mha_plan", "moe_plan", "moe_process_weights"}
RUN_NO_KERNEL |= {"to_platform_fp8"}
FP8 = torch.float8_e4m3fn
HIDDEN, Q_HEADS, KV_HEADS, HEAD, PAGE = 256, 8, 2, 128, 64

CALLS = {}
"""By "op" or "op variant": a function of the op and a `Source`, which gives a call and then its tensors."""


def entry(*names):
    def add(build):
        CALLS.update(dict.fromkeys(names, build))
        return build

    return add


class Source:
    """Random tensors for a batch of `T` tokens."""

    def __init__(self, device, tokens, seed):
        self.device, self.T, self.rng = device, tokens, torch.Generator().manual_seed(seed)

    def normal(self, *shape, dtype=torch.bfloat16):
        return torch.randn(shape, generator=self.rng).to(dtype).to(self.device)

    def rows(self, *shape, dtype=torch.bfloat16):
        return self.normal(self.T, *shape, dtype=dtype)

    def scales(self, *shape):
        return (0.5 + torch.rand(shape, generator=self.rng)).to(self.device)

    def distinct(self, limit):
        """An int32 below `limit` for each token."""
        return torch.randperm(limit, generator=self.rng)[: self.T].int().to(self.device)

    def bounds(self):
        """Of a single sequence."""
        return torch.tensor([0, self.T], dtype=torch.int32, device=self.device)

    def cache(self):
        return self.normal(2, PAGE, KV_HEADS, HEAD)

    def requests(self):
        """A page table and lengths, with one request for each token."""
        return (self.distinct(PAGE) % 2)[:, None], self.distinct(PAGE) + 1


@entry("mm")
def _(op, s):
    return lambda a, b, bias: op(a, b, bias=bias), s.rows(HIDDEN), s.normal(128, HIDDEN), s.normal(128)


@entry("mm fp8")
def _(op, s):
    tensors = s.rows(HIDDEN, dtype=FP8), s.normal(128, HIDDEN, dtype=FP8), s.scales(s.T, 1), s.scales(128), s.rows(128)
    return lambda a, b, sa, sb, out: op(a, b.T, A_scales=sa, B_scales=sb, out=out), *tensors


@entry("mm fp8-block")
def _(op, s):
    tensors = s.rows(HIDDEN), s.normal(128, HIDDEN, dtype=FP8), s.scales(1, 2)
    return lambda a, b, scales: op(a, b, B_scales=scales, block_size=[128, 128]), *tensors


@entry("mm mxfp4")
def _(op, s):
    weight = tk.quantize_mxfp4(s.normal(128, HIDDEN), scale_layout="linear")
    return lambda a, b, scales: op(a, b, B_scales=scales, quant="mxfp4", scale_layout="linear"), s.rows(HIDDEN), *weight


@entry("bmm")
def _(op, s):
    return lambda a, b: op(a, b), s.normal(2, s.T, HIDDEN), s.normal(2, 128, HIDDEN)


@entry("quantize_fp8_with_scale", "quantize_mxfp4", "quantize_mxfp8", "per_token_quant_fp8", "per_block_quant_fp8")
@entry("nvfp4_global_scale")
@entry("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul", "swiglu_oai", "hadamard_transform", "argmax")
def _(op, s):
    return lambda x: op(x), s.rows(HIDDEN)


@entry("quantize_fp8", "quantize_nvfp4", "static_quant_fp8")
def _(op, s):
    return lambda x, scale: op(x, scale), s.rows(HIDDEN), s.scales(1)


@entry("static_quant_fp8 repeated")
def _(op, s):
    return lambda x, scale: op(x, scale, repeat_scale=True), s.rows(HIDDEN), s.scales(1)


@entry("per_token_group_quant_fp8")
def _(op, s):
    return lambda x: (op(x, 128), op(x, 128, True), op(x, 128, True, True, True)), s.rows(HIDDEN)


@entry("mha_prefill")
def _(op, s):
    tensors = s.rows(Q_HEADS, HEAD), s.rows(KV_HEADS, HEAD), s.rows(KV_HEADS, HEAD), s.bounds()
    return lambda q, k, v, bounds: op(q, k, v, bounds, [0, len(q)], len(q)), *tensors


@entry("mha_extend_with_kvcache")
def _(op, s):
    def call(q, bounds, kv_bounds, k, v, table):
        return op(q, bounds, kv_bounds, k, v, table, kv_bounds[1:], len(q), PAGE, is_causal=True)

    return call, s.rows(Q_HEADS, HEAD), s.bounds(), 2 * s.bounds(), s.cache(), s.cache(), s.requests()[0][:1]


@entry("mha_decode_with_kvcache")
def _(op, s):
    return lambda *tensors: op(*tensors, PAGE, 1), s.rows(Q_HEADS, HEAD), s.cache(), s.cache(), *s.requests()


@entry("mla_prefill")
def _(op, s):
    tensors = s.rows(2, 192), s.rows(2, 192), s.rows(2, 128), s.bounds()
    return lambda q, k, v, bounds: op(q, k, v, bounds, bounds, len(q), len(q), 0.07, return_lse=True), *tensors


@entry("mla_decode_with_kvcache")
def _(op, s):
    tensors = s.rows(1, 16, 576), s.normal(2, PAGE, 1, 576), *s.requests()
    return lambda *tensors: op(*tensors, PAGE, 128, 512, 64, 0.04), *tensors


@entry("attn_merge_state")
def _(op, s):
    tensors = s.rows(2, HEAD), s.scales(s.T, 2), s.rows(2, HEAD), s.scales(s.T, 2)
    return lambda *tensors: (op(*tensors), op(*tensors, inplace=True)), *tensors


@entry("moe_apply")
def _(op, s):
    plan = tk.moe_plan("unquant", torch.bfloat16, activation="silu")
    w = SimpleNamespace(w13_weight=s.normal(8, 256, HIDDEN) / 16, w2_weight=s.normal(8, HIDDEN, 128) / 16, top_k=2)
    tk.moe_process_weights(plan, w)
    return lambda x, logits: op(plan, x, w, logits), s.rows(HIDDEN), s.rows(8, dtype=torch.float32)


@entry("moe_softmax_topk")
def _(op, s):
    return lambda logits: op(logits, 2), s.rows(8)


@entry("moe_sigmoid_bias_topk")
def _(op, s):
    return lambda logits, bias: op(logits, bias, 2, n_group=2, topk_group=1), s.rows(8), s.scales(8)


@entry("rmsnorm", "rmsnorm_quantize_fp8")
def _(op, s):
    return lambda x, weight: op(x, weight, 1e-6), s.rows(HIDDEN), s.normal(HIDDEN)


@entry("rmsnorm in-place")
def _(op, s):
    tensors = s.rows(HIDDEN), s.normal(HIDDEN), s.rows(HIDDEN)
    return lambda x, weight, residual: op(x, weight, 1e-6, residual, x, residual_out=residual), *tensors


@entry("rmsnorm_quantize_fp8 groups")
def _(op, s):
    tensors = s.rows(HIDDEN), s.normal(HIDDEN), s.rows(HIDDEN)
    return lambda x, weight, residual: op(x, weight, 1e-6, residual, residual_out=residual, group_size=128), *tensors


@entry("qk_rmsnorm")
def _(op, s):
    tensors = s.rows(3 * HEAD), s.normal(HEAD), s.normal(HEAD)
    return lambda qk, *weights: op(*qk.split(2 * HEAD, 1), *weights, 1e-6), *tensors


@entry("act_and_mul_quantize_fp8")
def _(op, s):
    return lambda x: (op(x), op(x, "gelu", group_size=128)), s.rows(2 * HIDDEN)


@entry("apply_rope")
def _(op, s):
    def call(positions, qkv, table, k_cache, v_cache, slots):
        q, k, v = qkv.split([Q_HEADS * HEAD, KV_HEADS * HEAD, KV_HEADS * HEAD], 1)
        store = tk.FusedSetKVBufferArg(v, k_cache, v_cache, None, None, slots)
        return op(positions, q, k, HEAD, table, fused_set_kv_buffer_arg=store)

    qkv, table = s.rows((Q_HEADS + 2 * KV_HEADS) * HEAD), s.scales(PAGE, HEAD)
    return call, s.distinct(PAGE), qkv, table, s.cache(), s.cache(), s.distinct(2 * PAGE)


@entry("apply_rope_mla")
def _(op, s):
    parts = s.rows(4, 64), s.rows(1, 64), s.rows(4, 512), s.rows(1, 512)
    return lambda *tensors: op(*tensors), s.distinct(PAGE), *parts, s.scales(PAGE, 64)


@entry("store_kv_cache")
def _(op, s):
    tensors = s.rows(KV_HEADS, HEAD), s.rows(KV_HEADS, HEAD), s.cache(), s.cache(), s.distinct(2 * PAGE)
    return lambda *tensors: op(*tensors), *tensors


@entry("sample")
def _(op, s):
    def call(logits, temperature, seed):
        return op(logits, temperature=temperature, top_k=50, top_p=0.9, seed=seed, offset=3)

    return call, s.rows(1000), s.scales(s.T), s.distinct(1000)


def build(name, device, tokens, seed):
    call, *tensors = CALLS[name](OPS[name.split()[0]], Source(device, tokens, seed))
    return call, tensors


def eager(call, tensors):
    """The results of a call on copies of its tensors, and what it leaves in those."""
    copies = [tensor.clone() for tensor in tensors]
    return call(*copies), copies


def assert_same(actual, expected):
    for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if wanted is None:
            assert got is None
        elif wanted.itemsize == 1:
            assert got.dtype == wanted.dtype
            assert torch.equal(got.view(torch.uint8), wanted.view(torch.uint8))
        else:
            # A vendor's kernel may split its sums differently in a graph.
            slack = 2**-6 if wanted.is_cuda and wanted.is_floating_point() else 0
            torch.testing.assert_close(got, wanted, rtol=slack, atol=slack * wanted.abs().float().mean().item())


def layout(tensor):
    strides = [int(stride) for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
    return tensor.dtype, [int(size) for size in tensor.shape], strides


def checking_layouts(graph, example_inputs):
    """A backend that holds results to the layouts that tracing promised, on which Inductor's code relies."""
    nodes = tree_leaves(graph.graph.output_node().args)
    promised = [layout(node.meta["example_value"]) for node in nodes]
    compiled = lookup_backend("aot_eager")(graph, example_inputs)

    def run(*inputs):
        results = compiled(*inputs)
        assert [layout(result) for result in results] == promised
        return results

    return run


@pytest.fixture
def kernels(request, device):
    if device.type == "cpu":
        request.getfixturevalue("reference_kernels")


def test_every_op_has_a_call():
    assert {name.split()[0] for name in CALLS} == OPS.keys() - RUN_NO_KERNEL


@pytest.mark.parametrize("name", CALLS)
def test_a_compiled_call_equals_the_eager_one(device, kernels, name):
    torch.compiler.reset()
    on_gpu = device.type == "cuda"
    for tokens in (1, 17, 5) if on_gpu else (17,):
        call, tensors = build(name, device, tokens, seed=tokens)
        expected = eager(call, tensors)
        compiled = torch.compile(call, fullgraph=True, backend="inductor" if on_gpu else checking_layouts)
        assert_same((compiled(*tensors), tensors), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 17])
@pytest.mark.parametrize("name", CALLS)
def test_a_captured_call_follows_new_values(device, name, tokens):
    call, tensors = build(name, device, tokens, seed=0)
    call(*tensors)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call(*tensors)
    for seed in 1, 2:
        for tensor, values in zip(tensors, build(name, device, tokens, seed)[1], strict=True):
            tensor.copy_(values)
        expected = eager(call, tensors)
        graph.replay()
        assert_same((results, tensors), expected)


@pytest.mark.parametrize("name", [name for name in CALLS if name != "nvfp4_global_scale"])  # which has no kernel
def test_a_captured_shape_can_be_tuned_for(device, kernels, name, tmp_path):
    """Tuning finds a call's class through the op's definition, and serving through the op. They must be the same."""
    call, tensors = build(name, device, 17, seed=0)
    with shape_capture(path := tmp_path / "shapes.json"):
        call(*tensors)
    served = {shape_class(each.mode, each.shape_params, each.options) for each in read_shapes(path)}
    workloads = captured_workloads([path], platform_for_device(device))
    assert {class_of(each.definition, each.signature, each.shape) for each in workloads} == served
