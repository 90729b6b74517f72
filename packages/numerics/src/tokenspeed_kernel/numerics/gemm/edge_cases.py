"""The options and edge cases that every GEMM kernel meets, at the nearest sizes that it accepts."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch

from tokenspeed_kernel.numerics import layouts
from tokenspeed_kernel.numerics.check import case_misfits
from tokenspeed_kernel.numerics.definition import Case, Inputs, Runner, dtype_name
from tokenspeed_kernel.numerics.gemm.inputs import (
    SWIZZLED,
    microscale_block,
    operand_formats,
    output_dtype,
    swizzled_for,
    with_linear_scales,
    with_scales_for,
)
from tokenspeed_kernel.numerics.gemm.weight_only import variants, weight_only_name
from tokenspeed_kernel.numerics.runners import batch_invariant, in_cuda_graph, on_side_stream
from tokenspeed_kernel.ops.gemm.formats import FLOAT_DTYPES, M_CLASSES, scale_layouts, swapped_operands
from tokenspeed_kernel.ops.gemm.scaled_formats import W8A8
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import KernelSpec
from tokenspeed_kernel.signature import FormatSignature

_ALPHA = -0.7
# Long enough that a kernel which can split K does.
_SPLIT_K = 4112
_INPUTS = ("A", "B", "A_scales", "B_scales", "B_zeros", "alpha", "bias")
# Whatever a case does not lay out otherwise is padded, so that a compiler sees most cases as one specialisation.
_PADDED: dict[str, layouts.Layout] = dict.fromkeys((*_INPUTS, "out"), layouts.padded)


def is_interpreted(platform: PlatformInfo) -> bool:
    return "runtime:triton_interpreter" in platform.features


@attrs.frozen
class _Kernel:
    """Builds the cases that one kernel accepts."""

    spec: KernelSpec
    signature: FormatSignature
    platform: PlatformInfo

    @property
    def reads_both_layouts(self) -> bool:
        return bool(microscale_block(self.signature)) and len(scale_layouts(self.spec.traits)) > 1

    def swizzled(self, case: Case) -> set[str]:
        """The scales that this case swizzles."""
        swizzled = swizzled_for(self.spec.traits, SWIZZLED[case.options.get("swizzled", "none")])
        names = itertools.compress(("A_scales", "B_scales"), swizzled)
        return set(names) if microscale_block(self.signature) else set()

    def takes(self, case: Case) -> bool:
        return not case_misfits(self.spec, self.signature, case)

    def nearest(self, M: int, N: int, K: int) -> Case | None:
        """A plain call with M rows, and N and K rounded up no further than the kernel needs."""
        batch = {"B": 2 if self.platform.is_cpu else 3} if self.spec.mode == "bmm" else {}
        plain: list[dict[str, Any]] = [{}, *({"out_dtype": dtype} for dtype in FLOAT_DTYPES)]
        block = microscale_block(self.signature) or 1
        # Only linear scales have strides to vary, so a kernel that can take them does, unless a case says otherwise.
        linear = {"swizzled": "none"} if self.reads_both_layouts else {}
        zeros = {"has_zeros": True} if weight_only_name(self.signature) in ("int4", "int8") else {}
        steps = [step for step in (1, 16, 32, 64, 128) if step >= block]
        for options, n, k in itertools.product(plain, (1, 16, 64, 128), steps):
            case = Case({**batch, "M": M, "N": -(-N // n) * n, "K": -(-K // k) * k}, options | linear | zeros)
            if self.takes(case):
                return case
        return None

    def vary(self, case: Case, name: str, **options: Any) -> Case:
        return Case(case.shape, {**case.options, **options}, name=name)

    def with_every_option(self, case: Case, name: str) -> Case:
        bias = output_dtype(operand_formats(self.signature)[0], case.params)
        for options in ({"alpha": _ALPHA}, {"bias": bias}, {"out": True}):
            if self.takes(varied := self.vary(case, name, **options)):
                case = varied
        return attrs.evolve(case, name=name)

    def within_stride_traits(self, case: Case) -> Case:
        """`bmm` lets a kernel refuse some strides of A or B. That operand then keeps to the layouts it can be given."""
        row_major = (layouts.padded, layouts.misaligned, layouts.odd_pitch, layouts.broadcast)
        allowed: dict[str, tuple[layouts.Layout, ...]] = {}
        if self.spec.traits.get("a_inner_stride_one") == frozenset({True}):
            allowed["A"] = row_major
        if self.spec.traits.get("b_n_stride_one") == frozenset({False}):
            allowed["B"] = row_major
        if self.spec.traits.get("b_n_stride_one") == frozenset({True}):
            allowed["B"] = (layouts.transposed,)
        kept = {name: layout for name, layout in case.layouts.items() if layout in allowed.get(name, (layout,))}
        # Swizzled scales are always contiguous.
        return attrs.evolve(case, layouts=kept | dict.fromkeys(self.swizzled(case), layouts.framed))


def _class_sizes() -> Iterator[tuple[int, int]]:
    """The least M of each size class, and an odd one in its middle."""
    limits = [int(largest) for largest in M_CLASSES.values() if math.isfinite(largest)]
    for below, largest in itertools.pairwise([0, *limits, limits[-1] + 88]):
        yield below + 1, (below + largest) // 2 | 1


def _options(kernel: _Kernel, base: Case) -> Iterator[Case]:
    yield kernel.vary(base, "alpha", alpha=_ALPHA)
    for dtype in FLOAT_DTYPES:
        yield kernel.vary(base, f"bias={dtype_name(dtype)}", bias=dtype)
        yield kernel.vary(base, f"out_dtype={dtype_name(dtype)}", out_dtype=dtype)
    yield kernel.vary(base, "out", out=True)
    yield kernel.vary(base, "pdl", enable_pdl=True)
    yield attrs.evolve(kernel.vary(base, "NaN row", nan_row=True), match_nonfinite=True)


def _layouts(kernel: _Kernel, base: Case) -> Iterator[Case]:
    def laid_out(name: str, layout: layouts.Layout, *operands: str) -> Case:
        placed = _PADDED | dict.fromkeys(operands, layout)
        return attrs.evolve(kernel.with_every_option(base, name), layouts=placed)

    yield laid_out("padded rows", layouts.padded, *_INPUTS)
    yield laid_out("misaligned", layouts.misaligned, *_INPUTS, "out")
    yield laid_out("odd row stride", layouts.odd_pitch, *_INPUTS, "out")
    yield laid_out("strided", layouts.strided, *_INPUTS)
    yield laid_out("transposed", layouts.transposed, *_INPUTS)
    yield laid_out("stride 0 in A", layouts.broadcast, "A", "B_scales")
    yield laid_out("stride 0 in B", layouts.broadcast, "B", "A_scales", "B_zeros", "bias")


def _far_offsets(kernel: _Kernel, base: Case) -> Iterator[Case]:
    """One operand at a time, since each takes gigabytes of address space."""
    full = kernel.with_every_option(base, "")
    batch = int(kernel.spec.mode == "bmm")
    axes = {"A": batch + 2, "B": batch + 2, "out": batch + 1, "bias": batch + 1}
    for name, operand in zip(("A_scales", "B_scales"), operand_formats(kernel.signature), strict=True):
        if operand.scale and operand.scale.granularity != "tensor" and name not in kernel.swizzled(base):
            # Engines store A's block scales group by group, which puts the large stride on K.
            axes[name] = batch + (2 if (name, operand.scale.granularity) == ("A_scales", "block") else 1)
    if weight_only_name(kernel.signature):
        axes |= dict.fromkeys(("B_scales", "B_zeros") if base.options.get("has_zeros") else ("B_scales",), 2)
    for name, count in axes.items():
        if name not in ("out", "bias") or name in full.options:
            for axis in range(count):
                placed = _PADDED | {name: layouts.far(axis)}
                yield attrs.evolve(full, name=f"past 2^31 in {name} axis {axis}", layouts=placed)


def _past_a_grid_axis(kernel: _Kernel, M: int) -> Iterator[Case]:
    """CUDA allows only 65535 programs on a grid's second and third axes."""
    for name, sizes in {"rows": (70001, 16), "columns": (M, 70001)}.items():
        if case := kernel.nearest(*sizes, 128):
            yield attrs.evolve(case, name=f"more {name} than a grid axis")
    if kernel.spec.mode == "bmm" and (case := kernel.nearest(3, 5, 48)):
        yield Case({**case.shape, "B": 70001}, case.options, name="more matrices than a grid axis")


