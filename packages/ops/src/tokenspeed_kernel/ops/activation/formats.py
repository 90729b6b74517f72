"""The signatures and traits of the gated activations."""

from __future__ import annotations

from tokenspeed_kernel.ops.quantization.formats import signature

__all__ = ["MODES", "OAI_ALPHA", "OAI_LIMIT", "signature", "traits"]

# The mode of each activation's own op.
MODES = {"silu": "silu_and_mul", "gelu": "gelu_and_mul", "gelu_tanh": "gelu_tanh_and_mul", "swiglu_oai": "swiglu_oai"}
OAI_ALPHA, OAI_LIMIT = 1.702, 7.0  # GPT-OSS's


def traits(size: int) -> dict[str, object]:
    """What an activation with `size` output channels asks of a kernel."""
    return {"k_align_8": size % 8 == 0}
