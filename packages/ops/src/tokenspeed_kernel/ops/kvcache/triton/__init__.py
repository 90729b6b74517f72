"""The portable kvcache kernels."""
