"""Joining the parts that several programs computed for one row."""

from __future__ import annotations

from tokenspeed_kernel.ops.attention.triton.rows import with_sinks
from tokenspeed_kernel.ops.triton_support import jit, pdl_start, tl


@jit(varying=("slot_rows", "q_heads", "splits"))
def combine_kernel(
    parts: tl.tensor,
    part_lse: tl.tensor,
    slots: tl.tensor | None,
    sinks: tl.tensor | None,
    out: tl.tensor,
    lse: tl.tensor | None,
    slot_rows: tl.tensor,
    q_heads: tl.tensor,
    splits: tl.tensor,
    SIZE: tl.constexpr,
    PARTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program for each row of `out` and block of channels. `parts` is [slots, slot_rows, SIZE].

    Each `slot_rows` rows of `out` own a run of slots: `splits` of them, or the run that `slots` gives as its first and
    its last. There, a run of one means that the rows are finished already.
    """
    if PDL:
        pdl_start()
    row = tl.program_id(0)
    owner = row // slot_rows
    if slots is None:
        first, count = owner * splits, splits
    else:
        first = tl.load(slots + 2 * owner)
        count = tl.load(slots + 2 * owner + 1) - first + 1
        if count == 1:
            return

    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    # Each of the PARTS lanes keeps a running softmax of its own, so the loop needs no reduction.
    sums = tl.zeros((PARTS, CHANNELS), tl.float32)
    peaks, totals = tl.full((PARTS,), -3e38, tl.float32), tl.zeros((PARTS,), tl.float32)
    for start in range(0, count, PARTS):
        part = start + tl.arange(0, PARTS)
        source = (first + part).to(tl.int64) * slot_rows + row % slot_rows
        logs = tl.load(part_lse + source, mask=part < count, other=float("-inf"))
        # A fixed split often gets no keys, and is then not written. Waiting for the LSE to say so costs time.
        written = logs != float("-inf") if slots is None else part < count
        mask = written[:, None] & (channel[None, :] < SIZE)
        values = tl.load(parts + source[:, None] * SIZE + channel[None, :], mask=mask, other=0.0)
        higher = tl.maximum(peaks, logs)
        kept, weights = tl.exp2(peaks - higher), tl.exp2(logs - higher)
        sums = sums * kept[:, None] + values * weights[:, None]
        peaks, totals = higher, totals * kept + weights

    peak = tl.max(peaks)
    shares = tl.exp2(peaks - peak)
    factor, log_total = with_sinks(peak, tl.sum(totals * shares), sinks, row % q_heads)
    result = tl.sum(sums * shares[:, None], 0) * factor
    tl.store(out + row.to(tl.int64) * SIZE + channel, result.to(out.dtype.element_ty), mask=channel < SIZE)
    if lse is not None:
        tl.store(lse + row, log_total * 0.6931471805599453, mask=tl.program_id(1) == 0)
