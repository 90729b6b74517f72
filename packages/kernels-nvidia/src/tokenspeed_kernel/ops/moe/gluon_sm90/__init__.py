"""Fused MoE for Hopper in Gluon."""
