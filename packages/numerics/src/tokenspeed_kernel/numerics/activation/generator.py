"""The shapes, options and inputs of the gated activations."""

import math
from typing import Any

import torch

from tokenspeed_kernel.numerics.definition import Inputs, Params, sizes
from tokenspeed_kernel.numerics.harness.options import choice
from tokenspeed_kernel.numerics.rowwise import fp8
from tokenspeed_kernel.numerics.rowwise.generator import RowInputGenerator
from tokenspeed_kernel.ops.activation.checks import checked_settings

FUSED = "act_and_mul_quantize_fp8"
VALUES = ("normal", "zeros", "tails", "huge", "nonfinite")
_OPTIONS = {"swiglu_oai": ("alpha", "limit"), FUSED: ("activation", "alpha", "limit", *fp8.OPTIONS)}


def dimensions(mode: str, params: Params) -> tuple[int, ...]:
    """M, and the output's width K. The options are checked too."""
    choice("values", params.get("values", "normal"), VALUES)
    return sizes(params, "M", "K", options=("values", "enable_pdl", *_OPTIONS.get(mode, ())))


def settings(mode: str, params: Params) -> dict[str, Any]:
    """The kernel's keywords other than its tensors. The limit is an fp32 number, so that clipping is exact."""
    if mode not in _OPTIONS:
        return {}
    activation = params.get("activation", "silu") if mode == FUSED else mode
    found = checked_settings("shape", activation, params.get("alpha"), params.get("limit"))
    found["limit"] = torch.tensor(found["limit"], dtype=torch.float32).item()
    return found if mode == FUSED else {"alpha": found["alpha"], "limit": found["limit"]}


class ActivationInputGenerator(RowInputGenerator):
    """Shape keys M and K, the output's width. Options: `values`, and the op's own keywords."""

    def generate(self, **shape: Any) -> Inputs:
        M, K = dimensions(self.op_mode, shape)
        x = torch.cat(self._halves(M, K, shape.get("values", "normal")), dim=1).to(self.dtype)
        outputs = fp8.arguments(shape, x, K) if self.op_mode == FUSED else {"out": self.unwritten(M, K)}
        return {"x": x} | settings(self.op_mode, shape) | outputs | self.hints(shape)

    def _halves(self, M: int, K: int, values: str) -> tuple[torch.Tensor, torch.Tensor]:
        """Some of both halves lie past the default limit, on each side."""
        gate, up = 4 * self.unlike_rows(M, K), 4 * self.unlike_rows(M, K)
        gate[:, 1::16], up[:, 2::16] = (self.within(12, *half.shape) for half in (gate[:, 1::16], up[:, 2::16]))
        # Every second row has its largest result last, so a maximum that misses the tail is wrong.
        gate[::2, -1], up[::2, -1] = 60.0, -60.0
        if values == "zeros":
            gate[::2], gate[:, : K // 2] = 0.0, 0.0
        elif values == "tails":  # exp overflows fp32 past 88.
            gate = self.within(110, M, K)
        elif values == "huge":  # in one half at a time, so that the result fits
            largest = min(torch.finfo(self.dtype).max / 4, 1e30)
            gate, up = self.within(1, M, K), self.within(1, M, K)
            gate[::2] *= largest
            up[1::2] *= largest
        elif values == "nonfinite":
            gate[1::7, ::3], up[2::7, -1], gate[3::7, 0], up[3::7, 0] = math.nan, math.nan, math.inf, 2.0
            gate[4::7], up[4::7, 0], up[4::7, -1] = 1.5, math.inf, -math.inf
            gate[5::7] = math.nan
        return gate, up
