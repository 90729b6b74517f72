"""The registered kernels, what each accepts, and why one does not fit a request. Works without torch."""

from tokenspeed_kernel.registry.decorator import ErrorClass, error_fn, register_kernel
from tokenspeed_kernel.registry.describe import describe_kernel
from tokenspeed_kernel.registry.fit import (
    Misfit,
    misfits,
    ref_compatible_with_spec,
    spec_matches_shape_traits,
    spec_matches_traits,
)
from tokenspeed_kernel.registry.kernel_registry import KernelRegistry
from tokenspeed_kernel.registry.loading import load_builtin_kernels
from tokenspeed_kernel.registry.providers import provided
from tokenspeed_kernel.registry.spec import (
    MAY_HANG,
    KernelEvidence,
    KernelSpec,
    Priority,
    Shown,
)

__all__ = [
    "MAY_HANG",
    "ErrorClass",
    "KernelEvidence",
    "KernelRegistry",
    "KernelSpec",
    "Misfit",
    "Priority",
    "Shown",
    "describe_kernel",
    "error_fn",
    "load_builtin_kernels",
    "misfits",
    "provided",
    "ref_compatible_with_spec",
    "register_kernel",
    "spec_matches_shape_traits",
    "spec_matches_traits",
]
