"""`mm` and `bmm` as a caller meets them. Each kernel's own arithmetic is held to its definition in numerics."""

import pytest
import torch

import tokenspeed_kernel as tk
from tokenspeed_kernel.ops.gemm.fp8_utils import per_block_quant_fp8
from tokenspeed_kernel.profiling import read_shapes, shape_capture
from tokenspeed_kernel.selection import kernel_objective

FP8, BF16 = torch.float8_e4m3fn, torch.bfloat16
BLOCK = [128, 128]


@pytest.fixture
def randn(device):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape, dtype=BF16: torch.randn(shape, generator=generator).to(device, dtype)


@pytest.fixture
def scales(randn):
    return lambda *shape: randn(*shape, dtype=torch.float32).abs() + 0.5


def assert_close(actual, expected, share=0.006):
    assert actual.shape == expected.shape
    assert (actual.double() - expected).norm() <= share * expected.norm()


def unblock(values, scales, rows):
    full = scales.repeat_interleave(rows, -2).repeat_interleave(128, -1)
    return values.double() * full[..., : values.shape[-2], : values.shape[-1]]


@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32])
@pytest.mark.parametrize("leading", [(), (5,), (2, 3), (70,)])
def test_dense_keeps_leading_axes_and_dtype(randn, leading, dtype):
    A, B, bias = randn(*leading, 40, dtype=dtype), randn(24, 40, dtype=dtype), randn(24, dtype=dtype)
    result = tk.mm(A, B, bias=bias, alpha=0.5)
    assert result.dtype == dtype
    assert_close(result, 0.5 * A.double() @ B.double().T + bias)


def test_a_call_is_recorded_with_all_its_rows(randn, tmp_path):
    with shape_capture(tmp_path / "shapes.json"):
        tk.mm(randn(2, 3, 32), randn(8, 32))
        tk.bmm(randn(2, 3, 32), randn(2, 8, 32))
    recorded = [dict(call.shape_params) for call in read_shapes(tmp_path / "shapes.json")]
    assert recorded == [{"M": 6, "N": 8, "K": 32}, {"B": 2, "M": 3, "N": 8, "K": 32}]


@pytest.mark.parametrize("a_shape", [(), (1,), (1, 1), (6,), (6, 1), (2, 3), (2, 3, 1)])
@pytest.mark.parametrize("b_shape", [(), (32,), (1, 32), (32, 1)])
def test_fp8_is_inferred_from_scales_of_any_usual_shape(randn, scales, a_shape, b_shape):
    A, weight, a, b = randn(2, 3, 32, dtype=FP8), randn(32, 32, dtype=FP8), scales(*a_shape), scales(*b_shape)
    result = tk.mm(A, weight.T, A_scales=a, B_scales=b)
    expected = (A.double().view(6, 32) * a.view(-1, 1)) @ (weight.double() * b.view(-1, 1)).T
    assert result.dtype == BF16
    assert_close(result, expected.view(2, 3, 32))


@pytest.mark.parametrize("N", [32, 48])
def test_b_layout_is_stated_not_guessed(randn, scales, N):
    A, weight, s = randn(4, 32, dtype=FP8), randn(N, 32, dtype=FP8), scales()
    product = A.double() @ weight.double().T
    copied = {"B": weight.T.contiguous(), "b_layout": "KN" if N == 32 else None}
    assert_close(tk.mm(A, **copied, A_scales=s, B_scales=s), product * s * s)
    assert_close(tk.mm(A, weight, A_scales=s, B_scales=s, b_layout="NK"), product * s * s)
    assert_close(tk.mm(A.to(BF16), weight.to(BF16)), product)
    assert_close(tk.mm(A.to(BF16), weight.T.to(BF16), b_layout="KN"), product)


@pytest.mark.parametrize("form", ["dense", "tensor", "token", "block", "mxfp8", "mxfp4", "nvfp4"])
def test_a_square_b_shows_its_layout_or_is_refused(randn, form):
    x, weight = randn(4, 64), randn(32 if "fp4" in form else 64, 64)
    B, options = weight, {"override": "reference"}
    if form in ("tensor", "token"):
        B, options["B_scales"] = tk.quantize_fp8_with_scale(weight, form, **options)
    elif form == "block":
        (B, options["B_scales"]), options["block_size"] = per_block_quant_fp8(weight), BLOCK
    elif form == "nvfp4":
        B, options["B_scales"] = tk.quantize_nvfp4(weight, 0.5, **options)
        options["alpha"] = 0.5
    elif form != "dense":
        B, options["B_scales"] = getattr(tk, f"quantize_{form}")(weight, **options)
    expected = tk.mm(x, B, b_layout="NK", **options)
    assert (expected - x @ weight.T).norm() < 0.15 * expected.norm()
    if form == "nvfp4":
        options["B_scales"] = options["B_scales"].T
    right = B.T if form in ("tensor", "token", "nvfp4") else B
    assert torch.equal(tk.mm(x, right, **options), expected)
    with pytest.raises(ValueError, match=r"is square.*pass b_layout='NK'"):  # although the right call has left a plan
        tk.mm(x, right.T, **options)


