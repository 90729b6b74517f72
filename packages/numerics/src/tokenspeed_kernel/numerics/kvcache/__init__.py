"""The definition of the KV store, which is registered on import."""

from tokenspeed_kernel.numerics.kvcache import definitions  # noqa: F401
from tokenspeed_kernel.numerics.kvcache.generator import StoreInputGenerator

__all__ = ["StoreInputGenerator"]
