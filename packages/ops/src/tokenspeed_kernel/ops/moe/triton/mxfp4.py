"""The portable fused MoE on MXFP4 weights. The conformance suite reloads this module by name."""

from tokenspeed_kernel.ops.moe.formats import portable_traits
from tokenspeed_kernel.ops.moe.triton.fused_moe import fastest_kernel, fastest_moe, invariant_kernel, invariant_moe

_TRAITS = portable_traits("mxfp4")

fastest_kernel(name="triton_mxfp4_moe_apply", traits=_TRAITS)(fastest_moe)
invariant_kernel(name="triton_mxfp4_moe_apply_invariant", traits=_TRAITS)(invariant_moe)
