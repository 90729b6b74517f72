"""The portable sampling kernels."""
