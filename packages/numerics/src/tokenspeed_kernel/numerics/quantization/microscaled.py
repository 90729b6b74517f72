"""Registers `quantization.mxfp8`, `quantization.mxfp4` and `quantization.nvfp4`."""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import attrs
import torch

from tokenspeed_kernel.numerics import class_keys
from tokenspeed_kernel.numerics.definition import Case, Cost, Inputs, Params, register_definition, sized, sizes
from tokenspeed_kernel.numerics.harness.options import choice, number_option
from tokenspeed_kernel.numerics.quantization.definitions import base_definition, cost
from tokenspeed_kernel.numerics.quantization.exact_microscaled import evaluate
from tokenspeed_kernel.numerics.quantization.generator import VALUES, QuantizationInputGenerator
from tokenspeed_kernel.numerics.quantization.hazards import memory_hazards
from tokenspeed_kernel.ops.quantization.formats import SCALE_LAYOUTS, SCALE_SIZES, block_scale_shape, microscaled_traits
from tokenspeed_kernel.ops.quantization.microscaling import E2M1_VALUES, FORMATS
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import KernelSpec, misfits
from tokenspeed_kernel.signature import FormatSignature

# The name of the global scale, and the other keywords of each op's kernels.
_GLOBAL_SCALE = {"mxfp4": "global_scale", "nvfp4": "scale"}
_KEYWORDS = {"mxfp8": (), "mxfp4": ("scale_size", "scale_layout"), "nvfp4": ("scale_layout",)}
# Nine rows hold every special pattern and an ordinary row. K leaves part of a tile of scales.
_RAGGED = {"M": 9, "K": 608}


@attrs.frozen
class _Call:
    M: int
    K: int
    block: int
    layout: str
    global_scale: float | None


def _read(mode: str, params: Params) -> _Call:
    scale = [_GLOBAL_SCALE[mode]] if mode in _GLOBAL_SCALE else []
    M, K = sizes(params, "M", "K", options=("values", *scale, *_KEYWORDS[mode]))
    choice("values", params.get("values", "normal"), VALUES)
    block = choice("scale_size", params.get("scale_size", FORMATS[mode].block), SCALE_SIZES)
    layout = choice("scale_layout", params.get("scale_layout", SCALE_LAYOUTS[mode][0]), SCALE_LAYOUTS[mode])
    if K % block:
        raise ValueError(f"shape entry 'K' must be a multiple of {block} for {mode}, got {K}")
    return _Call(M, K, block, layout, number_option(params, scale[0]) if scale else None)


class MicroscaledInputGenerator(QuantizationInputGenerator):
    """Shape keys M and K, `values` as for FP8, and the keywords of the op's kernels. A global scale is a number."""

    def generate(self, **shape: Any) -> Inputs:
        mode, values = self.op_mode, shape.get("values", "normal")
        call = _read(mode, shape)
        x = self.matrix(call.M, call.K, "zeros" if values == "zeros" else "normal").float()
        if values == "special":
            self._fill(x, self._special(call))
        elif values == "huge":
            limits = torch.finfo(self.dtype)
            tiny = [limits.smallest_normal * limits.eps * step for step in (1, -3, 0, 5, 100)]
            rows = [[limits.max, -1.0, -limits.max / 3], tiny, tiny[:1], [limits.smallest_normal, *tiny]]
            self._fill(x, [*rows, [limits.smallest_normal * 5, -limits.smallest_normal / 2]])
        inputs: Inputs = {"x": x.to(self.dtype)}
        if mode in _GLOBAL_SCALE:
            inputs[_GLOBAL_SCALE[mode]] = None if call.global_scale is None else x.new_full((1,), call.global_scale)
        keywords = {"scale_size": call.block, "scale_layout": call.layout}
        return inputs | {key: keywords[key] for key in _KEYWORDS[mode]}

    def _special(self, call: _Call) -> list[list[float]]:
        def one_in_each_block(*entries: float) -> list[float]:
            return [
                value for entry in entries for value in (0.25 * math.copysign(1, entry),) * (call.block - 1) + (entry,)
            ]

        e4m3 = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).tolist()
        numbers = e4m3 if self.op_mode == "mxfp8" else E2M1_VALUES
        ties = [(below + above) / 2 for below, above in itertools.pairwise(numbers)]
        # With the format's largest value in every block the scale is 1, so these stay ties, or all but.
        on_ties = [value for sign in (1, -1) for tie in ties for value in (numbers[-1], sign * tie)]
        # Where a power-of-two scale doubles, and ties between two e4m3 scales.
        edges = [1.75 - 2**-7, -1.75, 1.75 + 2**-7, 2.0, 6 * 17 / 16, -6 * 19 / 16, 6 * 448.0, 6 * 512.0]
        # NVFP4 then has the block scale 7 / 8, whose reciprocal is not exact.
        rows = [on_ties, [0.875 * value for value in on_ties], one_in_each_block(*edges), [6 * 2**-10, 2**-10]]
        rows = [[value * (call.global_scale or 1.0) for value in row] for row in rows]
        return [
            *rows,
            [0.0, -0.0],
            one_in_each_block(math.inf, 3.0, -math.inf),
            one_in_each_block(1.0, math.nan),
            [-math.nan],
        ]


