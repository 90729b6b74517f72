"""The definition of the KV store, which is registered on import."""

from tokenspeed_kernel.numerics.kvcache import store_kv_cache  # noqa: F401
