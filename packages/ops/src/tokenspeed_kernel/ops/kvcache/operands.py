"""Checks and views of per-token tensors, caches and scales, which the KV store and the rotary embeddings share."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from numbers import Real
from typing import Any

import attrs
import torch

from tokenspeed_kernel.ops.core.scalars import LARGEST, SMALLEST_NORMAL, describe, is_number
from tokenspeed_kernel.ops.kvcache.formats import Scale as Scale
from tokenspeed_kernel.ops.quantization.calling import checked_scale
from tokenspeed_kernel.ops.quantization.formats import FLOAT_DTYPES, FP8_MAX
from tokenspeed_kernel.ops.tensors import check_writable


def token_kind(tensor: torch.Tensor, tokens: int) -> Hashable:
    """All that a plan depends on in a tensor with a row for each token, which leaves out their number."""
    shape = tensor.shape
    return shape[0] == tokens, shape[1:], tensor.stride(), tensor.dtype, tensor.device


def whole_kind(tensor: torch.Tensor) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def index_kind(tensor: torch.Tensor, tokens: int) -> Hashable:
    return tensor.numel() == tokens, tensor.stride(), tensor.dtype, tensor.device


def viewed(tensor: torch.Tensor, *shape: int) -> torch.Tensor:
    """A tensor as kernels take it. Splitting an axis or adding one never needs a copy, whatever the strides."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    return tensor if tensor.ndim == len(shape) else tensor.view(*shape)


def flat(indices: torch.Tensor) -> torch.Tensor:
    return indices if indices.ndim == 1 else indices.reshape(-1)


def kernel_scale(op: str, name: str, scale: Scale, x: torch.Tensor) -> Scale:
    """None, a float, or a float32 tensor of shape (1,). A number stays one, so that no launch fills a tensor."""
    if scale is None:
        return None
    if isinstance(scale, torch.Tensor):
        ready = scale.shape == (1,) and scale.dtype is torch.float32 and scale.device == x.device
        return scale if ready and not scale.requires_grad else checked_scale(op, name, scale, x)
    if not (type(scale) is float or is_number(scale, Real)) or not SMALLEST_NORMAL <= scale <= LARGEST:
        raise ValueError(
            f"{op}: {name} must be a one-element tensor, or a positive number in float32's normal range, "
            f"got {describe(scale)}"
        )
    return float(scale)


def tensor_scales(k_scale: Scale, v_scale: Scale) -> tuple[torch.Tensor, ...]:
    """Those of two results of `kernel_scale` that a kernel reads from memory."""
    return tuple([scale for scale in (k_scale, v_scale) if not (scale is None or isinstance(scale, float))])


def with_copies(call: Mapping[str, Any], *names: str) -> dict[str, Any]:
    """A kernel's keywords, with copies of the tensors among these, which no output can overlap."""
    return {**call, **{name: call[name].clone() for name in names if isinstance(call[name], torch.Tensor)}}


def split_scale(scale: Scale) -> tuple[torch.Tensor | None, float | None]:
    """A scale as the two arguments that it takes in a `torch.library` schema."""
    return (scale.detach(), None) if isinstance(scale, torch.Tensor) else (None, scale)


def joined_scale(tensor: torch.Tensor | None, number: float | None) -> Scale:
    return number if tensor is None else tensor


def check_indices(op: str, name: str, indices: torch.Tensor, tokens: int) -> None:
    if indices.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{op}: {name} must be int32 or int64, got {indices.dtype}")
    if indices.numel() != tokens:
        raise ValueError(f"{op}: {name} must have an entry for each of the {tokens} tokens, got {list(indices.shape)}")


