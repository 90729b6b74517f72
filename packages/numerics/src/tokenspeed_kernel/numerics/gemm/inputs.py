"""GEMM inputs on which a wrong kernel cannot hide behind rounding error.

With random signs a dot product cancels down to the size of its own error bound, and any one term is lost in it. So all
rows of A share one pattern of signs, and the rows of B (the output's columns) take turns:

    0   follows the pattern, so nothing cancels, and its last term is a fifth of the sum
    1   random signs, where the bound is tightest and any misplaced value or scale shows
    2   follows the pattern, and its first term is a fifth of the sum
    3   random signs

The last row of B follows the pattern too, so that the last output column is far from zero.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch

from tokenspeed_kernel.numerics.definition import Inputs, Params, dtype_option, meta, sizes
from tokenspeed_kernel.numerics.gemm import weight_only
from tokenspeed_kernel.numerics.gemm.weight_only import block_of, weight_only_name
from tokenspeed_kernel.numerics.harness.memory import bits, poison
from tokenspeed_kernel.numerics.harness.options import choice, flag_option, number_option
from tokenspeed_kernel.numerics.inputs import InputGenerator
from tokenspeed_kernel.numerics.runners import SkipCase
from tokenspeed_kernel.ops.core.arguments import Problem
from tokenspeed_kernel.ops.gemm.formats import (
    FLOAT_DTYPES,
    MICROSCALED,
    dense,
    microscaled,
    scale_layouts,
    swapped_operands,
)
from tokenspeed_kernel.ops.gemm.mm import BMM, MM
from tokenspeed_kernel.ops.quantization.microscaling import FORMATS, pack_e2m1, swizzle, unswizzle
from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.signature import FormatSignature, TensorFormat

_OPTIONS = ("out_dtype", "alpha", "bias", "out", "enable_pdl", "nan_row", "swizzled", "values", *weight_only.OPTIONS)
_FEATURES = {"bias": "bias", "out": "out", "enable_pdl": "pdl"}
# The values of the option `swizzled`, and whether each swizzles the scales of A and of B.
SWIZZLED = {"none": (False, False), "a": (True, False), "b": (False, True), "both": (True, True)}
VALUES = ("normal", "extreme", "codes in A", "codes in B")
# A scaled operand stores values of about this size, and none that e4m3fnuz cannot hold.
_STORED_TYPICAL, _STORED_LARGEST = 32.0, 224.0
# Irrational steps along the last three axes: no two nearby scales are alike.
_SCALE_STEPS = (math.sqrt(3) - 1, math.sqrt(2) - 1, (math.sqrt(5) - 1) / 2)

Operand = tuple[torch.Tensor, torch.Tensor | None]


def dimensions(mode: str, params: Params) -> tuple[tuple[int, ...], int, int, int]:
    """The batch axes (none for `mm`), M, N and K. The options are checked too."""
    *batch, M, N, K = sizes(params, *("BMNK" if mode == "bmm" else "MNK"), options=_OPTIONS)
    number_option(params, "alpha")
    for key in "out", "enable_pdl", "nan_row":
        flag_option(params, key)
    for key in "bias", "out_dtype":
        if params.get(key):
            choice(key, dtype_option(params[key]), FLOAT_DTYPES)
    choice("swizzled", params.get("swizzled", "none"), tuple(SWIZZLED))
    choice("values", params.get("values", "normal"), VALUES)
    return tuple(batch), M, N, K


def operand_formats(signature: FormatSignature) -> tuple[TensorFormat, TensorFormat]:
    a, b = signature.format_for("a"), signature.format_for("b")
    if a is None or b is None:
        raise ValueError(f"a GEMM's signature has the roles a and b, but this one is {signature}")
    return a, b


def microscale_block(signature: FormatSignature) -> int | None:
    """The elements that share a one-byte scale, which must divide K. None if the GEMM is not microscaled."""
    b = operand_formats(signature)[1]
    if b.format in MICROSCALED and b == microscaled(b.format).format_for("b") and (block := block_size(b)):
        return block[1]
    return None


def output_dtype(a: TensorFormat, params: Params) -> torch.dtype:
    """The one asked for, or else the op's default: A's dtype, and bf16 if A is quantized."""
    default = a.storage_dtype if a.storage_dtype in FLOAT_DTYPES else torch.bfloat16
    return dtype_option(params.get("out_dtype") or default)


def block_size(operand: TensorFormat) -> tuple[int, int] | None:
    scale = operand.scale
    if scale is None or scale.granularity != "block":
        return None
    if scale.block_shape is None:
        raise ValueError(f"generating {operand.format} inputs requires concrete block_shape, not a dynamic one")
    return (1, *scale.block_shape)[-2], scale.block_shape[-1]


def scale_shape(role: str, operand: TensorFormat, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """As a kernel receives the scales. A's blocks are one row high."""
    block = block_size(operand)
    return operand.scale_shape(shape, block_shape=(1, block[1]) if block and role == "a" else block)


