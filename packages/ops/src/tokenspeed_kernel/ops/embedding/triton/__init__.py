"""The portable embedding kernels."""
