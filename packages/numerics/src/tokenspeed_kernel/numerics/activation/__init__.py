"""The definitions of the activation ops."""
