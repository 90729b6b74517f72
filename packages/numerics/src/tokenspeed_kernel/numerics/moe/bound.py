"""How far a right expert layer can be from the exact one. docs/verification.md derives each term.

Errors made before the second product pass through weights of either sign, so they add up as independent ones do: by
their squares. "Noise" here is such a sum of squared largest errors. Errors made after it are added in full.
"""

from collections.abc import Callable, Collection
from typing import Any

import attrs
import torch
from torch.nn.functional import pad

from tokenspeed_kernel.numerics.definition import Inputs
from tokenspeed_kernel.numerics.gemm.bound import FP32_STEP, accumulation_step
from tokenspeed_kernel.numerics.moe.exact import Linear, gate_factor, up_factor, visits
from tokenspeed_kernel.numerics.moe.routing import EXP_STEP
from tokenspeed_kernel.numerics.tolerance import Tolerance, finite_part
from tokenspeed_kernel.ops.moe.layer import Activation, layer_of
from tokenspeed_kernel.registry import KernelRegistry

# A rounding error's standard deviation is at most its largest size over sqrt(3), so this is about seven of them.
_REACH = 4.0
FP8_GROUP, FP8_MAX = 128, 448.0
_FP4_GROUP, _FP4_MAX = 16, 6.0


def grouped(values: torch.Tensor, size: int) -> torch.Tensor:
    """[rows, K] as [rows, groups, size], padded with zeros."""
    return pad(values, (0, -values.shape[1] % size)).reshape(len(values), -1, size)


def _fp8_error(values: torch.Tensor, *, known: bool) -> torch.Tensor:
    """With a scale for each group that fits its largest value, or is the next power of two.

    A group that a kernel is `known` to hold loses nothing if both scales are the same and its values are FP8's.
    """
    groups = grouped(values, FP8_GROUP)
    scale = groups.abs().amax(-1, keepdim=True) / FP8_MAX
    error = torch.maximum(groups.abs() / 16, scale * 2.0**-9)
    if known:
        power = scale.log2().round().exp2()
        held = (groups / power).to(torch.float8_e4m3fn).double() * power == groups
        error = error.masked_fill((held & ((scale / power - 1).abs() < 1e-12)).all(-1, keepdim=True), 0.0)
    return error.flatten(1)[:, : values.shape[1]]


def _fp4_error(values: torch.Tensor, input_scale: torch.Tensor) -> torch.Tensor:
    """Half a step of FP4, under a block scale that was rounded to e4m3 and may be subnormal."""
    groups = grouped(values, _FP4_GROUP).abs()
    scale = groups.amax(-1, keepdim=True) / _FP4_MAX * 17 / 16
    error = (groups / 4).clamp(scale / 4, scale) + _FP4_MAX * 2.0**-10 * input_scale.double().max()
    return error.flatten(1)[:, : values.shape[1]]


