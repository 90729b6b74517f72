"""The reference layernorm kernels."""
