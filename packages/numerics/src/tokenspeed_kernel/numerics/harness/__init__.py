"""How kernels are run and checked against their definitions."""
