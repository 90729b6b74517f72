"""What every Triton kernel module needs: the library, tensors as kernel arguments, and a place to launch."""

from tokenspeed_kernel.ops.triton_support.library import jit, tl
from tokenspeed_kernel.ops.triton_support.runtime import FP8_TRITON, TRITON, has_pdl, launching, pdl_start
from tokenspeed_kernel.ops.triton_support.view import View, address, view

__all__ = ["FP8_TRITON", "TRITON", "View", "address", "has_pdl", "jit", "launching", "pdl_start", "tl", "view"]
