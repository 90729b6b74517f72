from tokenspeed_kernel.numerics.quantization.fp8 import row_shapes, stored_dtype
from tokenspeed_kernel.numerics.rowwise import Results, row_definition

__all__ = ["Results", "row_definition", "row_shapes", "stored_dtype"]
