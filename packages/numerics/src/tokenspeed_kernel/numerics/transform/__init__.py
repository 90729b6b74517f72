"""The definitions of the transform ops."""
