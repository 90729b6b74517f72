"""A stand-in for Gluon on Hopper, with which a kernel's own source runs in Triton's interpreter.

It has shared memory, barriers, TMA, cp.async, wgmma and partitions, and raises a `Hazard` if their order is unsafe. It
drops every layout and multiplies exactly, so it shows nothing about miscompiles, the instruction's rounding or speed.

A slot that nothing has filled may be read, and its NaNs show if they reach a result. What cp.async has brought needs
no fence before a wgmma.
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
from triton.runtime.interpreter import InterpretedFunction, TensorHandle, interpreter_semantic

from ...ops.tests.ptx_model import run_ptx
from .hopper_order import Access, Barrier, Hazard, Ledger, Program

# Triton's name for a type: torch's type, and the one in which the interpreter holds its bits.
TYPES = {
    "fp8e4nv": (torch.float8_e4m3fn, torch.uint8),
    "bf16": (torch.bfloat16, torch.uint16),
    "fp16": (torch.float16, torch.float16),
    "fp32": (torch.float32, torch.float32),
    "uint8": (torch.uint8, torch.uint8),
    "int8": (torch.int8, torch.int8),
    "int32": (torch.int32, torch.int32),
    "int64": (torch.int64, torch.int64),
}
# What has the same meaning in both languages.
SHARED = {"cast", "cdiv", "exp", "exp2", "max", "maximum", "minimum", "num_programs"}
SHARED |= {"program_id", "static_range", "store", "sum", "where", "constexpr", "float32", "int32", "int64", "uint32"}
SHARED |= {"int8", "int16", "join", "multiple_of", "pointer_type", "uint16", "bfloat16", "float16"}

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


def to_tensor(value):
    return interpreter_semantic.to_tensor(value)


class Shared:
    """A view of an allocation, which starts with every bit set: NaN in each float type."""

    def __init__(self, dtype, values, layout, ledger, barriers):
        self.dtype, self.values, self.layout, self.ledger, self.barriers = dtype, values, layout, ledger, barriers
        self.shape, self.numel = tuple(values.shape), values.numel()
        self.span = range(values.storage_offset(), values.storage_offset() + values.numel())

    @classmethod
    def allocate(cls, dtype, shape, layout):
        kind, shape = TYPES[dtype.name][0], list(map(plain, shape))
        bits = torch.full((math.prod(shape) * kind.itemsize,), 255, dtype=torch.uint8)
        program.ledgers.append(ledger := Ledger())
        return cls(dtype, bits.view(kind).view(shape), layout, ledger, {})

    def _viewing(self, values, kind=None):
        return (kind or type(self))(self.dtype, values, self.layout, self.ledger, self.barriers)

    def index(self, place):
        assert plain(place) >= 0
        return self._viewing(self.values[plain(place)])

    def reshape(self, shape):
        return self._viewing(self.values.view(list(map(plain, shape))))

    def reinterpret(self, dtype, shape, layout):
        *outer, rows, columns = map(plain, shape)
        width = layout.swizzle_byte_width // self.values.itemsize
        assert (dtype, layout.swizzle_byte_width, width) == (self.dtype, self.layout.swizzle_byte_width, self.shape[-1])
        if columns == width:
            return self.reshape(shape)
        return self._viewing(self.values.view(*outer, columns // width, rows, width), Pieces)

    def matrix(self):
        return self.values

    def slice(self, start, length, axis=0):
        return self._viewing(self.values.narrow(axis, plain(start), plain(length)))

    def permute(self, order):
        return self._viewing(self.values.permute(order))

    def store(self, value):
        me, values = program.current, to_torch(value)
        assert (values.dtype, values.shape) == (self.values.dtype, self.shape)
        me.unfenced.append(self.ledger.add(Access(me, me.now(), self.span, True, math.inf), me.clock, False))
        self.values.copy_(values)

    def load(self, layout):
        me = program.current
        self.ledger.add(Access(me, me.now(), self.span, writes=False), me.clock, by_async_unit=False)
        return to_triton(self.values, self.dtype)

    @property
    def barrier(self):
        return self.barriers[self.span.start]


class Pieces(Shared):
    """Tiles that are wider than their swizzle. Each lies as pieces of that width, one after another."""

    def matrix(self):
        return torch.cat(list(self.values), -1)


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

    def arrive(place, pred=True):
        if plain(pred):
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
        """With `increment_count`, the phase waits for the copies, and still lacks as many arrivals as before."""
        me, barrier = program.current, place.barrier
        while me.uncommitted:
            access = me.uncommitted.pop()
            access.owner, access.time = barrier, barrier.done + 1
        if not increment_count:
            barrier.arrive(me, threads=32 * me.warps)


class Sums:
    """Those of a wgmma that has not been waited for. Only another wgmma may use them."""

    def __init__(self, values, dtype, reads):
        self.values, self.dtype, self.reads = values, dtype, reads

    def settled(self):
        return self if any(read.time == math.inf for read in self.reads) else to_triton(self.values, self.dtype)

    def refuse(self, *_):
        raise Hazard("sums are used while their wgmma may still run")

    __getattr__ = __add__ = __radd__ = __mul__ = __rmul__ = refuse


class hopper:
    def fence_async_shared():
        program.current.fence()

    def warpgroup_mma(a, b, sums, *, use_acc=True, is_async):
        reads = [program.read_async(tile.ledger, tile.span) for tile in (a, b) if isinstance(tile, Shared)]
        program.current.products.append(reads)
        left = a.matrix() if isinstance(a, Shared) else to_torch(a)
        before = sums.values if isinstance(sums, Sums) else to_torch(sums)
        product = left.double() @ b.matrix().double()
        assert is_async and left.dtype == b.values.dtype and product.shape == before.shape and len(left) % 64 == 0
        return Sums((product + before if use_acc else product).to(before.dtype), sums.dtype, reads)

    def warpgroup_mma_wait(outstanding, deps):
        program.current.finish(program.current.products, plain(outstanding))
        results = [each.settled() if isinstance(each, Sums) else each for each in deps]
        return results[0] if len(results) == 1 else tuple(results)


class cuda:
    def gdc_wait():
        program.current.follows_last_kernel = program.has_waited = True

    def gdc_launch_dependents():
        """Kernels run one after another here."""


def lane():
    """Four threads share a row of wgmma's sums. Outside `in_each_lane`, they get an axis of their own."""
    return tl.arange(0, 4)[:, None] if program.current.lane is None else to_tensor(program.current.lane)


