"""The reference transform kernels."""
