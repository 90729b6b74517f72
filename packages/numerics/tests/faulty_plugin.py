"""A plugin whose Triton kernels each go wrong in one way when they are compiled."""

import os
from functools import partial

import torch
import triton
import triton.language as tl

from tokenspeed_kernel.ops.gemm import formats
from tokenspeed_kernel.ops.triton_support import TRITON
from tokenspeed_kernel.registry import register_kernel


@triton.jit
def _square(x, out, SIZE: tl.constexpr, DEPTH: tl.constexpr, TYPE: tl.constexpr):
    rows, steps = tl.arange(0, SIZE), tl.arange(0, DEPTH)
    a = tl.load(x.to(tl.pointer_type(TYPE)) + rows[:, None] * DEPTH + steps)
    b = tl.load(x.to(tl.pointer_type(TYPE)) + steps[:, None] * SIZE + rows)
    tl.store(out + rows[:, None] * SIZE + rows, tl.dot(a, b))


@triton.jit
def _renamed(x, out):
    tl.store(out, tl.no_such_function(tl.load(x)))


@triton.jit
def _misshapen(x, out):
    tl.store(out + tl.arange(0, 3), 0)


def square(A, B, *_, size=64, depth=64, dtype=tl.bfloat16, **__):
    _square[(1,)](A, A.new_empty(1, dtype=torch.float32), size, depth, dtype)


KERNELS = {
    "sound": square,
    "e4m3fn": partial(square, dtype=tl.float8e4nv),
    "e4m3fnuz": partial(square, dtype=tl.float8e4b8),
    "tf32": partial(square, dtype=tl.float32),
    "greedy": partial(square, size=16, depth=4096),
    "renamed": lambda A, *_, **__: _renamed[(1,)](A, A),
    "misshapen": lambda A, *_, **__: _misshapen[(1,)](A, A),
    "aborting": lambda *_, **__: os.write(2, b"LLVM ERROR: cannot select\n") and os.abort(),
    "idle": lambda *_, **__: None,
}


def register():
    for name, kernel in KERNELS.items():
        signature = formats.dense(torch.float32 if name == "tf32" else torch.bfloat16)
        register_kernel("gemm", "mm", name=name, solution="faulty", signatures=signature, capability=TRITON)(kernel)
