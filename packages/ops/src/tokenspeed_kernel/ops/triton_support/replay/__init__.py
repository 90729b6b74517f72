"""Repeating a launcher's allocations and launches without running its Python or Triton's again."""

from tokenspeed_kernel.ops.triton_support.replay.cache import forget_replays, replayed

__all__ = ["forget_replays", "replayed"]
