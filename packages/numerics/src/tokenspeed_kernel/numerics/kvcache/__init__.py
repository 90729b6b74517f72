"""The definitions of the kvcache ops."""
