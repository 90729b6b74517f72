"""FP8 products for Hopper in Gluon."""
