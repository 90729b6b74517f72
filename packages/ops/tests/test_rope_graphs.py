"""The rotary embeddings and the KV store under `torch.compile` and in CUDA graphs."""

import shutil
from functools import partial

import pytest
import torch

import tokenspeed_kernel as tk
from tokenspeed_kernel.numerics.harness.memory import bits
from tokenspeed_kernel.ops.embedding.rope import ROPE
from tokenspeed_kernel.ops.kvcache.store import STORE

FP8, SIZE, WIDTHS, PAGES, PAGE = torch.float8_e4m3fn, 32, [96, 64, 64], 50, 3


class Step:
    """A projection, and a pool that holds the K and V pages of three layers."""

    def __init__(self, device, tokens, cache_dtype=torch.bfloat16, seed=0):
        generator = torch.Generator().manual_seed(seed)
        self.qkv = torch.randn(tokens, sum(WIDTHS), generator=generator).to(device, torch.bfloat16)
        self.pool = torch.randn(3, 2, PAGES, PAGE, 2, SIZE, generator=generator).to(device, cache_dtype)
        self.table = torch.randn(40, SIZE, generator=generator).to(device)
        self.positions = torch.randint(40, (tokens,), generator=generator).to(device)
        self.slots = torch.randperm(PAGES * PAGE, generator=generator)[:tokens].to(device)
        self.slots[1::4] = -1
        self.rest = self.positions, self.table, self.slots

    def state(self, *results):
        return [bits(tensor).clone() for tensor in (self.qkv, self.pool, *results)]


def solution_for(x):
    """The interpreter would take most of these tests' time."""
    return None if x.is_cuda else "reference"


def scales_for(cache):
    return (0.25, cache.new_full((), 3.0, dtype=torch.float32)) if cache.dtype == FP8 else (None, None)


def fused(q, k, v, k_cache, v_cache, positions, table, slots):
    store = tk.FusedSetKVBufferArg(v, k_cache, v_cache, *scales_for(k_cache), slots)
    tk.apply_rope(positions, q, k, SIZE, table, True, store, solution=solution_for(q))


def store(q, k, v, k_cache, v_cache, positions, table, slots):
    k_scale, v_scale = scales_for(k_cache)
    tk.store_kv_cache(k, v, k_cache, v_cache, slots, k_scale=k_scale, v_scale=v_scale, solution=solution_for(q))


def whole(op):
    """The op on views that are made within the graph."""
    return lambda qkv, layer, *rest: op(*qkv.split(WIDTHS, dim=1), layer[0], layer[1], *rest)


def layer(qkv, pool, positions, table, slots):
    """Every op on a projection that is a result within the graph, with readers before and after each write."""
    q, k, v = (qkv * 2).split(WIDTHS, dim=1)
    before, solution = pool[1, 0, :4].float(), solution_for(qkv)
    fused(q, k, v, pool[1, 0], pool[1, 1], positions, table, slots)
    q, k = q.unflatten(1, (-1, SIZE)), k.unflatten(1, (-1, SIZE))
    out, k = tk.apply_rope(positions, q, k, SIZE, table[:, :8], False, None, torch.empty_like(q), solution=solution)
    store(q, k, v, pool[2, 0], pool[2, 1], positions, table, slots)
    part = torch.empty_like(q, dtype=FP8)
    parts = q, k[:, 0], out, k[:, 1]
    query, key = tk.apply_rope_mla(positions, *parts, table, quant_scale_q=0.5, q_rope_out=part, solution=solution)
    return before, q, k, v, out, query, key, part, pool[1:, :, :4].float()


def agree(a, b):
    return all(map(torch.equal, a, b))


@pytest.fixture(autouse=True)
def fresh_compiler(device):
    if device.type == "cpu" and not shutil.which("g++"):
        pytest.skip("Inductor needs a C++ compiler on a CPU")
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("backend", "cache_dtype"),
    [
        ("eager", FP8),
        ("aot_eager", FP8),
        ("inductor", FP8),
        pytest.param("inductor", torch.bfloat16, marks=pytest.mark.gpu),
    ],
)
def test_a_compiled_layer_equals_eager(device, backend, cache_dtype):
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    for tokens in 1, 17:
        steps = Step(device, tokens, cache_dtype), Step(device, tokens, cache_dtype)
        assert agree(*(s.state(*f(s.qkv, s.pool, *s.rest)) for f, s in zip((layer, compiled), steps, strict=True)))


@pytest.mark.parametrize("op", [store, fused])
def test_two_views_of_one_computed_tensor_both_keep_their_writes(device, op):
    """Inductor fuses the cheap arithmetic that makes such a tensor into each of its uses."""

    def function(qkv, caches, *rest):
        qkv, caches = qkv * 2, caches * 2
        whole(op)(qkv, caches, *rest)
        return qkv.float(), caches.float()

    step = Step(device, 5)
    arguments = step.qkv, step.pool[1], *step.rest
    assert agree(torch.compile(function, fullgraph=True)(*arguments), function(*arguments))


@pytest.fixture
def written(monkeypatch):
    """The allocations of the caches that calls were given to write."""
    found = set()

    def spy(run, caches, **call):
        found.update(call[name].untyped_storage().data_ptr() for name in caches if call[name] is not None)
        return run(**call)

    for op, caches in (STORE, ("k_dst", "v_dst")), (ROPE, ("k_buffer", "v_buffer")):
        monkeypatch.setattr(op, "run", partial(spy, op.run, caches))
    return found


