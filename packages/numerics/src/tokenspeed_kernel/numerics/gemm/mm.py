"""The definitions of `gemm.mm` and `gemm.bmm`: their formats, shapes and cost."""

import itertools
import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import attrs
import torch

from tokenspeed_kernel.numerics.definition import (
    Case,
    Cost,
    Inputs,
    OpDefinition,
    Params,
    Shapes,
    dtype_name,
    dtype_option,
    register_definition,
    sized,
)
from tokenspeed_kernel.numerics.gemm.bound import evaluate, tolerance
from tokenspeed_kernel.numerics.gemm.edge_cases import edge_cases, is_interpreted
from tokenspeed_kernel.numerics.gemm.inputs import (
    GemmInputGenerator,
    dimensions,
    features,
    is_microscaled,
    microscale_block,
    operand_formats,
    output_dtype,
    problem,
    scale_shape,
    with_linear_scales,
    with_scales_for,
)
from tokenspeed_kernel.numerics.gemm.weight_only import OPTIONS, block_of, weight_only_name
from tokenspeed_kernel.numerics.harness.options import copied_keys, without_hints
from tokenspeed_kernel.ops.gemm.formats import (
    FLOAT_DTYPES,
    MICROSCALED,
    dense,
    microscaled,
    per_block,
    per_channel,
    per_tensor,
    scale_layouts,
    swapped_operands,
)
from tokenspeed_kernel.ops.gemm.scaled_formats import ACTIVATIONS, SMALL_BLOCK, W8A8, WEIGHT_ONLY, weight_only
from tokenspeed_kernel.ops.quantization.formats import to_column_major
from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import KernelSpec
from tokenspeed_kernel.signature import FormatSignature

_FN, _FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
# The datasheets have no rate for FP4 or INT8.
_MATH = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32", torch.uint8: None, torch.int8: None}
_SCALED: dict[str, Callable[..., FormatSignature]] = {
    "fp8-tensor": per_tensor,
    "fp8-channel": per_channel,
    "fp8-block": per_block,
    "fp8-block64": partial(per_block, block=SMALL_BLOCK),
}


def _shapes(rows: Iterable[tuple[int, ...]]) -> list[dict[str, Any]]:
    return [dict(zip("BMNK"[-len(row) :], row, strict=True)) for row in rows]


GEMM_MM_STANDARD_SHAPES = _shapes(
    [
        *[(16, 16, 64), (64, 128, 128), (128, 128, 256), (256, 256, 512)],
        *[(M, N, 7168) for M in (1, 8, 16, 64) for N in (256, 2112)],
        *[(1, 1, 1), (3, 131, 1031), (333, 259, 393)],
    ]
)
GEMM_MM_BENCHMARK_SHAPES = _shapes((M, 4096, 4096) for M in (1, 16, 128, 512, 4096))


@attrs.frozen(kw_only=True)
class _GemmDefinition(OpDefinition):
    def cases(
        self, spec: KernelSpec, signature: FormatSignature, platform: PlatformInfo, shapes: Iterable[Params] = ()
    ) -> list[Case]:
        """The standard shapes of a microscaled format have K rounded up to whole blocks."""
        given = list(shapes)
        block = microscale_block(signature) or (1 if weight_only_name(signature) else None)
        if given or block is None:
            return super().cases(spec, signature, platform, given)
        whole = [shape | {"K": ceil_div(shape["K"], block) * block} for shape in self.standard_shapes(platform)]
        if is_interpreted(platform):
            whole = sorted(whole, key=lambda shape: shape["K"])[:1]
        return [*map(Case, whole), *self.hazards(spec, signature, platform)]

    def format_name(self, signature: FormatSignature) -> str:
        """Where the two FP8 types are mixed, the name ends with the operand that is e4m3fnuz."""
        for role, (a, b) in ("a", (_FNUZ, _FN)), ("b", (_FN, _FNUZ)):
            for name, form in _SCALED.items():
                if signature == form(b, a_dtype=a):
                    return f"{name}-fnuz-{role}"
        return super().format_name(signature)


def _formats(mode: str, platform: PlatformInfo) -> dict[str, FormatSignature]:
    fp8 = platform.fp8e4m3fn.dtype
    found = {dtype_name(dtype): dense(dtype) for dtype in FLOAT_DTYPES}
    found |= {name: form(fp8) for name, form in _SCALED.items() if mode == "mm" or name != "fp8-block64"}
    if mode != "mm":
        return found
    for name in MICROSCALED:
        found[name] = microscaled(name)
        found |= {f"{dtype_name(dtype)}-{name}": microscaled(name, dtype) for dtype in ACTIVATIONS}
    found["int8"] = W8A8
    for (name, (_, scale_dtypes)), dtype in itertools.product(WEIGHT_ONLY.items(), ACTIVATIONS):
        for scales in scale_dtypes:
            suffix = "" if scales == dtype or len(scale_dtypes) == 1 else f"-{dtype_name(scales)}-scales"
            found[f"{dtype_name(dtype)}-{name}{suffix}"] = weight_only(name, dtype, scales)
    return found


