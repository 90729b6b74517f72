"""The options and inputs of the rotary embeddings."""

import math
from typing import Any

import attrs
import torch

from tokenspeed_kernel.numerics.definition import Inputs, Params, dtype_option, sizes
from tokenspeed_kernel.numerics.harness.memory import poison
from tokenspeed_kernel.numerics.harness.options import choice, flag_option, integer_option
from tokenspeed_kernel.numerics.kvcache.generator import (
    COMMON_OPTIONS,
    STORE_OPTIONS,
    CommonOptions,
    StoreInputGenerator,
    StoreOptions,
    common_options,
    scale_option,
    store_options,
)
from tokenspeed_kernel.ops.quantization.formats import FLOAT_DTYPES, FP8_MAX

_HEADS = ("tokens", "num_q_heads", "num_kv_heads")
ROPE_KEYS = (*_HEADS, "head_size")
LATENT_KEYS = (*_HEADS, "rotary_dim", "nope_dim")
PARTS = ("q_rope", "k_rope", "q_nope", "k_nope")
_ROTATION_OPTIONS = (*COMMON_OPTIONS, "is_neox", "table_dtype", "max_positions", "positions")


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


@attrs.frozen
class Rope:
    rotation: Rotation
    head_size: int
    q_out: bool
    k_out: bool
    store: StoreOptions | None


@attrs.frozen
class LatentRope:
    rotation: Rotation
    nope_dim: int
    quantize_dtype: torch.dtype
    q_scale: float
    kv_scale: float


def _rotation(params: Params, rotary_dim: int) -> Rotation:
    tokens, q_heads, k_heads = sizes(params, *_HEADS)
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


def rope_problem(params: Params, dtype: torch.dtype) -> Rope:
    """In place unless `q_out` or `k_out` is set, and with the fused store if `cache_dtype` is given."""
    store = STORE_OPTIONS if "cache_dtype" in params else ("cache_dtype",)
    *_, head_size = sizes(params, *ROPE_KEYS, options=(*_ROTATION_OPTIONS, *store, "rotary_dim", "q_out", "k_out"))
    rotary_dim = sizes(params, "rotary_dim")[0] if "rotary_dim" in params else head_size
    if rotary_dim > head_size:
        raise ValueError(f"shape entry 'rotary_dim' must be at most head_size={head_size}, got {rotary_dim}")
    return Rope(
        _rotation(params, rotary_dim),
        head_size,
        flag_option(params, "q_out"),
        flag_option(params, "k_out"),
        store_options(params, dtype, head_size) if "cache_dtype" in params else None,
    )


def latent_problem(params: Params) -> LatentRope:
    options = (*_ROTATION_OPTIONS, "quantize_dtype", "q_scale", "kv_scale")
    *_, rotary_dim, nope_dim = sizes(params, *LATENT_KEYS, options=options)
    return LatentRope(
        _rotation(params, rotary_dim),
        nope_dim,
        choice("quantize_dtype", dtype_option(params.get("quantize_dtype", "fp8")), tuple(FP8_MAX)),
        scale_option(params, "q_scale") or 1.0,
        scale_option(params, "kv_scale") or 1.0,
    )


def prepare(inputs: Inputs, spec: object) -> Inputs:
    """A generator leaves an output None for in place, as copying and laying out inputs would part it from its input."""
    return inputs | {f"{name}_out": inputs[name] for name in "qk" if inputs[f"{name}_out"] is None}


class _RotationInputGenerator(StoreInputGenerator):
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
        } | self.hints(rotation.common)


class RopeInputGenerator(_RotationInputGenerator):
    """Shape keys `tokens`, `num_q_heads`, `num_kv_heads` and `head_size`, and the options of `rope_problem`."""

    def generate(self, **shape: Any) -> Inputs:
        problem = rope_problem(shape, self.dtype)
        rotation, store = problem.rotation, problem.store
        q, k = (
            self.heads(rotation.tokens, heads, problem.head_size, rotation.common, self.dtype)
            for heads in (rotation.q_heads, rotation.k_heads)
        )
        inputs = self.lookup(rotation) | {"q": q, "k": k}
        inputs["q_out"] = poison(torch.empty_like(q)) if problem.q_out else None
        inputs["k_out"] = poison(torch.empty_like(k)) if problem.k_out else None
        if store is None:
            return inputs | dict.fromkeys(("v", "k_cache", "v_cache", "slots", "k_scale", "v_scale"))
        return inputs | self.store(k, rotation.common, store)


class LatentRopeInputGenerator(_RotationInputGenerator):
    """Shape keys `tokens`, `num_q_heads`, `num_kv_heads`, `rotary_dim` and `nope_dim`."""

    def generate(self, **shape: Any) -> Inputs:
        problem = latent_problem(shape)
        rotation, dtype = problem.rotation, problem.quantize_dtype
        inputs = self.lookup(rotation)
        for name in PARTS:
            heads = rotation.q_heads if name.startswith("q") else rotation.k_heads
            size = rotation.rotary_dim if name.endswith("rope") else problem.nope_dim
            inputs[name] = self.heads(rotation.tokens, heads, size, rotation.common, dtype)
        outputs = {f"{name}_out": poison(torch.empty_like(inputs[name], dtype=dtype)) for name in PARTS}
        scales = {"q_scale": problem.q_scale, "kv_scale": problem.kv_scale}
        return inputs | outputs | {name: self.scale(scale, rotation.common) for name, scale in scales.items()}
