"""MoE weights, padded with zeros and in the row order that a vendor library wants."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from tokenspeed_kernel.ops.core.vendor import dense
from tokenspeed_kernel.ops.moe.formats import FP8_BLOCK
from tokenspeed_kernel.ops.moe.layer import layer_of, scale_name, scales_of
from tokenspeed_kernel.ops.quantization.microscaling import FORMATS
from tokenspeed_kernel.ops.tensors import ceil_div


class Projection(NamedTuple):
    """One GEMM of every local expert. One-byte values and scales are held as uint8, and the bias as float32."""

    values: torch.Tensor  # [E, rows, K], or K / 2 if packed
    scales: torch.Tensor | None
    bias: torch.Tensor | None  # [E, rows]

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Projection:
        return Projection(change(self.values), *(None if part is None else change(part) for part in self[1:]))


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step


def projections(
    w: Any, hidden_step: int, inner_step: int, *, gate_first: bool = False
) -> tuple[Projection, Projection]:
    """Both GEMMs, with each size padded to a multiple of its step. The first has all up rows, then all gate rows.

    A padded gate is 0, so its activation is 0 whatever the options.
    """
    layer = layer_of(w)
    hidden, inner = round_up(layer.hidden, hidden_step), round_up(layer.inner, inner_step)
    w13 = _read(w, "w13")
    if layer.interleaved:
        gate, up = w13.map(lambda part: part[:, 0::2]), w13.map(lambda part: part[:, 1::2])
    else:
        gate, up = w13.map(lambda part: part.chunk(2, dim=1)[0]), w13.map(lambda part: part.chunk(2, dim=1)[1])
    first = _stack([gate, up] if gate_first else [up, gate], inner, hidden, layer.weight_dtype)
    return first, _stack([_read(w, "w2")], hidden, inner, layer.weight_dtype)


def _read(w: Any, prefix: str) -> Projection:
    stored = Projection(getattr(w, f"{prefix}_weight"), scales_of(w, prefix), getattr(w, f"{prefix}_weight_bias", None))
    stored = stored._replace(bias=None if stored.bias is None else stored.bias.float())
    return stored.map(lambda part: part.detach().view(torch.uint8) if part.itemsize == 1 else part.detach())


def _stack(blocks: list[Projection], rows: int, depth: int, weight_dtype: str) -> Projection:
    """The blocks one above the other, each padded to `rows` x `depth` elements."""
    packing = FORMATS.get(weight_dtype)
    scale_rows, scale_depth = (1, packing.block) if packing else FP8_BLOCK

    def join(parts: list[Any], *shape: int) -> Any:
        if parts[0] is None:
            return None
        joined = parts[0].new_zeros((len(parts[0]), len(parts), *shape))
        for position, part in enumerate(parts):
            joined[:, position, *map(slice, part.shape[1:])] = part
        return joined.flatten(1, 2)

    return Projection(
        join([block.values for block in blocks], rows, depth // (packing.per_byte if packing else 1)),
        join([block.scales for block in blocks], rows // scale_rows, depth // scale_depth),
        join([block.bias for block in blocks], rows),
    )


def replace_weights(w: Any, first: Projection, second: Projection, added: Mapping[str, torch.Tensor | None]) -> None:
    """Replace the layer's tensors, which frees the old ones, and give it the `added` ones."""
    tensors = dict(added)
    for prefix, (values, scales, bias) in ("w13", first), ("w2", second):
        tensors |= {f"{prefix}_weight": values, f"{prefix}_weight_bias": bias}
        if scales is not None:
            tensors[scale_name(partial(getattr, w), prefix, layer_of(w).weight_dtype)] = scales
    for name, tensor in tensors.items():
        old = getattr(w, name, None)
        if tensor is not None and isinstance(old, torch.nn.Parameter):
            old.requires_grad_(False).data = tensor  # The same object, with whatever a loader has attached to it.
        elif isinstance(w, torch.nn.Module) and not hasattr(w, name):
            w.register_buffer(name, tensor, persistent=False)
        else:
            setattr(w, name, tensor)


def refusal(reason: str) -> ValueError:
    return ValueError(f'moe_process_weights: {reason}. Plan this layer with solution="triton"')


def pad_hidden(x: torch.Tensor, hidden: int) -> torch.Tensor:
    """The tokens as dense rows of the padded hidden size."""
    if hidden > x.shape[1]:
        x = torch.nn.functional.pad(x.detach(), (0, hidden - x.shape[1]))
    return dense(x)


def unpad_hidden(rows: torch.Tensor, hidden: int) -> torch.Tensor:
    return rows if rows.shape[1] == hidden else rows[:, :hidden].contiguous()
