"""A stand-in for Gluon on Hopper, with which a kernel's own source runs in Triton's interpreter.

It has shared memory, mbarriers, TMA, cp.async, wgmma and partitions, and raises a `Hazard` if their order is unsafe. It
drops every layout and multiplies exactly, so it shows nothing about miscompiles, the instruction's rounding or speed.
"""

import functools
import inspect
import math
from types import SimpleNamespace

import numpy as np
import torch
import triton
import triton.language as tl
from triton.experimental.gluon import language as real
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.runtime.interpreter import InterpretedFunction, TensorHandle

from .hopper_order import Access, Barrier, Hazard, Ledger, Program

# Triton's name for a type: torch's type, and the one in which the interpreter holds its bits.
TYPES = {
    "fp8e4nv": (torch.float8_e4m3fn, torch.uint8),
    "bf16": (torch.bfloat16, torch.uint16),
    "fp16": (torch.float16, torch.float16),
    "fp32": (torch.float32, torch.float32),
    "int32": (torch.int32, torch.int32),
    "int64": (torch.int64, torch.int64),
}
# What has the same meaning in both languages.
SHARED = {"atomic_add", "cast", "cdiv", "exp", "exp2", "load", "max", "maximum", "minimum", "num_programs"}
SHARED |= {"program_id", "static_range", "store", "sum", "where", "constexpr", "float32", "int32", "int64", "uint32"}

program = Program()


def no_layout(*_, **__):
    return None


def plain(value):
    return value.handle.data.item() if isinstance(value, tl.tensor) else getattr(value, "value", value)


def to_torch(tensor):
    return torch.from_numpy(np.array(tensor.handle.data)).view(TYPES[tensor.dtype.name][0])


def to_triton(values, dtype):
    bits = values.contiguous().view(TYPES[dtype.name][1]).numpy().copy()
    return tl.tensor(TensorHandle(bits, dtype), tl.block_type(dtype, list(values.shape)))


class Shared:
    """A view of an allocation, which starts with every bit set: NaN in each float type."""

    def __init__(self, dtype, values, ledger, barriers):
        self.dtype, self.values, self.ledger, self.barriers = dtype, values, ledger, barriers
        self.shape = tuple(values.shape)
        self.span = range(values.storage_offset(), values.storage_offset() + values.numel())

    @classmethod
    def allocate(cls, dtype, shape, layout):
        kind, shape = TYPES[dtype.name][0], list(map(plain, shape))
        bits = torch.full((math.prod(shape) * kind.itemsize,), 255, dtype=torch.uint8)
        program.ledgers.append(ledger := Ledger())
        return cls(dtype, bits.view(kind).view(shape), ledger, {})

    def _viewing(self, values):
        return Shared(self.dtype, values, self.ledger, self.barriers)

    def index(self, place):
        assert plain(place) >= 0
        return self._viewing(self.values[plain(place)])

    def reshape(self, shape):
        return self._viewing(self.values.view(list(map(plain, shape))))

    def slice(self, start, length, axis=0):
        return self._viewing(self.values.narrow(axis, plain(start), plain(length)))

    def permute(self, order):
        return self._viewing(self.values.permute(order))

    def store(self, value):
        me, values = program.current, to_torch(value)
        assert (values.dtype, values.shape) == (self.values.dtype, self.shape)
        me.unfenced.append(self.ledger.add(Access(me, me.now(), self.span, True, fenced=False), me.clock, False))
        self.values.copy_(values)

    def load(self, layout):
        me = program.current
        self.ledger.add(Access(me, me.now(), self.span, writes=False), me.clock, by_async_unit=False)
        return to_triton(self.values, self.dtype)

    @property
    def barrier(self):
        return self.barriers[self.span.start]


class Descriptor:
    """Gluon's own checks, and those of `cuTensorMapEncodeTiled`."""

    def __init__(self, base, shape, strides, block_shape, layout):
        TensorDescriptor(base, shape, strides, block_shape, layout)
        assert all(0 < size < 2**31 for size in shape) and max(block_shape) <= 256
        assert all(0 < stride * base.itemsize < 2**40 for stride in strides)
        self.base, self.shape, self.strides, self.block_shape, self.layout = base, shape, strides, block_shape, layout
        self.dtype = next(tl.dtype(name) for name, (kind, _) in TYPES.items() if kind == base.dtype)

    def meet(self, corner, tile):
        """The part of a tile that lies inside the shape: in global memory, and in shared memory."""
        assert (tile.values.dtype, tile.shape) == (self.base.dtype, tuple(self.block_shape))
        assert plain(corner[-1]) * self.base.itemsize % 16 == 0
        offset, inside = 0, []
        for start, size, block, stride in zip(map(plain, corner), self.shape, tile.shape, self.strides, strict=True):
            low, high = max(start, 0), min(start + block, size)
            offset += low * stride
            inside.append(slice(low - start, high - start) if low < high else slice(0, 0))
        near = tile.values[tuple(inside)]
        if near.numel() == 0:
            return near, near
        last = offset + sum((size - 1) * stride for size, stride in zip(near.shape, self.strides, strict=True))
        if last > sum((size - 1) * stride for size, stride in zip(self.base.shape, self.base.stride(), strict=True)):
            raise Hazard("TMA goes past the end of its tensor")
        return self.base.detach().as_strided(near.shape, self.strides, self.base.storage_offset() + offset), near


class mbarrier:
    MBarrierLayout = no_layout

    def init(place, count):
        place.barriers[place.span.start] = Barrier(plain(count))

    def expect(place, size):
        place.barrier.arrive(program.current, expecting=plain(size))

    def arrive(place):
        place.barrier.arrive(program.current)

    def wait(place, parity):
        barrier, parity = place.barrier, plain(parity)
        program.wait_until(lambda: barrier.done % 2 != parity)
        barrier.passed(program.current)


