"""The definitions of the sampling ops."""