def _batch_invariance(kernel: _Kernel, N: int, K: int) -> Iterator[Case]:
    """In fp32 where the kernel can give it: rounding to 16 bits hides nearly every change in the order of a sum."""
    counts = [M for M in (1, 64, 300) if kernel.nearest(M, N, K)]
    if len(counts) < 3:
        counts = sorted({*counts, *(M for M in itertools.chain(*_class_sizes()) if kernel.nearest(M, N, K))})
    if len(counts) < 2 or not (case := kernel.nearest(counts[-1], N, K)):
        return
    if kernel.takes(exact := kernel.vary(case, "", out_dtype=torch.float32)):
        case = exact
    rows = {"A": -1 if "A" in swapped_operands(kernel.spec.traits) else -2}
    scale = operand_formats(kernel.signature)[0].scale
    if scale and scale.granularity != "tensor":
        rows["A_scales"] = -2 if scale.granularity == "block" else -1
    # The interpreter's dot is a CPU BLAS call, whose rounding depends on a row's place in the tile. A GPU's does not.
    run = batch_invariant(rows, counts[:-1], move=not is_interpreted(kernel.platform))
    yield attrs.evolve(
        case, name="batch invariance", run=_on_linear_scales(run, kernel) if kernel.swizzled(case) else run
    )


