"""A layer's weights as a loaded model holds them, on the meta device: `prepare_weight` of a checkpoint's entries."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import attrs
import torch

import tokenspeed_kernel as tk
from tokenspeed_kernel.ops.gemm.quantized_weight import QuantizedWeight, concatenate
from tokenspeed_kernel.ops.gemm.schemes import DENSE, Scheme, read_scheme
from tokenspeed_kernel.ops.quantization.microscaling import FORMATS


@attrs.frozen
class Weights:
    """How a checkpoint stores a layer."""

    scheme: Scheme = DENSE
    config: Mapping[str, Any] | None = attrs.field(default=None, eq=False, repr=False)
    stored_dtype: torch.dtype = attrs.field(default=torch.bfloat16, eq=False, repr=False)
    """That of the model that was quantized, in which compressed-tensors keeps its scales."""

    @classmethod
    def of(cls, config: Mapping[str, Any] | None, stored_dtype: torch.dtype) -> Weights:
        return cls(read_scheme(config), config, stored_dtype)

    @property
    def format(self) -> str:
        return self.scheme.format

    def check_sizes(self, name: str, outputs: int, inputs: int) -> None:
        """Those of the entries must give them back."""
        scheme, (rows, columns) = self.scheme, (1, 1)
        if scheme.format in FORMATS:
            columns = FORMATS[scheme.format].block
        elif scheme.packed:
            rows, columns = (8, 1) if scheme.method == "awq" else (1, 32 // scheme.bits)
        for axis, size, step in ("outputs", outputs, rows), ("inputs", inputs, columns):
            if size % step:
                raise ValueError(f"{name} has {size} {axis} on a rank, and {self.format} needs a multiple of {step}")

    def joined(self, outputs: Sequence[int], inputs: int, dtype: torch.dtype, bias: bool) -> QuantizedWeight | None:
        """One weight for layers of these sizes, or None if each needs a GEMM of its own."""
        parts = [tk.prepare_weight(self._entries(size, inputs, dtype, bias), self.config) for size in outputs]
        return concatenate(parts) if len(parts) > 1 else parts[0]

    def one_expert(self, hidden: int, inner: int, dtype: torch.dtype, bias: bool, is_gated: bool) -> SimpleNamespace:
        """A layer of one. The tensors of a layer of more differ only in their first size."""
        up, down = self._entries(inner, hidden, dtype, bias), self._entries(hidden, inner, dtype, bias)
        return tk.prepare_experts([{**({"gate": up} if is_gated else {}), "up": up, "down": down}], self.config)

    def _entries(self, N: int, K: int, dtype: torch.dtype, bias: bool) -> dict[str, torch.Tensor]:
        found = {}
        for name, entry in self.scheme.entries(N, K).items():
            if entry.required or (bias and name == "bias"):
                usual = entry.dtypes[0]
                if usual == torch.bfloat16:
                    usual = dtype if name in ("weight", "bias") else self.stored_dtype
                found[name] = torch.empty(entry.shape, dtype=usual, device="meta")
        return found


@functools.lru_cache  # Each layer of a model asks the same.
def can_join(weights: Weights, outputs: tuple[int, ...], inputs: int) -> bool:
    return weights.joined(outputs, inputs, torch.bfloat16, bias=False) is not None


def fused_options(weight: QuantizedWeight, scale: object) -> dict[str, Any] | None:
    """Those of an op that quantizes its own result for this weight. None unless that takes x in FP8."""
    if not (weight.quantizes_here and weight.format == "fp8"):
        return None
    if not weight.is_per_channel:
        return {"group_size": weight.block[1]}
    return {} if weight.input_scale is None else {"scale": scale}
