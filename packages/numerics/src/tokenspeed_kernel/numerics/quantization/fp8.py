"""`quantization.fp8` and `quantization.fp8_with_scale`, and what the other quantizers' definitions take from them.

The references are defined to the bit, on every device. So each divisor is a tensor on the operand's device: on a GPU,
torch divides by a Python number by multiplying with its reciprocal, which rounds differently.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from tokenspeed_kernel.numerics import layouts
from tokenspeed_kernel.numerics.check import case_misfits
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
from tokenspeed_kernel.numerics.harness.memory import bits
from tokenspeed_kernel.numerics.harness.options import (
    choice,
    copied_keys,
    define,
    flag_option,
    number_option,
    without_hints,
)
from tokenspeed_kernel.numerics.inputs import InputGenerator
from tokenspeed_kernel.numerics.quantization.exact import divide_in_fp32, fp8_max, round_to_fp8, scaled
from tokenspeed_kernel.numerics.runners import (
    KernelFault,
    batch_invariant,
    in_cuda_graph,
    on_side_stream,
    outputs_of,
    require_memory,
)
from tokenspeed_kernel.numerics.tolerance import Tolerance
from tokenspeed_kernel.ops.core.arguments import Problem
from tokenspeed_kernel.ops.core.kernel import reference_kernel
from tokenspeed_kernel.ops.quantization.formats import (
    FP8_MAX,
    GRANULARITIES,
    SCALE_ENCODINGS,
    SIGNATURES,
    scale_shape,
    signature,
)
from tokenspeed_kernel.ops.quantization.fp8 import QUANTIZE_FP8, QUANTIZE_FP8_WITH_SCALE
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import KernelSpec, misfits
from tokenspeed_kernel.signature import FormatSignature

VALUES = ("normal", "special", "huge", "zeros")
_OPTIONS = {
    "fp8": ("values", "scale"),
    "fp8_with_scale": ("values", "granularity", "group_size", "scale_encoding", "dtype", "column_major_scales"),
}
# Seven rows hold every special pattern and one ordinary row.
_ALIGNED, _RAGGED = {"M": 7, "K": 384}, {"M": 7, "K": 333}
MANTISSA_BITS = 23

reference_quantizer = partial(reference_kernel, formats=SIGNATURES, tags={"determinism", "portability"})


def dimensions(mode: str, params: Params) -> tuple[int, ...]:
    """M and K. The options are checked too."""
    choice("values", params.get("values", "normal"), VALUES)
    number_option(params, "scale")
    flag_option(params, "column_major_scales")
    return sizes(params, "M", "K", options=_OPTIONS[mode])


def encoding_options(params: Params) -> dict[str, Any]:
    return {
        "scale_encoding": choice("scale_encoding", params.get("scale_encoding", "float32"), ("float32", "ue8m0")),
        "dtype": choice("dtype", dtype_option(params.get("dtype", torch.float8_e4m3fn)), tuple(FP8_MAX)),
    }


def dynamic_options(params: Params) -> dict[str, Any]:
    """The keywords of an `fp8_with_scale` kernel, with the op's defaults."""
    granularity = choice("granularity", params.get("granularity", "tensor"), GRANULARITIES)
    group_size = sizes(params, "group_size")[0] if granularity == "token_group" else None
    return {"granularity": granularity, "group_size": group_size, **encoding_options(params)}


