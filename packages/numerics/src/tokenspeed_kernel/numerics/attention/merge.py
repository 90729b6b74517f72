"""The definition of `attn_merge_state`, with its reference kernel."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from tokenspeed_kernel.numerics import layouts
from tokenspeed_kernel.numerics.attention import exact
from tokenspeed_kernel.numerics.attention.edge_cases import main_signature
from tokenspeed_kernel.numerics.attention.exact import Pair, logit_error
from tokenspeed_kernel.numerics.attention.problem import MERGE, dtypes
from tokenspeed_kernel.numerics.definition import (
    Case,
    Cost,
    Inputs,
    Params,
    meta,
    sized,
    sizes,
)
from tokenspeed_kernel.numerics.gemm.bound import FP32_STEP
from tokenspeed_kernel.numerics.harness.options import choice, define, flag_option, positive_option
from tokenspeed_kernel.numerics.inputs import InputGenerator
from tokenspeed_kernel.numerics.runners import (
    KernelFault,
    batch_invariant,
    require_memory,
    stream_cases,
)
from tokenspeed_kernel.numerics.tolerance import Tolerance, finite_part
from tokenspeed_kernel.ops.attention import merge
from tokenspeed_kernel.ops.attention.formats import PLAIN_DTYPES, plain_signatures, signature
from tokenspeed_kernel.ops.core.arguments import Problem
from tokenspeed_kernel.ops.core.kernel import reference_kernel
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import KernelSpec
from tokenspeed_kernel.signature import FormatSignature

_KEYS = ("tokens", "num_heads", "head_dim")
_OPERANDS = ("out_a", "lse_a", "out_b", "lse_b")


def _dimensions(params: Params) -> tuple[int, ...]:
    found = sizes(params, *_KEYS, options=("lse_scale_log2", "inplace", "enable_pdl", "values"))
    positive_option(params, "lse_scale_log2")
    for key in "inplace", "enable_pdl":
        flag_option(params, key)
    choice("values", params.get("values", "normal"), ("normal", "empty", "extreme", "nan"))
    return found


class MergeInputGenerator(InputGenerator):
    """Shape keys `tokens`, `num_heads` and `head_dim`. Options: `lse_scale_log2`, `inplace`, `enable_pdl`, `values`."""

    def generate(self, **shape: Any) -> Inputs:
        tokens, heads, head_dim = _dimensions(shape)
        outs, lses = self.normal(2, tokens, heads, head_dim), 3 + 1.5 * self.normal(2, tokens, heads)
        turn = torch.arange(tokens * heads, device=self.device).view(tokens, heads) % 4
        if shape.get("values") == "empty":  # Neither side, a, b, both. An empty side's output must not be used.
            empty = torch.stack([turn % 2 == 1, turn >= 2])
            outs[empty], lses[empty] = math.nan, -math.inf
        elif shape.get("values") == "extreme":  # Both very high, far apart each way, both very low.
            lses += 10000 * torch.stack([1 - 2 * (turn % 2), 1 - 2 * (turn // 2)])
        elif shape.get("values") == "nan":
            outs[0, tokens // 2] = math.nan
        inputs: Inputs = {}
        for side, out, lse in zip("ab", outs, lses, strict=True):
            inputs |= {f"out_{side}": out.to(self.dtype, copy=True), f"lse_{side}": lse.clone()}
        flags = {key: bool(shape.get(key)) for key in ("inplace", "enable_pdl")}
        return inputs | flags | {"lse_scale_log2": float(shape.get("lse_scale_log2") or math.log2(math.e))}


@reference_kernel(
    "attention.attn_merge_state",
    name="torch_attn_merge_state",
    formats=plain_signatures(MERGE, PLAIN_DTYPES),
    tags={"determinism", "portability"},
)
@torch.no_grad()
def torch_attn_merge_state(
    out_a: torch.Tensor,
    lse_a: torch.Tensor,
    out_b: torch.Tensor,
    lse_b: torch.Tensor,
    lse_scale_log2: float = math.log2(math.e),
    inplace: bool = False,
    enable_pdl: bool = False,
) -> Pair:
    """The weights are float64: a CPU's vector and scalar `exp` differ in the last bit, and the batch decides which."""
    lses, to_natural = torch.stack([lse_a, lse_b]).double(), lse_scale_log2 * math.log(2)
    peak = lses.amax(dim=0)
    weights = ((lses - peak.masked_fill(peak == -math.inf, 0.0)) * to_natural).exp()
    total = weights.sum(dim=0)
    lse = (peak + total.log() / to_natural).to(lse_a.dtype)

    shares = (weights / total).to(lse_a.dtype)[..., None]
    a, b = (
        torch.where(side_lse[..., None] == -math.inf, 0.0, side * share)
        for side, side_lse, share in zip((out_a, out_b), lses, shares, strict=True)
    )
    if inplace:
        return out_a.copy_(a + b), lse_a.copy_(lse)
    return (a + b).to(out_a.dtype).contiguous(), lse.contiguous()


