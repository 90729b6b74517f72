"""What the definitions of the rotary embeddings share: the table and positions, their cases, and the bound.

`a * cos - b * sin` in fp32 rounds two products and a sum, each by at most 2^-24 of itself. So it is within 2^-23 of
`|a * cos| + |b * sin|` from the truth. Rounding keeps the order of values, so the output lies between the roundings of
that interval's ends. For a 16-bit or FP8 output they are the same number except next to a tie.

A token whose position is outside the table gets NaN in its rotary channels.
"""

import math
from collections.abc import Iterator
from typing import Any

import attrs
import torch

from tokenspeed_kernel.numerics.definition import (
    Case,
    Cost,
    Inputs,
    Params,
    dtype_option,
    meta,
    sizes,
)
from tokenspeed_kernel.numerics.harness.options import (
    choice,
    copied_keys,
    flag_option,
    integer_option,
)
from tokenspeed_kernel.numerics.kvcache.store_kv_cache import (
    COMMON_OPTIONS,
    CommonOptions,
    StoreInputGenerator,
    cache_keys,
    common_options,
    far_cases,
)
from tokenspeed_kernel.numerics.runners import batch_invariant
from tokenspeed_kernel.ops.quantization.formats import FLOAT_DTYPES
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import KernelSpec

HEAD_KEYS = ("tokens", "num_q_heads", "num_kv_heads")
ROTATION_OPTIONS = (*COMMON_OPTIONS, "is_neox", "table_dtype", "max_positions", "positions")
LOOKUP = {"positions": 1, "cos_sin_cache": 2}
PARTS = ("q_rope", "k_rope", "q_nope", "k_nope")
MLA_OUTPUTS = tuple(f"{name}_out" for name in PARTS)
_BY_TOKEN = dict.fromkeys(("positions", "q", "k", "q_out", "k_out", "v", "slots", *PARTS, *MLA_OUTPUTS), 0)


@attrs.frozen
class Rotation:
    """What both ops have."""

    tokens: int
    q_heads: int
    k_heads: int
    rotary_dim: int
    is_neox: bool
    table_dtype: torch.dtype
    max_positions: int
    positions: str
    common: CommonOptions


def rotation_options(params: Params, rotary_dim: int) -> Rotation:
    tokens, q_heads, k_heads = sizes(params, *HEAD_KEYS)
    if rotary_dim % 2:
        raise ValueError(f"the number of rotary channels must be even, got {rotary_dim}")
    return Rotation(
        tokens,
        q_heads,
        k_heads,
        rotary_dim,
        flag_option(params, "is_neox") or "is_neox" not in params,
        choice("table_dtype", dtype_option(params.get("table_dtype", "fp32")), FLOAT_DTYPES),
        integer_option(params, "max_positions", least=tokens + 3),
        choice("positions", params.get("positions", "inside"), ("inside", "outside")),
        common_options(params),
    )


class RotationInputGenerator(StoreInputGenerator):
    def lookup(self, rotation: Rotation) -> Inputs:
        """Every angle is random. A model's slow channels hardly turn, which would hide a wrong pair or sign."""
        rows = rotation.max_positions
        angles = self.uniform(rows, rotation.rotary_dim // 2) * 2 * math.pi
        positions = self.indices(rotation.tokens, rows)
        if rotation.positions == "outside":
            limits = torch.iinfo(rotation.common.index_dtype)
            # Each would be a row of the table if it were clamped, counted from the end or cut to 32 bits.
            positions[3::7] += 2**32 if limits.bits == 64 else rows
            positions[::7], positions[1::7], positions[4::7], positions[5::7] = -1, rows, limits.min, limits.max
        return {
            "positions": positions.to(rotation.common.index_dtype),
            "cos_sin_cache": torch.cat([angles.cos(), angles.sin()], dim=1).to(rotation.table_dtype),
            "is_neox": rotation.is_neox,
        }


def named_case(
    plain: Params, suffix: str, shape: Params, name: str, placed: Params | None = None, **options: Any
) -> Case:
    return Case(shape, {**plain, **options}, name=name + suffix, layouts=placed or {})


def outside_the_table(shape: Params, plain: Params, platform: PlatformInfo, suffix: str) -> Iterator[Case]:
    """Such a token gets NaN in its rotary channels, and in their copy in a cache. Seven tokens hold every kind."""
    shape, options = {**shape, "tokens": max(shape["tokens"], 7)}, {**plain, "positions": "outside"}
    yield Case(shape, options, name=f"outside the table{suffix}")
    if not platform.is_cpu:
        options |= {"is_neox": False, "table_dtype": "bf16", "index_dtype": "int32"}
        yield Case(shape, options, name=f"outside the table, every option{suffix}")


def rotation_cases(
    spec: KernelSpec, platform: PlatformInfo, base: Params, plain: Params, apart: Params, suffix: str
) -> Iterator[Case]:
    """Each option of the rotation on its own. `apart` are the options that make outputs of their own."""
    varied: dict[str, Params] = {
        "interleaved pairs": {"is_neox": False},
        "bf16 table": {"table_dtype": "bf16"},
        "fp16 table": {"table_dtype": "fp16"},
        "int32 positions": {"index_dtype": "int32"},
        "pdl": {"enable_pdl": True},
    }
    if not platform.is_cpu:
        varied["long context"] = {"max_positions": 163840}
    yield from (Case(base, {**plain, **options}, name=name + suffix) for name, options in varied.items())
    if "determinism" in spec.tags:
        run = batch_invariant(_BY_TOKEN, (1,), output_axis=0)
        yield Case(base, {**plain, **apart}, name=f"batch invariance{suffix}", run=run)
    if not platform.is_cpu:
        yield from far_cases(base, {**plain, "index_dtype": "int32"}, LOOKUP, suffix)


def meta_lookup(rotation: Rotation) -> dict[str, Any]:
    """For `Op.problem`."""
    table = meta((1, rotation.rotary_dim), rotation.table_dtype)
    return {"positions": meta((rotation.tokens,), torch.int64), "cos_sin_cache": table, "is_neox": rotation.is_neox}


def rotation_cost(rotation: Rotation, moved: dict[str, int]) -> Cost:
    """Two products and a sum for each rotated channel, which is never what limits these ops."""
    channels = rotation.tokens * rotation.rotary_dim
    table = {"cos_sin_cache": channels * rotation.table_dtype.itemsize}
    return Cost(3 * channels * (rotation.q_heads + rotation.k_heads), moved | table)


def keys_for(call: Params, platform: PlatformInfo) -> dict[str, Any]:
    """A class from an older shape capture has no options, so none is taken for granted."""
    keys = copied_keys(call, "rotary_dim", "table_dtype", "is_neox", "quantize_dtype")
    switches = {"has_q_out": "q_out", "has_k_out": "k_out", "has_scale_q_tensor": "tensor_scales"}
    keys |= {key: True for trait, key in switches.items() if call.get(trait)}
    return keys | cache_keys(call, platform) if call.get("has_fused_kv") else keys
