"""The result of `moe.apply` in float64, and how far a kernel may lie from it.

It shares no code with the reference kernel, not even the decoding of weights.
"""

import math
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import attrs
import torch

from tokenspeed_kernel.numerics.definition import (
    Inputs,
)
from tokenspeed_kernel.numerics.gemm.bound import FP32_STEP, accumulation_step
from tokenspeed_kernel.numerics.moe.inputs import in_groups
from tokenspeed_kernel.numerics.moe.problem import FP4_GROUP, FP4_MAX, FP8_GROUP, FP8_MAX
from tokenspeed_kernel.numerics.moe.routers import (
    EXP_STEP,
    Routes,
    exact_routes,
)
from tokenspeed_kernel.numerics.tolerance import Tolerance, finite_part
from tokenspeed_kernel.ops.moe.formats import ALL, INTEGERS
from tokenspeed_kernel.ops.moe.layer import Activation, correction_bias_of, layer_of, scales_of
from tokenspeed_kernel.registry import KernelRegistry

# A sign, two bits of exponent and one of mantissa.
_MAGNITUDES = [(code & 1) / 2 if code < 2 else (2 + (code & 1)) * 2.0 ** ((code >> 1) - 2) for code in range(8)]
_E2M1 = [*_MAGNITUDES, *(-value for value in _MAGNITUDES)]


class Linear(NamedTuple):
    matrix: torch.Tensor
    bias: torch.Tensor
    order: torch.Tensor | None
    drift: torch.Tensor | None  # what the matrix gains if its scales are rounded to bfloat16

    def inputs(self, rows: torch.Tensor) -> torch.Tensor:
        """In the order of the matrix's columns."""
        if self.order is None:
            return rows
        inside = self.order.clamp(0, rows.shape[1] - 1)
        return rows[:, inside].where(inside == self.order, 0.0)

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        return self.inputs(rows) @ self.matrix.T + self.bias


class Visit(NamedTuple):
    """One expert, and the routes to it."""

    tokens: torch.Tensor
    weights: torch.Tensor  # a column
    weight_error: torch.Tensor
    gate_up: Linear  # the gate rows, then the up rows
    down: Linear


