"""What the Gluon kernels for Hopper share. Of these modules, only `declare` and `layouts` do not load Gluon."""
