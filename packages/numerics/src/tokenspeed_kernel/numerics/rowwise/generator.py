from tokenspeed_kernel.numerics.rowwise import RowInputGenerator

__all__ = ["RowInputGenerator"]
