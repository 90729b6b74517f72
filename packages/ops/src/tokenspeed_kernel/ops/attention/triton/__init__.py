"""The portable Triton kernels of the attention ops."""
