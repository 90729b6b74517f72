"""Fused MoE through FlashInfer."""

from functools import partial

from tokenspeed_kernel.ops.moe.formats import BF16
from tokenspeed_kernel.ops.nvidia_libraries import flashinfer_kernel

LIBRARY = "flashinfer_moe"

# No alignment is declared: a plan does not know the hidden size, so each kernel pads the layer instead.
moe_kernel = partial(flashinfer_kernel, "moe.apply", formats=BF16, tags={"throughput"})
