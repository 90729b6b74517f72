"""Our routers choose the experts. FlashInfer's own differ on ties and NaN, and some drop `routed_scaling_factor`."""

from tokenspeed_kernel.ops.moe.routes import Routes, routes_of

__all__ = ["Routes", "routes_of"]
