"""The attention ops' results, against plain torch. Few geometries are used, because each is a compile on a GPU."""

import math
from itertools import accumulate, pairwise

import pytest
import torch

import tokenspeed_kernel as tk
from tokenspeed_kernel.platform import Platform, builtin_platform
from tokenspeed_kernel.selection import kernel_objective

HQ, HKV, D, ROPE, PAGE = 4, 2, 32, 16, 4
FP8 = torch.float8_e4m3fn
OPS = ["prefill", "extend", "decode", "mla_prefill", "mla_decode"]
PAGED = ["extend", "decode", "mla_decode"]


class Batch:
    """Requests for one op, with the call that an engine would make and the answer of plain torch."""

    def __init__(self, op, device, q_lens=None, kv_lens=(37, 5), dtype=torch.bfloat16, kv_dtype=None):
        self.op, self.device, self.kv_lens = op, device, list(kv_lens)
        self.q_lens = list(kv_lens if op == "prefill" else q_lens or [2] * len(kv_lens))
        generator = torch.Generator().manual_seed(0)
        width, kv_heads = D + ROPE * op.startswith("mla"), 1 if op == "mla_decode" else HKV
        self.q = torch.randn(sum(self.q_lens), HQ, width, generator=generator).to(device, dtype)
        self.k = torch.randn(sum(kv_lens), kv_heads, width, generator=generator).to(device, kv_dtype or dtype)
        self.v = torch.randn(sum(kv_lens), kv_heads, D, generator=generator).to(device, kv_dtype or dtype)
        if op == "mla_decode":
            self.v = self.k[..., :D]

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def pages(self):
        """A table and caches. Pages are handed out backwards, unused ids are wild, and unwritten slots are NaN."""
        counts = [math.ceil(n / PAGE) for n in self.kv_lens]
        ids = [[sum(counts) - n for n in range(*span)] for span in pairwise(offsets(counts))]
        slots = [row[i // PAGE] * PAGE + i % PAGE for row, n in zip(ids, self.kv_lens, strict=True) for i in range(n)]
        caches = []
        for rows in self.k, self.v:
            cache = torch.full(((sum(counts) + 1) * PAGE, *rows.shape[1:]), math.nan, device=self.device)
            cache[self.ints(slots)] = rows.float()
            caches.append(cache.to(rows.dtype).unflatten(0, (-1, PAGE)))
        return self.ints([row + [10**9] * (max(counts) + 1 - len(row)) for row in ids]), *caches

    def call(self, hint=None):
        """The function, and its positional arguments."""
        q, k, v, lengths = self.q, self.k, self.v, self.ints(self.kv_lens)
        cu_q, cu_kv = self.ints(offsets(self.q_lens)), self.ints(offsets(self.kv_lens))
        max_q, max_k = hint or max(self.q_lens), hint or max(self.kv_lens)
        if self.op == "prefill":
            return tk.mha_prefill, [q, k, v, cu_q, offsets(self.q_lens), max_q]
        if self.op == "mla_prefill":
            return tk.mla_prefill, [q, k, v, cu_q, cu_kv, max_q, max_k]
        table, k, v = self.pages()
        if self.op == "extend":
            return tk.mha_extend_with_kvcache, [q, cu_q, cu_kv, k, v, table, lengths, max_q, max_k]
        if self.op == "decode":
            return tk.mha_decode_with_kvcache, [q, k, v, table, lengths, max_k, self.q_lens[0]]
        return tk.mla_decode_with_kvcache, [q.unflatten(0, (len(lengths), -1)), k, table, lengths, max_k, 8, D, ROPE]

    def defaults(self):
        return {"extend": {"is_causal": True}}.get(self.op, {"softmax_scale": 0.125} if "mla" in self.op else {})

    def run(self, hint=None, prepare=lambda x: x, **options):
        function, args = self.call(hint)
        args = [prepare(x) if isinstance(x, torch.Tensor) else x for x in args]
        out, lse = function(*args, **self.defaults() | options, return_lse=True)
        assert out.shape == (*args[0].shape[:-1], D) and lse.shape == args[0].shape[:-1]
        return out.flatten(0, -3), lse.flatten(0, -2)

    def expected(self, is_causal=True, window_left=-1, logit_cap=0.0, sinks=None, softmax_scale=D**-0.5, **scales):
        if self.op == "mla_decode":
            scales["v_scale"] = scales.get("k_scale", 1)
        q, k, v = (getattr(self, name).cpu().double() * float(scales.get(f"{name}_scale", 1)) for name in "qkv")
        k, v = (x.repeat_interleave(HQ // x.shape[1], dim=1) for x in (k, v))
        sinks = torch.full((HQ,), -math.inf) if sinks is None else sinks.detach().cpu()
        # One matrix for the whole batch, in which a request sees only its own keys.
        visible = torch.zeros(len(q), len(k), dtype=torch.bool)
        for rows, keys in zip(pairwise(offsets(self.q_lens)), pairwise(offsets(self.kv_lens)), strict=True):
            behind = (torch.arange(*rows) - rows[1])[:, None] - (torch.arange(*keys) - keys[1])
            in_window = (behind <= window_left) | (window_left < 0)
            visible[slice(*rows), slice(*keys)] = ((behind >= 0) | (not is_causal)) & in_window
        scores = torch.einsum("qhd,khd->qhk", q, k) * softmax_scale
        if logit_cap:
            scores = logit_cap * (scores / logit_cap).tanh()
        scores = scores.masked_fill(~visible[:, None], -math.inf)
        lse = torch.logaddexp(scores.logsumexp(-1), sinks.double())
        return torch.einsum("qhk,khd->qhd", (scores - lse[..., None]).exp().nan_to_num(0.0), v), lse

    def check(self, **options):
        result = self.run(**options)
        assert result[0].dtype == (torch.bfloat16 if self.q.dtype == FP8 else self.q.dtype)
        assert result[1].dtype == torch.float32
        assert_same_state(result, self.expected(**self.defaults() | options))
        return result


def offsets(lengths):
    return [0, *accumulate(lengths)]


def assert_same_state(actual, expected):
    for got, wanted, tolerance in zip(actual, expected, (2e-2, 5e-3)[: len(expected)], strict=True):
        torch.testing.assert_close(got.cpu().double(), wanted.cpu().double(), atol=tolerance, rtol=tolerance)


def strided(x):
    """The same values as every second element of a wider tensor."""
    return torch.stack([x, x], dim=-1)[..., 1]


@pytest.fixture
def any_kernel(device):
    """For tests of the op rather than its kernels: without a GPU, the references replace the slow interpreter."""
    if device.type == "cpu":
        Platform.override(builtin_platform("cpu"))
    yield
    Platform.reset()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("op", OPS)
def test_each_op_matches_plain_torch(device, op, dtype):
    Batch(op, device, dtype=dtype).check()


@pytest.mark.parametrize("op", OPS)
def test_every_option_at_once(device, op):
    sinks = torch.nn.Parameter(strided(torch.tensor([0.5, -math.inf, 3.0, -1.0], device=device).bfloat16()))
    scales = {"q_scale": 2, "k_scale": torch.tensor(0.75, device=device, dtype=torch.float16)}
    if op != "mla_decode":
        scales["v_scale"] = 0.5
    out, lse = Batch(op, device).check(window_left=6, logit_cap=2.0, sinks=sinks, softmax_scale=-0.2, **scales)
    assert not out.requires_grad and not lse.requires_grad


@pytest.mark.parametrize("op", ["extend", "mla_prefill"])
def test_without_causality_a_window_limits_only_the_left(device, op):
    Batch(op, device, q_lens=[6, 3]).check(is_causal=False, window_left=2)


@pytest.mark.parametrize("solution", [None, "triton", "reference"])
@pytest.mark.parametrize("page", [4, 64])
def test_keys_outside_the_cache_are_not_seen(device, solution, page):
    """With q = 0 a result is the mean of the values seen. Each page holds its place in the pool."""
    pool = torch.arange(6.0, device=device).half().view(6, 1, 1, 1).repeat(1, page, 1, 64)
    cache, q = pool[1:5], pool.new_zeros(4, 2, 64)
    table = torch.tensor([[1, -1, 2], [4, 0, 4], [-1, 4, -2], [0, 1, 2]], dtype=torch.int32, device=device)
    lengths = torch.tensor([3 * page, 3 * page, 3 * page, 2**31 - 1], dtype=torch.int32, device=device)
    out = tk.mha_decode_with_kvcache(q, cache, cache, table, lengths, 3 * page, 1, solution=solution)
    assert out[:, 0, 0].tolist() == [2.5, 1.0, 0.0, 2.0]

    lengths[:] = 4 * page  # The window's first half is the table's last page, and its second half lies past the table.
    out = tk.mha_decode_with_kvcache(q, cache, cache, table, lengths, 4 * page, 1, 2 * page - 1, solution=solution)
    assert out[:, 0, 0].tolist() == [3.0, 0.0, 0.0, 3.0]


@pytest.mark.parametrize("solution", [None, "triton", "reference"])
@pytest.mark.parametrize(
    ("bounds", "means"),
    [([0, 2, 4, 0, 0], [1, 1.5, 3, 3.5]), ([1, 1, 3, 2, 3], [0, 2, 2.5, 0]), ([-9, 1, 9, 9, 2], [1, 2, 2.5, 3])],
)
def test_an_offset_counts_as_the_highest_so_far_within_the_tensor(device, solution, bounds, means):
    v = torch.arange(-3.0, 9.0, device=device).half().view(12, 1, 1).repeat(1, 1, 64)[4:8]
    bounds = torch.tensor(bounds, dtype=torch.int32, device=device)
    out = tk.mha_prefill(torch.zeros_like(v), v, v, bounds, [0, 1, 2, 3, 4], 4, solution=solution)
    assert out[:, 0, 0].tolist() == means


def test_extend_must_be_told_of_causality_and_needs_no_kv_offsets(device, any_kernel):
    batch = Batch("extend", device, q_lens=[6, 3])
    function, args = batch.call()
    args[2] = None
    with pytest.raises(TypeError, match="pass is_causal=True"):
        function(*args)
    for is_causal in True, False:
        assert_same_state(function(*args, is_causal, return_lse=True), batch.expected(is_causal=is_causal))


@pytest.mark.parametrize(("op", "dtype"), [("decode", FP8), ("decode", torch.bfloat16), ("mla_prefill", FP8)])
def test_fp8(device, op, dtype):
    Batch(op, device, dtype=dtype, kv_dtype=FP8).check(k_scale=0.5, v_scale=torch.tensor([1.5], device=device))


@pytest.mark.parametrize("op", ["extend", "decode", "mla_prefill", "mla_decode"])
def test_queries_without_a_visible_key_give_zeros(device, op):
    out, lse = Batch(op, device, kv_lens=[5, 1, 0]).check()
    assert not out[[2, 4, 5]].any() and lse[[2, 4, 5]].isneginf().all()


@pytest.mark.parametrize("op", ["prefill", "extend", "mla_prefill"])
def test_rows_after_the_last_request_are_padding(device, op):
    batch = Batch(op, device, q_lens=[3, 0, 2], kv_lens=[5, 0, 4])
    batch.q = torch.cat([batch.q, batch.q[:3]])
    if op == "prefill":
        batch.k, batch.v = (torch.cat([x, x[:3]]) for x in (batch.k, batch.v))
    assert not batch.check()[0][-3:].any()


@pytest.mark.parametrize("op", OPS)
def test_results_do_not_depend_on_the_stated_maxima(device, any_kernel, op):
    batch = Batch(op, device, kv_lens=[9, 5])
    for hint in 1, 131072:
        assert_same_state(batch.run(hint), batch.expected(**batch.defaults()))


@pytest.mark.parametrize("op", ["prefill", "extend", "mla_decode"])
def test_every_tensor_may_be_strided(device, op):
    batch = Batch(op, device, kv_lens=[9, 5])
    assert_same_state(batch.run(prepare=strided), batch.expected(**batch.defaults()))


@pytest.mark.parametrize("op", OPS)
def test_under_the_determinism_objective_a_request_ignores_its_batch(device, any_kernel, op):
    together, alone = Batch(op, device), Batch(op, device, kv_lens=[37])
    alone.q, alone.k, alone.v = together.q[: len(alone.q)], together.k[:37], together.v[:37]
    with kernel_objective("determinism"):
        assert torch.equal(alone.run()[0], together.run()[0][: len(alone.q)])


@pytest.mark.parametrize("op", ["prefill", "extend", "decode"])
@pytest.mark.parametrize(("window_left", "mean"), [(127, 135.5), (0, 199)])
def test_a_window_holds_one_key_more_than_window_left(device, op, window_left, mean):
    batch = Batch(op, device, kv_lens=[200], dtype=torch.float16)
    batch.v[:] = torch.arange(200, device=device)[:, None, None]
    batch.q, batch.k, batch.v = batch.q[:, :1].zero_(), batch.k[:, :1], batch.v[:, :1]
    assert (batch.run(window_left=window_left)[0][-1] == mean).all()


def test_a_window_may_be_wider_than_32_bits(device):
    Batch("decode", device).check(window_left=2**40)


@pytest.mark.parametrize("op", OPS)
def test_the_lse_is_a_natural_log(device, op):
    batch = Batch(op, device, kv_lens=[8])
    batch.q.zero_()
    assert batch.run()[1][-1].tolist() == pytest.approx([math.log(8)] * HQ, abs=1e-5)


def test_the_latent_cache_may_omit_its_head_axis(device, any_kernel):
    batch = Batch("mla_decode", device)
    function, args = batch.call()
    whole = function(*args, 0.125)
    args[1] = args[1].squeeze(2)
    assert torch.equal(function(*args, 0.125), whole)


@pytest.mark.parametrize("op", ["mla_prefill", "mla_decode"])
@pytest.mark.parametrize("place", ["own", "strided", "over q"])
def test_out_is_filled_and_returned(device, any_kernel, op, place):
    batch = Batch(op, device, kv_lens=[9, 5])
    expected, (function, args) = batch.run(), batch.call()
    out = args[0][..., :D].clone()
    out = {"own": out, "strided": strided(out), "over q": args[0].flatten()[-out.numel() :].view(out.shape)}[place]
    result = function(*args, 0.125, out=out, return_lse=True)
    assert result[0] is out
    assert_same_state((out.flatten(0, -3), result[1].flatten(0, -2)), expected)


@pytest.mark.parametrize("op", OPS)
def test_an_empty_batch_and_no_heads_give_empty_results(device, op):
    batch = Batch(op, device)
    function, args = batch.call()
    no_heads = [args[0][..., :0, :], *args[1:]]
    for i, x in enumerate(args):
        if isinstance(x, list) or (isinstance(x, torch.Tensor) and x.shape == (3,)):  # offsets
            args[i] = x[:1]
        elif isinstance(x, torch.Tensor):
            args[i] = x[:0]
    for call in args, no_heads:
        out, lse = function(*call, **batch.defaults(), return_lse=True)
        assert (out.shape, out.dtype, out.device) == ((*call[0].shape[:-1], D), torch.bfloat16, device)
        assert (lse.shape, lse.dtype) == (call[0].shape[:-1], torch.float32)


@pytest.mark.parametrize("op", [*PAGED, "mla_prefill"])
def test_with_no_keys_at_all_the_lse_is_the_sink(device, op):
    batch, sinks = Batch(op, device, kv_lens=[0, 0], dtype=FP8), torch.tensor([1, 2, -math.inf, 4], device=device)
    trims = [lambda x: x[:0] if x.dtype == FP8 and x.shape[:2] == (1, PAGE) else x]  # no pages
    trims.append(lambda x: x[:, :0] if x.ndim == 2 else x)  # a table without columns
    for trim in trims:
        out, lse = batch.run(prepare=trim, sinks=sinks)
        assert out.dtype == torch.bfloat16 and not out.any() and torch.equal(lse, sinks.expand(4, HQ))
        assert batch.run(prepare=trim)[1].isneginf().all()


def test_a_split_then_a_merge_equals_one_pass(device):
    """As an engine does it: the new tokens causally and with the sinks, then the cached prefix."""
    whole, sinks = Batch("mla_prefill", device, [6], [37]), torch.linspace(-1, 2, HQ, device=device)
    new, prefix = Batch("mla_prefill", device, [6], [6]), Batch("mla_prefill", device, [6], [31])
    new.q, new.k, new.v = whole.q, whole.k[31:], whole.v[31:]
    prefix.q, prefix.k, prefix.v = whole.q, whole.k[:31], whole.v[:31]
    merged = tk.attn_merge_state(*new.run(sinks=sinks), *prefix.run(is_causal=False))
    assert_same_state(merged, whole.expected(sinks=sinks, softmax_scale=0.125))


@pytest.fixture
def states(device):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device) for shape in [(5, HQ, D), (5, HQ)] * 2]


def merged(out_a, lse_a, out_b, lse_b):
    share = (lse_a - lse_b).sigmoid()[..., None]
    return out_a * share + out_b * (1 - share), torch.logaddexp(lse_a, lse_b)


def test_a_merge_keeps_the_base_of_its_lses(states):
    out_a, lse_a, out_b, lse_b = states
    out, lse = tk.attn_merge_state(out_a, lse_a / math.log(2), out_b, lse_b / math.log(2), lse_scale_log2=1)
    torch.testing.assert_close((out, lse * math.log(2)), merged(*states), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("layout", ["contiguous", "strided", "overlapping"])
def test_a_merge_in_place(states, layout):
    if layout == "strided":
        states = [strided(x) for x in states]
    if layout == "overlapping":
        states = [states[0][1:], states[1][1:], states[0][:-1], states[1][:-1]]
    expected = merged(*states)
    out, lse = tk.attn_merge_state(*states, inplace=True, enable_pdl=True)
    assert out is states[0] and lse is states[1]
    torch.testing.assert_close((out, lse), expected, atol=1e-4, rtol=1e-4)


def test_an_empty_state_has_no_weight(states):
    out_a, lse_a, out_b, lse_b = states
    out_a[:2], lse_a[:2], lse_b[0] = math.nan, -math.inf, -math.inf
    out, lse = tk.attn_merge_state(*states)
    assert not out[0].any() and lse[0].isneginf().all()
    torch.testing.assert_close((out[1], lse[1]), (out_b[1], lse_b[1]))


def test_a_merge_of_no_tokens(states):
    states = [x[:0] for x in states]
    assert [x.shape for x in tk.attn_merge_state(*states)] == [(0, HQ, D), (0, HQ)]
    assert tk.attn_merge_state(*states, inplace=True)[0] is states[0]


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_torch_compile_traces_every_op(device, any_kernel, backend):
    sinks, k_scale = torch.nn.Parameter(torch.ones(HQ, device=device)), torch.tensor(0.75, device=device)
    options = {"sinks": sinks, "k_scale": k_scale, "q_scale": 2, "window_left": 6, "logit_cap": 2.0}

    def layer(prefill, extend, decode, mla_prefill, mla_decode, out):
        a = tk.mha_extend_with_kvcache(*extend, True, return_lse=True)
        b = tk.mha_decode_with_kvcache(*decode, return_lse=True, v_scale=0.5, **options)
        both = tk.attn_merge_state(*a, *b)
        tk.attn_merge_state(*a, *both, inplace=True)
        tk.mla_decode_with_kvcache(*mla_decode, 0.125, out=out, return_lse=True)
        c = tk.mha_prefill(*prefill, return_lse=True)
        return *a, *both, *c, tk.mla_prefill(*mla_prefill, 0.125, solution="reference")

    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    for kv_lens in [1], [17]:
        calls = [Batch(op, device, [1], kv_lens).call()[1] for op in OPS]
        outs = torch.zeros(2, 1, 1, HQ, D, device=device, dtype=torch.bfloat16)
        for traced, eager in zip(compiled(*calls, outs[0]), layer(*calls, outs[1]), strict=True):
            assert torch.equal(traced, eager)
        assert outs.any() and torch.equal(*outs)


def test_one_trace_serves_every_batch_if_the_host_offsets_are_a_tensor(device, any_kernel):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    compiled = torch.compile(lambda *args: tk.mha_prefill(*args), fullgraph=True, dynamic=True, backend=backend)
    for kv_lens in [3, 4], [5, 1, 2, 3], [2] * 5:
        batch = Batch("prefill", device, kv_lens=kv_lens)
        q, k, v, cu_seqlens, _, longest = batch.call()[1]
        assert_same_state([compiled(q, k, v, cu_seqlens, cu_seqlens.cpu(), longest)], batch.expected()[:1])
    assert len(graphs) == 1


@pytest.mark.parametrize("op", OPS)
def test_every_number_may_be_symbolic_in_a_trace(device, any_kernel, op):
    batch = Batch(op, device, kv_lens=[9, 5])
    function, args = batch.call()
    numbers = {"softmax_scale": 0.2, "window_left": 6, "logit_cap": 2.0, "q_scale": 2, "k_scale": 0.75}
    options = batch.defaults() | numbers | {"return_lse": True}
    torch.compiler.reset()
    compiled = torch.compile(lambda *a, **k: function(*a, **k), fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_state(compiled(*args, **options), function(*args, **options))