def tma_load(source, corner, full, tile):
    barrier = full.barrier
    tile.ledger.add(Access(barrier, barrier.done + 1, tile.span, True), program.current.clock, by_async_unit=True)
    far, near = source.meet(corner, tile)
    tile.values.view(torch.uint8).zero_()
    near.copy_(far)
    barrier.deliver(tile.values.nbytes)


def tma_store(target, corner, tile):
    assert min(map(plain, corner)) >= 0
    program.current.stores.append([program.read_async(tile.ledger, tile.span)])
    far, near = target.meet(corner, tile)
    far.copy_(near)


class tma:
    def store_wait(outstanding):
        program.current.finish(program.current.stores, outstanding)


def async_load(tile, pointers, mask=None, cache_modifier=""):
    me, values = program.current, to_torch(tl.load(pointers) if mask is None else tl.load(pointers, mask, other=0.0))
    assert (values.dtype, values.shape) == (tile.values.dtype, tile.shape)
    me.uncommitted.append(tile.ledger.add(Access(me, math.inf, tile.span, True), me.clock, by_async_unit=False))
    tile.values.copy_(values)


class async_copy:
    def commit_group():
        me = program.current
        me.copies.append(me.uncommitted)
        me.uncommitted = []

    def wait_group(outstanding):
        program.current.finish(program.current.copies, plain(outstanding))

    def mbarrier_arrive(place, increment_count):
        me, barrier = program.current, place.barrier
        assert not increment_count
        while me.uncommitted:
            access = me.uncommitted.pop()
            access.owner, access.time = barrier, barrier.done + 1
        for _thread in range(32 * me.warps):
            barrier.arrive(me)


class hopper:
    def fence_async_shared():
        program.current.fence()

    def warpgroup_mma(a, b, sums, *, use_acc=True, is_async):
        reads = [program.read_async(tile.ledger, tile.span) for tile in (a, b) if isinstance(tile, Shared)]
        program.current.products.append(reads)
        left = a.values if isinstance(a, Shared) else to_torch(a)
        before = sums.values if isinstance(sums, SimpleNamespace) else to_torch(sums)
        product = left.double() @ b.values.double()
        assert is_async and left.dtype == b.values.dtype and product.shape == before.shape and len(left) % 64 == 0
        return SimpleNamespace(values=(product + before if use_acc else product).float(), reads=reads)

    def warpgroup_mma_wait(outstanding, deps):
        program.current.finish(program.current.products, plain(outstanding))
        pending = [each for each in deps if isinstance(each, SimpleNamespace)]
        if any(read.time == math.inf for each in pending for read in each.reads):
            raise Hazard("sums are used while their wgmma may still run")
        results = [to_triton(each.values, tl.float32) if isinstance(each, SimpleNamespace) else each for each in deps]
        return results[0] if len(results) == 1 else tuple(results)


class Language:
    """In place of `triton.experimental.gluon.language`."""

    BlockedLayout = DotOperandLayout = SliceLayout = staticmethod(no_layout)
    NVMMADistributedLayout = SwizzledSharedLayout = num_warps = staticmethod(no_layout)
    NVMMASharedLayout, allocate_shared_memory = real.NVMMASharedLayout, Shared.allocate

    def __getattr__(self, name):
        if name not in SHARED:
            raise AttributeError(f"the stand-in for Gluon has no {name}")
        return getattr(tl, name)  # The interpreter replaces these during a launch.

    def arange(self, start, end, layout):
        return tl.arange(start, end)

    def assume(self, condition):
        assert plain(condition)

    def full(self, shape, value, dtype, layout):
        return tl.full(shape, value, dtype)

    def convert_layout(self, value, layout, assert_trivial=False):
        return value

    def inline_asm_elementwise(self, text, constraints, operands, *_):
        if "vote.sync" in text:  # `rescaled`, which skips only products by 1
            return operands[0] * operands[1]
        return {"mov.b32 $0, $1;": lambda x: x, "rcp.approx.ftz.f32 $0, $1;": lambda x: 1 / x}[text](*operands)

    def warp_specialize(self, partitions, warps, registers):
        program.specialise(
            [functools.partial(quietly, function, *arguments) for function, arguments in partitions], [4, *warps]
        )


def quietly(function, *arguments):
    with np.errstate(all="ignore"):  # The setting belongs to a thread.
        function(*arguments)


@functools.cache
def rewritten(function):
    return InterpretedFunction(function).rewrite()


def as_kernel(function):
    """Each program gets shared memory and barriers of its own."""
    body = rewritten(function)

    def run(**arguments):
        global program
        program = Program()
        body(**arguments)
        program.end()

    run.__signature__ = inspect.signature(function)
    run.__annotations__ = {name: kind.removeprefix("gl.") for name, kind in function.__annotations__.items()}
    kernel = InterpretedFunction(run)
    kernel.rewrite = lambda: run
    return kernel


def interpret(monkeypatch, *modules):
    """Make these modules' kernels and helpers run in the interpreter, until the patch is undone."""
    monkeypatch.setattr(tl.block_type, "layout", None, raising=False)
    doubles = {each.__name__: each for each in (async_copy, async_load, hopper, mbarrier, tma, tma_load, tma_store)}
    doubles |= {"gl": Language(), "prefetch": no_layout, "_host": SimpleNamespace(TensorDescriptor=Descriptor)}
    for module in modules:
        for name, value in list(vars(module).items()):
            if name in doubles:
                monkeypatch.setattr(module, name, doubles[name])
            elif isinstance(value, triton.JITFunction):
                monkeypatch.setattr(module, name, (as_kernel if name.endswith("_kernel") else rewritten)(value.fn))
