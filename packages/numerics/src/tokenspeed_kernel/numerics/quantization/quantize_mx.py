"""`quantization.mxfp8`, `quantization.mxfp4` and `quantization.nvfp4`.

The references are defined to the bit. The float64 truth that checks them has none of their bit tricks and reshapes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import attrs
import torch

from tokenspeed_kernel.numerics.check import case_misfits
from tokenspeed_kernel.numerics.definition import Case, Cost, Inputs, Params, meta, sized, sizes
from tokenspeed_kernel.numerics.harness.options import choice, number_option
from tokenspeed_kernel.numerics.quantization.exact import divide_in_fp32, power_of_two_below, round_to_fp8
from tokenspeed_kernel.numerics.quantization.fp8 import (
    MANTISSA_BITS,
    VALUES,
    QuantizationInputGenerator,
    cost,
    define_quantizer,
    memory_cases,
    reference_quantizer,
    stored_dtype,
    to_fp8,
)
from tokenspeed_kernel.ops.core.arguments import Problem
from tokenspeed_kernel.ops.quantization.formats import SCALE_LAYOUTS, SCALE_SIZES, block_scale_shape
from tokenspeed_kernel.ops.quantization.microscaling import (
    E2M1_VALUES,
    FORMATS,
    pack_e2m1,
    swizzle,
    tile,
    ue8m0_to_float,
)
from tokenspeed_kernel.ops.quantization.quantize_mx import QUANTIZE_MXFP4, QUANTIZE_MXFP8, QUANTIZE_NVFP4
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import KernelSpec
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


def _blocks(x: torch.Tensor, size: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """x as float32 [M, groups, size], each block's largest magnitude, and whether it is finite, or else zeroed."""
    blocks = x.float().unflatten(1, (-1, size))
    finite = blocks.isfinite().all(dim=-1)
    blocks = blocks.where(finite[..., None], 0)
    return blocks, blocks.abs().amax(dim=-1), finite


def _with_ue8m0(x: torch.Tensor, size: int, top: int, carry: int) -> tuple[torch.Tensor, torch.Tensor]:
    """x over its scales, and their bytes. They put amax in the octave of 2^top, or below if `carry` carries."""
    blocks, amax, finite = _blocks(x, size)
    exponents = (((amax.view(torch.int32) + carry) >> MANTISSA_BITS) - top).clamp_min(0).to(torch.uint8)
    return (blocks / ue8m0_to_float(exponents)[..., None]).flatten(1), exponents.where(finite, 255).contiguous()


