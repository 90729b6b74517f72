"""The portable Triton kernels of `mm` and `bmm`."""
