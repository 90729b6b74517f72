"""The four gated activations, and `activation.act_and_mul_quantize_fp8`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from tokenspeed_kernel.numerics.definition import Case, Cost, Inputs, Params, meta, sized, sizes
from tokenspeed_kernel.numerics.harness.options import choice
from tokenspeed_kernel.numerics.quantization import fused
from tokenspeed_kernel.numerics.quantization.fp8 import row_shapes, stored_dtype
from tokenspeed_kernel.numerics.rowwise import (
    APPROXIMATION,
    FLUSHED,
    ROUNDING,
    Exact,
    Operands,
    Plan,
    Results,
    RowInputGenerator,
    Variant,
    copied,
    define_rowwise,
    in_a_projection,
    memory_cases,
    row_reference,
    upcast,
)
from tokenspeed_kernel.ops.activation import gated
from tokenspeed_kernel.ops.activation.formats import MODES
from tokenspeed_kernel.ops.core.arguments import Problem
from tokenspeed_kernel.ops.core.op import Op
from tokenspeed_kernel.ops.core.scalars import float32
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import KernelSpec
from tokenspeed_kernel.signature import FormatSignature

FUSED = "act_and_mul_quantize_fp8"
VALUES = ("normal", "zeros", "tails", "huge", "nonfinite")
_OPTIONS = {"swiglu_oai": ("alpha", "limit"), FUSED: ("activation", "alpha", "limit", *fused.OPTIONS)}
# The intermediate sizes of SmolLM2, Qwen2.5-0.5B, Llama 2 7B, Qwen2.5-7B and 72B, Gemma 2 27B and Llama 3.1 405B.
_SIZES = (1536, 4864, 11008, 18944, 29568, 36864, 53248)
# The limit is no bfloat16 or float16 number, so clipping in those dtypes shows.
_LIMIT = 1.3

# An exponential, a division, and the sums and products around them.
_RELATIVE = 2 * APPROXIMATION + 8 * ROUNDING
# The exponent's factors and their products each round, and exp turns that absolute error into a relative one.
_PER_UNIT_OF_EXPONENT = 4 * ROUNDING
# 1 + erf and 1 + tanh cancel for negative gates, and keep the absolute error of a number near 1.
_CANCELLATION = 8 * ROUNDING


def dimensions(mode: str, params: Params) -> tuple[int, ...]:
    """M, and the output's width K. The options are checked too."""
    choice("values", params.get("values", "normal"), VALUES)
    return sizes(params, "M", "K", options=("values", "enable_pdl", *_OPTIONS.get(mode, ())))


def settings(mode: str, params: Params) -> dict[str, Any]:
    """The kernel's keywords other than its tensors. The limit is an fp32 number, so that clipping is exact."""
    if mode not in _OPTIONS:
        return {}
    activation = choice("activation", params.get("activation", "silu"), tuple(MODES)) if mode == FUSED else mode
    alpha = None if params.get("alpha") is None else float32("shape", "alpha", params["alpha"])
    alpha, limit = gated.with_defaults(
        "shape", activation, alpha, gated.checked_limit("shape", "limit", params.get("limit"))
    )
    found = {"alpha": alpha, "limit": torch.tensor(limit, dtype=torch.float32).item()}
    return {"activation": activation, **found} if mode == FUSED else found


class ActivationInputGenerator(RowInputGenerator):
    """Shape keys M and K, the output's width. Options: `values`, and the op's own keywords."""

    def generate(self, **shape: Any) -> Inputs:
        M, K = dimensions(self.op_mode, shape)
        x = torch.cat(self._halves(M, K, shape.get("values", "normal")), dim=1).to(self.dtype)
        outputs = fused.arguments(shape, x, K) if self.op_mode == FUSED else {"out": self.unwritten(M, K)}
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


