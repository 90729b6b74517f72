"""The registered kernels, what each accepts, and why one does not fit a request. Works without torch."""

from tokenspeed_kernel.registry._builtins import load_builtin_kernels
from tokenspeed_kernel.registry._decorator import register_kernel
from tokenspeed_kernel.registry._describe import describe_kernel
from tokenspeed_kernel.registry._fit import (
    Misfit,
    misfits,
    ref_compatible_with_spec,
    spec_matches_shape_traits,
    spec_matches_traits,
)
from tokenspeed_kernel.registry._missing import ErrorClass, error_fn
from tokenspeed_kernel.registry._providers import provided
from tokenspeed_kernel.registry._registry import KernelRegistry
from tokenspeed_kernel.registry._shown import DeclaredEvidence, KernelEvidence, Shown
from tokenspeed_kernel.registry._spec import MAY_HANG, KernelSpec, LaunchConfigs, Priority

__all__ = [
    "MAY_HANG",
    "DeclaredEvidence",
    "ErrorClass",
    "KernelEvidence",
    "KernelRegistry",
    "KernelSpec",
    "LaunchConfigs",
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