@pytest.mark.parametrize(("N", "K"), [(256, 384), (130, 200)])
@pytest.mark.parametrize("M", [3, 80])
def test_block_fp8_quantizes_a_as_the_quantizer_does(randn, M, N, K):
    x, (B, b) = randn(1, M, K), per_block_quant_fp8(randn(N, K))
    A, a = tk.quantize_fp8_with_scale(x, "token_group", 128)
    online = tk.mm(x, B, B_scales=b, block_size=BLOCK)
    assert_close(online, unblock(A, a, 1) @ unblock(B, b, 128).T)
    assert torch.equal(online, tk.mm(A, B, A_scales=a, B_scales=b, block_size=BLOCK, quant="mxfp8"))
    assert torch.equal(online, tk.mm(A, B, A_scales=a[None], B_scales=b, block_size=BLOCK))
    assert_close(tk.mm(x, B.T, B_scales=b.T, block_size=BLOCK, b_layout="KN"), online.double())


@pytest.mark.parametrize("granularity", ["tensor", "token"])
def test_an_unquantized_a_gets_a_scale_per_token(randn, granularity):
    x, (B, b) = randn(5, 64, dtype=torch.float16), tk.quantize_fp8_with_scale(randn(48, 64), granularity)
    A, a = tk.quantize_fp8_with_scale(x, "token")
    result = tk.mm(x, B.T, B_scales=b)
    assert result.dtype == torch.float16
    assert_close(result, (A.double() * a) @ (B.double() * b).T)


def test_bmm_in_every_format(randn, scales):
    x, w, bias = randn(3, 5, 160), randn(3, 130, 160), randn(3, 130)
    exact = x.double() @ w.double().mT
    assert_close(tk.bmm(x, w, bias=bias), exact + bias[:, None])
    assert_close(tk.bmm(x, w, bias=bias[0]), exact + bias[0])
    A, B = x.to(FP8), w.to(FP8)
    for a, b in (scales(), scales(1)), (scales(3, 5, 1), scales(3, 130, 1)), (scales(3, 1, 1), scales(3, 1, 1)):
        assert_close(tk.bmm(A, B, A_scales=a, B_scales=b), (A.double() * a) @ (B.double() * b).mT)
    B, b = per_block_quant_fp8(w)
    A, a = tk.quantize_fp8_with_scale(x, "token_group", 128)
    expected = unblock(A, a.view(3, 5, 2), 1) @ unblock(B, b, 128).mT
    assert_close(tk.bmm(x, B, B_scales=b, block_size=BLOCK), expected)
    assert_close(tk.bmm(A, B, A_scales=a, B_scales=b, block_size=BLOCK), expected)


