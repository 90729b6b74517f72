from tokenspeed_kernel.ops.quantization.triton.microscaled import mxfp8

__all__ = ["mxfp8"]
