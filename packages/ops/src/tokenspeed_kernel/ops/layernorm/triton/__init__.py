"""The portable layernorm kernels."""
