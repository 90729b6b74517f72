"""What every Triton kernel module needs: the library, tensors as kernel arguments, and a place to launch."""

from tokenspeed_kernel.ops.triton_support.library import INTERPRETED, jit, tl
from tokenspeed_kernel.ops.triton_support.replay import forget_replays, replayed
from tokenspeed_kernel.ops.triton_support.runtime import (
    FP8_TRITON,
    TRITON,
    Chain,
    early,
    has_pdl,
    launching,
    pdl_start,
    prefetch,
    ptx_version,
    triton_kernel,
    waves,
)
from tokenspeed_kernel.ops.triton_support.view import View, address, view

__all__ = [
    "FP8_TRITON",
    "INTERPRETED",
    "TRITON",
    "Chain",
    "View",
    "address",
    "early",
    "forget_replays",
    "has_pdl",
    "jit",
    "launching",
    "pdl_start",
    "prefetch",
    "ptx_version",
    "replayed",
    "tl",
    "triton_kernel",
    "view",
    "waves",
]
