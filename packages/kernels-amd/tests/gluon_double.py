"""A stand-in for Gluon, with which a kernel's own source runs in Triton's interpreter.

It drops every layout, and runs a program as one thread. So it shows which elements meet which, and nothing about
lanes, barriers or speed.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction, TensorHandle

E2M1 = np.array([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
E4M3 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).double().numpy()
E8M0 = np.array([*np.exp2(np.arange(255) - 127.0), np.nan])
# What has the same meaning in both languages.
SHARED = {"exp", "join", "load", "minimum", "permute", "program_id", "reshape", "split", "store", "where"}
SHARED |= {"float32", "int32", "int64", "pointer_type", "uint8"}


def no_layout(*_, **__):
    return None


def sizes(shape):
    return [int(getattr(size, "value", size)) for size in shape]


def holding(values, like):
    return tl.tensor(TensorHandle(values, like.dtype), like.type)


class SharedMemory:
    def __init__(self, dtype, shape, layout):
        self.dtype, self.shape, self.held = dtype, sizes(shape), None

    def store(self, value):
        assert (value.dtype, sizes(value.shape)) == (self.dtype, self.shape)
        self.held = holding(value.handle.data.copy(), value)

    def load(self, layout):
        assert self.held is not None, "read before it was written"
        return self.held


def buffer_load(pointer, offsets, mask):
    """Offsets count from one address, in 31 bits of bytes. A masked load gives 0."""
    assert not pointer.type.is_block() and offsets.dtype == tl.int32
    places, active = np.broadcast_arrays(offsets.handle.data.astype(np.int64), mask.handle.data)
    size = pointer.dtype.element_ty.primitive_bitwidth // 8
    assert ((places >= 0) & ((places + 1) * size < 2**31))[active].all(), "outside the buffer's window"
    return tl.load(pointer + offsets, mask=mask, other=0)


def mfma_scaled(a, a_scale, a_format, b, b_scale, b_format, acc):
    """a is [M, K] and b is [K / 2, N], with the even row in the low half of a byte. Scales are [M or N, K / 32]."""
    assert (a_format, b_format) == ("e4m3", "e2m1")
    assert all(operand.dtype == tl.uint8 for operand in (a, a_scale, b, b_scale))
    pairs = b.handle.data.T
    right = E2M1[np.stack([pairs & 15, pairs >> 4], -1).reshape(len(pairs), -1)]
    assert right.shape[1] % 128 == 0
    left = E4M3[a.handle.data] * E8M0[a_scale.handle.data].repeat(32, 1)
    right *= E8M0[b_scale.handle.data].repeat(32, 1)
    return holding((acc.handle.data + left @ right.T).astype(np.float32), acc)


class Language:
    """In place of `triton.experimental.gluon.language`."""

    BlockedLayout = DotOperandLayout = SliceLayout = SwizzledSharedLayout = staticmethod(no_layout)
    allocate_shared_memory = SharedMemory

    class amd:
        AMDMFMALayout = no_layout

        class cdna4:
            buffer_load, mfma_scaled, get_mfma_scale_layout = buffer_load, mfma_scaled, no_layout

    def __getattr__(self, name):
        if name not in SHARED:
            raise AttributeError(f"the stand-in for Gluon has no {name}")
        return getattr(tl, name)  # The interpreter replaces these during a launch.

    def arange(self, start, end, layout):
        return tl.arange(start, end)

    def full(self, shape, value, dtype, layout):
        return tl.full(shape, value, dtype)

    def convert_layout(self, value, layout, assert_trivial=False):
        return value


def interpret(monkeypatch, *modules):
    """Make these modules' kernels and helpers run in the interpreter, until the patch is undone."""
    monkeypatch.setattr(tl.block_type, "layout", None, raising=False)
    for module in modules:
        monkeypatch.setattr(module, "gl", Language())
        for name, value in list(vars(module).items()):
            if isinstance(value, triton.JITFunction | InterpretedFunction):
                kernel = triton.jit(value.fn)
                # A helper needs no wrapper, which would patch the whole language again at every call.
                monkeypatch.setattr(module, name, kernel if name.endswith("_kernel") else kernel.rewrite())
