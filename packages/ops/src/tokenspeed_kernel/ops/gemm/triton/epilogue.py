"""The last step of every Triton GEMM: scale the float32 accumulator, add the bias, round once and store."""

from __future__ import annotations

from typing import NamedTuple

import torch

from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.ops.triton_support import View, address, jit, pdl_start, tl, view

_SUM_BLOCK = 512


class Epilogue(NamedTuple):
    """Each view is indexed [batch, m, n] like the result. What is None is skipped.

    Kernels take the fields one by one, because Triton 3.6 cannot compile a None inside a tuple.
    """

    out: View
    m_scales: View | None = None
    n_scales: View | None = None
    alpha: torch.Tensor | None = None
    bias: View | None = None


def epilogue(
    out: torch.Tensor,
    a_scales: torch.Tensor | None,
    b_scales: torch.Tensor | None,
    alpha: torch.Tensor | None,
    bias: torch.Tensor | None,
) -> Epilogue:
    """Scales here are per tensor or channel. Block scales change along K, so the main loop applies them."""
    return Epilogue(view(out), _spread(a_scales, 1, 0), _spread(b_scales, 0, 1), alpha, _spread(bias, 0, 1))


def scaling(
    out: torch.Tensor,
    a_scales: torch.Tensor | None,
    b_scales: torch.Tensor | None,
    block_size: list[int] | None,
    alpha: torch.Tensor | None,
    bias: torch.Tensor | None,
) -> tuple[tuple[View | None, View | None], Epilogue]:
    """The block scales of A and B for a kernel's main loop, and all that follows it."""
    if block_size is not None and a_scales is not None and b_scales is not None:
        return (view(a_scales), view(b_scales)), epilogue(out, None, None, alpha, bias)
    return (None, None), epilogue(out, a_scales, b_scales, alpha, bias)


def _spread(vector: torch.Tensor | None, along_m: int, along_n: int) -> View | None:
    if vector is None:
        return None
    step = vector.stride(-1) if vector.shape[-1] > 1 else 0
    return View(vector, vector.stride(0) if vector.ndim == 2 else 0, step * along_m, step * along_n)


@jit()
def load_terms(
    m_scales: View | None,
    n_scales: View | None,
    alpha: tl.tensor | None,
    bias: View | None,
    batch: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
) -> tl.tuple:
    """Load what `finish` needs. A short kernel calls this first, so that the loads hide behind its main loop."""
    by_m = 1.0 if m_scales is None else tl.load(address(m_scales, batch, m, 0), mask=m < M)
    by_n = 1.0 if n_scales is None else tl.load(address(n_scales, batch, 0, n), mask=n < N)
    factor = 1.0 if alpha is None else tl.load(alpha)
    offset = 0.0 if bias is None else tl.load(address(bias, batch, 0, n), mask=n < N)
    return by_m, by_n, factor, offset


@jit()
def finish(
    acc: tl.tensor,
    terms: tl.tuple,
    out: View,
    batch: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
) -> None:
    """`m` and `n` broadcast to the shape of `acc`, so a tile can lie either way."""
    by_m, by_n, factor, offset = terms
    result = acc * by_m * by_n * factor + tl.cast(offset, tl.float32)
    tl.store(address(out, batch, m, n), result, mask=(m < M) & (n < N))


@jit(varying=("M",))
def _sum_splits(
    parts: View,
    out: View,
    m_scales: View | None,
    n_scales: View | None,
    alpha: tl.tensor | None,
    bias: View | None,
    M: tl.tensor,
    N: tl.tensor,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if PDL:
        pdl_start()
    m, n = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    terms = load_terms(m_scales, n_scales, alpha, bias, 0, m, n, M, N)
    acc = tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(SPLITS):
        acc += tl.load(address(parts, split, m, n), mask=n < N)
    finish(acc, terms, out, 0, m, n, M, N)


def sum_splits(parts: torch.Tensor, last: Epilogue, pdl: bool) -> None:
    """Add partial results of [splits, M, N] in a fixed order, and finish them.

    A second launch needs no counters shared between calls, so graphs and streams cannot disturb each other.
    With `pdl` its start-up overlaps the first kernel.
    """
    splits, M, N = parts.shape
    options = {"launch_pdl": True} if pdl else {}
    _sum_splits[ceil_div(N, _SUM_BLOCK), M](view(parts), *last, M, N, splits, _SUM_BLOCK, pdl, **options)
