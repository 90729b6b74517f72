"""Where an attention layer keeps its keys and values, and the op that reads them from there."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import attrs
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

import tokenspeed_kernel as tk
from tokenspeed_kernel.flash_attn import flash_attn_func, flash_attn_with_kvcache

T = TypeVar("T")

# The ops take the longest request as a hint for their tiles. With one value for all, no length compiles a new kernel.
LENGTH_HINT = 8192


class Softmax(NamedTuple):
    """Options of the attention ops."""

    softmax_scale: float | None
    window_left: int
    logit_cap: float
    sinks: Tensor | None

    def for_flash_attn(self) -> dict[str, Any]:
        options = {"softmax_scale": self.softmax_scale, "softcap": self.logit_cap, "s_aux": self.sinks}
        return options | {"causal": True, "window_size": (self.window_left, -1)}


class KV:
    """One layer's keys and values in one pass. Tensors are [tokens, heads, head size]."""

    def destination(self) -> tuple[Tensor, Tensor, Tensor] | None:
        """The caches and the slots into which the new keys and values must go before `attend`, if any."""
        return None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, softmax: Softmax) -> Tensor:
        raise NotImplementedError

    def store(self, k: Tensor, v: Tensor) -> None:
        if (destination := self.destination()) is not None:
            tk.store_kv_cache(k, v, *destination)


@attrs.frozen
class Requests:
    """Those of one pass over a paged cache, with their new tokens end to end."""

    slots: Tensor
    page_table: Tensor
    lengths: Tensor  # with the new tokens
    offsets: Tensor | None = None  # of the new tokens; None if each request has one
    host_offsets: list[int] | None = None  # the same, if no request has earlier tokens


@attrs.frozen
class Paged(KV):
    k_cache: Tensor
    v_cache: Tensor
    requests: Requests

    def destination(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.k_cache, self.v_cache, self.requests.slots

    def attend(self, q: Tensor, k: Tensor, v: Tensor, softmax: Softmax) -> Tensor:
        r, options = self.requests, softmax._asdict()
        cache = self.k_cache, self.v_cache, r.page_table, r.lengths
        if r.offsets is None:
            out = tk.mha_decode_with_kvcache(q, *cache, LENGTH_HINT, 1, **options)
        elif r.host_offsets is not None:
            out = tk.mha_prefill(q, k, v, r.offsets, r.host_offsets, LENGTH_HINT, **options)
        else:
            out = tk.mha_extend_with_kvcache(q, r.offsets, None, *cache, LENGTH_HINT, LENGTH_HINT, True, **options)
        assert isinstance(out, Tensor)  # a pair only with return_lse
        return out


@attrs.frozen
class Dense(KV):
    """A padded batch, whose earlier tokens are in transformers' own cache."""

    cache: Any
    layer: int
    batch: int
    padding: Tensor | None  # each request's first key

    def attend(self, q: Tensor, k: Tensor, v: Tensor, softmax: Softmax) -> Tensor:
        q, k, v = (tensor.unflatten(0, (self.batch, -1)).transpose(1, 2) for tensor in (q, k, v))
        if self.cache is not None:
            k, v = self.cache.update(k, v, self.layer)
        return self.attend_to_all(q, k, v, softmax).flatten(0, 1)

    def attend_to_all(self, q: Tensor, k: Tensor, v: Tensor, softmax: Softmax) -> Tensor:
        """As transformers' attention functions: from [batch, heads, tokens, size] to [batch, tokens, heads, size]."""
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if self.padding is None and q.shape[1] == k.shape[1]:
            out = flash_attn_func(q, k, v, **softmax.for_flash_attn())
        else:
            out = flash_attn_with_kvcache(q, k, v, cache_leftpad=self.padding, **softmax.for_flash_attn())
        assert isinstance(out, Tensor)
        return out


def visible_keys(mask: Tensor) -> Tensor:
    """From a boolean or an additive mask."""
    return mask if mask.dtype == torch.bool else mask == 0


def causal_mask(queries: int, keys: int, window_left: int, device: torch.device | None = None) -> Tensor:
    """True where one of the last `queries` tokens sees a key."""
    mask = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)
    return mask if window_left < 0 else mask.triu(keys - queries - window_left)


def left_padding(mask: Tensor, window_left: int) -> tuple[bool, Tensor | None]:
    """Whether a [batch, 1, queries, keys] mask is causal apart from padding on the left, and that padding, if any."""
    visible = visible_keys(mask)[:, 0]
    queries, keys = visible.shape[1:]
    first = visible.any(1).int().argmax(1)
    expected = causal_mask(queries, keys, window_left, mask.device)
    wrong = visible != (expected & (torch.arange(keys, device=mask.device) >= first[:, None, None]))
    if mask.is_floating_point():  # Other values than 0 and the lowest are biases.
        wrong |= ~visible & (mask[:, 0] > torch.finfo(mask.dtype).min)
    differs, padded = torch.stack([wrong.any(), first.any()]).tolist()
    return not differs, first.int() if padded else None


_shared: Any = WeakTensorKeyDictionary()


def once_a_pass(tensor: Tensor, key: Hashable, layer: int, compute: Callable[[], T]) -> T:
    """Shares what is derived from a tensor among the layers. One that asks again has begun another pass."""
    entries = _shared.setdefault(tensor, {})
    if key not in entries or layer in entries[key][1]:
        entries[key] = compute(), set()
    result: T = entries[key][0]
    entries[key][1].add(layer)
    return result
