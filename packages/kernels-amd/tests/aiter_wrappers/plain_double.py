"""aiter's products, norms and activation in PyTorch, with the checks and the unchecked needs of its source."""

import torch

from .checks import assert_dense, assert_rows

HALF = (torch.bfloat16, torch.float16)
E2M1 = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])


def from_mxfp4(codes, scales):
    codes, scales = codes.view(torch.uint8), scales.view(torch.float8_e8m0fnu)
    values = E2M1[torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2).long()]
    return values.double() * scales.float().double().repeat_interleave(32, dim=-1)


def from_blocks(codes, scales, rows):
    """FP8 with a scale for each `rows` x 128 elements."""
    N, K = codes.shape
    assert scales.dtype == torch.float32 and scales.shape == (-(-N // rows), K // 128) and K % 128 == 0
    return codes.float() * scales.repeat_interleave(rows, dim=0)[:N].repeat_interleave(128, dim=1)


def summed_in_parts(a, b, parts, dtype):
    """Split-K by atomics on the result."""
    return sum((x @ y.T).to(dtype) for x, y in zip(a.chunk(parts, 1), b.chunk(parts, 1), strict=True))


def get_GEMM_A16W16_config(aiter, M, N, K, bias, dtype, otype, scaleAB, bpreshuffle):
    assert type(bias) is bool and dtype == otype and dtype in map(str, HALF) and not (scaleAB or bpreshuffle)
    return aiter.tuned or {"libtype": "torch", "solidx": 0}


def get_CKGEMM_config(aiter, M, N, K, tuned_file):
    assert tuned_file == "blocks.csv"
    return aiter.tuned


def gemm_a16w16(aiter, A, B, bias, otype, **scales):
    assert_dense(A, B)
    assert A.dtype == B.dtype == otype and not hasattr(B, "is_shuffled") and not any(scales.values())
    assert bias is None or (bias.dtype == otype and bias.is_contiguous())
    if aiter.tuned and aiter.tuned["libtype"] in ("asm", "flydsl", "opus"):
        return summed_in_parts(A.float(), B.float(), aiter.tuned["splitK"] or 16, otype) + (0 if bias is None else bias)
    return torch.nn.functional.linear(A, B, bias).to(otype)


def gemm_a8w8(aiter, XQ, WQ, x_scale, w_scale, bias, dtype, splitK):
    assert_dense(XQ, WQ, x_scale, w_scale)
    assert XQ.dtype == WQ.dtype == aiter.fp8 and dtype in HALF and XQ.shape[1] % 16 == 0 and splitK == 0
    assert (x_scale.shape, w_scale.shape) == ((len(XQ), 1), (len(WQ), 1))
    assert x_scale.dtype == w_scale.dtype == torch.float32
    assert bias is None or (bias.dtype == dtype and bias.is_contiguous())
    return (XQ.float() @ WQ.float().T * x_scale * w_scale.T + (0 if bias is None else bias)).to(dtype)


def gemm_a8w8_blockscale(aiter, XQ, WQ, x_scale, w_scale, dtype, isBpreshuffled):
    assert not isBpreshuffled
    out, splitK = torch.empty(len(XQ), len(WQ), dtype=dtype), aiter.tuned["splitK"] if aiter.tuned else 0
    return gemm_a8w8_blockscale_ck(aiter, XQ, WQ, x_scale, w_scale, out, splitK, "")


def gemm_a8w8_blockscale_ck(aiter, XQ, WQ, x_scale, w_scale, Out, splitK, kernelName):
    assert_dense(XQ, WQ, x_scale, w_scale, Out)
    assert XQ.dtype == WQ.dtype == aiter.fp8 and Out.dtype in HALF and not kernelName
    return Out.copy_(summed_in_parts(from_blocks(XQ, x_scale, 1), from_blocks(WQ, w_scale, 128), 2**splitK, Out.dtype))


def gemm_afp4wfp4(aiter, x, w, x_scales, w_scales, dtype, **unused):
    assert not aiter.is_gfx942 and dtype in HALF and not any(unused.values())
    assert x.dtype == w.dtype == x_scales.dtype == w_scales.dtype == torch.uint8
    return (from_mxfp4(x, x_scales) @ from_mxfp4(w, w_scales).T).to(dtype)


def rmsnorm(aiter, out, input, weight, epsilon, gemma_norm, residual_in=None, residual_out=None):
    matrices = [tensor for tensor in (out, input, residual_in, residual_out) if tensor is not None]
    assert_rows(weight, *matrices)
    assert all(tensor.ndim == 2 and tensor.dtype == weight.dtype for tensor in matrices)
    assert weight.dtype in HALF and len(weight) <= 8192 and type(epsilon) is float
    total = input.double()
    if residual_in is not None:
        total += residual_in
        residual_out.copy_(aiter.stored(total.float(), out.dtype))
    normed = total * (total.square().mean(1, keepdim=True) + epsilon).rsqrt() * (weight.double() + gemma_norm)
    out.copy_(aiter.stored(normed.float(), out.dtype))


def silu_and_mul(aiter, out, input, limit):
    assert_dense(out, input)
    assert input.dtype == out.dtype and out.shape[1] % 2 == 0 and limit == 0
    gate, up = input.float().chunk(2, dim=1)
    out.copy_(aiter.stored(gate * gate.sigmoid() * up, out.dtype))


FUNCTIONS = {
    "tuned_gemm.gemm_a16w16": gemm_a16w16,
    "tuned_gemm.get_GEMM_A16W16_config": get_GEMM_A16W16_config,
    "get_CKGEMM_config": get_CKGEMM_config,
    "gemm_a8w8": gemm_a8w8,
    "gemm_a8w8_blockscale_ck": gemm_a8w8_blockscale_ck,
    "gemm_a8w8_blockscale": gemm_a8w8_blockscale,
    "ops.triton.gemm.basic.gemm_afp4wfp4.gemm_afp4wfp4": gemm_afp4wfp4,
    "rmsnorm": rmsnorm,
    "add_rmsnorm": rmsnorm,
    "silu_and_mul": silu_and_mul,
}
