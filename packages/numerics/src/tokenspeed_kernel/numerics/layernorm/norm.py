"""`layernorm.rmsnorm`, `layernorm.qk_rmsnorm` and `layernorm.rmsnorm_quantize_fp8`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import attrs
import torch

from tokenspeed_kernel.numerics import layouts
from tokenspeed_kernel.numerics.check import main_dtype
from tokenspeed_kernel.numerics.definition import (
    Case,
    Cost,
    Inputs,
    Params,
    dtype_name,
    dtype_option,
    meta,
    sized,
    sizes,
)
from tokenspeed_kernel.numerics.harness.options import choice, flag_option, number_option
from tokenspeed_kernel.numerics.quantization import fused
from tokenspeed_kernel.numerics.quantization.fp8 import row_shapes, stored_dtype
from tokenspeed_kernel.numerics.rowwise import (
    APPROXIMATION,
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
from tokenspeed_kernel.ops.core.arguments import Problem
from tokenspeed_kernel.ops.layernorm import formats
from tokenspeed_kernel.ops.layernorm.norm import QK_RMSNORM, RMSNORM, RMSNORM_QUANTIZE_FP8
from tokenspeed_kernel.ops.quantization.formats import FLOAT_DTYPES
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import KernelSpec
from tokenspeed_kernel.signature import FormatSignature

FUSED, PER_HEAD = "rmsnorm_quantize_fp8", "qk_rmsnorm"
VALUES = ("normal", "zeros", "tiny", "huge", "nonfinite")
HEAD_KEYS = ("tokens", "num_q_heads", "num_kv_heads", "head_dim")
_OPTIONS = ("values", "eps", "gemma", "weight_dtype", "enable_pdl")

# SmolLM2, Qwen2.5-0.5B, GPT-OSS, Gemma 2 9B, Qwen3-32B, DeepSeek-V3 and Llama 3.1 405B.
_HIDDEN_SIZES = (576, 896, 2880, 3584, 5120, 7168, 16384)
_LONG_ROWS = (16392, 32768, 32776, 70001)
# Query heads, key heads and their size: Qwen3-0.6B and 235B, Gemma 3 1B and 27B, and sizes that are no power of two.
_HEADS = ((16, 8, 128), (64, 4, 128), (4, 1, 256), (32, 16, 128), (14, 2, 64), (12, 3, 80), (9, 9, 96), (2, 1, 5120))
_PER_HEAD = Operands(("q", "k"), ("q_out", "k_out"), ("q_weight", "k_weight"), rows="tokens", rank=3)

# A sum of squares may be shared by as few lanes as this, each adding its part in turn, and joined in a tree this deep.
_LANES, _TREE = 256, 16
# A square, its addition, and two products.
_FLOPS = 4


def dimensions(mode: str, params: Params) -> tuple[int, ...]:
    """M and K, or the `HEAD_KEYS`. The options are checked too."""
    choice("values", params.get("values", "normal"), VALUES)
    if (number_option(params, "eps") or 0) < 0:
        raise ValueError(f"shape entry 'eps' must not be negative, got {params['eps']!r}")
    if mode == PER_HEAD:
        return sizes(params, *HEAD_KEYS, options=_OPTIONS)
    return sizes(params, "M", "K", options=(*_OPTIONS, "residual", *(fused.OPTIONS if mode == FUSED else ())))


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
        inputs |= fused.arguments(shape, inputs["x"], K) if self.op_mode == FUSED else {"out": self.unwritten(M, K)}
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


def _norm(x: torch.Tensor, weight: torch.Tensor, eps: float, gemma: bool) -> torch.Tensor:
    factors = weight.detach().to(x.dtype)
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * (1 + factors if gemma else factors)


def _sum(x: torch.Tensor, residual: torch.Tensor | None) -> torch.Tensor:
    return x if residual is None else x.detach().float() + residual.detach().float()


@row_reference("layernorm.rmsnorm", name="torch_rmsnorm")
def torch_rmsnorm(
    *,
    x: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    gemma: bool,
    residual: torch.Tensor | None,
    out: torch.Tensor,
    residual_out: torch.Tensor | None,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    total = _sum(x, residual)
    copied(_norm(upcast(total, out), weight, eps, gemma), out)
    return out if residual_out is None else (out, copied(total, residual_out))


@row_reference(
    "layernorm.qk_rmsnorm", name="torch_qk_rmsnorm", formats=[formats.qk_signature(dtype) for dtype in FLOAT_DTYPES]
)
def torch_qk_rmsnorm(
    *,
    q: torch.Tensor,
    k: torch.Tensor,
    q_weight: torch.Tensor,
    k_weight: torch.Tensor,
    eps: float,
    gemma: bool,
    q_out: torch.Tensor,
    k_out: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    return (
        copied(_norm(upcast(q, q_out), q_weight, eps, gemma), q_out),
        copied(_norm(upcast(k, k_out), k_weight, eps, gemma), k_out),
    )


@row_reference("layernorm.rmsnorm_quantize_fp8", name="torch_rmsnorm_quantize_fp8")
def torch_rmsnorm_quantize_fp8(
    *,
    x: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    gemma: bool,
    residual: torch.Tensor | None,
    residual_out: torch.Tensor | None,
    out: torch.Tensor,
    scales: torch.Tensor | None,
    scale: torch.Tensor | None,
    group_size: int | None,
) -> tuple[torch.Tensor | None, ...]:
    total = _sum(x, residual)
    quantized = fused.quantize_into(_norm(upcast(total, out), weight, eps, gemma), out, scales, scale, group_size)
    return quantized if residual_out is None else (*quantized, copied(total, residual_out))


def _exact_norm(x: torch.Tensor, weight: torch.Tensor, inputs: Inputs) -> Exact:
    K = x.shape[-1]
    root = torch.sqrt(torch.einsum("...k,...k->...", x, x) / K + inputs["eps"])
    value = x / root[..., None] * (weight.double() + inputs["gemma"])
    # Squares are positive, so nothing cancels: squaring, each addition on the way, the mean and eps count once each.
    mean = (1 + K / _LANES + _TREE + 2) * ROUNDING + APPROXIMATION
    # The root halves that. It may be a square root and a division, and then come 1 + weight and two products.
    return Exact(value, value.abs() * (mean / 2 + 2 * APPROXIMATION + 3 * ROUNDING))


def _exact_rows(inputs: Inputs) -> Results:
    """The fp32 sum is what is normalised, and what is rounded into `residual_out`."""
    x, residual = inputs["x"].double(), inputs["residual"]
    if residual is None:
        return {"out": _exact_norm(x, inputs["weight"], inputs)}
    total = (x + residual.double()).float()
    return {"out": _exact_norm(total.double(), inputs["weight"], inputs), "residual_out": total}


def _exact_heads(inputs: Inputs) -> Results:
    return {f"{name}_out": _exact_norm(inputs[name].double(), inputs[f"{name}_weight"], inputs) for name in "qk"}


def head_shape(*sizes: int) -> dict[str, int]:
    return dict(zip(HEAD_KEYS, sizes, strict=True))


def _in_place(replaced: dict[str, str], kernel: Callable[..., Any], inputs: Inputs) -> Any:
    """Each output that `replaced` gives for an input starts with that input's values, and is passed as both."""
    return kernel(**inputs | {name: inputs[output].copy_(inputs[name]) for name, output in replaced.items()})