def check_layers(device, function, arguments, backend, written, fullgraph=True, **options):
    """One compiled function serves each layer of the pool, and only functionalization alone may copy it."""
    compiled = torch.compile(function, fullgraph=fullgraph, backend=backend, **options)
    for index in 1, 0, 2:
        expected, step = Step(device, 5), Step(device, 5)
        function(*arguments(expected, index), *expected.rest)
        written.clear()
        compiled(*arguments(step, index), *step.rest)
        assert agree(step.state(), expected.state())
        assert backend == "aot_eager" or written == {step.pool.untyped_storage().data_ptr()}


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize(
    ("op", "dynamic", "mode"), [(store, True, torch.no_grad), (fused, False, torch.inference_mode)]
)
def test_views_of_a_graph_input_are_written_where_they_lie(device, written, backend, op, dynamic, mode):
    with mode():
        check_layers(device, whole(op), lambda step, i: (step.qkv, step.pool[i]), backend, written, dynamic=dynamic)


@pytest.mark.parametrize(
    ("op", "backend"),
    [
        (store, "inductor"),
        (fused, "eager"),
        (fused, "aot_eager"),
        (fused, "inductor"),
    ],
)
def test_graph_inputs_that_share_an_allocation_are_written_where_they_lie(device, written, op, backend):
    check_layers(device, op, lambda step, i: (*step.qkv.split(WIDTHS, dim=1), *step.pool[i]), backend, written)


def test_a_compiled_call_reports_bad_arguments_as_eager_does(device):
    step = Step(device, 5)
    with pytest.raises(ValueError, match="store_kv_cache: loc must have an entry"):
        torch.compile(whole(store), fullgraph=True, backend="aot_eager")(
            step.qkv, step.pool[0], *step.rest[:2], step.slots[1:]
        )


@pytest.mark.gpu
@pytest.mark.parametrize("op", [store, fused])
def test_a_compiled_call_allocates_nothing_like_a_cache(device, op):
    step, pool = Step(device, 5), torch.zeros(2, 2, 2**15, PAGE, 2, SIZE, dtype=torch.bfloat16, device=device)
    for function, arguments in (whole(op), (step.qkv, pool[1])), (op, (*step.qkv.split(WIDTHS, dim=1), *pool[1])):
        compiled = torch.compile(function, fullgraph=True)
        compiled(*arguments, *step.rest)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        compiled(*arguments, *step.rest)
        assert torch.cuda.max_memory_allocated() - before < pool[1, 0].nbytes // 8


@pytest.mark.gpu
@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, FP8])
def test_a_replay_follows_new_positions_and_slots(device, cache_dtype):
    step, later, graph = Step(device, 7, cache_dtype), Step(device, 7, cache_dtype, seed=1), torch.cuda.CUDAGraph()
    layer(step.qkv, step.pool, *step.rest)
    with torch.cuda.graph(graph):
        results = layer(step.qkv, step.pool, *step.rest)
    for tensor, new in zip((step.qkv, step.pool, *step.rest), (later.qkv, later.pool, *later.rest), strict=True):
        tensor.copy_(new)
    graph.replay()
    assert agree(step.state(*results), later.state(*layer(later.qkv, later.pool, *later.rest)))


@pytest.mark.gpu
def test_no_batch_size_compiles_again_or_waits_for_the_gpu(device, monkeypatch):
    triton, compiles = pytest.importorskip("triton"), []
    steps = [Step(device, tokens) for tokens in (1, 16, 17, *range(2, 65))]
    for step in steps[:3]:
        layer(step.qkv, step.pool, *step.rest)
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **event: compiles.append(event["repr"]))
    torch.cuda.set_sync_debug_mode("error")
    try:
        for step in steps[3:]:
            layer(step.qkv, step.pool, *step.rest)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not compiles


def interleaved(step, index):
    """K and V take turns page by page."""
    return *step.qkv.split(WIDTHS, dim=1), *step.pool[index].view(PAGES, 2, PAGE, 2, SIZE).unbind(1)


@pytest.mark.parametrize("op", [store, fused])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_interleaved_graph_inputs_are_written_outside_the_graph(device, written, op, mode):
    with mode():
        check_layers(device, op, interleaved, "inductor", written, fullgraph=False)


@pytest.mark.parametrize(("op", "name"), [(store, "store_kv_cache: v_dst"), (fused, "apply_rope: v_buffer")])
def test_a_whole_graph_refuses_interleaved_inputs(device, op, name):
    step = Step(device, 5)
    with pytest.raises(Exception, match=f"{name} lies in an allocation .* slice it inside the function"):
        torch.compile(op, fullgraph=True)(*interleaved(step, 1), *step.rest)
    assert agree(step.state(), Step(device, 5).state())


def test_an_interleaved_input_that_is_first_read_after_the_write_is_refused(device):
    def function(q, k, v, k_cache, neighbour, *rest):
        store(q, k, v, k_cache, torch.empty_like(k_cache), *rest)
        return neighbour + 1

    step = Step(device, 5)
    with pytest.raises(Exception, match="store_kv_cache: k_dst lies in an allocation"):
        torch.compile(function, backend="aot_eager")(*interleaved(step, 1), *step.rest)
