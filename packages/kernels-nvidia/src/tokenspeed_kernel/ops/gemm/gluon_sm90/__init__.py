"""FP8 GEMMs for Hopper in Gluon."""
