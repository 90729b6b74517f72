"""Encoders' windows, dense caches, draft trees and the other kinds of call that a kernel has to declare."""

import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import tokenspeed_kernel as tk

HQ, HKV, D = 4, 2, 32
SOLUTIONS = ["reference", "triton"]


def normal(device, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, torch.bfloat16)


def sdpa(q, k, v, mask):
    """PyTorch's answer for one request: q is [tokens, Hq, D], and k and v are [Hkv, keys, D]."""
    out = scaled_dot_product_attention(q.double().transpose(0, 1), k.double(), v.double(), mask, enable_gqa=True)
    return out.transpose(0, 1)


def assert_close(out, expected):
    torch.testing.assert_close(out.double(), expected, atol=2e-2, rtol=2e-2)


def tree_of(parents):
    mask = torch.eye(len(parents), dtype=torch.bool)
    for node, parent in enumerate(parents[1:], 1):
        mask[node] |= mask[parent]
    return mask


@pytest.mark.parametrize("op", ["prefill", "extend", "decode"])
def test_a_window_on_both_sides(device, op):
    q, k = torch.zeros(2, 64, 1, D, dtype=torch.float16, device=device)
    v = torch.arange(64, device=device).half()[:, None, None].repeat(1, 1, D)
    offsets, options = torch.tensor([0, 64], device=device), {"is_causal": False, "window_left": 8, "window_right": 8}
    cache = k[None], v[None], None, offsets[1:]
    if op == "prefill":
        out = tk.mha_prefill(q, k, v, offsets, [0, 64], 64, **options)
    elif op == "extend":
        out = tk.mha_extend_with_kvcache(q, offsets, None, *cache, 64, 64, **options)
    else:
        out = tk.mha_decode_with_kvcache(q, *cache, 64, 64, **options)
    assert out[[0, 20, 63], 0, 0].tolist() == [4.0, 20.0, 59.0]


@pytest.mark.parametrize("solution", SOLUTIONS)
@pytest.mark.parametrize("has_table", [False, True])
def test_a_dense_cache_with_left_padding_and_narrower_values(device, solution, has_table):
    q, k, v = normal(device, 4, HQ, 48), normal(device, 2, HKV, 41, 48), normal(device, 2, HKV, 41, D)
    pages, firsts, ends = [1, 0] if has_table else [0, 1], [33, 0], [41, 6]
    expected = []
    for request, (page, first, end) in enumerate(zip(pages, firsts, ends, strict=True)):
        mask = torch.ones(2, end - first, dtype=torch.bool, device=device).tril(end - first - 2)
        expected.append(sdpa(q[2 * request :][:2], k[page, :, first:end], v[page, :, first:end], mask))
        for cache in k, v:
            cache[page, :, :first] = cache[page, :, end:] = math.nan
    table = torch.tensor(pages, device=device)[:, None] if has_table else None
    lengths, leftpad = torch.tensor(ends, dtype=torch.int32, device=device), torch.tensor(firsts, device=device)
    caches = k.transpose(1, 2), v.transpose(1, 2)
    out = tk.mha_decode_with_kvcache(q, *caches, table, lengths, 41, 2, cache_leftpad=leftpad, solution=solution)
    assert_close(out, torch.cat(expected))


@pytest.mark.parametrize("kernel", ["torch_mha_decode", "triton_mha_decode", "triton_mha_decode_balanced"])
@pytest.mark.parametrize("window_left", [3, 12])
def test_each_node_of_a_tree_gets_the_answer_of_its_own_branch(device, kernel, window_left):
    nodes, cached = 35, 9
    tree = tree_of([max(node - 1 - node * node % 5, 0) for node in range(nodes)]).to(device)
    q, (k, v) = normal(device, nodes, 1, D), normal(device, 2, 1, cached + nodes, D)
    expected = []
    for node in range(nodes):
        branch = [*range(cached), *(cached + tree[node].nonzero()[:, 0]).tolist()][-window_left - 1 :]
        expected.append(sdpa(q[node, None], k[:, branch], v[:, branch], None))
    call = q, k[None].transpose(1, 2), v[None].transpose(1, 2), None, torch.tensor([cached + nodes], device=device)
    out = tk.mha_decode_with_kvcache(*call, 99, nodes, window_left, tree_mask=tree[None], override=kernel)
    assert_close(out, torch.cat(expected))


