from tokenspeed_kernel.numerics.rowwise import ROUNDING, Exact

__all__ = ["ROUNDING", "Exact"]
