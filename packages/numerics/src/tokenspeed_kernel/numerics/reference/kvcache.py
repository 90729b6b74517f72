"""The reference kvcache kernels."""
