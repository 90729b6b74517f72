"""The portable `argmax` and `sample`."""
