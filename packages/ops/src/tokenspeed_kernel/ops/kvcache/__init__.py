"""Writing new keys and values into a KV cache."""

from pkgutil import extend_path

__path__[:] = extend_path(__path__, __name__)

from tokenspeed_kernel.ops.kvcache.append import append_kv_cache
from tokenspeed_kernel.ops.kvcache.store import store_kv_cache
from tokenspeed_kernel.profiling import kernel_scope

__all__ = ["append_kv_cache", "kernel_scope", "store_kv_cache"]
