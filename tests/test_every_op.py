"""What holds for every public op: under `torch.compile`, in a CUDA graph, for autograd and for unusual tensors.

A GPU runs the kernels that selection chooses, under Inductor. A CPU runs the references, and generates no code.
"""

from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.backends.registry import lookup_backend
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_leaves

import tokenspeed_kernel as tk
from tokenspeed_kernel.numerics.harness.classes import class_of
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
        """An int32 below `limit` for each token. They repeat only once all are taken."""
        return (torch.randperm(max(limit, self.T), generator=self.rng)[: self.T] % limit).int().to(self.device)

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
        return op(q, bounds, kv_bounds, k, v, table, kv_bounds[1:], len(q), 8 * PAGE, is_causal=True)

    table = s.distinct(PAGE)[:1].repeat(1, 8) % 2
    return call, s.rows(Q_HEADS, HEAD), s.bounds(), 2 * s.bounds(), s.cache(), s.cache(), table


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


@entry("mm out")
def _(op, s):
    return (
        lambda a, b, alpha, out: op(a, b, alpha=alpha, out=out),
        s.rows(64),
        s.normal(128, 64),
        s.scales(1),
        s.rows(128),
    )


@entry("bmm out")
def _(op, s):
    return lambda a, b, out: op(a, b, out=out), s.normal(2, s.T, 64), s.normal(2, 128, 64), s.normal(2, s.T, 128)


@entry("mm mxfp4-both")
def _(op, s):
    def call(x, b, scales):
        a, a_scales = tk.quantize_mxfp4(x)
        return op(a, b, A_scales=a_scales, B_scales=scales)

    return call, s.rows(HIDDEN), *tk.quantize_mxfp4(s.normal(128, HIDDEN))


@entry("silu_and_mul out", "gelu_and_mul out", "gelu_tanh_and_mul out", "swiglu_oai out")
def _(op, s):
    return lambda x, out: op(x, out), s.rows(HIDDEN), s.rows(HIDDEN // 2)


@entry("rmsnorm out")
def _(op, s):
    return lambda x, weight, out: op(x, weight, 1e-6, out=out), s.rows(HIDDEN), s.normal(HIDDEN), s.rows(HIDDEN)


@entry("argmax out")
def _(op, s):
    return lambda logits, out: op(logits, out=out), s.rows(HIDDEN), s.distinct(HIDDEN)


@entry("sample out")
def _(op, s):
    return lambda logits, out: op(logits, seed=1, offset=2, out=out), s.rows(HIDDEN), s.distinct(HIDDEN)


@entry("mla_prefill out")
def _(op, s):
    tensors = s.rows(2, 192), s.rows(2, 192), s.rows(2, 128), s.bounds(), s.rows(2, 128)
    return lambda q, k, v, bounds, out: op(q, k, v, bounds, bounds, len(q), len(q), 0.07, out=out), *tensors


@entry("mla_decode_with_kvcache out")
def _(op, s):
    tensors = s.rows(1, 16, 512), s.rows(1, 16, 576), s.normal(2, PAGE, 1, 576), *s.requests()
    return lambda out, *tensors: op(*tensors, PAGE, 128, 512, 64, 0.04, out=out), *tensors


@entry("apply_rope out")
def _(op, s):
    tensors = s.distinct(PAGE), s.rows(2, HEAD), s.rows(1, HEAD), s.scales(PAGE, HEAD), s.rows(2, HEAD)
    return lambda positions, q, k, table, out: op(positions, q, k, HEAD, table, q_rope_out=out), *tensors


@entry("apply_rope_mla out")
def _(op, s):
    parts = s.rows(4, 64), s.rows(1, 64), s.rows(4, 512), s.rows(1, 512)
    tensors = s.rows(1, 64, dtype=FP8), s.distinct(PAGE), *parts, s.scales(PAGE, 64)
    return lambda out, *tensors: op(*tensors, k_rope_out=out), *tensors


WRITERS = [name for name in CALLS if name.endswith((" out", " in-place"))]
WRITERS += ["mm fp8", "attn_merge_state", "rmsnorm_quantize_fp8 groups", "apply_rope", "store_kv_cache"]
TILED = {"quantize_mxfp4", "mm mxfp4-both", "per_block_quant_fp8"}
"""These have scales with an axis that counts tiles of 128 rows."""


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


def check_one_graph(name, device, backend, sizes):
    torch.compiler.reset()
    compiled = torch.compile(build(name, device, sizes[0], 0)[0], fullgraph=True, dynamic=True, backend=backend)
    for tokens in sizes:
        call, tensors = build(name, device, tokens, 0)
        with torch.compiler.set_stance("default" if tokens == sizes[0] else "fail_on_recompile"):
            results = compiled(*tensors)
        shapes = [[x.shape for x in tree_leaves(each) if x is not None] for each in (results, call(*tensors))]
        assert shapes[0] == shapes[1]


@pytest.mark.parametrize("name", CALLS)
def test_one_graph_serves_any_number_of_tokens(device, kernels, name):
    """Functionalization gives an axis of length one a graph of its own, so there one tile differs from several."""
    if name in TILED:
        check_one_graph(name, device, "aot_eager", (100, 128, 3))
        check_one_graph(name, device, "aot_eager", (200, 129, 384))
    if name != "per_block_quant_fp8":
        check_one_graph(name, device, "eager" if name in TILED else "aot_eager", (100, 200, 3, 128, 129))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["mm fp8", "rmsnorm in-place", "apply_rope", "store_kv_cache", "quantize_nvfp4"])
