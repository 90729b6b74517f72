"""Reference `argmax` and `sample`. Neither reads a value on the host, so both can be captured in a graph."""

import math

import torch

from tokenspeed_kernel.numerics.reference.rows import reference
from tokenspeed_kernel.ops.sampling.formats import signature
from tokenspeed_kernel.ops.sampling.greedy import first_best
from tokenspeed_kernel.ops.tensors import ceil_div

__all__ = ["philox", "torch_argmax", "torch_sample"]

_LOW = 2**32 - 1


def philox(counter: list[torch.Tensor], key: list[torch.Tensor]) -> list[torch.Tensor]:
    """Philox4x32-10 of four counter words and two key words, each held in an int64."""
    (a, b, c, d), (low, high) = counter, key
    for _ in range(10):
        # A product may wrap past the sign bit, which leaves its 64 bits right.
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = ((second >> 32) ^ b ^ low) & _LOW, second & _LOW, ((first >> 32) ^ d ^ high) & _LOW, first & _LOW
        low, high = low + 0x9E3779B9, high + 0xBB67AE85
    return [a, b, c, d]


def _exponentials(size: int, seed: torch.Tensor, offset: torch.Tensor) -> torch.Tensor:
    blocks = torch.arange(ceil_div(size, 4), device=seed.device)
    counter = [blocks, torch.zeros_like(blocks), offset & _LOW, (offset >> 32) & _LOW]
    bits = torch.stack(philox(counter, [seed & _LOW, (seed >> 32) & _LOW]), -1).flatten(1)[:, :size]
    return -torch.log1p(-((bits.float() + 0.5) * 2.0**-32).clamp_max(1 - 2.0**-24))


def _column(value: torch.Tensor | float, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.to(dtype)[:, None]
    return torch.full((1, 1), value, dtype=dtype, device=device)


def _leading(
    values: torch.Tensor, weights: torch.Tensor, top_k: torch.Tensor | int | None, top_p: torch.Tensor | float | None
) -> torch.Tensor:
    """The tokens that `top_k` and `top_p` keep."""
    device = values.device
    # Adding zero turns -0.0 into 0.0, which a radix sort would tell apart.
    order = (values + 0.0).argsort(dim=1, descending=True, stable=True)
    kept = torch.ones_like(order, dtype=torch.bool)
    if top_k is not None:
        count = _column(top_k, torch.int64, device)
        kept = (torch.arange(values.shape[1], device=device) < count) | (count <= 0)
        kept = kept.expand(order.shape)
    if top_p is not None:
        share, ranked = _column(top_p, torch.float32, device), (weights.gather(1, order) * kept).double()
        mass = ranked.cumsum(1)
        kept = kept & ~((mass - ranked >= share * mass[:, -1:]) & (share < 1))
    return torch.empty_like(order, dtype=torch.bool).scatter_(1, order, kept)


@reference("sampling", "argmax", signature)
def torch_argmax(logits: torch.Tensor, *, out: torch.Tensor | None = None) -> torch.Tensor:
    ids = first_best(logits)
    return ids if out is None else out.copy_(ids)


@reference("sampling", "sample", signature)
@torch.no_grad()
def torch_sample(
    logits: torch.Tensor,
    temperature: torch.Tensor | float,
    top_k: torch.Tensor | int | None,
    top_p: torch.Tensor | float | None,
    min_p: torch.Tensor | float | None,
    seed: torch.Tensor | int,
    offset: torch.Tensor | int,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    device, greedy = logits.device, first_best(logits)[:, None]
    values = logits.float().masked_fill(logits.isnan(), -math.inf)
    best, heat = values.gather(1, greedy), _column(temperature, torch.float32, device)
    log_weights = (values - best) / heat
    weights, kept = log_weights.exp().nan_to_num(0.0), values > -math.inf
    if top_k is not None or top_p is not None:
        kept &= _leading(values, weights, top_k, top_p)
    if min_p is not None:
        kept &= ~(weights < _column(min_p, torch.float32, device))
    noise = _exponentials(logits.shape[1], _column(seed, torch.int64, device), _column(offset, torch.int64, device))
    scores = (log_weights - noise.log()).masked_fill(~kept.scatter_(1, greedy, True), -math.inf)
    ids = scores.argmax(1).where(((heat > 0) & best.isfinite())[:, 0], greedy[:, 0])
    return ids if out is None else out.copy_(ids)
