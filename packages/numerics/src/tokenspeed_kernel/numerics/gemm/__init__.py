"""The definitions of `gemm.mm` and `gemm.bmm`, registered on import."""

from tokenspeed_kernel.numerics.gemm.bound import tolerance
from tokenspeed_kernel.numerics.gemm.inputs import GemmInputGenerator
from tokenspeed_kernel.numerics.gemm.mm import GEMM_MM_BENCHMARK_SHAPES, GEMM_MM_STANDARD_SHAPES

__all__ = ["GEMM_MM_BENCHMARK_SHAPES", "GEMM_MM_STANDARD_SHAPES", "GemmInputGenerator", "tolerance"]
