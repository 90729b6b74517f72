"""`embedding.rope_mla`. `common` explains the bound."""

import functools
from collections.abc import Iterator
from typing import Any

import attrs
import torch

from tokenspeed_kernel.numerics import layouts
from tokenspeed_kernel.numerics.check import is_main, main_dtype
from tokenspeed_kernel.numerics.definition import (
    Case,
    Cost,
    Inputs,
    Params,
    Shapes,
    dtype_name,
    dtype_option,
    meta,
    sized,
    sizes,
)
from tokenspeed_kernel.numerics.embedding.common import (
    HEAD_KEYS,
    LOOKUP,
    MLA_OUTPUTS,
    PARTS,
    ROTATION_OPTIONS,
    Rotation,
    RotationInputGenerator,
    keys_for,
    meta_lookup,
    named_case,
    outside_the_table,
    rotation_cases,
    rotation_cost,
    rotation_options,
)
from tokenspeed_kernel.numerics.harness.memory import poison
from tokenspeed_kernel.numerics.harness.options import (
    choice,
    define,
    positive_option,
    with_features,
)
from tokenspeed_kernel.numerics.kvcache.store_kv_cache import (
    far_cases,
    label,
    platform_fp8,
    within,
)
from tokenspeed_kernel.numerics.quantization.exact import round_to_fp8
from tokenspeed_kernel.numerics.quantization.fp8 import to_fp8
from tokenspeed_kernel.numerics.rotation import angles_at, narrow, rotate, rotate_exactly
from tokenspeed_kernel.numerics.runners import stream_cases
from tokenspeed_kernel.numerics.tolerance import Tolerance
from tokenspeed_kernel.ops.core.arguments import Problem
from tokenspeed_kernel.ops.core.kernel import reference_kernel
from tokenspeed_kernel.ops.embedding import formats
from tokenspeed_kernel.ops.embedding.rope_mla import ROPE_MLA
from tokenspeed_kernel.ops.quantization.formats import FLOAT_DTYPES, FP8_MAX
from tokenspeed_kernel.ops.tensors import as_factor
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import KernelSpec
from tokenspeed_kernel.signature import FormatSignature

_MLA_KEYS = (*HEAD_KEYS, "rotary_dim", "nope_dim")


@attrs.frozen
class MlaRope:
    rotation: Rotation
    nope_dim: int
    quantize_dtype: torch.dtype
    q_scale: float
    kv_scale: float

    def shape_of(self, part: str) -> tuple[int, int, int]:
        heads = self.rotation.q_heads if part.startswith("q") else self.rotation.k_heads
        return self.rotation.tokens, heads, self.rotation.rotary_dim if part.endswith("rope") else self.nope_dim


def _parse_mla(params: Params) -> MlaRope:
    options = (*ROTATION_OPTIONS, "quantize_dtype", "q_scale", "kv_scale")
    *_, rotary_dim, nope_dim = sizes(params, *_MLA_KEYS, options=options)
    return MlaRope(
        rotation_options(params, rotary_dim),
        nope_dim,
        choice("quantize_dtype", dtype_option(params.get("quantize_dtype", "fp8")), tuple(FP8_MAX)),
        positive_option(params, "q_scale") or 1.0,
        positive_option(params, "kv_scale") or 1.0,
    )


class MlaRopeInputGenerator(RotationInputGenerator):
    """Shape keys `tokens`, `num_q_heads`, `num_kv_heads`, `rotary_dim` and `nope_dim`."""

    def generate(self, **shape: Any) -> Inputs:
        problem = _parse_mla(shape)
        rotation, dtype = problem.rotation, problem.quantize_dtype
        inputs = self.lookup(rotation) | self.hints(shape)
        for name in PARTS:
            inputs[name] = self.heads(*problem.shape_of(name), rotation.common, dtype)
        outputs = {f"{name}_out": poison(torch.empty_like(inputs[name], dtype=dtype)) for name in PARTS}
        scales = {"q_scale": problem.q_scale, "kv_scale": problem.kv_scale}
        return inputs | outputs | {name: self.scale(scale, rotation.common) for name, scale in scales.items()}


