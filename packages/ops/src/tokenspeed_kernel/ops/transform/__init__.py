"""The Hadamard transform."""

from pkgutil import extend_path

__path__[:] = extend_path(__path__, __name__)

from tokenspeed_kernel.ops.transform.hadamard import hadamard_transform
from tokenspeed_kernel.profiling import kernel_scope

__all__ = ["hadamard_transform", "kernel_scope"]