def in_each_lane(masks, function):
    """What the function gives in each of the four threads, for that thread's masks."""
    me, results = program.current, []
    for me.lane, own in enumerate(to_torch(masks)):
        results.append(to_torch(function(to_triton(own, tl.int32))))
    me.lane = None
    return torch.stack(results)


def without_by_lane(without):
    return lambda masks, hidden: to_triton(in_each_lane(masks, lambda own: without(own, hidden)), tl.int32)


def keep_by_lane(keep):
    """Each thread holds two of every eight columns."""

    def run(scores, masks):
        kept = in_each_lane(masks, functools.partial(keep, scores))
        owners = torch.arange(kept.shape[2]) // 2 % 4
        return to_triton(kept.take_along_dim(owners[None, None], 0)[0], scores.dtype)

    return run


def low_bits(count):
    width = to_torch(count).long() & 0xFFFFFFFF
    return to_triton(((1 << width.clamp(max=32)) - 1).int(), tl.int32)


def packed(dtype, low, high):
    pairs = torch.stack([to_torch(low), to_torch(high)], -1).to(dtype)
    return to_triton(pairs.view(torch.int32)[..., 0], tl.int32)


def wide_product(a, b):
    assert a.dtype == b.dtype == tl.uint32
    return a.to(tl.int64) * b.to(tl.int64)


def compare(sums, limit):
    """For `vote`, which the four warps of a group hold together here."""
    program.current.above = bool((to_torch(sums) > plain(limit)).any())


def vote():
    return to_tensor(int(program.current.above))


PTX = {
    "mov.b32 $0, $1;": lambda x: x,
    "rcp.approx.ftz.f32 $0, $1;": lambda x: 1 / x,
    "mul.wide.u32 $0, $1, $2;": wide_product,
    "mov.b32 $0, %laneid;": lane,
    "bmsk.clamp.b32 $0, 0, $1;": low_bits,
    "cvt.rn.bf16x2.f32 $0, $2, $1;": functools.partial(packed, torch.bfloat16),
    "cvt.rn.f16x2.f32 $0, $2, $1;": functools.partial(packed, torch.float16),
    "{ .reg .pred above; setp.gt.f32 above, $2, $4; setp.gt.or.f32 above, $3, $4, above;": compare,
    "vote.sync.any.pred above, above, -1; selp.b32 $0, 1, 0, above; }": vote,
    "bar.sync $1, 256;": lambda name: program.meet(plain(name), 256, waits=True),
    "bar.arrive $1, 256;": lambda name: program.meet(plain(name), 256, waits=False),
}