@reference_kernel(
    "embedding.rope_mla",
    name="torch_rope_mla",
    formats=[formats.mla_signature(dtype) for dtype in FLOAT_DTYPES],
    tags={"determinism", "portability"},
)
def torch_rope_mla(
    *,
    positions: torch.Tensor,
    q_rope: torch.Tensor,
    k_rope: torch.Tensor,
    q_nope: torch.Tensor,
    k_nope: torch.Tensor,
    cos_sin_cache: torch.Tensor,
    is_neox: bool,
    q_scale: torch.Tensor | float,
    kv_scale: torch.Tensor | float,
    q_rope_out: torch.Tensor,
    k_rope_out: torch.Tensor,
    q_nope_out: torch.Tensor,
    k_nope_out: torch.Tensor,
) -> tuple[torch.Tensor, ...]:
    cos, sin = angles_at(cos_sin_cache, positions)
    parts = rotate(q_rope, cos, sin, is_neox), rotate(k_rope, cos, sin, is_neox), q_nope.float(), k_nope.float()
    outputs = q_rope_out, k_rope_out, q_nope_out, k_nope_out
    for part, scale, out in zip(parts, (q_scale, kv_scale) * 2, outputs, strict=True):
        out.copy_(to_fp8(part * scale, out.dtype))
    return outputs


def _scaled(inputs: Inputs, name: str) -> tuple[torch.Tensor, torch.Tensor]:
    """A part times its scale, and its error. The scale rounds a rotated term a third time, wherever it comes."""
    x = inputs[name]
    scale = as_factor(inputs["q_scale" if name.startswith("q") else "kv_scale"], x.device).double()
    truth, error = rotate_exactly(x, inputs, 3) if name.endswith("rope") else (x.double(), scale.new_zeros(1))
    return truth * scale, error * scale