def test_one_graph_serves_inductor_too(device, name):
    check_one_graph(name, device, "inductor", (100, 200, 3))


def written_by(call, tensors):
    """The indices of the tensors that a call changes."""
    after = eager(call, tensors)[1]
    return [i for i, x in enumerate(tensors) if not torch.equal(x.view(torch.uint8), after[i].view(torch.uint8))]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", WRITERS)
def test_version_counters_move_for_what_is_written_and_nothing_else(device, name, compiled):
    """On a CPU these are the Triton kernels, since torch counts the writes of a reference by itself."""
    call, tensors = build(name, device, 2, seed=0)
    written, before = written_by(call, tensors), [x._version for x in tensors]
    torch.compiler.reset()
    (torch.compile(call, fullgraph=True, backend="aot_eager") if compiled else call)(*tensors)
    assert written
    assert [i for i, x in enumerate(tensors) if x._version != before[i]] == written


@pytest.mark.parametrize("name", WRITERS)
def test_a_compiled_call_writes_into_the_views_that_it_is_given(device, kernels, name):
    """The function also reads a neighbour of one output. Each layer of a pool holds such a pair, interleaved."""
    call, tensors = build(name, device, 5, seed=0)
    index = written_by(call, tensors)[-1]
    tensor = tensors[index]

    def function(neighbour, *tensors):
        return neighbour.float() + 1, call(*tensors)

    def sliced_inside(layer, *tensors):
        return function(layer[..., 0], *tensors[:index], layer[..., 1], *tensors[index + 1 :])

    def run(each, layer, whole):
        pool, copies = tensor[None, ..., None].repeat(3, *[1] * tensor.ndim, 2), [x.clone() for x in tensors]
        if not whole:
            copies[index] = pool[layer, ..., 1]
        return each(pool[layer] if whole else pool[layer, ..., 0], *copies), pool

    torch.compiler.reset()
    with pytest.raises(Exception, match=rf"(?s){name.split()[0]}: \w+ lies in an allocation.*slice it inside"):
        run(torch.compile(function, fullgraph=True, backend="aot_eager"), 0, whole=False)
    for each, whole in (sliced_inside, True), (function, False):
        torch.compiler.reset()
        compiled = torch.compile(each, fullgraph=whole, backend="aot_eager")
        for layer in range(3):
            assert_same(run(compiled, layer, whole), run(each, layer, whole))


def each_replaced(tensors, change):
    for index in range(len(tensors)):
        yield index, [change(x.clone()) if i == index else x.clone() for i, x in enumerate(tensors)]


@pytest.mark.parametrize("name", CALLS)
def test_a_wrapper_is_refused_by_name_after_a_plain_call(device, kernels, name):
    call, tensors = build(name, device, 3, seed=0)
    eager(call, tensors)
    for _, arguments in each_replaced(tensors, lambda x: TwoTensor(x, x)):
        with pytest.raises(TypeError, match=r"^\w+: \w+ is of type TwoTensor, which has no plain storage; pass"):
            call(*arguments)


@pytest.mark.parametrize("name", CALLS)
def test_the_result_of_a_collective_is_waited_for(device, kernels, name):
    call, tensors = build(name, device, 3, seed=0)
    expected = eager(call, tensors)
    for index, arguments in each_replaced(tensors, AsyncCollectiveTensor):
        results = call(*arguments)
        arguments[index] = arguments[index].elem
        assert_same((results, arguments), expected)
        assert not any(isinstance(x, AsyncCollectiveTensor) for x in tree_leaves(results))


@pytest.mark.parametrize("name", CALLS)
def test_a_negative_bit_is_resolved_or_refused_if_written(device, kernels, name):
    call, tensors = build(name, device, 3, seed=0)
    expected, written = eager(call, tensors)[0], written_by(call, tensors)
    for index, arguments in each_replaced(tensors, lambda x: x if x.itemsize == 1 else torch._neg_view(-x)):
        if index in written and arguments[index].is_neg():
            with pytest.raises(TypeError, match=r"negative bit.*resolve_neg"):
                call(*arguments)
        else:
            assert_same(call(*arguments), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["mm fp8", "rmsnorm in-place", "mla_decode_with_kvcache out", "apply_rope", "argmax out"]
)
def test_a_replayed_call_still_checks_storage_and_moves_counters(device, name):
    call, tensors = build(name, device, 17, seed=0)
    for _ in range(12):
        expected = eager(call, tensors)
    for _, arguments in each_replaced(tensors, lambda x: TwoTensor(x, x)):
        with pytest.raises(TypeError, match="no plain storage"):
            call(*arguments)
    for _, arguments in each_replaced(tensors, AsyncCollectiveTensor):
        assert_same(call(*arguments), expected[0])
    written, before = written_by(call, tensors), [x._version for x in tensors]
    call(*tensors)
    assert [i for i, x in enumerate(tensors) if x._version != before[i]] == written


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
