"""The definitions of the KV store and of appending, which are registered on import."""

from tokenspeed_kernel.numerics.kvcache import append_kv_cache, store_kv_cache  # noqa: F401
