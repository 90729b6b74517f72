"""Attention for Hopper in Gluon."""
