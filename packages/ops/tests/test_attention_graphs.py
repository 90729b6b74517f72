"""Attention as a serving engine runs it on a GPU: in CUDA graphs, with lengths and batches that keep changing."""

import pytest
import torch

import tokenspeed_kernel as tk
from tokenspeed_kernel.ops.attention import debug_attention
from tokenspeed_kernel.selection import kernel_objective

pytestmark = pytest.mark.gpu

HQ, HKV, D, ROPE, PAGE, PAGES = 4, 2, 32, 16, 4, 512
CONTEXT = 131072
DECODES = ["decode", "mla_decode"]
PAGED = [*DECODES, "extend"]


class Step:
    """One step of an engine, with one new token for each request. Every page of the cache is written."""

    def __init__(self, op, device, lengths, width=1024):
        batch, generator = len(lengths), torch.Generator(device).manual_seed(0)
        size = D + ROPE * (op == "mla_decode")
        self.op = op
        self.q = torch.randn(batch, HQ, size, device=device, generator=generator).bfloat16()
        self.k, self.v = torch.randn(2, PAGES, PAGE, HKV, size, device=device, generator=generator).bfloat16()
        self.table = torch.randint(PAGES, (batch, width), device=device, generator=generator).int()
        self.offsets = torch.arange(batch + 1, dtype=torch.int32, device=device)
        self.lengths = torch.tensor(lengths, dtype=torch.int32, device=device)

    def __call__(self, max_seqlen_k=CONTEXT, **options):
        paged, options = (self.table, self.lengths), {"return_lse": True, "solution": "triton"} | options
        if self.op == "decode":
            return tk.mha_decode_with_kvcache(self.q, self.k, self.v, *paged, max_seqlen_k, 1, **options)
        if self.op == "extend":
            caches, options = (self.k, self.v), {"is_causal": True} | options
            return tk.mha_extend_with_kvcache(self.q, self.offsets, None, *caches, *paged, 1, max_seqlen_k, **options)
        q, cache = self.q[:, None], self.k[:, :, 0]
        return tk.mla_decode_with_kvcache(q, cache, *paged, max_seqlen_k, 8, D, ROPE, 0.125, **options)

    def capture(self, **options):
        self(**options)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = self(**options)
        return graph, result

    def check(self, result):
        torch.testing.assert_close(result, self(solution="reference"), atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize("objective", ["default", "determinism"])
@pytest.mark.parametrize("op", PAGED)
def test_a_captured_step_stays_right_when_the_lengths_change(device, op, objective):
    step = Step(op, device, [1, 1, 1, 1])
    with kernel_objective(objective):
        graph, result = step.capture(solution=None)
    for lengths in [5, 9, 3, 0], [4096, 1, 700, 33], [0, 0, 0, 0], [64, 3000, 3000, 65]:
        step.lengths.copy_(torch.tensor(lengths))
        step.table.copy_(step.table.flip(1))
        graph.replay()
        step.check(result)


@pytest.mark.parametrize("op", PAGED)
def test_a_graph_survives_a_larger_eager_call(device, op):
    step = Step(op, device, [3000])
    graph, result = step.capture()
    Step(op, device, [2000] * 256)()
    canaries = [torch.full((size,), 7.0, device=device) for size in (32, 1024, 8192, 1 << 20) for _ in range(8)]
    step.q.neg_()
    graph.replay()
    step.check(result)
    assert all((canary == 7).all() for canary in canaries)


@pytest.mark.parametrize("objective", ["default", "determinism"])
@pytest.mark.parametrize("op", PAGED)
def test_scratch_does_not_grow_with_the_context_limit(device, op, objective):
    def peak(limit):
        step = Step(op, device, [100, 7, 128], width=limit // PAGE)
        step(limit)
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step(limit)
        return torch.cuda.max_memory_allocated(device) - before

    # Extend splits a narrow table's keys into fewer parts than its fixed most.
    with kernel_objective(objective):
        assert 0 < peak(8 * CONTEXT) <= peak(128 if op in DECODES else CONTEXT // 8)


@pytest.mark.parametrize("op", PAGED)
def test_batches_and_table_widths_cause_few_compiles(device, monkeypatch, op):
    triton, compiles = pytest.importorskip("triton"), []
    monkeypatch.setenv("TOKENSPEED_KERNEL_FIRST_USE_CHECK", "0")  # Its cases have variants of their own.
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **event: compiles.append(event["repr"]))
    for batch in range(1, 65):
        step = Step(op, device, [PAGE] * batch, width=40)
        table = step.table
        for width in range(1, 41):
            step.table = table[:, :width].clone(memory_format=torch.contiguous_format)
            step.lengths.fill_(width * PAGE)
            result = step(width * PAGE)
    step.check(result)
    assert len(compiles) <= 5, compiles  # the kernel, and four blocks of its `combine`


@pytest.mark.parametrize("op", PAGED)
def test_a_step_never_waits_for_the_gpu(device, op):
    step, k_scale = Step(op, device, [5, 900]), torch.ones((), device=device)
    step(k_scale=k_scale)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = step(k_scale=k_scale)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    step.check(result)


def test_the_debug_switch_is_skipped_under_capture(device):
    step, graph = Step("decode", device, [5, 9]), torch.cuda.CUDAGraph()
    step()
    with debug_attention():
        with pytest.raises(ValueError, match="max_seqlen_k is 1"):
            step(1)
        with torch.cuda.graph(graph):
            result = step(1)
    graph.replay()
    step.check(result)
