"""The portable Triton kernels of the expert layer and its routers."""