def _quantize(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return round_to_fp8(values.float().double(), dtype)


def _evaluate_mla(inputs: Inputs) -> tuple[torch.Tensor, ...]:
    outputs = tuple(inputs[f"{name}_out"] for name in PARTS)
    for name, out in zip(PARTS, outputs, strict=True):
        out.copy_(narrow(_quantize(_scaled(inputs, name)[0], out.dtype), out.dtype))
    return outputs


def _mla_tolerance(dtype: torch.dtype, *, inputs: Inputs, **shape: Any) -> tuple[Tolerance, ...]:
    """For the four results, and again for the arguments that receive them."""
    bounds = []
    for name in PARTS:
        (truth, error), fp8 = _scaled(inputs, name), inputs[f"{name}_out"].dtype
        bounds.append(within(_quantize(truth - error, fp8), _quantize(truth + error, fp8)))
    return tuple(bounds) * 2


def _mla_cases(spec: KernelSpec, signature: FormatSignature, platform: PlatformInfo) -> Iterator[Case]:
    for dtype in FP8_MAX:
        if dtype in spec.traits.get("quantize_dtype", FP8_MAX):
            yield from _mla_cases_into(dtype_name(dtype), spec, is_main(spec, signature), platform)


def _mla_cases_into(dtype: str, spec: KernelSpec, main: bool, platform: PlatformInfo) -> Iterator[Case]:
    def shape(*size: int) -> Params:
        return dict(zip(_MLA_KEYS, size, strict=True))

    plain, suffix, scales = {"quantize_dtype": dtype}, f", into {dtype}", {"q_scale": 37.3, "kv_scale": 0.3}
    case, operands = functools.partial(named_case, plain, suffix), (*PARTS, *MLA_OUTPUTS, *LOOKUP)
    few, tokens = (1, 2) if platform.is_cpu else (33, 67)
    base = shape(tokens, 3, 1, 64, 128) if platform.is_cpu else shape(tokens, 6, 3, 64, 128)
    every = scales | {"is_neox": False, "table_dtype": "bf16", "index_dtype": "int32"}
    yield case(base, "every option", dict.fromkeys(operands, layouts.padded), **every)
    yield case(base, "overflow", values="huge", q_scale=1000.0, kv_scale=2.0)
    if not main:
        return
    yield case(shape(6, 2, 1, 64, 256), "special values", values="special")
    yield from rotation_cases(spec, platform, base, plain, {}, suffix)
    for name, scale in scales.items():
        yield case(base, f"{name} alone", None, **{name: scale})
    yield case(base, "tensor scales", dict.fromkeys(scales, layouts.misaligned), **scales, tensor_scales=True)
    yield case(base, "broadcast", dict.fromkeys((*PARTS, "positions"), layouts.broadcast))
    yield case(base, "unlike strides", {"q_nope": layouts.heads_first, "k_rope_out": layouts.strided})
    yield from outside_the_table(base, plain, platform, suffix)
    for layout in (layouts.strided,) if platform.is_cpu else layouts.AWKWARD:
        yield case(base, label(layout), dict.fromkeys(operands, layout), **every)
    sizes = [(5, 5, 32, 96), (3, 2, 6, 7), (1, 1, 2, 1)]
    if not platform.is_cpu:
        sizes += [(128, 1, 64, 512), (128, 128, 64, 128), (40, 1, 32, 256), (20, 20, 64, 192), (7, 1, 96, 80)]
    yield from (case(shape(few, *size), "sizes", is_neox=index % 2 == 0) for index, size in enumerate(sizes))
    if platform.is_cpu:
        return
    yield case(shape(70001, 1, 1, 32, 16), "many tokens")
    yield from far_cases(base, plain, dict.fromkeys((*PARTS, *MLA_OUTPUTS), 3), suffix)
    yield from stream_cases(base, plain | every, suffix)
    yield from stream_cases(base, plain | scales | {"tensor_scales": True}, f", tensor scales{suffix}")


def _mla_problem(signature: FormatSignature, params: Params) -> Problem:
    rope = _parse_mla(params)
    call = meta_lookup(rope.rotation) | {name: meta(rope.shape_of(name), main_dtype(signature)) for name in PARTS}
    if rope.rotation.common.tensor_scales:
        call["quant_scale_q"] = call["quant_scale_kv"] = meta((1,), torch.float32)
    return ROPE_MLA.problem(**call, quantize_dtype=rope.quantize_dtype)


def _mla_cost(signature: FormatSignature, params: Params) -> Cost:
    problem = _parse_mla(params)
    moved: dict[str, int] = {}
    rotation = problem.rotation
    for name, heads in ("q", rotation.q_heads), ("k", rotation.k_heads):
        elements = rotation.tokens * heads * (rotation.rotary_dim + problem.nope_dim)
        moved |= {name: elements * main_dtype(signature).itemsize, f"{name}_out": elements}
    return rotation_cost(rotation, moved)


def _into_platform_fp8(shapes: Shapes) -> Shapes:
    return lambda platform: [s | {"quantize_dtype": dtype_name(platform_fp8(platform))} for s in shapes(platform)]


_MLA_STANDARD = sized(
    [(1, 16, 1, 64, 512), (64, 128, 1, 64, 512), (515, 16, 16, 64, 128)], [(2, 4, 1, 64, 512)], keys=_MLA_KEYS
)
_MLA_TIMING = sized(
    [(tokens, 16, 1, 64, 512) for tokens in (1, 64, 4096)],
    [(tokens, 16, 1, 64, 512) for tokens in (1, 64)],
    [(tokens, 2, 1, 64, 128) for tokens in (1, 4)],
    keys=_MLA_KEYS,
)

define(
    ROPE_MLA.id,
    formats.mla_signature,
    generator=MlaRopeInputGenerator,
    tolerance=_mla_tolerance,
    standard_shapes=_into_platform_fp8(_MLA_STANDARD),
    timing_shapes=_into_platform_fp8(_MLA_TIMING),
    hazards=with_features(_mla_cases),
    problem=_mla_problem,
    keys_for=keys_for,
    cost=_mla_cost,
    writes=frozenset(f"{name}_out" for name in PARTS),
    evaluate=_evaluate_mla,
)