def _sides(inputs: Inputs) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, float]:
    """Both sides' weights and weighted outputs, their natural LSEs, and what makes an LSE natural."""
    to_natural = inputs.get("lse_scale_log2", math.log2(math.e)) * math.log(2)
    lses = torch.stack([inputs["lse_a"], inputs["lse_b"]]).double() * to_natural
    weights = lses.softmax(dim=0).masked_fill(lses == -math.inf, 0.0)
    terms = torch.stack([inputs["out_a"], inputs["out_b"]]).double() * weights[..., None]
    return weights, terms.masked_fill(lses[..., None] == -math.inf, 0.0), lses, to_natural


def _evaluate(inputs: Inputs) -> tuple[torch.Tensor, torch.Tensor]:
    _, terms, lses, to_natural = _sides(inputs)
    out, lse = terms.sum(dim=0), lses.logsumexp(dim=0) / to_natural
    return (inputs["out_a"].copy_(out), inputs["lse_a"].copy_(lse)) if inputs.get("inplace") else (out, lse)


def _tolerance(inputs: Inputs) -> tuple[Tolerance, ...]:
    """For the output and the LSE, and again for `out_a` and `lse_a` if the call overwrites them."""
    weights, terms, lses, to_natural = _sides(inputs)
    limits, errors = torch.finfo(inputs["out_a"].dtype), logit_error(lses)
    # An error in the difference of the LSEs moves the output along the line from one side to the other.
    line = (terms[0] * weights[1, ..., None] - terms[1] * weights[0, ..., None]).abs()
    arithmetic = line * errors.sum(dim=0).expm1()[..., None] + 8 * FP32_STEP * terms.abs().sum(dim=0)
    rounding = limits.eps / 2 * terms.sum(dim=0).abs().clamp_min(limits.smallest_normal)
    out = (arithmetic + rounding) * (1 + limits.eps / 2)
    lse = ((weights * errors).sum(dim=0) + logit_error(lses.logsumexp(dim=0))) / to_natural
    pair = (
        Tolerance(finite_part(out), 0.0),
        Tolerance(finite_part(lse), 0.0, match_nonfinite=True),
    )
    return pair * 2 if inputs.get("inplace") else pair


def tolerance(dtype: torch.dtype, *, inputs: Inputs | None = None, **shape: Any) -> tuple[Tolerance, ...]:
    """A bound for each element of each output of the call `inputs`: the keyword arguments of any attention kernel."""
    if not inputs:
        raise ValueError("the attention tolerance requires inputs")
    return _tolerance(inputs) if "lse_a" in inputs else exact.tolerance(inputs)


def _problem(signature: FormatSignature, params: Params) -> Problem:
    out = meta(_dimensions(params), torch.bfloat16)
    lse = meta(out.shape[:2], torch.float32)
    return merge.MERGE.problem(out_a=out, lse_a=lse, out_b=out, lse_b=lse)._replace(signature=signature)


def _cost(signature: FormatSignature, params: Params) -> Cost:
    """Two products and a sum for each element, which is never what limits a merge."""
    tokens, heads, head_dim = _dimensions(params)
    rows, itemsize = tokens * heads, dtypes(MERGE, signature)[0].itemsize
    outs = dict.fromkeys(("out_a", "out_b", "out"), rows * head_dim * itemsize)
    return Cost(3 * rows * head_dim, outs | dict.fromkeys(("lse_a", "lse_b", "lse"), rows * 4))


def _in_place(kernel: Callable[..., Any], inputs: Inputs) -> Any:
    out, lse = kernel(**inputs)
    if not (out.is_set_to(inputs["out_a"]) and lse.is_set_to(inputs["lse_a"])):
        raise KernelFault("did not return `out_a` and `lse_a` from a merge in place")
    return out, lse


