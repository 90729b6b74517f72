"""Choosing the next token: the best one, or a random draw."""

from pkgutil import extend_path

__path__[:] = extend_path(__path__, __name__)

from tokenspeed_kernel.ops.sampling.argmax import argmax
from tokenspeed_kernel.ops.sampling.sample import sample
from tokenspeed_kernel.profiling import kernel_scope

__all__ = ["argmax", "kernel_scope", "sample"]
