"""What holds for every op: under `torch.compile`, in a CUDA graph, with outputs, empty batches and bad arguments.

A GPU runs the kernels that selection chooses, under Inductor. A CPU runs the references, and generates no code.
"""

from functools import partial
from itertools import product
from operator import attrgetter, itemgetter, methodcaller
from types import FunctionType, SimpleNamespace

import pytest
import torch
from torch._dynamo.backends.registry import lookup_backend
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.fx.operator_schemas import get_signature_for_torch_op
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_leaves

from op_calls import CALLS, OPS, build
from tokenspeed_kernel.numerics.harness.classes import class_of
from tokenspeed_kernel.ops.core.aliasing import Overlaps
from tokenspeed_kernel.ops.core.op import declared_ops
from tokenspeed_kernel.ops.core.plan import Plan
from tokenspeed_kernel.ops.tuning import shape_class
from tokenspeed_kernel.platform import platform_for_device
from tokenspeed_kernel.profiling import read_shapes, shape_capture
from tokenspeed_kernel.workloads import captured_workloads

RUN_NO_KERNEL = {"FusedSetKVBufferArg", "NoKernelFoundError", "mha_plan", "moe_plan", "moe_process_weights"}
RUN_NO_KERNEL |= {"to_platform_fp8", "QuantizedWeight", "prepare_weight", "prepare_experts"}
WRITERS = [name for name in CALLS if name.endswith((" out", " in-place"))]
WRITERS += ["mm fp8", "attn_merge_state", "rmsnorm_quantize_fp8 groups", "apply_rope", "store_kv_cache"]
TILED = {"quantize_mxfp4", "mm mxfp4-both", "per_block_quant_fp8"}
"""These have scales with an axis that counts tiles of 128 rows."""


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
            torch.testing.assert_close(
                got, wanted, rtol=slack, atol=slack * wanted.abs().float().mean().nan_to_num().item()
            )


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


def test_inductor_can_read_every_operator_s_schema():
    """It binds the arguments by name, which the backends of a CPU's tests do not."""
    ops, names = declared_ops(), list(torch.ops.tskernel)
    assert len(names) >= len(ops)
    for name in names:
        assert get_signature_for_torch_op(getattr(torch.ops.tskernel, name).default), name


def test_every_declared_op_and_output_is_reached(monkeypatch, device, kernels):
    """So a new op, or a new `out`, cannot go without the tests below."""
    reached = set()

    def watched(op, call):
        def watch(*values, **named):
            given = dict(zip(op.parameters, values, strict=False)) | named
            is_writing = any(given[name] is not None or given.get(each.when) for name, each in op.outputs.items())
            reached.update([op.name], [f"{op.name} writing"] * is_writing)
            return call(*values, **named)

        return watch

    ops = declared_ops().values()
    for op in ops:
        for way in "call", "run":
            monkeypatch.setattr(op, way, watched(op, getattr(op, way)))
    for name in CALLS:
        eager(*build(name, device, 3, seed=0))
    assert reached == {op.name for op in ops} | {f"{op.name} writing" for op in ops if op.outputs}


@pytest.mark.parametrize("name", CALLS)
def test_an_empty_batch_gives_results_of_the_usual_kind(device, kernels, name):
    usual = tree_leaves(eager(*build(name, device, 3, seed=0))[0])
    call, tensors = build(name, device, 0, seed=0)
    results, after = eager(call, tensors)
    assert_same(after, tensors)
    kinds = [[x if x is None else (x.dtype, x.ndim, x.device) for x in each] for each in (tree_leaves(results), usual)]
    assert kinds[0] == kinds[1]
    assert all(
        0 in x.shape or x.shape == y.shape for x, y in zip(tree_leaves(results), usual, strict=True) if x is not None
    )


def forget_plans():
    for op in declared_ops().values():
        op.forget_plans()


@pytest.mark.parametrize("name", CALLS)
def test_a_new_length_gives_what_it_would_as_the_first_call(device, kernels, name):
    """A plan may be made from those of other lengths. 128 tokens are also as many as the weights' rows."""
    for known, new in ([5], 7), ([128], 100), ([100], 128), ([1, 2], 3), ([2], 1), ([5], 0):
        forget_plans()
        expected = eager(*(call := build(name, device, new, seed=0)))
        forget_plans()
        for tokens in known:
            eager(*build(name, device, tokens, seed=1))
        assert_same(eager(*call), expected)


@pytest.mark.parametrize("name", [name for name in CALLS if not name.startswith("bmm")])  # whose M is a trait
def test_a_new_length_is_not_planned_anew(device, kernels, monkeypatch, name):
    forget_plans()
    call, tensors = build(name, device, 35, seed=0)
    later = build(name, device, 37, seed=0)[1]
    call(*tensors)
    monkeypatch.setattr(Plan, "__init__", None)
    call(*later)


def test_a_long_prefill_is_not_planned_anew(device, kernels, monkeypatch):
    """The last class of M ends at infinity."""
    forget_plans()
    eager(*build("mm", device, 300, seed=0))
    monkeypatch.setattr(Plan, "__init__", None)
    eager(*build("mm", device, 700, seed=0))


