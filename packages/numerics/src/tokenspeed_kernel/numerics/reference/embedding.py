"""The reference embedding kernels."""