@attrs.frozen
class _Arithmetic:
    """What one kernel may do to one layer."""

    w: Any
    dtype: torch.dtype
    activation_rounding: Collection[str]

    def rounding(self, values: torch.Tensor) -> torch.Tensor:
        limits = torch.finfo(self.dtype)
        return limits.eps / 2 * values.abs().clamp_min(limits.smallest_normal)

    def quantization(self, values: torch.Tensor, name: str) -> torch.Tensor:
        """The noise of the activations that meet the weights `name`."""
        error = torch.zeros_like(values)
        if "fp8" in self.activation_rounding:
            error = _fp8_error(values, known=name == "w13")
        if "fp4" in self.activation_rounding:
            error = torch.maximum(error, _fp4_error(values, getattr(self.w, f"{name}_input_scale")))
        return error.square()

    def product(
        self, linear: Linear, rows: torch.Tensor, noise: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The result, the noise that reaches it, and the error of its sum and of rounding it to x's dtype."""
        result, squares = linear(rows), linear.matrix.square().T
        spread, noise = rows.square() @ squares, noise @ squares
        if layer_of(self.w).weight_dtype == "fp8":
            noise += (torch.finfo(self.dtype).eps / 2) ** 2 * spread  # Weights dequantized to x's dtype.
        step = accumulation_step(rows.shape[1], fp8=not {"fp8", "fp4"}.isdisjoint(self.activation_rounding))
        # The bias may be what the accumulator starts from.
        error = step * ((result - linear.bias).abs() + 2 * spread.sqrt() + linear.bias.abs())
        return result, noise, error + self.rounding(result.abs() + error)


def _through(
    function: Callable[[torch.Tensor, Activation], torch.Tensor],
    values: torch.Tensor,
    noise: torch.Tensor,
    activation: Activation,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The function and its noise. The slope at the value itself would miss a limit that the error can cross."""
    result, reach = function(values, activation), _REACH * noise.sqrt()
    below, above = ((function(values + step, activation) - result).abs() for step in (-reach, reach))
    return result, (torch.maximum(below, above) / _REACH).square()


def _hidden(arithmetic: _Arithmetic, gate_up: Linear, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The input of the second product, and its noise."""
    activation = layer_of(arithmetic.w).activation
    both, noise, error = arithmetic.product(gate_up, x, arithmetic.quantization(x, "w13"))
    (gate, up), (gate_noise, up_noise) = both.chunk(2, dim=1), (noise + error.square()).chunk(2, dim=1)
    left, left_noise = _through(gate_factor, gate, gate_noise, activation)
    right, right_noise = _through(up_factor, up, up_noise, activation)
    h = left * right
    exp_error = EXP_STEP * (2 + (activation.alpha * gate.clamp_max(activation.limit)).abs()) * h.abs()
    noise = left_noise * (right.square() + right_noise) + left.square() * right_noise
    return h, noise + (exp_error + arithmetic.rounding(h)).square() + arithmetic.quantization(h, "w2")


def _bound(inputs: Inputs, arithmetic: _Arithmetic) -> torch.Tensor:
    x = inputs["x"].double()
    out, noise, error = (torch.zeros(x.shape, dtype=torch.float64, device=x.device) for _ in range(3))
    # The fp32 sum of a token's weighted rows.
    combine_step = (layer_of(arithmetic.w).routing.top_k + 1) * FP32_STEP
    for visit in visits(inputs):
        h, h_noise = _hidden(arithmetic, visit.gate_up, x[visit.tokens])
        rows, row_noise, row_error = arithmetic.product(visit.down, h, h_noise)
        weights = visit.weights.abs()
        # A token that names an expert twice gets the same error twice, which is no independent one.
        repeats = visit.tokens.bincount()[visit.tokens, None]
        out.index_add_(0, visit.tokens, visit.weights * rows)
        noise.index_add_(0, visit.tokens, repeats * weights.square() * row_noise)
        weighting = (visit.weight_error + combine_step * weights) * rows.abs()
        error.index_add_(0, visit.tokens, weights * row_error + weighting)
    error += _REACH * noise.sqrt()
    # A token that none of this rank's experts serves must be exactly zero.
    return (error + arithmetic.rounding(out.abs() + error)).masked_fill(error == 0, 0.0)


@torch.no_grad()
def apply_tolerance(
    dtype: torch.dtype, *, inputs: Inputs, activation_rounding: Collection[str] | None = None, **shape: Any
) -> Tolerance:
    """A bound for each element of a finalized `moe.apply`, given a kernel's arguments before any weight preprocessor.

    `activation_rounding` defaults to that trait of the plan's kernel.
    """
    if activation_rounding is None:
        spec = KernelRegistry.get().get_by_name(inputs["plan"]["apply_kernel_name"])
        activation_rounding = spec.traits.get("activation_rounding", ()) if spec else ()
    bound = _bound(inputs, _Arithmetic(inputs["w"], inputs["x"].dtype, activation_rounding))
    return Tolerance(finite_part(bound), 0.0)