def _on_linear_scales(run: Runner, kernel: _Kernel) -> Runner:
    """Lets a runner cut rows out of the scales of a kernel that takes them swizzled."""
    declared, swapped = kernel.spec.traits, swapped_operands(kernel.spec.traits)

    def outer(impl: Callable[..., Any], inputs: Inputs) -> Any:
        linear = with_linear_scales(inputs | {name: inputs[name].mT for name in swapped}, declared)
        linear |= {name: inputs[name] for name in swapped}
        return run(lambda **call: impl(**with_scales_for(call, declared, (True, True))), linear)

    return outer


def _microscaled(kernel: _Kernel, base: Case) -> Iterator[Case]:
    """Every element code, the ends of the scales' range, and the swizzled layout."""
    exact = next(
        filter(kernel.takes, (kernel.vary(base, "", out_dtype=d) for d in (torch.float32, torch.bfloat16))), None
    )
    quantized_a = operand_formats(kernel.signature)[0].scale is not None
    yield kernel.vary(exact or base, "every code in B", values="codes in B")
    if quantized_a:
        yield kernel.vary(exact or base, "every code in A", values="codes in A")
    if exact:
        yield kernel.vary(exact, "extreme scales", values="extreme")
    if kernel.reads_both_layouts:
        yield kernel.with_every_option(kernel.vary(base, "", swizzled="b"), "swizzled B")
        # More than one tile of scales along each axis, and the last one partly padding.
        if quantized_a and (tall := kernel.nearest(133, 5, base.shape["K"])):
            yield kernel.vary(tall, "swizzled A", swizzled="a")
    if not kernel.platform.is_cpu:
        swizzled = {"swizzled": "both"} if kernel.reads_both_layouts else {}
        # GPT-OSS's K, and one that leaves NVFP4 three blocks.
        for (_, M), (N, K) in itertools.product(_class_sizes(), ((400, 2880), (24, 48))):
            if case := kernel.nearest(M, N, K):
                yield kernel.vary(case, "part of a tile", **swizzled)


def _weight_only(kernel: _Kernel, base: Case, name: str) -> Iterator[Case]:
    """Every code, tiny scales, and each kind of group. On a GPU the last meet every tile."""
    exact = next(filter(kernel.takes, [kernel.vary(base, "", out_dtype=torch.float32)]), base)
    yield kernel.vary(exact, "every code in B", values="codes in B")
    yield kernel.vary(exact, "extreme scales", values="extreme")
    sizes = [(M, 400, 2880) for _, M in _class_sizes()] if not kernel.platform.is_cpu else [(base.shape["M"], 72, 301)]
    for shape, (what, options) in itertools.product(sizes, variants(name)):
        if case := kernel.nearest(*shape):
            yield kernel.vary(case, what, **options)
    for case in filter(None, itertools.starmap(kernel.nearest, sizes)):
        by_group = dict.fromkeys(("B_scales", "B_zeros"), layouts.transposed)
        yield attrs.evolve(case, name="scales as a prepared weight has them", layouts=by_group)