def _gated(x: torch.Tensor, activation: str, alpha: float = 1.0, limit: float = math.inf) -> torch.Tensor:
    """Each is the gate times a function that rises from 0 to 1, written so that its lower tail does not cancel."""
    gate, up = x.chunk(2, dim=-1)
    if limit < torch.finfo(x.dtype).max:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation == "gelu":
        share = torch.erfc(-math.sqrt(0.5) * gate) / 2
    elif activation == "gelu_tanh":
        share = torch.sigmoid(math.sqrt(8 / math.pi) * (gate + 0.044715 * gate**3))
    else:
        share = torch.sigmoid(alpha * gate)
    return gate * share * (up + 1 if activation == "swiglu_oai" else up)


def _reference(activation: str, *, x: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    return copied(_gated(upcast(x, out), activation), out)


for _name in "silu", "gelu", "gelu_tanh":
    row_reference(f"activation.{MODES[_name]}", name=f"torch_{MODES[_name]}")(partial(_reference, _name))


@row_reference("activation.swiglu_oai", name="torch_swiglu_oai")
def torch_swiglu_oai(*, x: torch.Tensor, out: torch.Tensor, alpha: float, limit: float) -> torch.Tensor:
    return copied(_gated(upcast(x, out), "swiglu_oai", alpha, limit), out)


@row_reference("activation.act_and_mul_quantize_fp8", name="torch_act_and_mul_quantize_fp8")
def torch_act_and_mul_quantize_fp8(
    *,
    x: torch.Tensor,
    activation: str,
    alpha: float,
    limit: float,
    out: torch.Tensor,
    scales: torch.Tensor | None,
    scale: torch.Tensor | None,
    group_size: int | None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    return fused.quantize_into(_gated(upcast(x, out), activation, alpha, limit), out, scales, scale, group_size)


def _exact(activation: str | None, inputs: Inputs) -> Results:
    """`activation` is None for the op whose inputs name it."""
    activation, limit, x = activation or inputs["activation"], inputs.get("limit", math.inf), inputs["x"].double()
    K = x.shape[1] // 2
    gate, up = x[:, :K], x[:, K:]
    gate = torch.where(gate > limit, limit, gate)
    up = torch.where(up.abs() > limit, up.sign() * limit, up) + (activation == "swiglu_oai")
    if activation in ("gelu", "gelu_tanh"):
        inner = (2 / math.pi) ** 0.5 * gate * (1 + 0.044715 * gate * gate)
        value = gate * (1 + (torch.erf(gate / 2**0.5) if activation == "gelu" else torch.tanh(inner))) / 2 * up
        error = _CANCELLATION * (gate * up).abs()
    else:
        exponent = inputs.get("alpha", 1.0) * gate
        value = gate / (1 + torch.exp(-exponent)) * up
        error = _PER_UNIT_OF_EXPONENT * (value * exponent).abs() / (1 + torch.exp(exponent))
    # The sigmoid, or its product with the gate, may be flushed before the remaining factors apply.
    return {"out": Exact(value, error + _RELATIVE * value.abs() + FLUSHED * (1 + gate.abs()) * up.abs())}


def _operands(plan: Plan) -> Operands:
    if "scale" in plan.options:
        return Operands(("x",), ("out",), ("scale",))
    return Operands(("x",), ("out", "scales") if plan.spec.mode == FUSED else ("out",))


def _options(activation: str) -> Iterator[Variant]:
    if activation == "swiglu_oai":
        yield "alpha", {"alpha": 0.6}
        yield "no limit", {"limit": math.inf}
    if activation in ("silu", "swiglu_oai"):
        yield "limit", {"limit": _LIMIT}
        yield "limit keeps NaN", {"limit": _LIMIT, "values": "nonfinite"}


def _functions(plan: Plan) -> Iterator[Case]:
    """Each activation that the op has, on each kind of value and with each of its options."""
    if plan.spec.mode != FUSED:
        every = plan.is_main or not plan.platform.is_cpu
        yield from plan.values(*VALUES[1:] if every else ("tails", "huge"))
        yield from plan.varied(_options("swiglu_oai") if every and plan.spec.mode == "swiglu_oai" else ())
        return
    for activation in MODES:
        if narrowed := plan.narrowed(activation, [{"activation": activation}]):
            yield from narrowed.values(*VALUES if plan.is_main else ["huge"])
            yield from narrowed.varied(_options(activation) if plan.is_main else ())


def _sizes(plan: Plan, thorough: bool) -> Iterator[Case]:
    if plan.platform.is_cpu:
        # Only a scale per token makes one end of a row depend on the other.
        whole_rows = plan.spec.mode == FUSED and not plan.options.keys() & {"scale", "group_size"}
        shapes = [(3, 333), (1, 32777 if whole_rows else 4104)]
    else:
        shapes = [(19, K) for K in ((7, 333, *_SIZES, 70001) if thorough else (333, 18944, 70001))] + [(70001, 64)]
    return (plan.case("", shape={"M": M, "K": K}) for M, K in shapes)


def _cases(plan: Plan, first: bool) -> Iterator[Case]:
    """The kernel's first plan meets every edge case. Its others meet those that depend on how they differ."""
    if not plan.is_main:
        yield from (*_functions(plan), in_a_projection(plan, _operands(plan))) if first else ()
        return
    yield from _functions(plan) if first else plan.values(*VALUES[1:])
    yield from _sizes(plan, first or "scale" not in plan.options)
    everything = first or not plan.platform.is_cpu
    yield from memory_cases(plan, _operands(plan)) if everything else [in_a_projection(plan, _operands(plan))]
    if plan.spec.mode == FUSED:
        yield from plan.varied(fused.variants(plan))


def _edge_cases(spec: KernelSpec, signature: FormatSignature, platform: PlatformInfo) -> list[Case]:
    # Seven rows hold every special pattern, and the last group of 128 is short.
    shape = {"M": 7, "K": 136} if platform.is_cpu else {"M": 67, "K": 2880}
    plans = [Plan(spec, signature, platform, shape)]
    if spec.mode == FUSED:
        activation = next(name for name in MODES if name in spec.traits.get("activation", MODES))
        plans = fused.granularities(Plan(spec, signature, platform, shape, {"activation": activation}))
    cases = itertools.chain.from_iterable(_cases(plan, plan is plans[0]) for plan in plans)
    return [case for case in cases if plans[0].takes(case)]


def _problem(mode: str, signature: FormatSignature, params: Params) -> Problem:
    (M, K), keywords = dimensions(mode, params), settings(mode, params)
    if mode == FUSED:
        keywords = {"activation": keywords["activation"], **fused.keywords(params)}
    op: Op[Any] = getattr(gated, mode.upper())
    keywords[op.required[0]] = meta((M, 2 * K), stored_dtype(signature))
    return op.problem(**keywords)


def _keys_for(call: Params, platform: PlatformInfo) -> dict[str, Any]:
    return ({"activation": call["activation"]} if "activation" in call else {}) | fused.keys_for(call)


def _cost(mode: str, signature: FormatSignature, params: Params) -> Cost:
    """An exponential, a sum, a division and a product for each result."""
    (M, K), itemsize = dimensions(mode, params), stored_dtype(signature).itemsize
    stored = fused.stored_bytes(params, M, K) if mode == FUSED else {"out": M * K * itemsize}
    return Cost(4 * M * K, {"x": 2 * M * K * itemsize, **stored})


def _register(mode: str, activation: str | None, variants: list[dict[str, Any]]) -> None:
    shapes = partial(row_shapes, variants)
    define_rowwise(
        f"activation.{mode}",
        partial(_exact, activation),
        generator=ActivationInputGenerator,
        standard_shapes=sized(shapes((1, 1), (1, 14336), (259, 14336)), cpu=[{"M": 1, "K": 1}, *shapes((2, 1536))]),
        timing_shapes=sized(
            shapes((1, 14336), (64, 14336), (4096, 14336)),
            cpu=shapes((1, 1536), (128, 1536)),
            interpreter=shapes((1, 256), (16, 256)),
        ),
        hazards=_edge_cases,
        problem=partial(_problem, mode),
        keys_for=_keys_for,
        cost=partial(_cost, mode),
    )


for _activation, _mode in MODES.items():
    _register(_mode, _activation, [{}])
_register(FUSED, None, fused.GRANULARITIES)