def check_rows(op: str, tensors: Mapping[str, torch.Tensor]) -> int:
    """Each is [tokens, heads, channels] or [tokens, heads * channels], in one dtype. Returns the number of tokens."""
    (first, model), *_ = tensors.items()
    for name, tensor in tensors.items():
        if tensor.ndim not in (2, 3) or 0 in tensor.shape[1:]:
            raise ValueError(
                f"{op}: {name} must be [tokens, heads, channels] or [tokens, heads * channels], with at least one "
                f"head and channel, got shape {list(tensor.shape)}"
            )
        if len(tensor) != len(model):
            raise ValueError(f"{op}: {name} has {len(tensor)} tokens but {first} has {len(model)}")
        if tensor.dtype != model.dtype:
            raise ValueError(f"{op}: {first} is {model.dtype} but {name} is {tensor.dtype}; they must have one dtype")
    return len(model)


@attrs.frozen
class Store:
    """The caches' shapes as kernels take them: [pages, page size, heads, channels]."""

    k_shape: tuple[int, int, int, int]
    v_shape: tuple[int, int, int, int]

    @property
    def has_slots(self) -> bool:
        return 0 not in self.k_shape


def check_store(
    op: str, tensors: Mapping[str, torch.Tensor], scales: Mapping[str, Scale], heads: int | None = None
) -> Store:
    """`tensors` are the keys, values, their caches and the slots, in that order and under the caller's names."""
    (k_name, k), (v_name, v), (k_cache_name, k_cache), (v_cache_name, v_cache), slots = tensors.items()
    check_indices(op, *slots, check_rows(op, {k_name: k, v_name: v}))
    if k.dtype not in (*FLOAT_DTYPES, *FP8_MAX):
        raise ValueError(f"{op}: {k_name} must be bfloat16, float16, float32 or an e4m3 FP8 type, got {k.dtype}")
    if k_cache.dtype != v_cache.dtype:
        raise ValueError(
            f"{op}: {k_cache_name} is {k_cache.dtype} but {v_cache_name} is {v_cache.dtype}; they must have one dtype"
        )
    converts = k.dtype in FLOAT_DTYPES and k_cache.dtype in FP8_MAX
    if not converts and k_cache.dtype != k.dtype:
        raise ValueError(
            f"{op}: {k_name} is {k.dtype} but {k_cache_name} is {k_cache.dtype}; a cache has the dtype of its source, "
            "or is float8_e4m3fn or float8_e4m3fnuz for a wider one"
        )
    for name, scale in scales.items():
        if scale is not None and not converts:
            raise ValueError(
                f"{op}: {name} applies only to a conversion into an FP8 cache, but {k_name} and {k_cache_name} are "
                f"both {k.dtype}; pass None"
            )

    if heads is None:  # If no tensor has an axis of heads, a token's whole row counts as one.
        heads = next((tensor.shape[-2] for tensor in (k, v, k_cache, v_cache) if tensor.ndim > 2), 1)
    store = Store(
        _cache_shape(op, k_name, k, k_cache_name, k_cache, heads),
        _cache_shape(op, v_name, v, v_cache_name, v_cache, heads),
    )
    if store.k_shape[:2] != store.v_shape[:2]:
        raise ValueError(
            f"{op}: {k_cache_name} and {v_cache_name} must have the same slots, or pages and page size, "
            f"got shapes {list(k_cache.shape)} and {list(v_cache.shape)}"
        )
    return store


def _cache_shape(
    op: str, name: str, source: torch.Tensor, cache_name: str, cache: torch.Tensor, heads: int
) -> tuple[int, int, int, int]:
    size = source.shape[1:].numel() // max(heads, 1)
    if source.shape[1:] not in ((heads, size), (heads * size,)):
        raise ValueError(f"{op}: {name} must hold {heads} heads, got shape {list(source.shape)}")
    paged = cache.ndim == 4
    if cache.shape[1 + paged :] not in ((heads, size), (heads * size,)):
        raise ValueError(
            f"{op}: {cache_name} must be [slots, {heads}, {size}], [slots, {heads * size}] or "
            f"[pages, page size, {heads}, {size}] to take {name} of shape {list(source.shape)}, "
            f"got shape {list(cache.shape)}"
        )
    check_writable(op, cache_name, cache)
    return len(cache), cache.shape[1] if paged else 1, heads, size