class QuantizationInputGenerator(InputGenerator):
    """Shape keys M and K. `values` is normal, special, huge or zeros.

    `fp8` also takes `scale` (a number), and `fp8_with_scale` the keywords of its kernels.
    """

    def generate(self, **shape: Any) -> Inputs:
        M, K = dimensions(self.op_mode, shape)
        values = shape.get("values", "normal")
        if self.op_mode == "fp8":
            x, scale = self.matrix(M, K, values), shape.get("scale")
            return {"x": x, "scale": None if scale is None else x.new_full((1,), scale, dtype=torch.float32)}
        options = dynamic_options(shape)
        layout = {"column_major_scales": True} if shape.get("column_major_scales") else {}
        return {"x": self.matrix(M, K, values, options["dtype"]), **options, **layout}

    def matrix(self, M: int, K: int, values: str = "normal", fp8: torch.dtype = torch.float8_e4m3fn) -> torch.Tensor:
        """Rows and columns of unlike sizes, so that scales differ and FP8's subnormals are used."""
        x = self.normal(M, K) * torch.exp2(self.uniform(M, 1) * 6 - 3) * torch.exp2(self.uniform(K) * 10 - 9)
        # Every second row, and the tensor, has its largest value last: a maximum that misses the tail is wrong.
        x[::2, -1] = -1.5 * x[::2].abs().amax(dim=1)
        x[-1, -1] = 1.5 * x.abs().max()
        if values == "zeros":
            x.zero_()
        elif values == "huge":
            limits = torch.finfo(self.dtype)
            self._fill(x, [[limits.max, -1.0, -limits.max / 3], [limits.smallest_normal / 4, -limits.smallest_normal]])
        elif values == "special":
            largest, numbers = fp8_max(fp8), torch.arange(127, dtype=torch.uint8).view(fp8).float()
            numbers = numbers[numbers.isfinite()]
            ties = ((numbers[1:] + numbers[:-1]) / 2).tolist()
            # With the format's largest value in every group the scale is 1, so these stay exact ties.
            on_ties = [value for index, tie in enumerate(ties) for value in (largest, tie * (-1) ** (index // 2))]
            self._fill(x, [on_ties, [0.0], [-1e-9, 200.0], [math.inf, -2.5, -math.inf], [math.nan], [3.0, math.nan]])
        return x.to(self.dtype)

    @staticmethod
    def _fill(x: torch.Tensor, patterns: list[list[float]]) -> None:
        """Repeat one pattern along each of the first rows."""
        for row, pattern in zip(x, patterns, strict=False):
            row.copy_(x.new_tensor(pattern).repeat(len(row) // len(pattern) + 1)[: len(row)])


def to_fp8(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return values.clamp(-fp8_max(dtype), fp8_max(dtype)).to(dtype).contiguous()


@reference_quantizer("quantization.fp8", name="torch_quantize_fp8")
def torch_quantize_fp8(x: torch.Tensor, scale: torch.Tensor | None = None) -> torch.Tensor:
    return to_fp8(x.float() if scale is None else x.float() / scale, torch.float8_e4m3fn)


@reference_quantizer("quantization.fp8_with_scale", name="torch_quantize_fp8_with_scale")
def torch_quantize_fp8_with_scale(
    x: torch.Tensor,
    *,
    granularity: str = "tensor",
    group_size: int | None = None,
    scale_encoding: str = "float32",
    dtype: torch.dtype = torch.float8_e4m3fn,
) -> tuple[torch.Tensor, torch.Tensor]:
    rows, width = x.shape
    group = min(group_size, width) if granularity == "token_group" and group_size else width
    grouped = torch.nn.functional.pad(x.float(), (0, -width % group)).reshape(rows, -1, group)
    amax = grouped.nan_to_num(nan=0.0, posinf=0.0, neginf=0.0).abs().amax(dim=-1)
    if granularity == "tensor":
        amax = amax.amax().reshape(1)
    scales = encoded = (amax.clamp_min(1e-10) / amax.new_full((1,), FP8_MAX[dtype])).contiguous()
    if scale_encoding == "ue8m0":
        # Any mantissa bit carries into the exponent, which rounds up to a power of two.
        exponents = (scales.view(torch.int32) + (2**MANTISSA_BITS - 1)) >> MANTISSA_BITS
        scales, encoded = (exponents << MANTISSA_BITS).view(torch.float32), exponents.to(torch.uint8)
    return to_fp8((grouped / scales.unsqueeze(-1)).flatten(1)[:, :width], dtype), encoded


def _evaluate_static(inputs: Inputs) -> torch.Tensor:
    x, scale = inputs["x"], inputs["scale"]
    return round_to_fp8(x.double() if scale is None else divide_in_fp32(x, scale), torch.float8_e4m3fn)


def _evaluate_dynamic(inputs: Inputs) -> tuple[torch.Tensor, torch.Tensor]:
    quotients, scales = scaled(**inputs)
    if inputs["scale_encoding"] == "ue8m0":
        scales = scales.log2().round() + 127
    return round_to_fp8(quotients, inputs["dtype"]), scales


def _with_far_output(per_byte: int, kernel: Callable[..., Any], inputs: Inputs) -> Any:
    """Repeat the one row until the output passes 2^31 bytes, and give the results of the last row."""
    x = inputs["x"]
    rows = 2**31 * per_byte // x.shape[1] + 2
    # The output, and room for a kernel that makes its input contiguous.
    require_memory(rows * x.shape[1] * (1 + x.element_size()), x.device)
    outputs = outputs_of(kernel(**inputs | {"x": x.expand(rows, -1)}))
    if not all(torch.equal(bits(output[0]), bits(output[-1])) for output in outputs):
        raise KernelFault("gave equal rows different results before and past 2^31 output elements")
    return tuple(output[-1:].clone() for output in outputs)


def memory_cases(
    spec: KernelSpec,
    platform: PlatformInfo,
    name: str,
    options: dict[str, Any],
    *,
    by_row: bool = True,
    per_byte: int = 1,
) -> Iterator[Case]:
    """`by_row` says that each row of x has its own row in every output."""

    def case(what: str, shape: Params = _ALIGNED, **how: Any) -> Case:
        return Case(shape, options, name=f"{name} {what}".strip(), **how)

    for layout in (
        layouts.padded,
        layouts.misaligned,
        layouts.odd_pitch,
        layouts.strided,
        layouts.transposed,
        layouts.broadcast,
    ):
        yield case(layout.__name__.replace("_", " "), layouts=dict.fromkeys(("x", "scale", "global_scale"), layout))
    # A tensor's scale depends on every row, by definition.
    if "determinism" in spec.tags and by_row and options.get("granularity") != "tensor":
        counts = (1, 16) if platform.is_cpu else (1, 64)
        yield case(
            "batch invariance", {"M": 33 if platform.is_cpu else 300, "K": 384}, run=batch_invariant({"x": 0}, counts)
        )
    if not platform.is_cpu:
        for axis in (0, 1):
            yield case(f"past 2^31 in x axis {axis}", layouts={"x": layouts.far(axis)})
        # A reference indexes nothing itself, and its temporaries would take tens of gigabytes.
        if spec.solution != "reference" and by_row:
            yield case("past 2^31 in the output", {"M": 1, "K": 7168}, run=partial(_with_far_output, per_byte))
        yield case("more rows than a grid axis", {"M": 70001, "K": 128})
        yield case("side stream", run=on_side_stream)
        yield case("CUDA graph", {"M": 128, "K": 7168}, run=in_cuda_graph)


def _static_cases(spec: KernelSpec, platform: PlatformInfo) -> Iterator[Case]:
    # Dividing by 7/256 saturates some values, and differs from multiplying by its reciprocal.
    variants: dict[str, dict[str, Any]] = {"scaled": {"scale": 7 / 256}, "unscaled": {}}
    for name, options in variants.items():
        for values in ("normal", "special", "huge"):
            what = f"{name} {values} values"
            yield Case(_RAGGED, options | {"values": values}, name=what, match_nonfinite=values == "special")
    name = "scaled" if not misfits(spec, traits={"has_scale": True}) else "unscaled"
    yield from memory_cases(spec, platform, name, variants[name])


def _dynamic_cases(spec: KernelSpec, signature: FormatSignature, platform: PlatformInfo) -> Iterator[Case]:
    declared = {name for name in spec.traits.get("granularity", ()) if name.startswith("token_group_")}
    groups = sorted(int(name.rpartition("_")[2]) for name in declared) or [128, 48, 1, 1000]
    granularities: dict[str, dict[str, Any]] = {
        "tensor": {"granularity": "tensor"},
        "token": {"granularity": "token"},
    } | {f"groups of {size}": {"granularity": "token_group", "group_size": size} for size in groups}
    encodings: list[dict[str, Any]] = [
        {"scale_encoding": name, "dtype": dtype} for dtype in FP8_MAX for name in ("float32", "ue8m0")
    ]
    wide = {"M": 2, "K": 9001 if platform.is_cpu else 70001}
    for position, (name, granularity) in enumerate(granularities.items()):
        tried = (granularity | entry for entry in encodings)
        accepted = [options for options in tried if not case_misfits(spec, signature, Case(_RAGGED, options))]
        if not accepted:
            continue
        base = accepted[0]
        yield Case(_RAGGED, base, name=name)
        if position > 2:  # Further group sizes differ only in their indexing.
            continue
        for options in accepted[:3]:
            what = f"{name} {options['scale_encoding']} {dtype_name(options['dtype'])} special values"
            yield Case(_RAGGED, options | {"values": "special"}, name=what, match_nonfinite=True)
        for options in accepted[:2]:
            yield Case(_RAGGED, options | {"values": "huge"}, name=f"{name} {options['scale_encoding']} huge values")
        yield Case(_RAGGED, base | {"values": "zeros"}, name=f"{name} zeros")
        yield Case(wide, base, name=name)
        if base["granularity"] == "token_group":
            yield Case(_RAGGED, base | {"column_major_scales": True}, name=f"{name} column-major")
        yield from memory_cases(spec, platform, name, base)


def edge_cases(spec: KernelSpec, signature: FormatSignature, platform: PlatformInfo) -> list[Case]:
    cases = _static_cases(spec, platform) if spec.mode == "fp8" else _dynamic_cases(spec, signature, platform)
    return [case for case in cases if not case_misfits(spec, signature, case)]


def _problem(mode: str, signature: FormatSignature, params: Params) -> Problem:
    x = meta(dimensions(mode, params), stored_dtype(signature))
    if mode == "fp8":
        return QUANTIZE_FP8.problem(x=x, scale=params.get("scale"))
    return QUANTIZE_FP8_WITH_SCALE.problem(x=x, **dynamic_options(params))


def features(params: Params) -> frozenset[str]:
    return frozenset({"column_major_scales"} if params.get("column_major_scales") else ())


def scaling_keys(call: Params) -> dict[str, Any]:
    """The shape keys behind a captured call's encoding, FP8 type and group size. An older capture has none of them."""
    keys = copied_keys(call, "scale_encoding", "dtype")
    name, _, size = str(call.get("granularity")).rpartition("_")
    return keys | {"group_size": int(size)} if name == "token_group" else keys


def _keys_for(call: Params, platform: PlatformInfo) -> dict[str, Any]:
    keys = {key: call[key] for key in ("granularity", "scale_size", "scale_layout") if key in call}
    if "granularity" in call:
        keys |= scaling_keys(call)
    if "group_size" in keys:
        keys["granularity"] = "token_group"
    return keys | {key: 7 / 256 for key in ("scale", "global_scale") if call.get(f"has_{key}")}


def stored_dtype(signature: FormatSignature, role: str = "x") -> torch.dtype:
    dtype: torch.dtype | None = signature.storage_dtype_for(role)
    if dtype is None:
        raise ValueError(f"this op's signature has the role {role}, but this one is {signature}")
    return dtype


def tolerance(dtype: torch.dtype, **shape: Any) -> Tolerance:
    """No FP8 step at all, and the same scales: these ops are defined down to the rounding of their division."""
    return Tolerance(0.0, 0.0, match_nonfinite=True)


def cost(format_signature: FormatSignature, params: Params, scale_bytes: int) -> Cost:
    """One division for each element, which is never what limits a quantizer."""
    M, K = sizes(params, "M", "K")
    return Cost(M * K, {"x": M * K * stored_dtype(format_signature).itemsize, "out": M * K, "scales": scale_bytes})


def _dynamic_cost(format_signature: FormatSignature, params: Params) -> Cost:
    (M, K), options = sizes(params, "M", "K"), dynamic_options(params)
    count = math.prod(scale_shape(M, K, options["granularity"], options["group_size"]))
    return cost(format_signature, params, count * SCALE_ENCODINGS[options["scale_encoding"]].itemsize)


def row_shapes(variants: list[dict[str, Any]], *rows: tuple[int, int]) -> list[dict[str, Any]]:
    return [{"M": M, "K": K, **variant} for variant in variants for M, K in rows]


def define_quantizer(mode: str, variants: list[dict[str, Any]], **fields: Any) -> None:
    shapes = partial(row_shapes, variants)
    usual = {
        "generator": QuantizationInputGenerator,
        "standard_shapes": sized(shapes((1, 1), (128, 7168), (515, 4099)), cpu=shapes((1, 1), (19, 1031))),
        "hazards": edge_cases,
        "problem": partial(_problem, mode),
    }
    define(
        f"quantization.{mode}",
        signature,
        tolerance=tolerance,
        timing_shapes=sized(
            shapes((1, 7168), (128, 7168), (4096, 7168)),
            cpu=shapes((1, 1024), (128, 1024)),
            interpreter=shapes((1, 256), (16, 256)),
        ),
        keys_for=_keys_for,
        features=features,
        for_reference=lambda inputs: without_hints(inputs, "column_major_scales"),
        **usual | fields,
    )


define_quantizer(
    "fp8",
    [{"scale": 7 / 32}],
    cost=lambda signature, params: cost(signature, params, 0 if params.get("scale") is None else 4),
    output_dtypes=lambda inputs: (torch.float8_e4m3fn,),
    evaluate=_evaluate_static,
)
define_quantizer(
    "fp8_with_scale",
    [{"granularity": "tensor"}, {"granularity": "token"}, {"granularity": "token_group", "group_size": 128}],
    cost=_dynamic_cost,
    output_dtypes=lambda inputs: (inputs["dtype"], SCALE_ENCODINGS[inputs["scale_encoding"]]),
    evaluate=_evaluate_dynamic,
)