@reference_quantizer("quantization.mxfp8", name="torch_quantize_mxfp8")
def torch_quantize_mxfp8(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    # A significand above 1.75 carries, since 448 is 1.75 * 2^8.
    elements, scales = _with_ue8m0(x, 32, top=8, carry=2 ** (MANTISSA_BITS - 2) - 1)
    return to_fp8(elements, torch.float8_e4m3fn), scales


@reference_quantizer("quantization.mxfp4", name="torch_quantize_mxfp4")
def torch_quantize_mxfp4(
    x: torch.Tensor, global_scale: torch.Tensor | None = None, *, scale_size: int = 32, scale_layout: str = "128x4"
) -> tuple[torch.Tensor, torch.Tensor]:
    x = x if global_scale is None else x.float() / global_scale
    # A significand of 1.75 or more carries.
    elements, scales = _with_ue8m0(x, scale_size, top=2, carry=2 ** (MANTISSA_BITS - 2))
    return pack_e2m1(elements), scales if scale_layout == "linear" else tile(scales, scale_layout)


@reference_quantizer("quantization.nvfp4", name="torch_quantize_nvfp4")
def torch_quantize_nvfp4(
    x: torch.Tensor, scale: torch.Tensor | None = None, *, scale_layout: str = "swizzled"
) -> tuple[torch.Tensor, torch.Tensor]:
    blocks, amax, finite = _blocks(x, 16)
    scale = amax.new_ones(1) if scale is None else scale
    wanted = (amax / (6 * scale.abs())).where(amax > 0, 0)
    scales = to_fp8(wanted.where(finite & (scale >= 0), torch.nan), torch.float8_e4m3fn)
    steps = (scales.float() * scale)[..., None]
    elements = (blocks / steps).where(steps > 0, 0).flatten(1)
    return pack_e2m1(elements), swizzle(scales) if scale_layout == "swizzled" else scales


def _packed_e2m1(values: torch.Tensor) -> torch.Tensor:
    size = values.abs().clamp_max(6)
    step = power_of_two_below(size).clamp_min(1) / 2
    # The octaves from 2 and from 4 each start two codes later.
    codes = ((size / step).round() + 2 * (step >= 1) + 2 * (step >= 2) + 8 * values.signbit()).long().flatten(1)
    return codes[:, 0::2] + 16 * codes[:, 1::2]


def _laid_out(scales: torch.Tensor, layout: str) -> torch.Tensor:
    if layout == "linear":
        return scales
    rows, groups = (torch.arange(size, device=scales.device) for size in scales.shape)
    height, within = (8, rows % 8 * 4) if layout == "8x4" else (128, rows % 32 * 16 + rows % 128 // 32 * 4)
    tile = rows[:, None] // height * math.ceil(len(groups) / 4) + groups // 4
    result = scales.new_zeros(block_scale_shape(len(rows), len(groups), layout))
    result.view(-1)[tile * height * 4 + within[:, None] + groups % 4] = scales
    return result


def _with_powers_of_two(mode: str, blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    amax = blocks.abs().amax(dim=-1, keepdim=True)
    octave = power_of_two_below(amax)
    if mode == "mxfp8":
        scales = torch.where(amax > 448 * octave / 256, octave / 128, octave / 256)
    else:
        scales = torch.where(amax >= 1.75 * octave, octave / 2, octave / 4)
    scales, finite = scales.clamp_min(2.0**-127), amax.isfinite()
    return torch.where(finite, blocks / scales, 0), torch.where(finite, scales.log2().round() + 127, 255).long()


def _with_e4m3(blocks: torch.Tensor, global_scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    amax = blocks.abs().amax(dim=-1, keepdim=True)
    wanted = torch.where(amax > 0, divide_in_fp32(amax, (6 * global_scale).float()), 0)
    scales = torch.where(amax.isfinite() & (global_scale >= 0), round_to_fp8(wanted, torch.float8_e4m3fn), math.nan)
    steps = (scales * global_scale).float()
    return torch.where(steps > 0, divide_in_fp32(blocks, steps), 0), scales


def _evaluate(mode: str, inputs: Inputs) -> tuple[torch.Tensor, torch.Tensor]:
    """The elements and the scales: as numbers if they are e4m3, else as bytes."""
    x = inputs["x"].double()
    blocks = x.reshape(len(x), -1, inputs.get("scale_size", FORMATS[mode].block))
    if mode == "nvfp4":
        quotients, scales = _with_e4m3(blocks, x.new_ones(1) if inputs["scale"] is None else inputs["scale"].double())
    else:
        divisor = inputs.get("global_scale")
        quotients, scales = _with_powers_of_two(mode, blocks if divisor is None else divide_in_fp32(blocks, divisor))
    elements = round_to_fp8(quotients, torch.float8_e4m3fn).flatten(1) if mode == "mxfp8" else _packed_e2m1(quotients)
    return elements, _laid_out(scales[..., 0], inputs.get("scale_layout", "linear"))


def _problem(mode: str, signature: FormatSignature, params: Params) -> Problem:
    call = _read(mode, params)
    x = meta((call.M, call.K), stored_dtype(signature))
    if mode == "mxfp4":
        return QUANTIZE_MXFP4.problem(
            x=x, global_scale=call.global_scale, scale_size=call.block, scale_layout=call.layout
        )
    if mode == "nvfp4":
        return QUANTIZE_NVFP4.problem(x=x, scale=call.global_scale, scale_layout=call.layout)
    return QUANTIZE_MXFP8.problem(x=x)


def _cost(mode: str, signature: FormatSignature, params: Params) -> Cost:
    call = _read(mode, params)
    base = cost(signature, params, math.prod(block_scale_shape(call.M, call.K // call.block, call.layout)))
    return Cost(base.flops, {**base.operand_bytes, "out": call.M * call.K // FORMATS[mode].per_byte})


def _cases(spec: KernelSpec, signature: FormatSignature, platform: PlatformInfo) -> Iterator[Case]:
    mode, key = spec.mode, _GLOBAL_SCALE.get(spec.mode)
    layouts = [layout for layout in SCALE_LAYOUTS[mode] if layout in spec.traits.get("scale_layout", (layout,))]
    if not layouts:
        return
    # Linear scales come first where there are any, because the memory cases cut rows out of the result.
    base: dict[str, Any] = {"scale_layout": layouts[-1]} if key else {}
    scaled = base | {key: 0.0137} if key else base
    for name, options in {"unscaled": base, "scaled": scaled}.items() if key else [("", base)]:
        for values in "special", "huge":
            yield Case(_RAGGED, options | {"values": values}, name=f"{name} {values} values".strip())
    if "runtime:triton_interpreter" in platform.features and signature.storage_dtype_for("x") != torch.bfloat16:
        return  # Nothing below depends on the dtype, and the interpreter is slow.

    usual = base if case_misfits(spec, signature, Case(_RAGGED, scaled)) else scaled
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
    yield from memory_cases(spec, platform, "", usual, by_row=by_row, per_byte=FORMATS[mode].per_byte)


def _edge_cases(spec: KernelSpec, signature: FormatSignature, platform: PlatformInfo) -> list[Case]:
    return [case for case in _cases(spec, signature, platform) if not case_misfits(spec, signature, case)]


def _output_dtypes(mode: str, inputs: Inputs) -> tuple[torch.dtype, ...]:
    return FORMATS[mode].dtype, FORMATS[mode].scale_dtype


for _mode, _stored in FORMATS.items():
    define_quantizer(
        _mode,
        [{"scale": 7 / 256} if _mode == "nvfp4" else {}],
        problem=partial(_problem, _mode),
        generator=MicroscaledInputGenerator,
        standard_shapes=sized(
            [(1, _stored.block), (128, 7168), (515, 2880), (3, 70016 + _stored.block)],
            cpu=[(1, _stored.block), (19, 1056)],
            interpreter=[(1, _stored.block)],
            keys=("M", "K"),
        ),
        hazards=_edge_cases,
        cost=partial(_cost, _mode),
        output_dtypes=partial(_output_dtypes, _mode),
        evaluate=partial(_evaluate, _mode),
    )