def _operands(plan: Plan) -> Operands:
    if plan.spec.mode == PER_HEAD:
        return _PER_HEAD
    summed, quantized, static = plan.options["residual"], plan.spec.mode == FUSED, "scale" in plan.options
    outputs = ("out", *["scales"] * (quantized and not static), *["residual_out"] * summed)
    return Operands(("x", "residual") if summed else ("x",), outputs, ("weight", "scale") if static else ("weight",))


def _options(plan: Plan) -> Iterator[Variant]:
    yield "large eps", {"eps": 0.25}
    yield "no eps", {"eps": 0.0}
    yield "no gemma" if plan.options["gemma"] else "gemma", {"gemma": not plan.options["gemma"]}
    for dtype in FLOAT_DTYPES:
        if dtype != main_dtype(plan.signature):
            yield f"{dtype_name(dtype)} weight", {"weight_dtype": dtype}


def _in_place_cases(plan: Plan) -> Iterator[Case]:
    forms = []
    if plan.spec.mode != FUSED:
        forms.append({"x": "out", "residual": "residual_out"} if plan.options["residual"] else {"x": "out"})
    elif plan.options["residual"]:
        forms.append({"residual": "residual_out"})
    if plan.options["residual"]:
        forms.append({"x": "residual_out"})
    sliced = dict.fromkeys(("out", "residual_out"), layouts.padded)
    for replaced in forms:
        name, run = f"in place of {' and '.join(replaced)}", partial(_in_place, replaced)
        yield plan.case(name, run=run)
        # A row that is too long for one pass is read again after some of it has been written.
        long = {"M": 1, "K": 16392} if plan.platform.is_cpu else {"M": 300, "K": 32760}
        yield plan.case(f"{name}, padded", shape=long, layouts=sliced, run=run)


