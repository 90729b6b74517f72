"""The reference sampling kernels."""