def in_memory_of(other, x):
    """A tensor like x on another's first elements, if that has the room and the dtype."""
    fits = other.dtype == x.dtype and other.is_contiguous() and other.numel() >= x.numel()
    return other.flatten()[: x.numel()].view(x.shape) if fits and x.is_floating_point() else x


CHANGES = {
    "none": lambda x, first: x,
    "a row short": lambda x, first: x[:-1],
    "a column short": lambda x, first: x[..., :-1],
    "one row": lambda x, first: x[:1],
    "expanded": lambda x, first: x[:1].expand(x.shape),
    "padded rows": lambda x, first: x.repeat(*[1] * (x.ndim - 1), 2)[..., : x.shape[-1]],
    "reversed strides": lambda x, first: x.transpose(0, -1).contiguous().transpose(0, -1),
    "a further axis": lambda x, first: x[None],
    "in the first's memory": lambda x, first: in_memory_of(first, x),
}


def parts_of(value):
    """A plan as plain values, down to what its functions hold."""
    if isinstance(value, Plan | Overlaps | SimpleNamespace):
        return {name: parts_of(x) for name, x in vars(value).items() if name not in ("ready", "apart", "_verdicts")}
    if isinstance(value, dict):
        return {name: parts_of(x) for name, x in value.items()}
    if isinstance(value, list | tuple):
        return [parts_of(x) for x in value]
    if isinstance(value, partial | methodcaller | itemgetter | attrgetter):
        return parts_of(value.__reduce__())
    if isinstance(value, FunctionType):
        return value.__code__, [parts_of(cell.cell_contents) for cell in value.__closure__ or ()]
    return value


@pytest.mark.filterwarnings("ignore:The use of `x.T`")
@pytest.mark.parametrize("name", CALLS)
def test_a_resized_call_is_planned_run_and_refused_as_a_first_one(reference_kernels, name):
    """On a CPU, since kernels trust the indices that a shortened tensor no longer suits.

    The earlier call is once the usual one, and then they are two that are changed alike, of another shape class.
    """
    call, _ = build(name, cpu := torch.device("cpu"), 3, seed=0)
    built = {tokens: build(name, cpu, tokens, seed=0)[1] for tokens in (5, 6, 9)}

    def outcome(tokens, index=0, change="none"):
        tensors = [x.clone() for x in built[tokens]]
        tensors[index] = CHANGES[change](tensors[index], tensors[0])
        for op in declared_ops().values():
            op.plans.clear()
            op.recent.clear()
        try:
            results, error = call(*tensors), None
        except Exception as raised:
            results, error = None, repr(raised)
        plans = [parts_of(plan) for op in declared_ops().values() for plan in op.plans.values()]
        leaves = [x for x in tree_leaves((results, tensors)) if x is not None]
        bits = [x.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8) for x in leaves]  # NaN too
        return bits, error, [layout(x) for x in leaves], plans

    for index, change in product(range(len(built[9])), CHANGES):
        forget_plans()
        values, *expected = outcome(9, index, change)
        for earlier, known in ("none", [5]), (change, [5, 6]):
            forget_plans()
            for tokens in known:
                outcome(tokens, index, earlier)
            found, *actual = outcome(9, index, change)
            assert actual == expected, (index, change, earlier)
            assert_same(found, values)


def test_offsets_on_the_host_are_checked_and_passed_on_at_each_new_length(device, kernels, monkeypatch):
    def prefill(*offsets, tokens=None):
        q = torch.randn(tokens or offsets[-1], 2, 64, generator=torch.Generator().manual_seed(0)).bfloat16().to(device)
        return OPS["mha_prefill"](q, q, q, torch.tensor(offsets, dtype=torch.int32, device=device), offsets, len(q))

    forget_plans()
    expected = prefill(0, 1, 4, 9)
    forget_plans()
    prefill(0, 5)
    prefill(0, 2, 6)
    for offsets, fault in ((0, 1, 4, 10), "ends at 10"), ((0, 4, 1, 9), "falls from 4"), ((0, 1.5, 9), "an integer"):
        with pytest.raises(ValueError, match=fault):
            prefill(*offsets, tokens=9)
    monkeypatch.setattr(Plan, "__init__", None)
    assert_same(prefill(0, 1, 4, 9), expected)


@pytest.mark.parametrize("name", CALLS)
def test_a_bad_tensor_is_refused_by_name_after_good_calls(device, kernels, name):
    call, tensors = build(name, device, 3, seed=0)
    for _ in range(3):
        eager(call, tensors)
    elsewhere = [lambda x: x.to("meta")] if len(tensors) > 1 else []
    for spoil in lambda x: x.float().to(torch.complex64), *elsewhere:
        for _, arguments in each_replaced(tensors, spoil):
            with pytest.raises((TypeError, ValueError), match=r"^\w+: .*(complex64|meta)"):
                call(*arguments)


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