def _with_far_output(kernel: Callable[..., Any], inputs: Inputs) -> Any:
    """Repeat the one token until the output passes 2^31 elements, and give the results of the last."""
    out_a = inputs["out_a"]
    # The output, and room for a kernel that makes its inputs contiguous.
    require_memory(3 * 2**31 * out_a.element_size(), out_a.device)
    tokens = 2**31 // out_a.numel() + 2
    result = kernel(**inputs | {name: inputs[name].expand(tokens, *inputs[name].shape[1:]) for name in _OPERANDS})
    return tuple(output[-1:].clone() for output in result)


def _edge_cases(spec: KernelSpec, signature: FormatSignature, platform: PlatformInfo) -> list[Case]:
    def shape(head_dim: int, tokens: int = 3 if platform.is_cpu else 37, heads: int = 3) -> Params:
        accepted = sorted(spec.traits.get("head_dim", [head_dim]))
        return dict(zip(_KEYS, (tokens, heads, min(accepted, key=lambda size: abs(size - head_dim))), strict=True))

    def laid_out(layout: layouts.Layout, *, inplace: bool = False) -> Case:
        name = layout.__name__.replace("_", " ") + (", in place" if inplace else "")
        placed, run = dict.fromkeys(_OPERANDS, layout), _in_place if inplace else None
        return Case(base, {"inplace": inplace}, name=name, layouts=placed, run=run)

    def cases() -> Iterator[Case]:
        yield Case(base, {"values": "empty"}, name="empty states")
        yield Case(base, {"values": "extreme"}, name="extreme LSEs")
        yield laid_out(layouts.padded, inplace=True)
        if signature != main_signature(spec):
            return
        yield Case(base, {"lse_scale_log2": 1.0}, name="base 2")
        yield Case(base, {"enable_pdl": True}, name="pdl")
        yield Case(base, {"values": "nan"}, name="NaN row", match_nonfinite=True)
        yield Case(base, {"values": "empty", "inplace": True}, name="empty states, in place", run=_in_place)
        yield from (Case(shape(head_dim), name="sizes") for head_dim in (32, 80, 100, 256, 512))
        yield from map(laid_out, (layouts.padded, layouts.misaligned, layouts.odd_pitch, layouts.strided))
        yield from map(laid_out, (layouts.transposed, layouts.broadcast))
        yield laid_out(layouts.strided, inplace=True)
        yield Case(base, name="one side strided", layouts={"out_b": layouts.heads_first, "lse_a": layouts.transposed})
        if "determinism" in spec.tags:
            yield Case(
                base, name="batch invariance", run=batch_invariant(dict.fromkeys(_OPERANDS, 0), (1,), output_axis=0)
            )
        if platform.is_cpu:
            return
        for name in _OPERANDS:
            for axis in range(3 if name.startswith("out") else 2):
                placed = dict.fromkeys(_OPERANDS, layouts.padded) | {name: layouts.far(axis)}
                yield Case(base, name=f"past 2^31 in {name} axis {axis}", layouts=placed)
        if spec.solution != "reference":  # Its temporaries would take tens of gigabytes.
            yield Case(shape(128, 1, 32), name="past 2^31 in the output", run=_with_far_output)
        yield Case(shape(128, 70001, 1), name="more tokens than a grid axis")
        yield from stream_cases(base, {})

    base = shape(128)
    return list(cases())


define(
    merge.MERGE.id,
    partial(signature, MERGE),
    generator=MergeInputGenerator,
    tolerance=tolerance,
    standard_shapes=sized([(1, 32, 128), (2051, 32, 128)], cpu=[(7, 3, 32)], keys=_KEYS),
    timing_shapes=sized(
        [(64, 16, 128), (8192, 16, 128)], cpu=[(1, 16, 128), (64, 16, 128)], interpreter=[(4, 2, 32)], keys=_KEYS
    ),
    hazards=_edge_cases,
    features=lambda params: frozenset(),  # Every kernel takes `enable_pdl`.
    problem=_problem,
    cost=_cost,
    for_reference=lambda inputs: inputs | {name: inputs[name].double() for name in _OPERANDS},
    output_dtypes=lambda inputs: (inputs["out_a"].dtype, torch.float32),
    evaluate=_evaluate,
)