class Language:
    """In place of `triton.experimental.gluon.language`."""

    BlockedLayout = DotOperandLayout = SliceLayout = staticmethod(no_layout)
    NVMMADistributedLayout = SwizzledSharedLayout = num_warps = staticmethod(no_layout)
    NVMMASharedLayout, allocate_shared_memory = real.NVMMASharedLayout, Shared.allocate
    to_tensor = staticmethod(to_tensor)

    def __getattr__(self, name):
        if name not in SHARED:
            raise AttributeError(f"the stand-in for Gluon has no {name}")
        return getattr(tl, name)  # The interpreter replaces these during a launch.

    def arange(self, start, end, layout):
        return tl.arange(start, end)

    def associative_scan(self, values, axis, combine):
        """Each round joins a value with the one twice as far before it."""
        assert axis == 0 and len(values.shape) == 1
        for distance in (1 << power for power in range(plain(values.shape[0]).bit_length() - 1)):
            before = to_triton(to_torch(values).roll(distance), values.dtype)
            values = tl.where(tl.arange(0, values.shape[0]) < distance, values, combine(before, values))
        return values

    def load(self, *operands, **options):
        if program.early and program.before != "clear_kernel" and not program.has_waited:
            raise Hazard("an input is read while the kernel that writes it may still run")
        return tl.load(*operands, **options)

    def atomic_add(self, *operands, **options):
        if program.early and not program.current.follows_last_kernel:
            raise Hazard("a counter is used while the kernel that clears it may still run")
        return tl.atomic_add(*operands, **options)

    def assume(self, condition):
        assert plain(condition)

    def full(self, shape, value, dtype, layout):
        return tl.full(shape, value, dtype)

    def convert_layout(self, value, layout, assert_trivial=False):
        return value

    def inline_asm_elementwise(self, text, constraints, operands, *options):
        return PTX[text](*operands) if text in PTX else tl.inline_asm_elementwise(text, constraints, operands, *options)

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


def with_tensors(function):
    """Gluon makes tensors of the numbers in `a, b = 1, 2`. The interpreter leaves them as they are."""
    return lambda *arguments: tuple(map(to_tensor, function(*arguments)))


class Kernel(InterpretedFunction):
    last = None

    def run(self, *arguments, launch_pdl=False, **options):
        self.early, self.before, Kernel.last = launch_pdl, Kernel.last, self.name
        return super().run(*arguments, **options)


def as_kernel(function):
    """Each program gets shared memory and barriers of its own."""
    body = rewritten(function)

    def run(**arguments):
        global program
        program = Program(kernel.early, kernel.before)
        body(**{name: to_tensor(value) if type(value) is float else value for name, value in arguments.items()})
        program.end()

    run.__signature__ = inspect.signature(function)
    run.__annotations__ = {name: kind.removeprefix("gl.") for name, kind in function.__annotations__.items()}
    kernel = Kernel(run)
    kernel.name, kernel.rewrite = function.__name__, lambda: run
    return kernel


def interpret(monkeypatch, *modules):
    """Make these modules' kernels and helpers run in the interpreter, until the patch is undone."""
    monkeypatch.setattr(tl.block_type, "layout", None, raising=False)
    monkeypatch.setattr("triton.runtime.interpreter.InterpreterBuilder.create_inline_asm", run_ptx)
    doubles = {each.__name__: each for each in (async_copy, async_load, hopper, mbarrier, tma, tma_load, tma_store)}
    doubles |= {"gl": Language(), "prefetch": no_layout, "_host": SimpleNamespace(TensorDescriptor=Descriptor)}
    doubles |= {"_reinterpret": Shared.reinterpret}
    adapters = {"keep": keep_by_lane, "without": without_by_lane, "_describe": with_tensors}
    for name in "gdc_wait", "gdc_launch_dependents":
        monkeypatch.setattr(tl.extra.cuda, name, getattr(cuda, name))
    for module in modules:
        for name, value in list(vars(module).items()):
            if name in doubles:
                monkeypatch.setattr(module, name, doubles[name])
            elif isinstance(value, triton.JITFunction):
                function = (as_kernel if name.endswith("_kernel") else rewritten)(value.fn)
                monkeypatch.setattr(module, name, adapters[name](function) if name in adapters else function)
