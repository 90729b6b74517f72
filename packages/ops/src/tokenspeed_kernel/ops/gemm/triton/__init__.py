"""The portable Triton kernels of `mm` and `bmm`."""

import torch

from tokenspeed_kernel.ops.gemm import formats
from tokenspeed_kernel.ops.gemm.triton.registration import (
    register_fp8,
    register_microscaled,
    register_split_k,
    register_whole_k,
)
from tokenspeed_kernel.ops.triton_support import TRITON

register_whole_k("triton_mm", "mm", [formats.dense(dtype) for dtype in formats.FLOAT_DTYPES], TRITON)
register_whole_k("triton_bmm", "bmm", [formats.dense(dtype) for dtype in formats.FLOAT_DTYPES], TRITON)
register_split_k("triton_mm_splitk", [formats.dense(torch.bfloat16), formats.dense(torch.float16)], TRITON)
register_fp8(torch.float8_e4m3fn, TRITON)
for _name in formats.MICROSCALED:
    register_microscaled(_name)
