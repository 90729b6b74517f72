"""The operands of a product in MXFP8, MXFP4 or NVFP4, and the layouts of their scales."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from tokenspeed_kernel.numerics.definition import Inputs
from tokenspeed_kernel.numerics.harness.memory import bits
from tokenspeed_kernel.numerics.inputs import InputGenerator
from tokenspeed_kernel.ops.gemm.formats import scale_layouts
from tokenspeed_kernel.ops.quantization.microscaling import FORMATS, pack_e2m1, swizzle, unswizzle
from tokenspeed_kernel.signature import TensorFormat

# The values of the option `swizzled`, and whether each swizzles the scales of A and of B.
SWIZZLED = {"none": (False, False), "a": (True, False), "b": (False, True), "both": (True, True)}
VALUES = ("normal", "extreme", "codes in A", "codes in B")

Operand = tuple[torch.Tensor, torch.Tensor | None]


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


class Operands:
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
        shared = self._exponents(1, K // block, octaves)
        a, b = (
            rows
            * K**-0.25
            * torch.exp2(sign * shared + self._exponents(len(rows), K // block, 1.5)).repeat_interleave(block, dim=1)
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

    def _exponents(self, rows: int, columns: int, octaves: float) -> torch.Tensor:
        return (self._random.uniform(rows, columns) * 2 - 1) * octaves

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
