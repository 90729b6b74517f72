"""The portable transform kernels."""
