"""The definitions of the embedding ops."""
