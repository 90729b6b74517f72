"""The options and inputs of a KV store, on its own or fused into a rotary embedding."""

from typing import Any

import attrs
import torch

from tokenspeed_kernel.numerics.definition import Inputs, Params, dtype_option, sizes
from tokenspeed_kernel.numerics.harness.memory import poison
from tokenspeed_kernel.numerics.harness.options import choice, flag_option, integer_option, number_option
from tokenspeed_kernel.numerics.quantization.generator import VALUES, QuantizationInputGenerator
from tokenspeed_kernel.ops.kvcache.operands import Scale
from tokenspeed_kernel.ops.quantization.formats import FP8_MAX
from tokenspeed_kernel.ops.tensors import ceil_div

KEYS = ("tokens", "num_kv_heads", "head_dim")
SLOTS = ("scattered", "skipped", "all skipped", "repeated")
COMMON_OPTIONS = ("values", "index_dtype", "tensor_scales", "enable_pdl")
STORE_OPTIONS = ("cache_dtype", "page_size", "v_head_dim", "slots", "k_scale", "v_scale")
_INDEX_DTYPES = {"int64": torch.int64, "int32": torch.int32}


@attrs.frozen
class CommonOptions:
    values: str
    index_dtype: torch.dtype
    tensor_scales: bool
    enable_pdl: bool


@attrs.frozen
class StoreOptions:
    cache_dtype: torch.dtype
    page_size: int
    v_head_dim: int
    slots: str
    k_scale: float | None
    v_scale: float | None


def common_options(params: Params) -> CommonOptions:
    return CommonOptions(
        choice("values", params.get("values", "normal"), VALUES),
        _INDEX_DTYPES[choice("index_dtype", params.get("index_dtype", "int64"), tuple(_INDEX_DTYPES))],
        flag_option(params, "tensor_scales"),
        flag_option(params, "enable_pdl"),
    )


def scale_option(params: Params, key: str) -> float | None:
    scale = number_option(params, key)
    if scale is not None and scale <= 0:
        raise ValueError(f"shape entry {key!r} must be positive, got {scale}")
    return scale


def store_options(params: Params, dtype: torch.dtype, head_dim: int) -> StoreOptions:
    """`cache_dtype` is "same", "fp8" or "fp8-fnuz". FP8 sources are always copied."""
    name = choice("cache_dtype", params.get("cache_dtype", "same"), ("same", "fp8", "fp8-fnuz"))
    cache_dtype = dtype if name == "same" or dtype in FP8_MAX else dtype_option(name)
    scales = scale_option(params, "k_scale"), scale_option(params, "v_scale")
    if cache_dtype == dtype and scales != (None, None):
        raise ValueError("shape entries 'k_scale' and 'v_scale' need a conversion: give cache_dtype=fp8")
    return StoreOptions(
        cache_dtype,
        integer_option(params, "page_size", least=1),
        sizes(params, "v_head_dim")[0] if "v_head_dim" in params else head_dim,
        choice("slots", params.get("slots", "scattered"), SLOTS),
        *scales,
    )


def dimensions(params: Params) -> tuple[int, ...]:
    common_options(params)
    return sizes(params, *KEYS, options=(*COMMON_OPTIONS, *STORE_OPTIONS))


class StoreInputGenerator(QuantizationInputGenerator):
    """Shape keys `tokens`, `num_kv_heads` and `head_dim`, and the options in `COMMON_OPTIONS` and `STORE_OPTIONS`."""

    def generate(self, **shape: Any) -> Inputs:
        tokens, heads, head_dim = dimensions(shape)
        common, store = common_options(shape), store_options(shape, self.dtype, head_dim)
        k = self.heads(tokens, heads, head_dim, common, store.cache_dtype)
        return {"k": k} | self.store(k, common, store) | self.hints(common)

    def heads(self, tokens: int, heads: int, size: int, common: CommonOptions, target: torch.dtype) -> torch.Tensor:
        """Values whose special ones are those of `target`, if that is an FP8 type."""
        fp8 = target if target in FP8_MAX else torch.float8_e4m3fn
        return self.matrix(tokens, heads * size, common.values, fp8).view(tokens, heads, size)

    def store(self, k: torch.Tensor, common: CommonOptions, store: StoreOptions) -> Inputs:
        """Everything that storing `k` takes. The caches start out poisoned, and have slots to spare."""
        tokens, heads, head_dim = k.shape
        pages = max(ceil_div(tokens + 5, store.page_size), 3)
        k_cache, v_cache = (
            poison(k.new_empty((pages, store.page_size, heads, size), dtype=store.cache_dtype))
            for size in (head_dim, store.v_head_dim)
        )
        return {
            "v": self.heads(tokens, heads, store.v_head_dim, common, store.cache_dtype),
            "k_cache": k_cache,
            "v_cache": v_cache,
            "slots": self._slots(tokens, pages * store.page_size, store.slots, common.index_dtype),
            "k_scale": self.scale(store.k_scale, common),
            "v_scale": self.scale(store.v_scale, common),
        }

    def scale(self, value: float | None, common: CommonOptions) -> Scale:
        if value is None:
            return None
        return (
            torch.full((1,), value, dtype=torch.float32, device=self.device) if common.tensor_scales else float(value)
        )

    def hints(self, common: CommonOptions) -> Inputs:
        return {"enable_pdl": True} if common.enable_pdl else {}

    def indices(self, count: int, limit: int) -> torch.Tensor:
        """Different numbers below `limit` in a random order, of which the first is the largest and the last is 0."""
        inner = 1 + self.uniform(limit - 2).argsort()[: max(count - 2, 0)]
        return torch.cat([inner.new_full((1,), limit - 1), inner, inner.new_zeros(1)])[:count]

    def _slots(self, tokens: int, limit: int, pattern: str, dtype: torch.dtype) -> torch.Tensor:
        slots, turn = self.indices(tokens, limit), torch.arange(tokens, device=self.device) % 6
        if pattern == "repeated":  # As the padding rows of a graph, which all point at one dummy slot.
            slots = slots.where(turn % 2 == 1, slots[0])
        elif pattern != "scattered":
            # Each would be a slot of the cache if it were clamped, counted from the end or cut to 32 bits.
            wide = slots + 2**32 if dtype == torch.int64 else slots + limit
            choices = torch.full_like(slots, -1), torch.full_like(slots, limit), slots - limit, wide
            outside = torch.stack(choices).gather(0, turn[None] % 4)[0]
            slots = outside if pattern == "all skipped" else slots.where(turn >= 4, outside)
        return slots.to(dtype)
