"""Dense, FP8 and MXFP4 GEMMs through aiter.

`mm` has no prepared weights, so these use the entry points that read B as a checkpoint holds it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from tokenspeed_kernel.ops.aiter_library import FP8_FORMS, GFX950, MAX_BYTES, aiter_kernel, call, constant, requiring
from tokenspeed_kernel.ops.core.vendor import dense
from tokenspeed_kernel.ops.gemm import formats
from tokenspeed_kernel.ops.tensors import add_bias, ceil_div

_HALF = {torch.bfloat16, torch.float16}
_BLOCK_ROWS = formats.BLOCK[0]


def _in_parts(multiply: Callable[[slice, slice], torch.Tensor], A: torch.Tensor, B: torch.Tensor) -> torch.Tensor:
    """Join `multiply(rows of A, rows of B)` over parts whose operands and 16-bit results are within `MAX_BYTES`."""
    (M, N), row_bytes = (len(A), len(B)), A.shape[1] * A.itemsize
    if max(A.nbytes, B.nbytes, 2 * M * N) <= MAX_BYTES:
        return multiply(slice(0, M), slice(0, N))
    width = max(MAX_BYTES // row_bytes // _BLOCK_ROWS, 1) * _BLOCK_ROWS
    height = max(MAX_BYTES // max(row_bytes, 2 * min(width, N)), 1)
    columns = [slice(first, first + width) for first in range(0, N, width)]
    rows = [slice(first, first + height) for first in range(0, M, height)]
    return torch.cat([torch.cat([multiply(m, n) for n in columns], dim=1) for m in rows])


def _with_bias(
    multiply: Callable[..., torch.Tensor],
    A: torch.Tensor,
    B: torch.Tensor,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype,
) -> torch.Tensor:
    """`_in_parts` for a GEMM that adds a bias, which it takes in the result's dtype only."""
    if bias is None or bias.dtype != out_dtype:
        return add_bias(_in_parts(functools.partial(multiply, bias=None), A, B), bias)
    return _in_parts(lambda m, n: multiply(m, n, bias=dense(bias[None, n])[0]), A, B)


def _accumulates_in_float32(A: torch.Tensor, B: torch.Tensor, has_bias: bool) -> bool:
    """Whether the backend that aiter's tables name for this GEMM does."""
    sizes, dtype = {"M": len(A), "N": len(B), "K": A.shape[1]}, str(A.dtype)
    tuned = call("tuned_gemm.get_GEMM_A16W16_config", (), A, **sizes, bias=has_bias, dtype=dtype, otype=dtype)
    if tuned["libtype"] in ("asm", "flydsl"):  # They add their splits of K into the result.
        return bool(tuned.get("splitK") == 1)
    # Not "opus", which splits even at splitK=0, and may keep the parts in bf16.
    return tuned["libtype"] in ("torch", "hipblaslt", "skinny", "triton")


