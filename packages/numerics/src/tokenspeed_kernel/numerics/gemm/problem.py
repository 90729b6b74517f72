"""What a GEMM's shape and options mean: its sizes, the traits it requests and its cost."""

import math
from typing import Any

import torch

from tokenspeed_kernel.numerics.definition import Cost, Params, dtype_option, sizes
from tokenspeed_kernel.numerics.gemm.microscaled import SWIZZLED, VALUES
from tokenspeed_kernel.numerics.harness.options import choice, flag_option, number_option
from tokenspeed_kernel.ops.gemm.formats import FLOAT_DTYPES, MICROSCALED, bmm_traits, microscaled, mm_traits
from tokenspeed_kernel.signature import FormatSignature, TensorFormat

_OPTIONS = ("out_dtype", "alpha", "bias", "out", "enable_pdl", "nan_row", "swizzled", "values")
_FEATURES = {"bias": "bias", "out": "out", "enable_pdl": "pdl"}
# The datasheets have no FP4 rate.
_MATH = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32", torch.uint8: None}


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
    """The elements that share a one-byte scale, which must divide K. None if the product is not microscaled."""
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


def traits(mode: str, signature: FormatSignature, params: Params) -> dict[str, Any]:
    batch, M, N, K = dimensions(mode, params)
    out_dtype, has_alpha = output_dtype(operand_formats(signature)[0], params), params.get("alpha") is not None
    if batch:
        return bmm_traits(batch[0], M, N, K, out_dtype, has_alpha=has_alpha)
    return mm_traits(M, N, K, out_dtype, has_alpha=has_alpha)


def features(params: Params) -> frozenset[str]:
    return frozenset(feature for key, feature in _FEATURES.items() if params.get(key))


def cost(mode: str, signature: FormatSignature, params: Params) -> Cost:
    batch, M, N, K = dimensions(mode, params)
    a, b = operand_formats(signature)
    count, moved = math.prod(batch), {}
    for role, operand, shape in (("a", a, (*batch, M, K)), ("b", b, (*batch, N, K))):
        moved[role.upper()] = math.prod(operand.packed_shape(shape)) * operand.storage_dtype.itemsize
        if operand.scale and (scales := scale_shape(role, operand, shape)):
            moved[f"{role.upper()}_scales"] = math.prod(scales) * operand.scale.storage_dtype.itemsize
    if params.get("bias"):
        moved["bias"] = count * N * dtype_option(params["bias"]).itemsize
    moved["out"] = count * M * N * output_dtype(a, params).itemsize
    return Cost(2 * count * M * N * K, moved, _MATH.get(a.storage_dtype, "fp8"))
