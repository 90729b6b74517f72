"""The reference rotary embeddings. A token whose position is outside the table gets NaN in its rotary channels."""

import torch

from tokenspeed_kernel.numerics.reference.kvcache import torch_store_kv_cache
from tokenspeed_kernel.numerics.reference.quantization import to_fp8
from tokenspeed_kernel.ops.embedding.formats import mla_signature, signature
from tokenspeed_kernel.ops.kvcache.operands import Scale
from tokenspeed_kernel.ops.quantization.formats import FLOAT_DTYPES
from tokenspeed_kernel.registry import Priority, register_kernel

__all__ = ["torch_rope", "torch_rope_mla"]

_TAGS = frozenset({"determinism", "portability"})


def _angles(table: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The cosines and the sines, as float32 [T, 1, pairs]."""
    inside = positions.clamp(0, len(table) - 1)
    return table[inside].float().where((inside == positions)[:, None], torch.nan)[:, None].chunk(2, dim=-1)


def _rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, is_neox: bool) -> torch.Tensor:
    """All of x's channels, in float32."""
    axis = -2 if is_neox else -1
    a, b = x.float().unflatten(-1, (2, -1) if is_neox else (-1, 2)).unbind(axis)
    return torch.stack([a * cos - b * sin, b * cos + a * sin], dim=axis).flatten(-2)


@register_kernel(
    "embedding",
    "rope",
    name="torch_rope",
    solution="reference",
    signatures=[signature(dtype) for dtype in FLOAT_DTYPES],
    priority=Priority.REFERENCE,
    tags=_TAGS,
)
def torch_rope(
    *,
    positions: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    cos_sin_cache: torch.Tensor,
    is_neox: bool,
    q_out: torch.Tensor,
    k_out: torch.Tensor,
    v: torch.Tensor | None = None,
    k_cache: torch.Tensor | None = None,
    v_cache: torch.Tensor | None = None,
    slots: torch.Tensor | None = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    (cos, sin), rotary_dim = _angles(cos_sin_cache, positions), cos_sin_cache.shape[1]
    for x, out in (q, q_out), (k, k_out):
        out[..., :rotary_dim] = _rotate(x[..., :rotary_dim], cos, sin, is_neox)
        if out is not x:
            out[..., rotary_dim:] = x[..., rotary_dim:]
    if v is not None and k_cache is not None and v_cache is not None and slots is not None:
        torch_store_kv_cache(
            k=k_out, v=v, k_cache=k_cache, v_cache=v_cache, slots=slots, k_scale=k_scale, v_scale=v_scale
        )
    return q_out, k_out


@register_kernel(
    "embedding",
    "rope_mla",
    name="torch_rope_mla",
    solution="reference",
    signatures=[mla_signature(dtype) for dtype in FLOAT_DTYPES],
    priority=Priority.REFERENCE,
    tags=_TAGS,
)
def torch_rope_mla(
    *,
    positions: torch.Tensor,
    q_rope: torch.Tensor,
    k_rope: torch.Tensor,
    q_nope: torch.Tensor,
    k_nope: torch.Tensor,
    cos_sin_cache: torch.Tensor,
    is_neox: bool,
    q_scale: torch.Tensor | float,
    kv_scale: torch.Tensor | float,
    q_rope_out: torch.Tensor,
    k_rope_out: torch.Tensor,
    q_nope_out: torch.Tensor,
    k_nope_out: torch.Tensor,
) -> tuple[torch.Tensor, ...]:
    cos, sin = _angles(cos_sin_cache, positions)
    parts = _rotate(q_rope, cos, sin, is_neox), _rotate(k_rope, cos, sin, is_neox), q_nope.float(), k_nope.float()
    outputs = q_rope_out, k_rope_out, q_nope_out, k_nope_out
    for part, scale, out in zip(parts, (q_scale, kv_scale) * 2, outputs, strict=True):
        out.copy_(to_fp8(part * scale, out.dtype))
    return outputs
