"""The definitions of the layernorm ops."""