def problem(mode: str, signature: FormatSignature, params: Params) -> Problem:
    """Dense operands stand in, since no trait depends on the format and a plugin's may be one that the op cannot infer.

    The traits that describe strides are left out, because a case lays its operands out as the kernel asks.
    """
    batch, M, N, K = dimensions(mode, params)
    A, B = meta((*batch, M, K), torch.float32), meta((*batch, N, K), torch.float32)
    out_dtype = output_dtype(operand_formats(signature)[0], params)
    call = {"A": A, "B": B, "out_dtype": out_dtype, "alpha": params.get("alpha")}
    if name := weight_only_name(signature):
        call |= {"weight_only": name, "B_scales": B, "block_size": block_of(name, params)}
        call["B_zeros"] = B if params.get("has_zeros") else None
    elif given := params.keys() & weight_only.OPTIONS:
        raise ValueError(f"shape entry {min(given)!r} is for INT4, INT8 or FP8 weights beside a 16-bit A")
    found = (BMM if batch else MM).problem(**call)
    limits = {name: value for name, value in found.limits.items() if not name.endswith("_stride_one")}
    return found._replace(signature=signature, limits=limits)


def features(params: Params) -> frozenset[str]:
    return frozenset(feature for key, feature in _FEATURES.items() if params.get(key))


def is_microscaled(inputs: Inputs) -> bool:
    scales = inputs.get("B_scales")
    return scales is not None and scales.element_size() == 1


def swizzled_for(traits: Mapping[str, Any], given: tuple[bool, bool]) -> tuple[bool, bool]:
    """Which scales reach a kernel swizzled, if the caller's are as `given`."""
    layouts = scale_layouts(traits)
    return given if len(layouts) > 1 else ("swizzled" in layouts,) * 2


