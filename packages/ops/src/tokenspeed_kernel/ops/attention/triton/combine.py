"""Joining the parts that several programs computed for one row."""

from __future__ import annotations

import math

import torch

from tokenspeed_kernel.ops.attention.triton.mainloop import with_sinks
from tokenspeed_kernel.ops.attention.triton.problem import Problem
from tokenspeed_kernel.ops.tensors import ceil_div, next_power_of_2
from tokenspeed_kernel.ops.triton_support import has_pdl, jit, pdl_start, tl, waves
from tokenspeed_kernel.platform import PlatformInfo

_MOST_JOINING = 2048
# Up to so many parts for a row, a program reads so many of them at once, over so many channels.
_JOINING_BLOCKS = ((16, 8, 256), (48, 32, 32), (128, 128, 32), (math.inf, 256, 16))


@jit()
def _split_request(slots: tl.tensor, batch: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's request, its first slot and its count of them.

    With fewer programs than requests, each stands for a worker, in whose range at most one split request ends.
    """
    owner = tl.program_id(0)
    if tl.num_programs(0) == batch:
        first = tl.load(slots + 2 * owner)
        count = tl.load(slots + 2 * owner + 1) - first + 1
    else:
        owners, counts = tl.zeros((256,), tl.int32), tl.zeros((256,), tl.int32)
        for start in range(0, batch, 256):
            request = start + tl.arange(0, 256)
            firsts = tl.load(slots + 2 * request, mask=request < batch, other=0)
            lasts = tl.load(slots + 2 * request + 1, mask=request < batch, other=0)
            found = (lasts - request == tl.program_id(0)) & (lasts > firsts)
            owners, counts = tl.where(found, request, owners), tl.where(found, lasts - firsts, counts)
        owner, count = tl.sum(owners), tl.sum(counts) + 1
        first = owner + tl.program_id(0) - count + 1
    return owner, first, count


@jit(varying=("owners", "slot_rows", "q_heads", "splits"))
def combine_kernel(
    parts: tl.tensor,
    part_lse: tl.tensor,
    slots: tl.tensor | None,
    sinks: tl.tensor | None,
    out: tl.tensor,
    lse: tl.tensor | None,
    owners: tl.tensor,
    slot_rows: tl.tensor,
    q_heads: tl.tensor,
    splits: tl.tensor,
    SIZE: tl.constexpr,
    PARTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is (owners or workers, shares of an owner's rows, blocks of channels).

    `parts` is [slots, slot_rows, SIZE]. Each `slot_rows` rows of `out` own a run of slots: `splits` of them, or the run
    that `slots` gives as its first and its last. There, a run of one means that the rows are finished already.
    """
    if PDL:
        pdl_start()
    if slots is None:
        owner, first, count = tl.program_id(0), tl.program_id(0) * splits, splits
    else:
        owner, first, count = _split_request(slots, owners)
        if count == 1:
            return

    channel = tl.program_id(2) * CHANNELS + tl.arange(0, CHANNELS)
    for own in range(tl.program_id(1), slot_rows, tl.num_programs(1)):
        # Each of the PARTS lanes keeps a running softmax of its own, so the loop needs no reduction.
        acc = tl.zeros((PARTS, CHANNELS), tl.float32)
        peaks, totals = tl.full((PARTS,), -3e38, tl.float32), tl.zeros((PARTS,), tl.float32)
        for start in range(0, count, PARTS):
            part = start + tl.arange(0, PARTS)
            source = (first + part).to(tl.int64) * slot_rows + own
            logs = tl.load(part_lse + source, mask=part < count, other=float("-inf"))
            # A fixed split often gets no keys, and is then not written. Waiting for the LSE to say so costs time.
            written = logs != float("-inf") if slots is None else part < count
            mask = written[:, None] & (channel[None, :] < SIZE)
            values = tl.load(parts + source[:, None] * SIZE + channel[None, :], mask=mask, other=0.0)
            higher = tl.maximum(peaks, logs)
            kept, weights = tl.exp2(peaks - higher), tl.exp2(logs - higher)
            acc = tl.fma(acc, kept[:, None], values * weights[:, None])
            peaks, totals = higher, totals * kept + weights

        row, peak = owner.to(tl.int64) * slot_rows + own, tl.max(peaks)
        shares = tl.exp2(peaks - peak)
        factor, log_total = with_sinks(peak, tl.sum(totals * shares), sinks, own % q_heads)
        result = tl.sum(acc * shares[:, None], 0) * factor
        tl.store(out + row * SIZE + channel, result.to(out.dtype.element_ty), mask=channel < SIZE)
        if lse is not None:
            tl.store(lse + row, log_total * 0.6931471805599453, mask=tl.program_id(2) == 0)


def new_parts(p: Problem, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Scratch comes from PyTorch's allocator at each call, so a graph owns its own and streams share none."""
    return p.q.new_empty((rows, p.form.v_size), dtype=torch.float32), p.q.new_empty(rows, dtype=torch.float32)


def combine(
    p: Problem,
    parts: tuple[torch.Tensor, torch.Tensor],
    slots: torch.Tensor | None,
    slot_rows: int,
    splits: int,
    platform: PlatformInfo,
) -> None:
    """With `slots`, `splits` counts the workers, which all the requests share."""
    size, pdl, owners = p.form.v_size, has_pdl(platform), p.tokens * p.q_heads // slot_rows
    usual = splits if slots is None else splits // owners
    at_once, channels = next(block for most, *block in _JOINING_BLOCKS if usual <= most)
    if usual <= 2 and size > channels:  # Half as many programs then do.
        at_once, channels = at_once // 2, 2 * channels
    channels = min(channels, next_power_of_2(size))
    grid = [owners, slot_rows, ceil_div(size, channels)]
    if slots is not None:  # Many programs may find nothing to do, and starting each still takes a nanosecond.
        grid[0] = min(owners, splits)
        grid[1] = min(slot_rows, ceil_div(_MOST_JOINING, grid[0] * grid[2]))
    combine_kernel[tuple(grid)](
        *(*parts, slots, p.sinks, p.out, p.lse, owners, slot_rows, p.q_heads, splits, size, at_once, channels, pdl),
        num_warps=waves(ceil_div(at_once * channels, 1024), platform),
        # Fused into a sum across lanes, a product leaves each lane its own last bit, and they race to store a result.
        enable_fp_fusion=False,
        **({"launch_pdl": True} if pdl else {}),
    )
