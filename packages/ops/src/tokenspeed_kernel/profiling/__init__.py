"""Proton profiles and shape capture. Importing this imports neither torch nor Triton."""

from tokenspeed_kernel.profiling.capture import (
    CapturedShape,
    ShapeCapture,
    read_shapes,
    shape_capture,
    start_shape_capture,
    stop_shape_capture,
)
from tokenspeed_kernel.profiling.environment import bootstrap_profiling_from_env
from tokenspeed_kernel.profiling.session import (
    ProfilingConfig,
    ProfilingState,
    kernel_scope,
    profiling,
    start_profiling,
    stop_profiling,
)
from tokenspeed_kernel.profiling.switch import instrumentation

__all__ = [
    "CapturedShape",
    "ProfilingConfig",
    "ProfilingState",
    "ShapeCapture",
    "bootstrap_profiling_from_env",
    "instrumentation",
    "kernel_scope",
    "profiling",
    "read_shapes",
    "shape_capture",
    "start_profiling",
    "start_shape_capture",
    "stop_profiling",
    "stop_shape_capture",
]