def _cost(mode: str, signature: FormatSignature, params: Params) -> Cost:
    batch, M, N, K = dimensions(mode, params)
    a, b = operand_formats(signature)
    count, moved = math.prod(batch), {}
    for role, operand, shape in (("a", a, (*batch, M, K)), ("b", b, (*batch, N, K))):
        moved[role.upper()] = math.prod(operand.packed_shape(shape)) * operand.storage_dtype.itemsize
        if operand.scale and (name := weight_only_name(signature)):
            groups = math.prod(map(ceil_div, shape, block_of(name, params)))
            moved["B_scales"] = groups * operand.scale.storage_dtype.itemsize
            moved |= {"B_zeros": groups} if params.get("has_zeros") else {}
        elif operand.scale and (scales := scale_shape(role, operand, shape)):
            moved[f"{role.upper()}_scales"] = math.prod(scales) * operand.scale.storage_dtype.itemsize
    if params.get("bias"):
        moved["bias"] = count * N * dtype_option(params["bias"]).itemsize
    moved["out"] = count * M * N * output_dtype(a, params).itemsize
    return Cost(2 * count * M * N * K, moved, _MATH.get(a.storage_dtype, "fp8"))


def _keys_for(call: Params, platform: PlatformInfo) -> dict[str, Any]:
    """A class from an older shape capture has no options, so none is taken for granted."""
    keys = copied_keys(call, "out_dtype") if call.get("out_dtype") else {}
    return keys | copied_keys(call, *OPTIONS) | ({"alpha": 0.75} if call.get("has_alpha") else {})


def _swap(inputs: Inputs, names: set[str]) -> Inputs:
    return inputs | {name: inputs[name].mT for name in names}


def _adapt(inputs: Inputs, source: KernelSpec, target: KernelSpec | None) -> Inputs:
    traits = target.traits if target else {}
    inputs = _swap(inputs, swapped_operands(source.traits))
    if is_microscaled(inputs):
        if target is not source:
            swizzled = inputs.get("swizzled", ("swizzled" in scale_layouts(source.traits),) * 2)
            inputs = with_scales_for(with_linear_scales(inputs, source.traits), traits, swizzled)
        return _swap(inputs, swapped_operands(traits))
    inputs = _swap(inputs, swapped_operands(traits))
    if target and target.traits.get("b_n_stride_one") == frozenset({True}):
        inputs["B"] = inputs["B"].mT.contiguous().mT
    scales = inputs.get("A_scales")
    if (
        target
        and "column_major_scales" in target.features
        and scales is not None
        and inputs["A"].ndim == 2 == scales.ndim
    ):
        inputs["A_scales"] = to_column_major(scales)
    return inputs


def _register(mode: str, standard_shapes: Shapes, timing_shapes: Shapes) -> None:
    register_definition(
        _GemmDefinition(
            family="gemm",
            mode=mode,
            generator=GemmInputGenerator,
            tolerance=tolerance,
            standard_shapes=standard_shapes,
            timing_shapes=timing_shapes,
            hazards=edge_cases,
            formats=partial(_formats, mode),
            headline=("bf16", "fp8-channel", "fp8-block"),
            problem=partial(problem, mode),
            keys_for=_keys_for,
            features=features,
            feature_keys={"bias": {"bias": "bf16"}, "out": {"out": True}},
            cost=partial(_cost, mode),
            writes=frozenset({"out"}),
            layout_traits=frozenset({"a_layout", "b_layout", "block_scale_layout"}),
            adapt=_adapt,
            for_reference=lambda inputs: without_hints(inputs, "out") | {"out_dtype": torch.float64},
            output_dtypes=lambda inputs: (inputs["out_dtype"],),
            evaluate=evaluate,
        )
    )


_register(
    "mm",
    sized(GEMM_MM_STANDARD_SHAPES, cpu=_shapes([(16, 16, 64), (64, 128, 128), (1, 1, 1), (3, 131, 1031)])),
    sized(
        GEMM_MM_BENCHMARK_SHAPES,
        cpu=_shapes((M, 512, 512) for M in (1, 16, 128, 512)),
        interpreter=_shapes((M, 128, 256) for M in (1, 16, 128)),
    ),
)
_register(
    "bmm",
    sized(
        _shapes([(1, 1, 1, 1), (2, 3, 131, 1031), (16, 8, 512, 128), (16, 64, 128, 512), (5, 333, 259, 393)]),
        cpu=_shapes([(1, 1, 1, 1), (2, 16, 128, 128), (2, 3, 131, 261)]),
    ),
    sized(
        _shapes((32, M, 512, 512) for M in (1, 16, 128, 1024)),
        cpu=_shapes((4, M, 256, 256) for M in (1, 16, 128)),
        interpreter=_shapes((2, M, 128, 128) for M in (1, 16)),
    ),
)
