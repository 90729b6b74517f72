"""The options and hazards that every gated activation meets."""

import itertools
import math
from collections.abc import Iterator

from tokenspeed_kernel.numerics.activation.generator import FUSED, VALUES
from tokenspeed_kernel.numerics.definition import Case
from tokenspeed_kernel.numerics.rowwise import fp8
from tokenspeed_kernel.numerics.rowwise.cases import Operands, Plan, Variant, in_a_projection, memory_cases
from tokenspeed_kernel.ops.activation.formats import MODES
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import KernelSpec
from tokenspeed_kernel.signature import FormatSignature

# The intermediate sizes of SmolLM2, Qwen2.5-0.5B, Llama 2 7B, Qwen2.5-7B and 72B, Gemma 2 27B and Llama 3.1 405B.
_SIZES = (1536, 4864, 11008, 18944, 29568, 36864, 53248)
# The limit is no bfloat16 or float16 number, so clipping in those dtypes shows.
_LIMIT = 1.3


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
    """The kernel's first plan meets every hazard. Its others meet those that depend on how they differ."""
    if not plan.is_main:
        yield from (*_functions(plan), in_a_projection(plan, _operands(plan))) if first else ()
        return
    yield from _functions(plan) if first else plan.values(*VALUES[1:])
    yield from _sizes(plan, first or "scale" not in plan.options)
    everything = first or not plan.platform.is_cpu
    yield from memory_cases(plan, _operands(plan)) if everything else [in_a_projection(plan, _operands(plan))]
    if plan.spec.mode == FUSED:
        yield from plan.varied(fp8.variants(plan))


def hazards(spec: KernelSpec, signature: FormatSignature, platform: PlatformInfo) -> list[Case]:
    # Seven rows hold every special pattern, and the last group of 128 is short.
    shape = {"M": 7, "K": 136} if platform.is_cpu else {"M": 67, "K": 2880}
    plans = [Plan(spec, signature, platform, shape)]
    if spec.mode == FUSED:
        activation = next(name for name in MODES if name in spec.traits.get("activation", MODES))
        plans = fp8.granularities(Plan(spec, signature, platform, shape, {"activation": activation}))
    cases = itertools.chain.from_iterable(_cases(plan, plan is plans[0]) for plan in plans)
    return [case for case in cases if plans[0].takes(case)]
