"""The sampling ops."""

from pkgutil import extend_path

__path__[:] = extend_path(__path__, __name__)

from tokenspeed_kernel.profiling import kernel_scope

__all__ = ["kernel_scope"]
