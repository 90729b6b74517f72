"""The FP8 options of the ops that quantize their own result: their checks, and the outputs that they call for."""

from __future__ import annotations

import math
from typing import Any

import attrs
import torch

from tokenspeed_kernel.ops.core.scalars import describe, flag
from tokenspeed_kernel.ops.quantization import formats
from tokenspeed_kernel.ops.quantization.calling import check_encoding, empty_quantized, platform_fp8, unit_scales
from tokenspeed_kernel.ops.tensors import ceil_div

GROUP_SIZES = tuple(2**power for power in range(4, 11))

Options = tuple[int | None, str, torch.dtype | None, bool | None]
"""group_size, scale_encoding, dtype and column_major_scales, as the caller gave them."""


@attrs.frozen
class Quantization:
    """Checked options, with the defaults filled in."""

    static: bool
    group_size: int | None
    scale_encoding: str
    dtype: torch.dtype
    column_major: bool

    @classmethod
    def checked(cls, op: str, x: torch.Tensor, static: bool, options: Options) -> Quantization:
        group_size, encoding, dtype, column_major = options
        check_encoding(op, encoding, dtype)
        if group_size is not None and not (isinstance(group_size, int) and group_size in GROUP_SIZES):
            raise ValueError(f"{op}: group_size must be a power of two from 16 to 1024, got {describe(group_size)}")
        if static and group_size is not None:
            raise ValueError(f"{op}: scale is one scale for the whole tensor; drop it, or drop group_size")
        if static and encoding != "float32":
            raise ValueError(f"{op}: a given scale is not encoded; drop it, or drop scale_encoding={encoding!r}")
        if column_major is None:
            column_major = group_size is not None and encoding != "ue8m0"
        column_major = flag(op, "column_major_scales", column_major)
        return cls(static, group_size, encoding, dtype or platform_fp8(x), column_major)

    def traits(self) -> dict[str, object]:
        encoding = self.scale_encoding.removeprefix("packed_")
        return formats.fused_traits(self.static, self.group_size, encoding, self.dtype)

    def arguments(self, rows: torch.Tensor, K: int, scale: torch.Tensor | None) -> dict[str, Any]:
        """The keywords that tell a kernel how to quantize a result with `rows`' rows and K columns, and where to."""
        M, scales = rows.shape[0], None
        if not self.static:
            groups = ceil_div(K, self.group_size or K)
            if self.scale_encoding == "packed_ue8m0":  # The bytes of whole words, of which the spare ones are zero.
                allocate = rows.new_zeros if groups % 4 else rows.new_empty
                scales = allocate((M, ceil_div(groups, 4) * 4), dtype=torch.uint8)[:, :groups]
            elif self.column_major:
                scales = formats.empty_column_major(
                    M, groups, formats.SCALE_ENCODINGS[self.scale_encoding], rows.device
                )
            else:
                scales = rows.new_empty(M, groups, dtype=formats.SCALE_ENCODINGS[self.scale_encoding])
        out = rows.new_empty(M, K, dtype=self.dtype)
        return {"out": out, "scales": scales, "scale": scale, "group_size": self.group_size}

    def results(self, arguments: dict[str, Any], x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """(values with x's leading axes, scales) once a kernel has filled `arguments`."""
        values, scales = arguments["out"], arguments["scale" if self.static else "scales"]
        if self.scale_encoding == "packed_ue8m0":
            width = scales.stride(0)
            scales = scales.as_strided((len(scales), width), (width, 1)).view(torch.int32)
            if self.column_major:
                scales = formats.to_column_major(scales)
        return values if x.ndim == 2 else values.view(*x.shape[:-1], -1), scales

    def unwritten(self, x: torch.Tensor, K: int) -> list[torch.Tensor]:
        """Values, and scales unless they are static, laid out as `results` gives them."""
        shape = (*x.shape[:-1], K)
        if self.static:
            return [x.new_empty(shape, dtype=self.dtype)]
        scale_shape = formats.scale_shape(math.prod(shape[:-1]), K, "token", self.group_size)
        return list(empty_quantized(x, shape, self.dtype, scale_shape, self.scale_encoding, self.column_major))

    def of_nothing(self, x: torch.Tensor, K: int, scale: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
        """The results for an x without elements."""
        values, *scales = self.unwritten(x, K)
        return values, unit_scales(scales[0]) if scale is None else scale
