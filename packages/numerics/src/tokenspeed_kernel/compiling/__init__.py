"""Compiling the real launches of Triton and Gluon kernels for a GPU that need not be present."""

from tokenspeed_kernel.compiling.pool import compile_kernels, is_compilable
from tokenspeed_kernel.compiling.records import Build, Launch

__all__ = ["Build", "Launch", "compile_kernels", "is_compilable"]