def _traits(mode: str, signature: FormatSignature, params: Params) -> dict[str, Any]:
    call = _read(mode, params)
    return microscaled_traits(mode, call.global_scale is not None, call.block, call.layout)


def _cost(mode: str, signature: FormatSignature, params: Params) -> Cost:
    call = _read(mode, params)
    base = cost(signature, params, math.prod(block_scale_shape(call.M, call.K // call.block, call.layout)))
    return Cost(base.flops, {**base.operand_bytes, "out": call.M * call.K // FORMATS[mode].per_byte})


def _cases(spec: KernelSpec, signature: FormatSignature, platform: PlatformInfo) -> Iterator[Case]:
    mode, key = spec.mode, _GLOBAL_SCALE.get(spec.mode)
    layouts = [layout for layout in SCALE_LAYOUTS[mode] if layout in spec.traits.get("scale_layout", (layout,))]
    if not layouts:
        return
    # Linear scales come first where there are any, because the memory hazards cut rows out of the result.
    base: dict[str, Any] = {"scale_layout": layouts[-1]} if key else {}
    scaled = base | {key: 0.0137} if key else base
    for name, options in {"unscaled": base, "scaled": scaled}.items() if key else [("", base)]:
        for values in "special", "huge":
            yield Case(_RAGGED, options | {"values": values}, name=f"{name} {values} values".strip())
    if "runtime:triton_interpreter" in platform.features and signature.storage_dtype_for("x") != torch.bfloat16:
        return  # Nothing below depends on the dtype, and the interpreter is slow.

    usual = scaled if _takes(spec, signature, Case(_RAGGED, scaled)) else base
    yield Case(_RAGGED, usual | {"values": "zeros"}, name="zeros")
    if key:
        for name, scale in ("tiny", 2.0**-128), ("huge", 2.0**126):
            yield Case(_RAGGED, base | {key: scale, "values": "huge"}, name=f"{name} global scale")
        # What amax / (6 * 448) gives for a tensor of zeros.
        yield Case(_RAGGED, {"scale_layout": layouts[0], key: 0.0, "values": "zeros"}, name="zero global scale")
        for layout in layouts:
            yield Case({"M": 133, "K": 160}, usual | {"scale_layout": layout}, name=f"{layout} scales")
    if mode == "mxfp4":
        yield Case({"M": 9, "K": 304}, base | {"scale_size": 16, "values": "special"}, name="blocks of 16")
    by_row = base.get("scale_layout", "linear") == "linear"
    yield from memory_hazards(spec, platform, "", usual, by_row=by_row, per_byte=FORMATS[mode].per_byte)


def _takes(spec: KernelSpec, signature: FormatSignature, case: Case) -> bool:
    return not misfits(spec, traits=_traits(spec.mode, signature, case.params))


def _hazards(spec: KernelSpec, signature: FormatSignature, platform: PlatformInfo) -> list[Case]:
    return list(filter(partial(_takes, spec, signature), _cases(spec, signature, platform)))


def _output_dtypes(mode: str, inputs: Inputs) -> tuple[torch.dtype, ...]:
    return FORMATS[mode].dtype, FORMATS[mode].scale_dtype


def _shapes(*rows: tuple[int, int]) -> list[dict[str, Any]]:
    return [{"M": M, "K": K} for M, K in rows]


for _mode, _stored in FORMATS.items():
    register_definition(
        attrs.evolve(
            base_definition(_mode, [{"scale": 7 / 256} if _mode == "nvfp4" else {}]),
            generator=MicroscaledInputGenerator,
            standard_shapes=sized(
                _shapes((1, _stored.block), (128, 7168), (515, 2880), (3, 70016 + _stored.block)),
                cpu=_shapes((1, _stored.block), (19, 1056)),
                interpreter=_shapes((1, _stored.block)),
            ),
            hazards=_hazards,
            traits=partial(_traits, _mode),
            keys_for=class_keys.quantization,
            cost=partial(_cost, _mode),
            output_dtypes=partial(_output_dtypes, _mode),
            evaluate=partial(evaluate, _mode),
        )
    )