def _few_weight_only(kernel: _Kernel, cases: list[Case]) -> list[Case]:
    """What the interpreter has time for. The kernel for any M meets the groups, in one of its signatures."""
    a, b = operand_formats(kernel.signature)
    is_usual = b.scale is not None and (b.format != "int4" or b.scale.storage_dtype == a.storage_dtype)
    options, names = [case for case in cases if case.name == "every option"], {"extreme scales"}
    if not (is_usual and a.storage_dtype == torch.bfloat16):
        return [case for case in cases if case.name in names] + options[:is_usual]
    if "determinism" in kernel.spec.tags:
        names |= {"every code in B", "NaN row", "strided", "batch invariance", *dict(variants("int4"))}
    else:
        names = {"transposed", "groups of 48", "a scale per channel"}
    return [case for case in cases if case.name in names] + options[1:2] + options[-1:]


def _few(kernel: _Kernel, cases: list[Case]) -> list[Case]:
    """What the interpreter has time for, as each microscaled kernel has three signatures. B is alike in all three."""
    a = operand_formats(kernel.signature)[0]
    names = {"extreme scales", "NaN row"}
    if a.scale:
        names |= {"every code in A", "swizzled A", "strided", "batch invariance"}
    elif a.storage_dtype == torch.bfloat16:
        names |= {"every code in B", "transposed"}
    else:
        names |= {"swizzled B", "odd row stride"}
    options = [case for case in cases if case.name == "every option"]
    chosen = options[-1:] if a.scale else options[1:2] if a.storage_dtype == torch.bfloat16 else options[:1]
    return [case for case in cases if case.name in names] + chosen


def _cases(kernel: _Kernel) -> Iterator[Case]:
    platform = kernel.platform
    # N and K span several scale blocks. They are multiples of 16 so that a kernel's fast path meets each layout.
    N, K = (144, 144) if platform.is_cpu else (272, 400)
    bases = [case for _, M in _class_sizes() if (case := kernel.nearest(M, N, K))]
    if not bases:
        return
    base = bases[0]
    yield from _options(kernel, base)
    yield from _layouts(kernel, base)
    if microscale_block(kernel.signature):
        yield from _microscaled(kernel, base)
    if name := weight_only_name(kernel.signature):
        yield from _weight_only(kernel, base, name)
    if kernel.signature == W8A8 and not is_interpreted(platform) and (case := kernel.nearest(1, 1, 2**21)):
        yield kernel.vary(case, "a sum past 2^31", values="extreme")

    # Tiles and splits change with M and K, and the code that applies the options changes with them.
    long_k = (base.shape["M"], 5, 2099 if platform.is_cpu else 32763)
    for M, n, k in [*((max(M, 2), N - 13, K - 7) for M, _ in _class_sizes()), long_k]:
        if case := kernel.nearest(M, n, k):
            yield attrs.evolve(kernel.with_every_option(case, "every option"), layouts={"out": layouts.padded})
    if "determinism" in kernel.spec.tags:
        yield from _batch_invariance(kernel, *((5, 600) if platform.is_cpu else (N, _SPLIT_K)))

    if not platform.is_cpu:
        yield from _far_offsets(kernel, base)
        yield from _past_a_grid_axis(kernel, base.shape["M"])
        if split := kernel.nearest(base.shape["M"], N, _SPLIT_K):
            yield attrs.evolve(kernel.with_every_option(split, "side stream"), run=on_side_stream)
            yield attrs.evolve(kernel.with_every_option(split, "CUDA graph"), run=in_cuda_graph)
        yield attrs.evolve(bases[-1], name="CUDA graph", run=in_cuda_graph)


def edge_cases(spec: KernelSpec, signature: FormatSignature, platform: PlatformInfo) -> list[Case]:
    kernel = _Kernel(spec, signature, platform)
    cases = [kernel.within_stride_traits(case) for case in _cases(kernel) if kernel.takes(case)]
    if is_interpreted(platform) and weight_only_name(signature):
        return _few_weight_only(kernel, cases)
    return _few(kernel, cases) if is_interpreted(platform) and microscale_block(signature) else cases
