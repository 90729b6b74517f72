"""The portable split-K GEMMs, ranked above the vendor libraries for the sizes where they are faster on Hopper.

On other chips they have not been timed, and keep their portable rank.
"""

import attrs
import torch

from tokenspeed_kernel.ops.gemm import formats
from tokenspeed_kernel.ops.gemm.triton.matmul import split_k_gemm, split_k_kernel
from tokenspeed_kernel.ops.triton_support import FP8_TRITON
from tokenspeed_kernel.platform import ArchVersion
from tokenspeed_kernel.registry import Priority

HOPPER = attrs.evolve(
    FP8_TRITON, vendors=frozenset({"nvidia"}), min_arch_version=ArchVersion(9, 0), max_arch_version=ArchVersion(9, 0)
)
_FP8 = torch.float8_e4m3fn

for _name, _formats, _m_classes in (
    ("hopper_mm_splitk", [formats.dense(torch.bfloat16), formats.dense(torch.float16)], ["tiny"]),
    ("hopper_mm_fp8_tensor_splitk", [formats.per_tensor(_FP8)], ["tiny"]),
    ("hopper_mm_fp8_channel_splitk", [formats.per_channel(_FP8)], ["tiny", "small"]),
    ("hopper_mm_fp8_blockscale_splitk", [formats.per_block(_FP8)], ["tiny"]),
):
    _traits = {"m_class": set(_m_classes)}
    split_k_kernel(name=_name, on=HOPPER, formats=_formats, traits=_traits, priority=Priority.SPECIALIZED + 1)(
        split_k_gemm
    )
