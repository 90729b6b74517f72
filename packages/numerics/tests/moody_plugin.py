"""A plugin with two products, of which the first behaves as `MOOD` says. Each call adds a line to the file `CALLS`."""

import os
import time

import torch

from tokenspeed_kernel.ops.gemm.formats import dense
from tokenspeed_kernel.registry import register_kernel


def steady(A, B, A_scales, B_scales, out_dtype, *, alpha=None, block_size=None):
    product = A.float() @ B.float().T
    return (product if alpha is None else product * alpha).to(out_dtype)


def moody(A, B, A_scales, B_scales, out_dtype, **options):
    with open(os.environ["CALLS"], "a") as calls:
        print(os.getpid(), file=calls)
    mood = os.environ.get("MOOD")
    if mood == "hanging":
        # On a GPU, a kernel that spins for about a minute.
        torch.cuda._sleep(10**11) if A.is_cuda else time.sleep(60)
    if mood == "crashing":
        os.abort()
    if mood == "no compiler":
        raise FileNotFoundError("nvcc")
    return steady(A, B, A_scales, B_scales, out_dtype, **options) * (1.25 if mood == "wrong" else 1)


def register():
    declared = {"solution": "moody", "signatures": [dense(torch.bfloat16)]}
    declared["features"] = os.environ.get("FEATURES", "").split()
    register_kernel("gemm", "mm", name="moody", priority=19, tags=os.environ.get("TAGS", "").split(), **declared)(moody)
    register_kernel("gemm", "mm", name="steady", priority=18, **declared)(steady)
