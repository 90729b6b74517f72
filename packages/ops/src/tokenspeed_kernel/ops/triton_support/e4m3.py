"""float8_e4m3fn on GPUs that have no instructions for it. There a kernel gets such a tensor as unsigned integers.

gfx942 multiplies in e4m3fnuz, where the same byte is half the value, with three exceptions: 0x80 is NaN instead of -0,
and 0x7F and 0xFF are numbers instead of NaN. Anything else widens the values. Both ways are exact.
"""

from __future__ import annotations

import torch

from tokenspeed_kernel.ops.triton_support.library import jit, tl
from tokenspeed_kernel.platform import PlatformInfo, platform_for_device


def has_e4m3fn(platform: PlatformInfo) -> bool:
    return "tensor_core:f8" in platform.features and not platform.is_fp8e4m3fnuz


def for_kernel(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or its bytes if it is e4m3fn on a GPU without that type."""
    foreign = tensor.dtype == torch.float8_e4m3fn and not has_e4m3fn(platform_for_device(tensor.device))
    return tensor.view(torch.uint8) if foreign else tensor


def for_product(tensor: torch.Tensor, platform: PlatformInfo) -> torch.Tensor:
    """As `for_kernel`, for `operand`. gfx942 gets four bytes to a word if it can, which saves it packing them."""
    if tensor.dtype != torch.float8_e4m3fn or has_e4m3fn(platform):
        return tensor
    counts = (tensor.shape[-1], tensor.storage_offset(), tensor.data_ptr(), *tensor.stride()[:-1])
    in_words = platform.is_fp8e4m3fnuz and tensor.stride(-1) == 1 and all(count % 4 == 0 for count in counts)
    return tensor.view(torch.uint32 if in_words else torch.uint8)


@jit()
def exact_bfloat16(x: tl.tensor) -> tl.tensor:
    """A float32 that bfloat16 holds. Rounding it would take gfx942 five instructions."""
    return (x.to(tl.uint32, bitcast=True) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)


@jit()
def with_sticky_bit(x: tl.tensor) -> tl.tensor:
    """If truncating this float32 to float16 would cut anything off, the last bit that stays is set."""
    bits = x.to(tl.int32, bitcast=True)
    return (bits | ((bits & 0x1FFF) + 0x1FFF) & 0x2000).to(tl.float32, bitcast=True)


@jit()
def for_rounding(x: tl.tensor) -> tl.tensor:
    """A float32 whose conversion to FP8 is the correctly rounded one of x.

    For sm_89, Triton first truncates to float16, which turns a value just above a tie into the tie.
    """
    if tl.target_info.cuda_capability_geq(8, 9) and not tl.target_info.cuda_capability_geq(9, 0):
        x = with_sticky_bit(x)
    return x


@jit()
def decode(codes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The values of e4m3fn bytes. Moved to float16's places, the bits read as 2^-8 of the value."""
    bits = codes.to(tl.uint16)
    size = (bits & 0x7F) << 7
    nan = (size + 0x80) & 0x4000  # only 0x7F carries this far, which fills the exponent
    halves = (size | nan | (bits & 0x80) << 8).to(tl.float16, bitcast=True) * 256.0
    return exact_bfloat16(halves.to(tl.float32)) if dtype == tl.bfloat16 else halves.to(dtype)


@jit()
def _pack(parts: tl.tensor, WIDE: tl.constexpr) -> tl.tensor:
    low, high = parts.to(WIDE).reshape(parts.shape[0], parts.shape[1] // 2, 2).split()
    return low | high << parts.dtype.primitive_bitwidth


@jit()
def _unpack(words: tl.tensor, NARROW: tl.constexpr) -> tl.tensor:
    halves = tl.join(words.to(NARROW), (words >> NARROW.primitive_bitwidth).to(NARROW))
    return halves.reshape(words.shape[0], 2 * words.shape[1])


@jit()
def halved_fnuz_bytes(codes: tl.tensor) -> tl.tensor:
    """A matrix of e4m3fn bytes, or of words of four, as the e4m3fnuz bytes of half their values."""
    words = codes if codes.dtype == tl.uint32 else _pack(_pack(codes, tl.uint16), tl.uint32)
    sizes = words & 0x7F7F7F7F
    signs = words & (sizes + 0x7F7F7F7F) & 0x80808080  # the sum carries into the sign unless the size is 0
    sizes += (sizes + 0x01010101) >> 7 & 0x01010101  # 0x7F becomes 0x80
    return _unpack(_unpack(sizes | signs, tl.uint16), tl.uint8)


@jit()
def operand(tile: tl.tensor, FNUZ: tl.constexpr, K_AXIS: tl.constexpr = 1) -> tl.tensor:
    """A tile of a `for_product` tensor as `tl.dot` takes it. With `FNUZ`, integers give half their values."""
    if not tile.dtype.is_int():
        return tile
    elif not FNUZ:
        return decode(tile, tl.float16)
    elif K_AXIS == 1:
        return halved_fnuz_bytes(tile).to(tl.float8e4b8, bitcast=True)
    else:
        return halved_fnuz_bytes(tile.T).to(tl.float8e4b8, bitcast=True).T


@jit()
def regained(sums: tl.tensor, source: tl.tensor, FNUZ: tl.constexpr) -> tl.tensor:
    """Undo the halving in sums of products with an `operand` that was read through the pointer `source`."""
    return sums * 2.0 if FNUZ and source.dtype.element_ty.is_int() else sums


@jit()
def upcast(tile: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The values of a tile of a `for_kernel` tensor."""
    return decode(tile, dtype) if tile.dtype == tl.uint8 else tile.to(dtype)
