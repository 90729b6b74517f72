"""The shapes, options and inputs of the norms."""

import math
from typing import Any

import torch

from tokenspeed_kernel.numerics.definition import Inputs, Params, dtype_option, sizes
from tokenspeed_kernel.numerics.harness.options import choice, flag_option, number_option
from tokenspeed_kernel.numerics.rowwise import fp8
from tokenspeed_kernel.numerics.rowwise.generator import RowInputGenerator
from tokenspeed_kernel.ops.quantization.formats import FLOAT_DTYPES

FUSED, PER_HEAD = "rmsnorm_quantize_fp8", "qk_rmsnorm"
VALUES = ("normal", "zeros", "tiny", "huge", "nonfinite")
HEAD_KEYS = ("tokens", "num_q_heads", "num_kv_heads", "head_dim")
_OPTIONS = ("values", "eps", "gemma", "weight_dtype", "enable_pdl")


def dimensions(mode: str, params: Params) -> tuple[int, ...]:
    """M and K, or the `HEAD_KEYS`. The options are checked too."""
    choice("values", params.get("values", "normal"), VALUES)
    if (number_option(params, "eps") or 0) < 0:
        raise ValueError(f"shape entry 'eps' must not be negative, got {params['eps']!r}")
    if mode == PER_HEAD:
        return sizes(params, *HEAD_KEYS, options=_OPTIONS)
    return sizes(params, "M", "K", options=(*_OPTIONS, "residual", *(fp8.OPTIONS if mode == FUSED else ())))


def weight_dtype(params: Params, dtype: torch.dtype) -> torch.dtype:
    chosen: torch.dtype = choice("weight_dtype", dtype_option(params.get("weight_dtype", dtype)), FLOAT_DTYPES)
    return chosen


class NormInputGenerator(RowInputGenerator):
    """Options: `eps`, `gemma`, `residual`, `weight_dtype`, `values`, and the quantizing op's own keywords."""

    def generate(self, **shape: Any) -> Inputs:
        size = dimensions(self.op_mode, shape)
        values = shape.get("values", "normal")
        inputs: Inputs = {"eps": float(shape.get("eps", 1e-6)), "gemma": flag_option(shape, "gemma")}
        inputs |= self.hints(shape)
        if self.op_mode == PER_HEAD:
            tokens, *heads, D = size
            for name, count in zip("qk", heads, strict=True):
                inputs[name] = self._rows(tokens * count, D, values).view(tokens, count, D)
                inputs[f"{name}_weight"] = self._weight(D, shape)
                inputs[f"{name}_out"] = self.unwritten(tokens, count, D)
            return inputs
        M, K = size
        inputs |= {"x": self._rows(M, K, values), "weight": self._weight(K, shape)}
        inputs |= fp8.arguments(shape, inputs["x"], K) if self.op_mode == FUSED else {"out": self.unwritten(M, K)}
        if not flag_option(shape, "residual"):
            return inputs | {"residual": None, "residual_out": None}
        residual = self._rows(M, K, "normal" if values == "nonfinite" else values)
        if values == "nonfinite":
            residual[-1, 0] = math.nan
        return inputs | {"residual": residual, "residual_out": self.unwritten(M, K)}

    def _weight(self, K: int, shape: Params) -> torch.Tensor:
        weight = self.normal(K)
        weight[-1] = 2.0
        return weight.to(weight_dtype(shape, self.dtype))

    def _rows(self, M: int, K: int, values: str) -> torch.Tensor:
        x = self.unlike_rows(M, K)
        # Every second row ends in an outlier, so a sum or a maximum that misses the tail is wrong.
        x[::2, -1] = -x[::2].norm(dim=1)
        if values == "zeros":
            x[::2], x[:, : K // 2] = 0.0, 0.0
        elif values == "tiny":  # The mean square is about the default eps.
            x *= 1e-3
        elif values == "huge":  # The squares overflow float16, and so do some sums. They fit fp32.
            x = self.within(min(torch.finfo(self.dtype).max, 2.0**50), M, K)
        elif values == "nonfinite":
            x[1::7, K // 2], x[3::7, -1], x[4::7, 0] = math.nan, math.inf, -math.inf
        return x.to(self.dtype)
