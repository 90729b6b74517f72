"""The op model: what every op gets from its declaration."""
