"""A linear layer's weight in the layout that `mm`'s kernels read, whichever checkpoint it came from."""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import torch

from tokenspeed_kernel.ops.gemm.formats import BLOCK
from tokenspeed_kernel.ops.gemm.scaled_formats import SMALL_BLOCK, dequantize_scaled
from tokenspeed_kernel.ops.quantization.microscaling import FORMATS, dequantize
from tokenspeed_kernel.platform import PlatformInfo, platform_for_device

_TENSORS = "values", "scales", "zeros", "order", "global_scale", "input_scale", "bias"
# The libraries whose kernels multiply two 4-bit operands.
_FP4_LIBRARIES = {"nvfp4": {"lib:flashinfer"}, "mxfp4": {"lib:flashinfer", "lib:aiter"}}


@attrs.frozen(eq=False, repr=False, kw_only=True)
class QuantizedWeight:
    """What `prepare_weight` returns. Only `format`, `shape`, `nbytes`, `to` and `dequantize` are public."""

    format: str  # "dense", "int4", "int8", "fp8", "mxfp8", "mxfp4" or "nvfp4"
    shape: tuple[int, int]  # N and K
    values: torch.Tensor
    """A row for each output. int4 codes are unsigned, with the even column in the low nibble."""
    scales: torch.Tensor | None = None
    """One for each `block` of rows and columns."""
    block: tuple[int, int] = 1, 1
    zeros: torch.Tensor | None = None
    """int8, in the shape of the scales. Without them the zero is 8 for int4, and else 0."""
    order: torch.Tensor | None = None
    """The column of x that each stored column multiplies. Those that only pad a group hold its zero."""
    global_scale: torch.Tensor | None = None
    input_scale: torch.Tensor | None = None  # for x, if that is static
    bias: torch.Tensor | None = None
    platform: PlatformInfo | None = None  # the one that it is meant for, if its tensors are on the meta device
    quantizes_input: bool = False  # The checkpoint asks for x in the weight's own type.
    quantizes_here: bool = attrs.field(init=False)  # And this device has a kernel for that.
    reading: tuple[str | None, tuple[int, int] | None, str | None, str | None] = attrs.field(init=False)
    """The `quant`, `block_size`, `scale_layout` and `weight_only` of its GEMM."""

    @quantizes_here.default
    def _has_kernel(self) -> bool:
        if not self.quantizes_input or self.zeros is not None or self.order is not None:
            return False
        platform = self.platform or platform_for_device(self.values.device)
        if self.format == "fp8":
            has_fp8 = platform.is_cpu or "tensor_core:f8" in platform.features
            return has_fp8 and (self.is_per_channel or self.block in (BLOCK, SMALL_BLOCK))
        if self.format in _FP4_LIBRARIES:
            return "tensor_core:f4" in platform.features and bool(_FP4_LIBRARIES[self.format] & platform.features)
        return self.format == "int8" and self.is_per_channel

    @reading.default
    def _reading(self) -> tuple[str | None, tuple[int, int] | None, str | None, str | None]:
        if self.format == "dense":
            return "none", None, None, None
        if self.format in FORMATS:
            return self.format, None, "linear", None
        if not self.quantizes_here:
            return None, self.block, None, self.format
        return (self.format, None, None, None) if self.is_per_channel else ("mxfp8", self.block, None, None)

    @property
    def is_per_channel(self) -> bool:
        """Or per tensor."""
        return self.block[1] >= self.columns and (self.block[0] == 1 or self.block[0] >= self.shape[0])

    @property
    def columns(self) -> int:
        """Those that are stored."""
        return self.shape[1] if self.order is None else len(self.order)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors().values())

    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: tensor for name in _TENSORS if (tensor := getattr(self, name)) is not None}

    def to(self, device: torch.device | str | int) -> QuantizedWeight:
        """The same weight on another device."""
        device = torch.device(device)
        return attrs.evolve(self, **{name: tensor.to(device) for name, tensor in self.tensors().items()})  # type: ignore[arg-type]

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The matrix of [N, K] that this stands for, without the bias."""
        wide = torch.promote_types(dtype, torch.float32)
        if self.scales is None:
            return self.values.to(dtype, copy=True)
        if self.format in FORMATS:
            weight = dequantize(self.values, self.scales, wide)
        else:
            weight = dequantize_scaled(self.values, self.scales, self.zeros, self.block, self.columns, wide)
        if self.global_scale is not None:
            weight = weight * self.global_scale
        if self.order is not None:
            weight = weight.new_zeros(self.shape).index_add_(1, self.order, weight)
        return weight.to(dtype)

    def __repr__(self) -> str:
        return f"QuantizedWeight({self.format}, shape={list(self.shape)}, device={self.values.device})"


def by_group(scales: torch.Tensor) -> torch.Tensor:
    """The layout of integer weights' scales and zeros. A step along K then reads neighbours, and not a line a row."""
    return scales.T.contiguous().T


def concatenate(weights: Sequence[QuantizedWeight]) -> QuantizedWeight | None:
    """One weight with the rows of all, for layers that share an input. None if no one GEMM gives their results."""
    first, tensors = weights[0], [weight.tensors() for weight in weights]
    kinds = {
        (w.format, w.shape[1], w.block[1], w.quantizes_input, *((name, x.dtype, x.device) for name, x in own.items()))
        for w, own in zip(weights, tensors, strict=True)
    }
    if len(kinds) > 1:
        return None
    for name in tensors[0].keys() & {"order", "global_scale", "input_scale"}:
        if not all(own[name].is_meta or torch.equal(own[name], tensors[0][name]) for own in tensors):
            return None
    by_row, height = {}, first.block[0]
    if all(w.block[0] >= w.shape[0] and w.block[1] >= w.shape[1] for w in weights):
        height = 1
    elif any(w.block[0] != height for w in weights) or any(w.shape[0] % height for w in weights[:-1]):
        return None
    for name in tensors[0].keys() & {"values", "scales", "zeros", "bias"}:
        parts = [own[name] for own in tensors]
        if name in ("scales", "zeros") and height == 1:  # A scale for each tensor becomes one for each channel.
            parts = [part.expand(w.shape[0], -1) for part, w in zip(parts, weights, strict=True)]
        is_by_group = name in ("scales", "zeros") and parts[0].stride(0) == 1
        by_row[name] = by_group(torch.cat(parts)) if is_by_group else torch.cat(parts)
    shape = sum(weight.shape[0] for weight in weights), first.shape[1]
    return attrs.evolve(first, shape=shape, block=(height, first.block[1]), **by_row)  # type: ignore[arg-type]