@pytest.mark.parametrize("M", [4, 80])
@pytest.mark.parametrize(
    "carve",
    [
        lambda buffer, M: buffer[0, :M, 8:32],
        lambda buffer, M: buffer[0, :24, :M].T,
        lambda buffer, M: buffer[:, : M // 2, 3:27],
        lambda buffer, M: buffer.view(-1)[: M * 24].view(2, M // 2, 24),
    ],
    ids=["columns", "transposed", "3-d slice", "3-d contiguous"],
)
def test_out_is_filled_and_its_neighbours_are_not(randn, carve, M):
    buffer = randn(2, 80, 80, dtype=torch.float32).fill_(7)
    out = carve(buffer, M)
    A, B = randn(*out.shape[:-1], 32), randn(24, 32)
    assert tk.mm(A, B, out=out) is out
    assert_close(out, A.double() @ B.double().T, 1e-5)
    out.fill_(7)
    assert (buffer == 7).all()


def test_out_may_be_an_input(randn):
    A, B = randn(70, 192), randn(192, 192)
    expected = A.double() @ B.double().T
    assert_close(tk.mm(A, B, out=A), expected)


def test_empty_problems(randn, scales):
    assert tk.mm(randn(0, 32), randn(8, 32)).shape == (0, 8)
    assert tk.mm(randn(2, 0, 32), randn(8, 32)).shape == (2, 0, 8)
    assert tk.mm(randn(4, 32), randn(0, 32)).shape == (4, 0)
    assert tk.bmm(randn(0, 4, 32), randn(0, 8, 32)).shape == (0, 4, 8)
    assert tk.mm(randn(0, 128), randn(8, 128, dtype=FP8), B_scales=scales(1, 1), block_size=BLOCK).shape == (0, 8)
    bias, out = randn(8), randn(4, 8)
    assert torch.equal(tk.mm(randn(4, 0), randn(8, 0), bias=bias, out=out), bias.expand(4, 8))


@pytest.mark.parametrize("M", [4, 80])
def test_parameters_and_autocast_change_nothing(randn, device, M):
    A, layer = randn(M, 32, dtype=torch.float32), torch.nn.Linear(32, 16, device=device)
    with torch.autocast(device.type, BF16):
        result = tk.mm(A, layer.weight, bias=layer.bias)
    assert result.dtype == torch.float32
    assert_close(result, A.double() @ layer.weight.double().T + layer.bias, 1e-5)


@pytest.mark.parametrize("form", ["dense", "channel", "block"])
def test_determinism_objective_gives_a_row_the_same_bits_in_any_batch(randn, device, form):
    N, K, batches = (8192, 1024, (64, 300, 2048)) if device.type == "cuda" else (64, 384, (64,))
    x, w, options = randn(batches[-1], K), randn(N, K), {"out_dtype": torch.float32}
    if form == "channel":
        w, options["B_scales"] = tk.quantize_fp8_with_scale(w, "token")
        w = w.T
    elif form == "block":
        w, options["B_scales"] = per_block_quant_fp8(w)
        options["block_size"] = BLOCK
    with kernel_objective("determinism"):
        alone = tk.mm(x[37:38], w, **options)
        for M in batches:
            assert torch.equal(tk.mm(x[:M], w, **options)[37:38], alone)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_torch_compile_traces_every_op(randn, backend):
    dense, bias = torch.nn.Parameter(randn(128, 64)), randn(128)
    blocked, b = per_block_quant_fp8(randn(32, 128))

    def layer(x, out):
        hidden = tk.mm(x, dense, bias=bias, alpha=0.25)
        A, a = tk.quantize_fp8_with_scale(hidden, "token_group", 128, column_major_scales=True)
        tk.mm(A, blocked, A_scales=a, B_scales=b, block_size=BLOCK, out=out)
        return tk.quantize_fp8(tk.bmm(hidden[None], hidden[None]), 2.0).float(), a

    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    for tokens in 1, 17, 18:
        x, outs = randn(tokens, 64), (randn(tokens, 32), randn(tokens, 32))
        for traced, eager in zip(compiled(x, outs[0]), layer(x, outs[1]), strict=True):
            assert torch.equal(traced, eager)
        assert torch.equal(*outs)


@pytest.mark.gpu
def test_a_graph_survives_other_calls_between_replays(randn):
    x, (B, b) = randn(1, 4096), per_block_quant_fp8(randn(1024, 4096))
    options = {"B_scales": b, "block_size": BLOCK, "override": "triton", "enable_pdl": True}
    tk.mm(x, B, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = tk.mm(x, B, **options)
    tk.mm(randn(256, 4096), B, **options)
    canaries = [torch.full((size,), 7.0, device=x.device) for size in (32, 1024, 8192, 1 << 20) for _ in range(8)]
    x.copy_(randn(1, 4096))
    graph.replay()
    assert torch.equal(result, tk.mm(x, B, **options))
    assert all((canary == 7).all() for canary in canaries)


@pytest.mark.gpu
@pytest.mark.parametrize("M", [7, 100])
def test_a_shape_first_seen_during_capture(randn, M):
    def layer(x, B, b):
        return tk.mm(x, B, B_scales=b, block_size=BLOCK)

    layer(randn(M, 256), *per_block_quant_fp8(randn(256, 256)))
    operands, graph = (randn(M, 1664), *per_block_quant_fp8(randn(1168, 1664))), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = layer(*operands)
    graph.replay()
    assert torch.equal(result, layer(*operands))


@pytest.mark.gpu
@pytest.mark.parametrize("enable_pdl", [False, True])
def test_a_chain_of_overlapping_launches_sees_each_result(randn, enable_pdl):
    x, (B, b) = randn(4, 2048), per_block_quant_fp8(randn(2048, 2048) / 45)

    def chain(between):
        y = x
        for _ in range(12):
            y = tk.mm(y, B, B_scales=b, block_size=BLOCK, override="triton", enable_pdl=enable_pdl)
            between()
        return y

    expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = chain(lambda: None)
    for _ in range(50):
        graph.replay()
        assert torch.equal(result, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_device_than_the_current_one(randn):
    A, B = randn(4, 64).to("cuda:1"), randn(32, 64).to("cuda:1")
    with torch.cuda.device(0):
        assert_close(tk.mm(A, B, override="triton"), A.double() @ B.double().T)
        assert torch.cuda.current_device() == 0
