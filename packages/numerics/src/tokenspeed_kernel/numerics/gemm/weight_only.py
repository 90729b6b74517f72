"""The inputs and cases of `mm` with 16-bit activations, and INT4, INT8 or FP8 weights that have float scales."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from tokenspeed_kernel.numerics.definition import Inputs, Params
from tokenspeed_kernel.numerics.harness.options import flag_option
from tokenspeed_kernel.numerics.inputs import InputGenerator
from tokenspeed_kernel.ops.gemm.integers import pack_nibbles
from tokenspeed_kernel.ops.gemm.scaled_formats import WEIGHT_ONLY, spread, weight_only_signatures
from tokenspeed_kernel.signature import FormatSignature

OPTIONS = ("block_n", "block_k", "has_zeros")
_NAMES = {signature: name for name in WEIGHT_ONLY for signature in weight_only_signatures(name)}
# The least and the largest value, and the size of a typical one.
_RANGES = {"int4": (0, 15, 3.0), "int8": (-128, 127, 40.0), "fp8": (-448, 448, 32.0)}


def weight_only_name(signature: FormatSignature) -> str | None:
    return _NAMES.get(signature)


def is_weight_only(inputs: Inputs) -> bool:
    scales = inputs.get("B_scales")
    return inputs.get("A_scales") is None and scales is not None and scales.element_size() > 1


def block_of(name: str, params: Params) -> tuple[int, int]:
    """The rows and columns that share a scale: 1 and 128 by default. -1 stands for all of them."""
    block = []
    for key, default, axis in ("block_n", 1, "N"), ("block_k", 128, "K"):
        if type(size := params.get(key, default)) is not int or not (size > 0 or size == -1):
            raise ValueError(f"shape entry {key!r} must be a positive integer, or -1 for all of {axis}; got {size!r}")
        block.append(params[axis] if size == -1 else min(size, params[axis]))
    if name == "int4" and block[1] % 4 and block[1] < params["K"]:
        raise ValueError(f"shape entry 'block_k' must be a multiple of 4 for int4, got {block[1]}")
    if flag_option(params, "has_zeros") and name == "fp8":
        raise ValueError("shape entry 'has_zeros' is for integer weights, and these are FP8")
    return block[0], block[1]


def stored(
    random: InputGenerator, name: str, a: torch.Tensor, b: torch.Tensor, scales: torch.Tensor, params: Params
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """The float rows of `GemmInputGenerator` as A, B, its scales and its zeros, for these scales of about 1.

    Few bits cannot hold B's large first and last terms, so those of A grow instead.
    """
    (N, K), (low, high, typical), block = b.shape, _RANGES[name], block_of(name, params)
    zeros = (random.uniform(*scales.shape) * (high - low + 1) + low).floor() if params.get("has_zeros") else None
    middle = spread(zeros, block, N, K) if zeros is not None else 8 * (name == "int4")
    codes = (b.clamp(-4, 4) * typical + middle).clamp(low, high)
    a[:, :: max(K - 1, 1)] *= max(math.sqrt(K) / 2, 1)
    if params.get("values") == "codes in B":  # A picks single elements, so that no code's value is lost in a sum.
        a = (torch.arange(len(a), device=a.device)[:, None] % K == torch.arange(K, device=a.device)).float()
        every = (torch.arange(N, device=b.device)[:, None] * 89 + torch.arange(K, device=b.device) * 37) % 256
        codes = every.to(torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num(0) if name == "fp8" else every
        codes = codes if name == "fp8" else codes % (high - low + 1) + low
    if params.get("values") == "extreme":  # Below the normal numbers of float16, and negative as some tools store them
        scales = scales * random.signs(*scales.shape) * 2.0**-9
    B = codes.to(torch.float8_e4m3fn) if name == "fp8" else codes.round().to(WEIGHT_ONLY[name][0])
    B = pack_nibbles(B) if name == "int4" else B
    return a, B, scales * (K**-0.5 / typical), None if zeros is None else zeros.to(torch.int8)


def variants(name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each is a case's name and options. A group may be shorter than a step along K, longer, or lie across two."""
    zeros = {} if name == "fp8" else {"has_zeros": False}
    yield "groups of 128", zeros
    yield "groups of 32", {"block_k": 32}
    yield "groups of 48", {"block_k": 48}
    yield "groups of 256", {"block_k": 256, **zeros}
    yield "a scale per channel", {"block_k": -1}
    yield "a scale per tensor", {"block_n": -1, "block_k": -1, **zeros}
    yield "blocks of 64 x 64", {"block_n": 64, "block_k": 64}
