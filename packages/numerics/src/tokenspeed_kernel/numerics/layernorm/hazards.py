"""The options and hazards that every norm meets."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import attrs
import torch

from tokenspeed_kernel.numerics import layouts
from tokenspeed_kernel.numerics.definition import Case, Inputs, dtype_name
from tokenspeed_kernel.numerics.harness.check import main_dtype
from tokenspeed_kernel.numerics.layernorm.generator import FUSED, HEAD_KEYS, PER_HEAD, VALUES
from tokenspeed_kernel.numerics.rowwise import fp8
from tokenspeed_kernel.numerics.rowwise.cases import Operands, Plan, Variant, in_a_projection, memory_cases
from tokenspeed_kernel.ops.quantization.formats import FLOAT_DTYPES
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import KernelSpec
from tokenspeed_kernel.signature import FormatSignature

# SmolLM2, Qwen2.5-0.5B, GPT-OSS, Gemma 2 9B, Qwen3-32B, DeepSeek-V3 and Llama 3.1 405B.
_HIDDEN_SIZES = (576, 896, 2880, 3584, 5120, 7168, 16384)
_LONG_ROWS = (16392, 32768, 32776, 70001)
# Query heads, key heads and their size: Qwen3-0.6B and 235B, Gemma 3 1B and 27B, and sizes that are no power of two.
_HEADS = ((16, 8, 128), (64, 4, 128), (4, 1, 256), (32, 16, 128), (14, 2, 64), (12, 3, 80), (9, 9, 96), (2, 1, 5120))
_PER_HEAD = Operands(("q", "k"), ("q_out", "k_out"), ("q_weight", "k_weight"), rows="tokens", rank=3)


def head_shape(*sizes: int) -> dict[str, int]:
    return dict(zip(HEAD_KEYS, sizes, strict=True))


def _in_place(replaced: dict[str, str], kernel: Callable[..., Any], inputs: Inputs) -> Any:
    """Each output that `replaced` gives for an input starts with that input's values, and is passed as both."""
    return kernel(**inputs | {name: inputs[output].copy_(inputs[name]) for name, output in replaced.items()})


def _operands(plan: Plan) -> Operands:
    if plan.spec.mode == PER_HEAD:
        return _PER_HEAD
    summed, fused, static = plan.options["residual"], plan.spec.mode == FUSED, "scale" in plan.options
    outputs = ("out", *["scales"] * (fused and not static), *["residual_out"] * summed)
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
    """The kernel's first plan meets every hazard. Its others meet those that depend on how they differ."""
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
        yield from plan.varied(fp8.variants(plan))
        yield plan.case("residual toggled", {"residual": not plan.options["residual"]})
    if plan.spec.mode == "rmsnorm" or (plan.spec.mode == FUSED and everything):
        yield from _in_place_cases(plan)


def hazards(spec: KernelSpec, signature: FormatSignature, platform: PlatformInfo) -> list[Case]:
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
            plans = fp8.granularities(plans[0])
    cases = itertools.chain.from_iterable(_cases(plan, plan is plans[0]) for plan in plans)
    return [case for case in cases if plans[0].takes(case)]