def _linear(w: Any, name: str, expert: int) -> Linear:
    layer, stored = layer_of(w), getattr(w, f"{name}_weight")[expert].detach()
    (parts, outputs, inputs), scaling, kind = layer.sizes(name), layer.scaling(name), layer.weight_dtype
    row, column = (torch.arange(size, device=stored.device) for size in (parts * outputs, scaling.order or inputs))
    half, alternates, drift = row // outputs, parts == 2 and layer.interleaved, None
    if alternates:
        row = 2 * (row % outputs) + half
    if kind.endswith("4"):
        codes = stored.view(torch.uint8)[row][:, column // 2].long() >> column % 2 * 4 & 15

    if kind == "unquant":
        matrix = stored.double()[row]
    elif kind in ("fp8", *INTEGERS):
        height, width = scaling.block
        block = row // height if alternates else half * -(-outputs // height) + row % outputs // height
        scales = scales_of(w, name)[expert].double()
        scales = scales if scales.ndim == 2 else scales.reshape(-1, 1)
        at = (half % len(scales) if height == ALL else block)[:, None], column * 0 if width == ALL else column // width
        matrix, zeros = codes.double() if kind == "int4" else stored.double()[row], 8 * (kind == "int4")
        matrix = matrix - (getattr(w, f"{name}_weight_zero_point")[expert][at] if scaling.zeros else zeros)
        if kind == "int4" and width != ALL:
            drift = matrix * (scales.bfloat16().double() - scales)[at]
        matrix = matrix * scales[at]
    else:
        table = torch.tensor(_E2M1, dtype=torch.float64, device=stored.device)
        matrix = stored.double()[row] if kind == "mxfp8" else table[codes]
        scales = getattr(w, f"{name}_weight_scale")[expert]
        if kind == "nvfp4":
            second = getattr(w, f"{name}_weight_scale_2")[expert].double().reshape(-1)
            matrix *= scales.double()[row][:, column // 16] * second[half, None]
        else:
            exponents = scales.view(torch.uint8)[row].double()
            matrix *= (exponents - 127).exp2().masked_fill(exponents == 255, torch.nan)[:, column // 32]
    bias, order = getattr(w, f"{name}_weight_bias", None), None
    if scaling.order:
        order = getattr(w, f"{name}_weight_order")[expert].long()
    return Linear(matrix, matrix.new_zeros(len(row)) if bias is None else bias[expert].double()[row], order, drift)


def _routes(inputs: Inputs) -> Routes:
    if inputs.get("topk_ids") is None:
        return exact_routes(inputs["router_logits"], correction_bias_of(inputs["w"]), layer_of(inputs["w"]).routing)
    weights = inputs["topk_weights"].double()
    return Routes(weights, inputs["topk_ids"].long(), torch.zeros_like(weights))


def visits(inputs: Inputs) -> Iterator[Visit]:
    """Each of this rank's experts that is in use."""
    w, (weights, ids, error) = inputs["w"], _routes(inputs)
    layer = layer_of(w)
    for chosen in sorted(set(ids.flatten().tolist())):
        if 0 <= (expert := chosen - layer.first_expert) < layer.local_experts:
            where = (ids == chosen).nonzero(as_tuple=True)
            projections = _linear(w, "w13", expert), _linear(w, "w2", expert)
            yield Visit(where[0], weights[where][:, None], error[where][:, None], *projections)


def _logit(gate: torch.Tensor, activation: Activation) -> torch.Tensor:
    """The gate is multiplied by the sigmoid of this."""
    if activation.function == "gelu_tanh":
        return math.sqrt(8 / math.pi) * (gate + 0.044715 * gate**3)
    return activation.alpha * gate.clamp_max(activation.limit)


def gate_factor(gate: torch.Tensor, activation: Activation) -> torch.Tensor:
    """Without a gate, this is the whole activation of up."""
    if activation.function == "relu2":
        return gate.clamp_min(0) ** 2
    return gate.clamp_max(activation.limit) / (1 + (-_logit(gate, activation)).exp())


def up_factor(up: torch.Tensor, activation: Activation) -> torch.Tensor:
    return up.clamp(-activation.limit, activation.limit) + activation.beta


@torch.no_grad()
def evaluate(inputs: Inputs) -> torch.Tensor:
    x, activation = inputs["x"].double(), layer_of(inputs["w"]).activation
    out = torch.zeros(x.shape, dtype=torch.float64, device=x.device)
    for visit in visits(inputs):
        gate, *up = visit.gate_up(x[visit.tokens]).chunk(activation.parts, dim=1)
        rows = visit.down(gate_factor(gate, activation) * (up_factor(up[0], activation) if up else 1))
        out.index_add_(0, visit.tokens, visit.weights * rows)
    return out


# The bound, whose terms the manual derives. Errors made before the second GEMM pass through weights of either sign, so
# they add up as independent ones do: by their squares. "Noise" here is such a sum of squared largest errors. Errors
# made after it are added in full.

# A rounding error's standard deviation is at most its largest size over sqrt(3), so this is about seven of them.
_REACH = 4.0


def _fp8_error(values: torch.Tensor, *, known: bool) -> torch.Tensor:
    """With a scale for each group that fits its largest value, or is the next power of two.

    A group that a kernel is `known` to hold loses nothing if both scales are the same and its values are FP8's.
    """
    groups = in_groups(values, FP8_GROUP)
    scale = groups.abs().amax(-1, keepdim=True) / FP8_MAX
    error = torch.maximum(groups.abs() / 16, scale * 2.0**-9)
    if known:
        power = scale.log2().round().exp2()
        held = (groups / power).to(torch.float8_e4m3fn).double() * power == groups
        error = error.masked_fill((held & ((scale / power - 1).abs() < 1e-12)).all(-1, keepdim=True), 0.0)
    return error.flatten(1)[:, : values.shape[1]]


def _fp4_error(values: torch.Tensor, input_scale: torch.Tensor) -> torch.Tensor:
    """Half a step of FP4, under a block scale that was rounded to e4m3 and may be subnormal."""
    groups = in_groups(values, FP4_GROUP).abs()
    scale = groups.amax(-1, keepdim=True) / FP4_MAX * 17 / 16
    error = (groups / 4).clamp(scale / 4, scale) + FP4_MAX * 2.0**-10 * input_scale.double().max()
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

    def gemm(
        self, linear: Linear, rows: torch.Tensor, noise: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The result, the noise that reaches it, and the error of its sum and of rounding it to x's dtype."""
        result, squares = linear(rows), linear.matrix.square().T
        rows, noise = linear.inputs(rows), linear.inputs(noise)
        spread, noise = rows.square() @ squares, noise @ squares
        if layer_of(self.w).weight_dtype in ("fp8", *INTEGERS):
            noise += (torch.finfo(self.dtype).eps / 2) ** 2 * spread  # Weights dequantized to x's dtype.
        step = accumulation_step(rows.shape[1], fp8=not {"fp8", "fp4"}.isdisjoint(self.activation_rounding))
        # The bias may be what the accumulator starts from.
        error = step * ((result - linear.bias).abs() + 2 * spread.sqrt() + linear.bias.abs())
        if linear.drift is not None and self.dtype == torch.bfloat16:
            error += (rows @ linear.drift.T).abs()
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
    """The input of the second GEMM, and its noise."""
    activation = layer_of(arithmetic.w).activation
    both, noise, error = arithmetic.gemm(gate_up, x, arithmetic.quantization(x, "w13"))
    if activation.function == "relu2":
        h, noise = _through(gate_factor, both, noise + error.square(), activation)
        return h, noise + (FP32_STEP * h + arithmetic.rounding(h)).square() + arithmetic.quantization(h, "w2")
    (gate, up), (gate_noise, up_noise) = both.chunk(2, dim=1), (noise + error.square()).chunk(2, dim=1)
    left, left_noise = _through(gate_factor, gate, gate_noise, activation)
    right, right_noise = _through(up_factor, up, up_noise, activation)
    h = left * right
    logit = _logit(gate, activation)
    # A cube grows fast, but where the sigmoid has reached 1, an error in its argument does nothing.
    exp_error = EXP_STEP * (2 + (logit.clamp_max(32) if activation.function == "gelu_tanh" else logit).abs()) * h.abs()
    noise = left_noise * (right.square() + right_noise) + left.square() * right_noise
    return h, noise + (exp_error + arithmetic.rounding(h)).square() + arithmetic.quantization(h, "w2")


def _bound(inputs: Inputs, arithmetic: _Arithmetic) -> torch.Tensor:
    x = inputs["x"].double()
    out, noise, error = (torch.zeros(x.shape, dtype=torch.float64, device=x.device) for _ in range(3))
    # The fp32 sum of a token's weighted rows.
    combine_step = (layer_of(arithmetic.w).routing.top_k + 1) * FP32_STEP
    for visit in visits(inputs):
        h, h_noise = _hidden(arithmetic, visit.gate_up, x[visit.tokens])
        rows, row_noise, row_error = arithmetic.gemm(visit.down, h, h_noise)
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