@pytest.mark.parametrize("solution", SOLUTIONS)
def test_a_lower_triangle_is_no_mask(device, solution):
    k, v = normal(device, 2, 1, 37, HKV, D)
    call = normal(device, 3, HQ, D), k, v, None, torch.tensor([37], device=device), 37, 3, 20
    chain = torch.ones(3, 3, dtype=torch.bool, device=device).triu().T[None]
    masked = tk.mha_decode_with_kvcache(*call, tree_mask=chain, solution=solution)
    torch.testing.assert_close(masked, tk.mha_decode_with_kvcache(*call, solution=solution))


@pytest.mark.parametrize("solution", SOLUTIONS)
@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.float8_e4m3fn], ids=str)
def test_decode_reads_back_a_store_with_a_scale_for_each_head(device, solution, dtype):
    k_scale, v_scale = torch.tensor([[0.01, 0.5], [3.0, 0.02]], device=device).T  # strided
    q, (k, v) = normal(device, 2, HQ, D), normal(device, 2, 10, HKV, D)
    caches = torch.zeros(2, 2, 5, HKV, D, dtype=dtype, device=device)
    slots, lengths = torch.arange(10, device=device), torch.tensor([5, 5], device=device)
    tk.store_kv_cache(k, v, *caches, slots, k_scale=k_scale, v_scale=v_scale, solution=solution)
    stored = []
    for cache, x, scale in zip(caches, (k, v), (k_scale[:, None], v_scale[:, None]), strict=True):
        assert torch.equal(cache.float().flatten(0, 1), (x.float() / scale).to(dtype).float())
        stored.append((cache.float() * scale).transpose(1, 2))

    q_scale = torch.tensor([[1.0, 0.5], [0.25, 2.0]], device=device)
    scales = {"q_scale": q_scale.half(), "k_scale": k_scale, "v_scale": v_scale.expand(2, HKV)}
    out = tk.mha_decode_with_kvcache(q, *caches, None, lengths, 5, 1, **scales, solution=solution)
    scaled = q * q_scale.repeat_interleave(HQ // HKV, dim=1)[..., None]
    assert_close(out, torch.cat([sdpa(scaled[b, None], stored[0][b], stored[1][b], None) for b in range(2)]))


def test_a_dense_cache_may_start_empty(device):
    cache, lengths = normal(device, 1, HKV, 0, D).transpose(1, 2), torch.tensor([0], device=device)
    assert not tk.mha_decode_with_kvcache(normal(device, 1, HQ, D), cache, cache, None, lengths, 0, 1).any()


def test_one_compiled_graph_serves_a_growing_cache(device):
    def step(q, k, v, lengths, leftpad, tree, scale):
        call = q, k.transpose(1, 2), v.transpose(1, 2), None, lengths, k.shape[2], 3
        options = {"cache_leftpad": leftpad, "k_scale": scale, "solution": "reference"}
        return (
            tk.mha_decode_with_kvcache(*call, tree_mask=tree, **options),
            tk.mha_decode_with_kvcache(*call, is_causal=False, window_right=1, **options),
        )

    graphs, tree = [], tree_of([-1, 0, 0]).to(device)[None]
    compiled = torch.compile(step, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for length in 6, 7, 19:
        k, v = normal(device, 1, HKV, length, D), normal(device, 1, HKV, length, D // 2)
        for cache in k, v:
            torch._dynamo.mark_dynamic(cache, 2)
        lengths, leftpad = (torch.tensor([n], device=device) for n in (length, 2))
        call = normal(device, 3, HQ, D), k, v, lengths, leftpad, tree, normal(device, HKV)
        torch.testing.assert_close(compiled(*call), step(*call), atol=0, rtol=0)
    assert len(graphs) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [128, 512])
def test_a_captured_call_follows_its_tree_padding_and_scales(device, head_dim):
    q, caches = normal(device, 6, HQ, head_dim), normal(device, 2, 2, HKV, 300, head_dim).transpose(2, 3)
    lengths, leftpad = torch.tensor([[3, 3], [0, 0]], device=device)
    tree, scale = tree_of([-1, 0, 1]).to(device).repeat(2, 1, 1), torch.ones(2, HKV, device=device)

    def step(**options):
        options |= {"cache_leftpad": leftpad, "tree_mask": tree, "v_scale": scale}
        return tk.mha_decode_with_kvcache(q, *caches, None, lengths, 300, 3, **options)

    for _ in range(10):  # From the eighth call on, the launches are replayed.
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = step()
    for tensor, values in (lengths, [300, 70]), (leftpad, [130, 65]), (scale, [[1, 0.5], [0.25, 0.75]]):
        tensor.copy_(torch.tensor(values))
    tree[1] = tree_of([-1, 0, 0])
    graph.replay()
    for result in out, step():
        assert_close(result, step(solution="reference").double())
