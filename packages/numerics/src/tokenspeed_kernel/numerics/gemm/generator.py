"""GEMM inputs on which a wrong kernel cannot hide behind rounding error.

With random signs a dot product cancels down to the size of its own error bound, and any one term is lost in it. So all
rows of A share one pattern of signs, and the rows of B (the output's columns) take turns:

    0   follows the pattern, so nothing cancels, and its last term is a fifth of the sum
    1   random signs, where the bound is tightest and any misplaced value or scale shows
    2   follows the pattern, and its first term is a fifth of the sum
    3   random signs

The last row of B follows the pattern too, so that the last output column is far from zero.
"""

import math
from typing import Any

import torch

from tokenspeed_kernel.numerics.definition import Inputs, dtype_option
from tokenspeed_kernel.numerics.gemm import microscaled
from tokenspeed_kernel.numerics.gemm.problem import (
    block_size,
    dimensions,
    microscale_block,
    operand_formats,
    output_dtype,
    scale_shape,
)
from tokenspeed_kernel.numerics.harness.memory import poison
from tokenspeed_kernel.numerics.harness.runners import SkipCase
from tokenspeed_kernel.numerics.inputs import InputGenerator
from tokenspeed_kernel.ops.gemm.formats import dense, swapped_operands
from tokenspeed_kernel.signature import TensorFormat

# A scaled operand stores values of about this size, and none that e4m3fnuz cannot hold.
_STORED_TYPICAL, _STORED_LARGEST = 32.0, 224.0
# Irrational steps along the last three axes: no two nearby scales are alike.
_SCALE_STEPS = (math.sqrt(3) - 1, math.sqrt(2) - 1, (math.sqrt(5) - 1) / 2)


class GemmInputGenerator(InputGenerator):
    """Shape keys M, N, K, and B for `bmm`.

    Options: `out_dtype`; `alpha` (a number); `bias` (its dtype); `out`, `enable_pdl` and `nan_row` (booleans). The
    microscaled formats add `swizzled` (none, a, b or both, for a kernel that reads both layouts) and `values`.
    """

    def generate(self, **shape: Any) -> Inputs:
        batch, M, N, K = dimensions(self.op_mode, shape)
        signature = self.format_signature or dense(self.dtype)
        (a_format, b_format), microscale = operand_formats(signature), microscale_block(signature)
        block = block_size(b_format) or block_size(a_format)
        if microscale and K % microscale:
            raise SkipCase(f"{b_format.format} needs K to be a multiple of {microscale}")

        pattern = self.signs(K)
        a, b = self._rows_of_a(batch, M, pattern), self._rows_of_b(batch, N, pattern)
        if microscale:
            operands = microscaled.Operands(self, a_format, b_format)
            stored = operands.store(a, b, shape.get("values", "normal"))
            if shape.get("nan_row"):
                operands.spoil(*stored)
            (A, A_scales), (B, B_scales) = stored
        else:
            if b_format.scale:
                b *= (_STORED_LARGEST / _STORED_TYPICAL / b.abs().amax(dim=-1, keepdim=True)).clamp_max(1.0)
            if shape.get("nan_row"):
                a[..., M // 2, K // 2] = math.nan
            A, A_scales = self._store("a", a_format, a, 1.0)
            B, B_scales = self._store("b", b_format, b, K**-0.5)

        out_dtype = output_dtype(a_format, shape)
        inputs: Inputs = {"A": A, "B": B, "A_scales": A_scales, "B_scales": B_scales, "out_dtype": out_dtype}
        inputs["block_size"] = list(block) if block else None
        if microscale:
            swizzled = shape.get("swizzled", "both" if b_format.format == "nvfp4" else "none")
            inputs = microscaled.with_scales_for(inputs, self.traits, microscaled.SWIZZLED[swizzled])
        inputs |= {name: inputs[name].mT.contiguous() for name in swapped_operands(self.traits)}
        alpha = shape.get("alpha")
        inputs["alpha"] = None if alpha is None else a.new_full((1,), alpha)
        if shape.get("bias"):
            # As large as the column it joins, so that neither hides the other.
            column = ((b * pattern).sum(dim=-1).abs() + b.norm(dim=-1)) * K**-0.5 * abs(alpha or 1.0)
            bias = column * self.signs(*batch, N) * (1 + self.uniform(*batch, N)) / 4
            inputs["bias"] = bias.to(dtype_option(shape["bias"]))
        if shape.get("out"):
            inputs["out"] = poison(a.new_empty((*batch, M, N), dtype=out_dtype))
        if shape.get("enable_pdl"):
            inputs["enable_pdl"] = True
        return inputs

    def _magnitudes(self, *size: int) -> torch.Tensor:
        """Half-normal, but never small in the first and last columns."""
        values = self.normal(*size).abs_()
        for end in (0, -1):
            values[..., end] = 1 + self.uniform(*size[:-1]) / 4
        return values

    def _rows_of_a(self, batch: tuple[int, ...], M: int, pattern: torch.Tensor) -> torch.Tensor:
        return self._magnitudes(*batch, M, len(pattern)) * pattern * self.signs(*batch, M, 1)

    def _rows_of_b(self, batch: tuple[int, ...], N: int, pattern: torch.Tensor) -> torch.Tensor:
        K = len(pattern)
        signs = self.signs(*batch, N, K)
        signs[..., ::2, :] = pattern
        signs[..., -1, :] = pattern
        values = self._magnitudes(*batch, N, K) * signs * self.signs(*batch, N, 1)
        values[..., 0::4, -1] *= max(K / 8, 1)
        values[..., 2::4, 0] *= max(K / 8, 1)
        return values

    def _store(
        self, role: str, operand: TensorFormat, values: torch.Tensor, factor: float
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Stored values and scales whose product is `values * factor`, give or take each scale's own variation."""
        dtype = operand.storage_dtype
        if not dtype.is_floating_point or (operand.scale and operand.scale.storage_dtype != torch.float32):
            raise ValueError(f"GEMM inputs are floats with fp32 scales; {operand} needs a generator of its own")
        shape = scale_shape(role, operand, tuple(values.shape))
        if shape is None:
            return (values * factor).to(dtype), None
        phase = self.uniform(1).double()
        for axis in range(-len(shape), 0):
            steps = torch.arange(shape[axis], dtype=torch.float64, device=self.device) * _SCALE_STEPS[axis]
            phase = phase + steps.reshape(-1, *[1] * (-axis - 1))
        scales = torch.exp2(phase % 1 - 0.5) * (factor / _STORED_TYPICAL)
        return (values * _STORED_TYPICAL).clamp_(-_STORED_LARGEST, _STORED_LARGEST).to(dtype), scales.float()