def _sizes(plan: Plan, thorough: bool) -> Iterator[Case]:
    on_cpu = plan.platform.is_cpu
    if plan.spec.mode == PER_HEAD:
        for heads in (
            ((3, 1, 1), (1, 2, 33), (1, 1, 1160)) if on_cpu else (*_HEADS, (3, 1, 1), (5, 7, 33), (1, 1, 32776))
        ):
            yield plan.case("", shape=head_shape(2 if on_cpu else 19, *heads))
        yield plan.case("heads first", layouts=dict.fromkeys(("q", "k"), layouts.heads_first))
        if not on_cpu:
            yield plan.case("more tokens than a grid axis", shape=head_shape(70001, 2, 1, 32))
    elif on_cpu:
        for M, K in ((3, 333), (1, 32777)):
            yield plan.case("", shape={"M": M, "K": K})
    else:
        for K in (7, 333, *_HIDDEN_SIZES, *_LONG_ROWS) if thorough else (333, 7168, 32760, 70001):
            yield plan.case("", shape={"M": 19, "K": K})
        yield plan.case("more rows than a grid axis", shape={"M": 70001, "K": 64})


def _cases(plan: Plan, first: bool) -> Iterator[Case]:
    """The kernel's first plan meets every edge case. Its others meet those that depend on how they differ."""
    if not plan.is_main:
        if first:
            yield from plan.values("huge", "nonfinite")
            other = torch.bfloat16 if main_dtype(plan.signature) == torch.float32 else torch.float32
            yield plan.case("large eps and gemma", {"eps": 0.25, "gemma": True})
            yield plan.case(f"{dtype_name(other)} weight", {"weight_dtype": other})
            yield in_a_projection(plan, _operands(plan))
            yield from () if plan.platform.is_cpu else _sizes(plan, thorough=False)
        return
    yield from plan.values(*VALUES[1:])
    yield from _sizes(plan, first)
    everything = first or not plan.platform.is_cpu
    if first:
        yield from plan.varied(_options(plan))
    yield from memory_cases(plan, _operands(plan)) if everything else [in_a_projection(plan, _operands(plan))]
    if plan.spec.mode == FUSED:
        yield from plan.varied(fused.variants(plan))
        yield plan.case("residual toggled", {"residual": not plan.options["residual"]})
    if plan.spec.mode == "rmsnorm" or (plan.spec.mode == FUSED and everything):
        yield from _in_place_cases(plan)


def _edge_cases(spec: KernelSpec, signature: FormatSignature, platform: PlatformInfo) -> list[Case]:
    gemma = False not in spec.traits.get("gemma", {False})
    if spec.mode == PER_HEAD:
        shape = head_shape(3, 3, 2, 24) if platform.is_cpu else head_shape(67, 12, 3, 96)
        plans = [Plan(spec, signature, platform, shape, {"gemma": gemma})]
    else:
        # Seven rows hold every special pattern, and the last group of 128 is short.
        base = Plan(spec, signature, platform, {"M": 7, "K": 136} if platform.is_cpu else {"M": 67, "K": 2880})
        plans = [
            attrs.evolve(base, options={"gemma": gemma, "residual": summed}, name="residual" if summed else "")
            for summed in (True, False)
            if summed in spec.traits.get("has_residual", {summed})
        ]
        if spec.mode == FUSED:
            plans = fused.granularities(plans[0])
    cases = itertools.chain.from_iterable(_cases(plan, plan is plans[0]) for plan in plans)
    return [case for case in cases if plans[0].takes(case)]


