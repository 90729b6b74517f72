"""The `tskernel` command."""

from tokenspeed_kernel.cli._main import main

__all__ = ["main"]
