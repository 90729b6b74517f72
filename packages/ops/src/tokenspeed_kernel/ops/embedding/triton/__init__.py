"""The portable rotary embeddings."""

import torch

from tokenspeed_kernel.ops.embedding import formats
from tokenspeed_kernel.ops.embedding.triton import latent, rope
from tokenspeed_kernel.ops.triton_support import TRITON
from tokenspeed_kernel.ops.triton_support.declare import declare

ROPE = "embedding.rope", rope.rope, formats.signature
ROPE_MLA = "embedding.rope_mla", latent.rope_mla, formats.mla_signature

declare(*ROPE, traits={"conversion": {"none"}})
declare(*ROPE, TRITON, {"conversion": {"fp8"}}, "_fp8")
declare(*ROPE_MLA, TRITON, {"quantize_dtype": {torch.float8_e4m3fn}})
