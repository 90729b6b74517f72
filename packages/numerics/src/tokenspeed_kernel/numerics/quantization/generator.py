"""Inputs of the FP8 quantizers."""

import math
from typing import Any

import torch

from tokenspeed_kernel.numerics.definition import Inputs, Params, dtype_option, sizes
from tokenspeed_kernel.numerics.harness.options import choice, flag_option, number_option
from tokenspeed_kernel.numerics.inputs import InputGenerator
from tokenspeed_kernel.ops.quantization.formats import FP8_MAX, GRANULARITIES

VALUES = ("normal", "special", "huge", "zeros")
_OPTIONS = {
    "fp8": ("values", "scale"),
    "fp8_with_scale": ("values", "granularity", "group_size", "scale_encoding", "dtype", "column_major_scales"),
}


def dimensions(mode: str, params: Params) -> tuple[int, ...]:
    """M and K. The options are checked too."""
    choice("values", params.get("values", "normal"), VALUES)
    number_option(params, "scale")
    flag_option(params, "column_major_scales")
    return sizes(params, "M", "K", options=_OPTIONS[mode])


def dynamic_options(params: Params) -> dict[str, Any]:
    """The keywords of an `fp8_with_scale` kernel, with the op's defaults."""
    granularity = choice("granularity", params.get("granularity", "tensor"), GRANULARITIES)
    encoding = choice("scale_encoding", params.get("scale_encoding", "float32"), ("float32", "ue8m0"))
    dtype = choice("dtype", dtype_option(params.get("dtype", torch.float8_e4m3fn)), tuple(FP8_MAX))
    group_size = sizes(params, "group_size")[0] if granularity == "token_group" else None
    return {"granularity": granularity, "group_size": group_size, "scale_encoding": encoding, "dtype": dtype}


class QuantizationInputGenerator(InputGenerator):
    """Shape keys M and K. `values` is normal, special, huge or zeros.

    `fp8` also takes `scale` (a number), and `fp8_with_scale` the keywords of its kernels.
    """

    def generate(self, **shape: Any) -> Inputs:
        M, K = dimensions(self.op_mode, shape)
        values = shape.get("values", "normal")
        if self.op_mode == "fp8":
            x, scale = self.matrix(M, K, values), shape.get("scale")
            return {"x": x, "scale": None if scale is None else x.new_full((1,), scale, dtype=torch.float32)}
        options = dynamic_options(shape)
        layout = {"column_major_scales": True} if shape.get("column_major_scales") else {}
        return {"x": self.matrix(M, K, values, options["dtype"]), **options, **layout}

    def matrix(self, M: int, K: int, values: str = "normal", fp8: torch.dtype = torch.float8_e4m3fn) -> torch.Tensor:
        """Rows and columns of unlike sizes, so that scales differ and FP8's subnormals are used."""
        x = self.normal(M, K) * torch.exp2(self.uniform(M, 1) * 6 - 3) * torch.exp2(self.uniform(K) * 10 - 9)
        # Every second row, and the tensor, has its largest value last: a maximum that misses the tail is wrong.
        x[::2, -1] = -1.5 * x[::2].abs().amax(dim=1)
        x[-1, -1] = 1.5 * x.abs().max()
        if values == "zeros":
            x.zero_()
        elif values == "huge":
            limits = torch.finfo(self.dtype)
            self._fill(x, [[limits.max, -1.0, -limits.max / 3], [limits.smallest_normal / 4, -limits.smallest_normal]])
        elif values == "special":
            largest, numbers = FP8_MAX[fp8], torch.arange(127, dtype=torch.uint8).view(fp8).float()
            ties = ((numbers[1:] + numbers[:-1]) / 2).tolist()
            # With the format's largest value in every group the scale is 1, so these stay exact ties.
            on_ties = [value for index, tie in enumerate(ties) for value in (largest, tie * (-1) ** (index // 2))]
            self._fill(x, [on_ties, [0.0], [-1e-9, 200.0], [math.inf, -2.5, -math.inf], [math.nan], [3.0, math.nan]])
        return x.to(self.dtype)

    @staticmethod
    def _fill(x: torch.Tensor, patterns: list[list[float]]) -> None:
        """Repeat one pattern along each of the first rows."""
        for row, pattern in zip(x, patterns, strict=False):
            row.copy_(x.new_tensor(pattern).repeat(len(row) // len(pattern) + 1)[: len(row)])
