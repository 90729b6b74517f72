"""Attention through aiter. A call that no trait describes and that aiter would get wrong runs the portable kernel."""
