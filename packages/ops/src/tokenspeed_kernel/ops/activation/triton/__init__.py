"""The portable activation kernels."""
