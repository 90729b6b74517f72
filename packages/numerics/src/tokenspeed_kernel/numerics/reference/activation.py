"""The reference activation kernels."""
