"""The `tskernel` command."""

from tokenspeed_kernel.cli.command import main

__all__ = ["main"]
