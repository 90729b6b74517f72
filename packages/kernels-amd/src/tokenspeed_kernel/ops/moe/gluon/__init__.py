"""Fused MoE for gfx950 in Gluon, the dialect of Triton in which a kernel states its own layouts."""
