"""The options and hazards that every FP8 quantizer meets. The microscaled ones share the memory hazards."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from tokenspeed_kernel.numerics import layouts
from tokenspeed_kernel.numerics.definition import Case, Inputs, Params, dtype_name
from tokenspeed_kernel.numerics.harness.memory import bits
from tokenspeed_kernel.numerics.harness.runners import (
    KernelFault,
    batch_invariant,
    in_cuda_graph,
    on_side_stream,
    outputs_of,
    require_memory,
)
from tokenspeed_kernel.numerics.quantization.generator import dimensions, dynamic_options
from tokenspeed_kernel.ops.quantization.formats import FP8_MAX, dynamic_traits, static_traits
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import KernelSpec, misfits
from tokenspeed_kernel.signature import FormatSignature

# Seven rows hold every special pattern and one ordinary row.
_ALIGNED, _RAGGED = {"M": 7, "K": 384}, {"M": 7, "K": 333}


def traits(mode: str, signature: FormatSignature, params: Params) -> dict[str, Any]:
    dimensions(mode, params)
    return (
        static_traits(params.get("scale") is not None) if mode == "fp8" else dynamic_traits(**dynamic_options(params))
    )


def features(params: Params) -> frozenset[str]:
    return frozenset({"column_major_scales"} if params.get("column_major_scales") else ())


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


def memory_hazards(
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


def _static(spec: KernelSpec, platform: PlatformInfo) -> Iterator[Case]:
    # Dividing by 7/256 saturates some values, and differs from multiplying by its reciprocal.
    variants: dict[str, dict[str, Any]] = {"scaled": {"scale": 7 / 256}, "unscaled": {}}
    for name, options in variants.items():
        for values in ("normal", "special", "huge"):
            what = f"{name} {values} values"
            yield Case(_RAGGED, options | {"values": values}, name=what, match_nonfinite=values == "special")
    name = "scaled" if not misfits(spec, traits=static_traits(True)) else "unscaled"
    yield from memory_hazards(spec, platform, name, variants[name])


def _dynamic(spec: KernelSpec, platform: PlatformInfo, takes: Callable[[Case], bool]) -> Iterator[Case]:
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
        accepted = [granularity | entry for entry in encodings if takes(Case(_RAGGED, granularity | entry))]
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
        yield from memory_hazards(spec, platform, name, base)


def hazards(spec: KernelSpec, signature: FormatSignature, platform: PlatformInfo) -> list[Case]:
    def takes(case: Case) -> bool:
        return not misfits(spec, features=features(case.params), traits=traits(spec.mode, signature, case.params))

    return list(filter(takes, _static(spec, platform) if spec.mode == "fp8" else _dynamic(spec, platform, takes)))
