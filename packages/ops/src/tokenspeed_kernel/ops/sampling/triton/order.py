"""The order of tokens: the larger logit first, NaN last, and of equal logits the lower id."""

from __future__ import annotations

from tokenspeed_kernel.ops.triton_support import View, address, jit, tl
from tokenspeed_kernel.ops.triton_support.values import sort_key

LAST = tl and tl.constexpr(-0x7FFFFFFF)  # the key of NaN, and of a token that does not exist
LOWEST_FINITE = tl and tl.constexpr(-0x7F800000)
INFINITE = tl and tl.constexpr(0x7F800000)
NO_ID = tl and tl.constexpr(0x7FFFFFFF)


@jit()
def load_keys(logits: View, row: tl.tensor, ids: tl.tensor, inside: tl.tensor) -> tl.tensor:
    x = tl.load(address(logits, 0, row, ids), mask=inside, other=float("nan")).to(tl.float32)
    return tl.where(x == x, sort_key(x), LAST)


@jit()
def first_best(keys: tl.tensor, ids: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The largest key of a tile, and the lowest id that has it."""
    best = tl.max(keys)
    return best, tl.min(tl.where(keys == best, ids, NO_ID))


@jit()
def better(keys: tl.tensor, ids: tl.tensor, later_keys: tl.tensor, later_ids: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each lane's best of two tiles, where the second has the higher ids."""
    return tl.maximum(keys, later_keys), tl.where(later_keys > keys, later_ids, ids)