def _problem(mode: str, signature: FormatSignature, params: Params) -> Problem:
    shape, dtype = dimensions(mode, params), stored_dtype(signature, "q" if mode == PER_HEAD else "x")
    weight = meta(shape[-1:], weight_dtype(params, dtype))
    call: dict[str, Any] = {"eps": 0.0, "gemma": flag_option(params, "gemma")}
    if mode == PER_HEAD:
        tokens, q_heads, k_heads, D = shape
        q, k = meta((tokens, q_heads, D), dtype), meta((tokens, k_heads, D), dtype)
        return QK_RMSNORM.problem(q=q, k=k, q_weight=weight, k_weight=weight, **call)
    x = meta(shape, dtype)
    call |= {"x": x, "weight": weight, "residual": x if flag_option(params, "residual") else None}
    return RMSNORM_QUANTIZE_FP8.problem(**call, **fused.keywords(params)) if mode == FUSED else RMSNORM.problem(**call)


def _keys_for(call: Params, platform: PlatformInfo) -> dict[str, Any]:
    keys: dict[str, Any] = {
        key: True for key, trait in (("gemma", "gemma"), ("residual", "has_residual")) if call.get(trait)
    }
    return keys | ({} if call.get("same_weight_dtype", True) else {"weight_dtype": "fp32"}) | fused.keys_for(call)


def _row_cost(mode: str, signature: FormatSignature, params: Params) -> Cost:
    (M, K), dtype, summed = dimensions(mode, params), stored_dtype(signature), flag_option(params, "residual")
    matrices = ("x", "out", "residual", "residual_out") if summed else ("x", "out")
    moved = dict.fromkeys(matrices, M * K * dtype.itemsize) | {"weight": K * weight_dtype(params, dtype).itemsize}
    return Cost((_FLOPS + summed) * M * K, moved | fused.stored_bytes(params, M, K) if mode == FUSED else moved)


def _head_cost(signature: FormatSignature, params: Params) -> Cost:
    (tokens, q_heads, k_heads, D), dtype = dimensions(PER_HEAD, params), stored_dtype(signature, "q")
    q, k = (tokens * heads * D * dtype.itemsize for heads in (q_heads, k_heads))
    moved = {"q": q, "k": k, "q_out": q, "k_out": k, "weights": 2 * D * weight_dtype(params, dtype).itemsize}
    return Cost(_FLOPS * tokens * (q_heads + k_heads) * D, moved)


def _register_rows(mode: str, variants: list[dict[str, Any]]) -> None:
    shapes = partial(row_shapes, variants)
    define_rowwise(
        f"layernorm.{mode}",
        _exact_rows,
        generator=NormInputGenerator,
        standard_shapes=sized(shapes((1, 1), (1, 4096), (515, 4096)), cpu=[{"M": 1, "K": 1}, *shapes((3, 576))]),
        timing_shapes=sized(
            shapes((1, 4096), (64, 4096), (1024, 4096), (8192, 7168)),
            cpu=shapes((1, 1024), (128, 1024)),
            interpreter=shapes((1, 256), (16, 256)),
        ),
        hazards=_edge_cases,
        problem=partial(_problem, mode),
        keys_for=_keys_for,
        cost=partial(_row_cost, mode),
    )


_register_rows("rmsnorm", [{}, {"residual": True}])
_register_rows(FUSED, [{}, *({"residual": True, **granularity} for granularity in fused.GRANULARITIES)])
define_rowwise(
    QK_RMSNORM.id,
    _exact_heads,
    formats.qk_signature,
    generator=NormInputGenerator,
    standard_shapes=sized(
        [head_shape(tokens, 32, 8, 128) for tokens in (1, 515)],
        cpu=[head_shape(1, 1, 1, 8), head_shape(5, 4, 2, 128)],
    ),
    timing_shapes=sized(
        [head_shape(tokens, 32, 8, 128) for tokens in (1, 64, 8192)],
        cpu=[head_shape(tokens, 16, 8, 128) for tokens in (1, 128)],
        interpreter=[head_shape(tokens, 4, 2, 64) for tokens in (1, 16)],
    ),
    hazards=_edge_cases,
    problem=partial(_problem, PER_HEAD),
    keys_for=_keys_for,
    cost=_head_cost,
)