def with_linear_scales(inputs: Inputs, traits: Mapping[str, Any]) -> Inputs:
    """A call of a kernel with these traits, with linear scales. A and B must have their rows first."""
    inputs = dict(inputs)
    for name, swizzled in zip("AB", swizzled_for(traits, inputs.pop("swizzled", (False, False))), strict=True):
        if swizzled and (scales := inputs[f"{name}_scales"]) is not None:
            rows, stored = inputs[name].shape
            K = stored * (2 if inputs[name].dtype == torch.uint8 else 1)
            inputs[f"{name}_scales"] = unswizzle(scales, rows, K // inputs["block_size"][1]).contiguous()
    return inputs


def with_scales_for(inputs: Inputs, traits: Mapping[str, Any], given: tuple[bool, bool]) -> Inputs:
    """The reverse of `with_linear_scales`. The rows that pad swizzled scales hold NaN, and the groups zeros."""
    a, b = swizzled_for(traits, given)
    wanted = (a and inputs["A_scales"] is not None, b)
    inputs = inputs | ({"swizzled": wanted} if len(scale_layouts(traits)) > 1 else {})
    for name, swizzled in zip(("A_scales", "B_scales"), wanted, strict=True):
        if swizzled:
            scales = inputs[name]
            padded = torch.nn.functional.pad(bits(scales), (0, 0, 0, -len(scales) % 128), value=255)
            inputs[name] = swizzle(padded).view(scales.dtype)
    return inputs


class _Microscaled:
    """Stores the float rows of `GemmInputGenerator` in a signature's formats, with linear scales."""

    def __init__(self, random: InputGenerator, a_format: TensorFormat, b_format: TensorFormat) -> None:
        self._random, self._stored = random, FORMATS[b_format.format]
        self._activations = None if a_format.scale else a_format.storage_dtype
        self._largest = 6.0 if self._stored.per_byte == 2 else 448.0
        self._ue8m0 = self._stored.scale_dtype == torch.uint8

    def store(self, a: torch.Tensor, b: torch.Tensor, values: str) -> tuple[Operand, Operand]:
        if values == "normal":
            return self._normal(a, b)
        if values == "extreme":
            return self._extreme_ue8m0(a, b) if self._ue8m0 else self._extreme_e4m3(a, b)
        # The other operand picks single elements, so that no code's value is lost in a sum.
        picked = self._one_hot(b if values == "codes in A" else a)
        if values == "codes in B":
            return self._store_a(picked), self._codes(b)
        return self._store_a(a) if self._activations else self._codes(a), self._quantize(picked)

    def spoil(self, a: Operand, b: Operand) -> None:
        """Put NaN into one scale of each operand, and into one element of A if its format has one."""
        for _, scales in a, b:
            if scales is not None:
                bits(scales)[len(scales) // 2, scales.shape[1] // 2] = 255 if self._ue8m0 else 127
        if a[0].is_floating_point():
            a[0][len(a[0]) // 3, -1] = math.nan

    def _normal(self, a: torch.Tensor, b: torch.Tensor) -> tuple[Operand, Operand]:
        """Scales differ widely along K, in opposite ways for A and B, so that every block counts in the sum."""
        K, block = a.shape[1], self._stored.block
        octaves = 20 if self._ue8m0 and self._activations != torch.float16 else 3
        shared = self._random.within(octaves, 1, K // block)
        a, b = (
            rows
            * K**-0.25
            * torch.exp2(sign * shared + self._random.within(1.5, len(rows), K // block)).repeat_interleave(
                block, dim=1
            )
            for rows, sign in ((a, 1), (b, -1))
        )
        return self._store_a(a), self._quantize(b)

    def _extreme_ue8m0(self, a: torch.Tensor, b: torch.Tensor) -> tuple[Operand, Operand]:
        """The ends of the range in which every value is a normal bfloat16 number. A undoes them where it can."""
        (A, A_scales), (B, B_scales) = self._store_a(a), self._quantize(b)
        low, high = (2, 252) if self._stored.per_byte == 2 else (10, 246)
        ends = B_scales.new_tensor([low, high, 127, low + 1, high - 1])
        if self._activations == torch.float16:  # Each row of B is extreme as a whole, and its sum still fits.
            B_scales[:] = ends.clamp(30, 215)[torch.arange(len(b), device=b.device) % len(ends), None]
            return (A, None), (B, B_scales)
        B_scales[:] = ends[torch.arange(B_scales.shape[1], device=b.device) % len(ends)]
        opposite = (254 - B_scales[0].int()).clamp(low, high)
        if A_scales is None:
            factors = torch.exp2(opposite - 127.0).repeat_interleave(self._stored.block)
            A = (a.sign() * a.abs().clamp(0.5, 6) * factors).to(A.dtype)
        else:
            A_scales[:] = opposite
        # Byte 0 is 2^-127, which adds nothing visible beside an ordinary A. Byte 254 is 2^127, here times zeros.
        B_scales[0::2, 2::5], B_scales[1::4, 2::5] = 0, 254
        bits(B).unflatten(1, (B_scales.shape[1], -1))[1::4, 2::5] = 0
        return (A, A_scales), (B, B_scales)

    def _extreme_e4m3(self, a: torch.Tensor, b: torch.Tensor) -> tuple[Operand, Operand]:
        """Each row of B has one scale, and the rows take every byte from zero through the subnormals to 448."""
        (A, A_scales), (B, B_scales) = self._store_a(a), self._quantize(b)
        bits(B_scales)[:] = torch.arange(len(b), device=b.device)[:, None] % 127
        if A_scales is not None:
            ends = bits(A_scales).new_tensor([126, 1, 7, 8, 0])
            bits(A_scales)[:] = ends[torch.arange(len(a), device=a.device) % len(ends), None]
        return (A, A_scales), (B, B_scales)

    def _one_hot(self, like: torch.Tensor) -> torch.Tensor:
        rows, columns = (torch.arange(size, device=like.device) for size in like.shape)
        return (rows[:, None] % len(columns) == columns).float()

    def _codes(self, like: torch.Tensor) -> Operand:
        """Every byte but FP8's NaNs, in any few rows or columns."""
        values, scales = self._quantize(like)
        rows, columns = (torch.arange(size, device=like.device) for size in values.shape)
        codes = ((rows[:, None] * 89 + columns * 37) % 256).to(torch.uint8)
        if self._stored.per_byte == 1:
            codes[codes & 127 == 127] = 0
        return codes.view(values.dtype), scales

    def _store_a(self, a: torch.Tensor) -> Operand:
        return (a.to(self._activations), None) if self._activations else self._quantize(a)

    def _quantize(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        blocks = rows.unflatten(1, (-1, self._stored.block))
        wanted = blocks.abs().amax(dim=-1) / self._largest
        if self._ue8m0:
            scales = (wanted.log2().ceil() + 127).clamp(0, 254).to(torch.uint8)
            factors = torch.exp2(scales.clamp_min(1) - 127.0)
        else:
            scales = wanted.clamp(2.0**-9, 448).to(torch.float8_e4m3fn)
            factors = scales.float()
        elements = (blocks / factors[..., None]).flatten(1).clamp(-self._largest, self._largest)
        return pack_e2m1(elements) if self._stored.per_byte == 2 else elements.to(self._stored.dtype), scales


class GemmInputGenerator(InputGenerator):
    """Shape keys M, N, K, and B for `bmm`.

    Options: `out_dtype`; `alpha` (a number); `bias` (its dtype); `out`, `enable_pdl` and `nan_row` (booleans). The
    microscaled formats add `swizzled` (none, a, b or both, for a kernel that reads both layouts) and `values`.
    Other weights beside a 16-bit A add `values`, `has_zeros`, and the `block_n` rows and `block_k` columns of a scale.
    """

    def generate(self, **shape: Any) -> Inputs:
        batch, M, N, K = dimensions(self.op_mode, shape)
        signature = self.format_signature or dense(self.dtype)
        (a_format, b_format), microscale = operand_formats(signature), microscale_block(signature)
        name, zeros = weight_only_name(signature), None
        block = block_of(name, shape) if name else block_size(b_format) or block_size(a_format)
        if microscale and K % microscale:
            raise SkipCase(f"{b_format.format} needs K to be a multiple of {microscale}")

        pattern = self.signs(K)
        a, b = self._rows_of_a(batch, M, pattern), self._rows_of_b(batch, N, pattern)
        if microscale:
            operands = _Microscaled(self, a_format, b_format)
            stored = operands.store(a, b, shape.get("values", "normal"))
            if shape.get("nan_row"):
                operands.spoil(*stored)
            (A, A_scales), (B, B_scales) = stored
        elif name and block and b_format.scale:
            scales = self._unlike(*map(ceil_div, (N, K), block)).float()
            a, B, scales, zeros = weight_only.stored(self, name, a, b, scales, shape)
            A, A_scales, B_scales = a.to(a_format.storage_dtype), None, scales.to(b_format.scale.storage_dtype)
            if shape.get("nan_row"):
                A[M // 2, K // 2] = math.nan
        else:
            if b_format.scale:
                b *= (_STORED_LARGEST / _STORED_TYPICAL / b.abs().amax(dim=-1, keepdim=True)).clamp_max(1.0)
            is_int8 = a_format.storage_dtype == torch.int8  # Its NaN is that of a scale.
            if shape.get("nan_row") and not is_int8:
                a[..., M // 2, K // 2] = math.nan
            A, A_scales = self._store("a", a_format, a, 1.0)
            if shape.get("nan_row") and is_int8 and A_scales is not None:
                A_scales[M // 2] = math.nan
            B, B_scales = self._store("b", b_format, b, K**-0.5)
            if is_int8 and shape.get("values") == "extreme":
                A, B = A.fill_(-128), B.fill_(-128)

        out_dtype = output_dtype(a_format, shape)
        inputs: Inputs = {"A": A, "B": B, "A_scales": A_scales, "B_scales": B_scales, "out_dtype": out_dtype}
        inputs["block_size"] = list(block) if block else None
        if zeros is not None:
            inputs["B_zeros"] = zeros
        if microscale:
            swizzled = shape.get("swizzled", "both" if b_format.format == "nvfp4" else "none")
            inputs = with_scales_for(inputs, self.traits, SWIZZLED[swizzled])
        inputs |= {name: inputs[name].mT.contiguous() for name in swapped_operands(self.traits)}
        alpha = shape.get("alpha")
        inputs["alpha"] = None if alpha is None else a.new_full((1,), alpha)
        if shape.get("bias"):
            # As large as the column it joins, so that neither hides the other.
            column = ((b * pattern).sum(dim=-1).abs() + b.norm(dim=-1)) * K**-0.5 * abs(alpha or 1.0)
            bias = column * self.signs(*batch, N) * (1 + self.uniform(*batch, N)) / 4
            inputs["bias"] = bias.to(dtype_option(shape["bias"]))
        if shape.get("out"):
            inputs["out"] = poison(a.new_empty((*batch, M, N), dtype=out_dtype))
        return inputs | self.hints(shape)

    def _magnitudes(self, *size: int) -> torch.Tensor:
        """Half-normal, but never small in the first and last columns."""
        values = self.normal(*size).abs_()
        for end in (0, -1):
            values[..., end] = 1 + self.uniform(*size[:-1]) / 4
        return values

    def _rows_of_a(self, batch: tuple[int, ...], M: int, pattern: torch.Tensor) -> torch.Tensor:
        return self._magnitudes(*batch, M, len(pattern)) * pattern * self.signs(*batch, M, 1)

    def _rows_of_b(self, batch: tuple[int, ...], N: int, pattern: torch.Tensor) -> torch.Tensor:
        K = len(pattern)
        signs = self.signs(*batch, N, K)
        signs[..., ::2, :] = pattern
        signs[..., -1, :] = pattern
        values = self._magnitudes(*batch, N, K) * signs * self.signs(*batch, N, 1)
        values[..., 0::4, -1] *= max(K / 8, 1)
        values[..., 2::4, 0] *= max(K / 8, 1)
        return values

    def _store(
        self, role: str, operand: TensorFormat, values: torch.Tensor, factor: float
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Stored values and scales whose product is `values * factor`, give or take each scale's own variation."""
        dtype = operand.storage_dtype
        is_known = dtype.is_floating_point or operand.format == "int8"
        if not is_known or (operand.scale and operand.scale.storage_dtype != torch.float32):
            raise ValueError(f"GEMM inputs are floats or int8 with fp32 scales; {operand} needs a generator of its own")
        shape = scale_shape(role, operand, tuple(values.shape))
        if shape is None:
            return (values * factor).to(dtype), None
        scales, values = (self._unlike(*shape) * (factor / _STORED_TYPICAL)).float(), values * _STORED_TYPICAL
        if dtype == torch.int8:
            return values.round_().clamp_(-128, 127).to(dtype), scales
        return values.clamp_(-_STORED_LARGEST, _STORED_LARGEST).to(dtype), scales

    def _unlike(self, *shape: int) -> torch.Tensor:
        """float64 scales of about 1."""
        phase = self.uniform(1).double()
        for axis in range(-len(shape), 0):
            steps = torch.arange(shape[axis], dtype=torch.float64, device=self.device) * _SCALE_STEPS[axis]
            phase = phase + steps.reshape(-1, *[1] * (-axis - 1))
        return torch.exp2(phase % 1 - 0.5)
