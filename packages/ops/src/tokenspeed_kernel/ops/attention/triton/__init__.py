"""The portable Triton kernels of the attention ops."""

from functools import partial

import torch

from tokenspeed_kernel.ops.attention.formats import PLAIN_DTYPES, fp8_signatures, plain_signatures
from tokenspeed_kernel.ops.attention.triton.merge import triton_attn_merge_state
from tokenspeed_kernel.ops.attention.triton.registration import register_attention
from tokenspeed_kernel.ops.evidence import portable_evidence
from tokenspeed_kernel.ops.triton_support import TRITON
from tokenspeed_kernel.registry import Priority, register_kernel

register_attention(partial(plain_signatures, dtypes=PLAIN_DTYPES), TRITON)
register_attention(partial(fp8_signatures, fp8=torch.float8_e4m3fn), TRITON, "_fp8")
register_kernel(
    "attention",
    "attn_merge_state",
    name="triton_attn_merge_state",
    solution="triton",
    capability=TRITON,
    evidence=portable_evidence(TRITON),
    signatures=plain_signatures("attn_merge_state", PLAIN_DTYPES),
    priority=Priority.PORTABLE,
    tags={"determinism", "portability"},
)(triton_attn_merge_state)
