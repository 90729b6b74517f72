"""Expert layers for Hopper in Gluon."""