def aiter_mm_dense(
    A: torch.Tensor,
    B: torch.Tensor,
    A_scales: None,
    B_scales: None,
    out_dtype: torch.dtype,
    *,
    alpha: None = None,
    block_size: None = None,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    def multiply(m: slice, n: slice, bias: torch.Tensor | None) -> torch.Tensor:
        a, b = dense(A[m]), dense(B[n])
        if not _accumulates_in_float32(a, b, bias is not None):
            return torch.nn.functional.linear(a, b, bias)
        operands = {"A": a, "B": b, "bias": bias}
        # aiter's tables name a backend for each weight, and each backend is a module of its own.
        result: torch.Tensor = call("tuned_gemm.gemm_a16w16", (A.dtype, *B.shape), A, **operands, otype=out_dtype)
        return result

    # A shape that aiter has not tuned goes to `F.linear`, which autocast would convert.
    with torch.autocast(A.device.type, enabled=False):
        return _with_bias(multiply, A, B, bias, out_dtype)


def aiter_mm_fp8_scaled(
    A: torch.Tensor,
    B: torch.Tensor,
    A_scales: torch.Tensor,
    B_scales: torch.Tensor,
    out_dtype: torch.dtype,
    *,
    alpha: torch.Tensor | None = None,
    block_size: None = None,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """aiter reads a scale for each row and column, so that of a whole tensor is repeated."""
    row_scales = (A_scales if alpha is None else A_scales * alpha).expand(len(A))[:, None]
    column_scales = B_scales.expand(len(B))[:, None]

    def multiply(m: slice, n: slice, bias: torch.Tensor | None) -> torch.Tensor:
        result: torch.Tensor = call(
            "gemm_a8w8",
            (),
            A,
            XQ=dense(A[m]),
            WQ=dense(B[n]),
            x_scale=dense(row_scales[m]),
            w_scale=dense(column_scales[n]),
            bias=bias,
            dtype=out_dtype,
            splitK=0,  # Splits would be summed in the result's dtype.
        )
        return result

    return _with_bias(multiply, A, B, bias, out_dtype)


def aiter_mm_fp8_blockscale(
    A: torch.Tensor,
    B: torch.Tensor,
    A_scales: torch.Tensor,
    B_scales: torch.Tensor,
    out_dtype: torch.dtype,
    *,
    alpha: torch.Tensor | None = None,
    block_size: list[int] | None = None,
) -> torch.Tensor:
    block_scales = B_scales if alpha is None else B_scales * alpha

    def multiply(m: slice, n: slice) -> torch.Tensor:
        operands = {
            "XQ": dense(A[m]),
            "WQ": dense(B[n]),
            "x_scale": dense(A_scales[m]),
            "w_scale": dense(block_scales[n.start // _BLOCK_ROWS : ceil_div(n.stop, _BLOCK_ROWS)]),
        }
        M, N = len(operands["XQ"]), len(operands["WQ"])
        table = constant("jit.core.AITER_CONFIGS", A, "AITER_CONFIG_GEMM_A8W8_BLOCKSCALE_FILE")
        tuned = call("get_CKGEMM_config", (), A, M=M, N=N, K=A.shape[1], tuned_file=table)
        if tuned and tuned.get("splitK"):  # Splits would be summed in the result's dtype. Run the untuned kernel.
            out = A.new_empty((M, N), dtype=out_dtype)
            call("gemm_a8w8_blockscale_ck", (), A, **operands, Out=out, splitK=0)
            return out
        result: torch.Tensor = call("gemm_a8w8_blockscale", B.shape, A, **operands, dtype=out_dtype)
        return result

    return _in_parts(multiply, A, B)


@aiter_kernel(
    "gemm.mm",
    name="aiter_mm_mxfp4",
    on=requiring(GFX950, with_triton=True),
    formats=[formats.microscaled("mxfp4")],
    # At a smaller step, aiter may split K into parts that its tiles overrun.
    traits={"n_align_16": {True}, "k_align_128": {True}, "out_dtype": _HALF, "has_alpha": {False}},
)
def aiter_mm_mxfp4(
    A: torch.Tensor,
    B: torch.Tensor,
    A_scales: torch.Tensor,
    B_scales: torch.Tensor,
    out_dtype: torch.dtype,
    *,
    alpha: None = None,
    block_size: list[int] | None = None,
) -> torch.Tensor:
    def multiply(m: slice, n: slice) -> torch.Tensor:
        result: torch.Tensor = call(
            "ops.triton.gemm.basic.gemm_afp4wfp4.gemm_afp4wfp4",
            B.shape,
            A,
            x=dense(A[m]),
            w=dense(B[n]),
            x_scales=dense(A_scales[m]),
            w_scales=dense(B_scales[n]),
            dtype=out_dtype,
        )
        return result

    return _in_parts(multiply, A, B)


# Several of the dense backends round to the operands' dtype, whatever the result's.
for _name, _dtype in ("bf16", torch.bfloat16), ("fp16", torch.float16):
    aiter_kernel(
        "gemm.mm",
        name=f"aiter_mm_{_name}",
        features={"bias"},
        formats=[formats.dense(_dtype)],
        traits={"n_align_16": {True}, "k_align_16": {True}, "out_dtype": {_dtype}, "has_alpha": {False}},
    )(aiter_mm_dense)

for _chips, _dtype, _suffix in FP8_FORMS:
    aiter_kernel(
        "gemm.mm",
        name=f"aiter_mm_fp8_scaled{_suffix}",
        on=requiring(_chips),
        features={"bias"},
        formats=[formats.per_tensor(_dtype), formats.per_channel(_dtype)],
        traits={"n_align_16": {True}, "k_align_16": {True}, "out_dtype": _HALF},
    )(aiter_mm_fp8_scaled)
    aiter_kernel(
        "gemm.mm",
        name=f"aiter_mm_fp8_blockscale{_suffix}",
        on=requiring(_chips),
        formats=[formats.per_block(_dtype)],
        traits={"n_align_16": {True}, "k_align_128": {True}, "out_dtype": _HALF},
    )(aiter_mm_fp8_blockscale)
