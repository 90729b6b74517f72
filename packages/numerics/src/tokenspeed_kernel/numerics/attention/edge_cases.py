"""The options and edge cases that every attention kernel meets.

Each geometry, layout and set of options may cost a compilation, and lengths and values do not. So nearly all cases
share one geometry, and only one signature of a kernel gets more than a few.
"""

from collections.abc import Iterator
from typing import Any

import attrs
import torch

from tokenspeed_kernel.numerics import layouts
from tokenspeed_kernel.numerics.attention.case_builder import SCALES, SEVERAL, CaseBuilder, Requests
from tokenspeed_kernel.numerics.attention.problem import (
    DECODES,
    MHA_DECODE,
    MHA_EXTEND,
    MHA_PREFILL,
    MLA_DECODE,
    MLA_PREFILL,
    OPTIONS,
    PAGED,
    dtypes,
)
from tokenspeed_kernel.numerics.attention.runners import (
    after_far_rows,
    after_padding,
    beside_nan,
    each_alone,
    replayed_on_other_requests,
    with_falling_offsets,
    with_leftpad_outside,
    with_lengths_outside,
    with_offsets_outside,
    with_stale_host_offsets,
)
from tokenspeed_kernel.numerics.definition import Case
from tokenspeed_kernel.numerics.runners import on_side_stream
from tokenspeed_kernel.ops.attention.formats import E5M2, FP8_CACHE_DTYPES, ROLES
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import KernelSpec
from tokenspeed_kernel.signature import FormatSignature

_CONTEXT_LIMIT = 131072


def _window_edge(kernel: CaseBuilder, window: int) -> Case:
    """With q = 0 and value i at key i, the last of 200 rows is 135.5 for a window of 127, and 199 for one of 0."""
    requests = [(200, 200), (3, 200)] if kernel.on_gpu else [(10, 40)]
    return kernel.case(f"window edge at {window}", requests, window_left=window, values="flat")


def _empty_requests(kernel: CaseBuilder) -> Requests:
    """Without keys, without queries, without either, and with more queries than keys."""
    if kernel.on_gpu:
        return [(2, 5), (0, 9), (3, 0), (0, 0), (5, 2), (70, 300), (1, 0)]
    return [(3, 0), (0, 0), (33 if kernel.spec.mode == MHA_PREFILL else 1, 33), (5, 2)]


def _many_requests(kernel: CaseBuilder) -> Case:
    """More than a grid's second axis holds. Few heads, and keys for one request in 50, keep the tensors small."""
    requests = [(1, 3) if index % 50 == 0 else (1, 0) for index in range(70001)]
    case = kernel.case("more requests than a grid axis", requests)
    shape = {**case.shape, "batch": len(requests)}
    if kv_heads := shape.get("num_kv_heads"):
        shape |= {"num_q_heads": shape["num_q_heads"] // kv_heads, "num_kv_heads": 1}
    else:
        shape["num_q_heads"] = kernel.nearest("num_q_heads", 1)
    return attrs.evolve(case, shape=shape)


def _every_signature(kernel: CaseBuilder) -> Iterator[Case]:
    """What the dtypes can change: conversions, scales, NaN patterns, sizes in bytes and shared memory."""
    mode = kernel.spec.mode
    q_dtype, kv_dtype = dtypes(mode, kernel.signature)
    yield kernel.with_every_option("every option", kernel.few)
    if kv_dtype in FP8_CACHE_DTYPES:
        numbers = {key: scale for key, scale in SCALES.items() if key in OPTIONS[mode]}
        yield kernel.case("gentle scores", [(5, 5)], values="gentle", wishes=(numbers,))
    elif kernel.on_gpu or q_dtype == torch.float16:  # In bf16 only the LSE can tell 135.5 from 135.
        yield _window_edge(kernel, kernel.window)
    if not kernel.on_gpu:
        return
    yield kernel.case("plain")
    yield kernel.case("empty requests", _empty_requests(kernel), wishes=({"padding_rows": 3},))
    yield kernel.case("extreme scores", values="extreme")
    if kv_dtype == E5M2:  # It has the tiles of any FP8 type.
        yield kernel.case("sizes", geometry=1)
        return
    yield kernel.case("skewed", [(1, 20011), (1500, 1500), *[(2, 70)] * 30], wishes=({"max_seqlen_k": _CONTEXT_LIMIT},))
    if mode in PAGED:
        yield kernel.far(0, ROLES[mode][1])
    for geometry in 1, 2:
        yield kernel.case("sizes", geometry=geometry)
    if mode == MLA_PREFILL and kv_dtype in FP8_CACHE_DTYPES:
        yield kernel.case("narrow values", geometry=5, wishes=({"logit_cap": 8.0},))
    if "determinism" in kernel.spec.tags:
        requests = [(1 + 5 * index, 1 + 97 * index) for index in range(64)]
        requests[20], requests[41] = (3000 if mode == MHA_PREFILL else 300, 3000), (7, 9001)
        yield kernel.case("batch invariance", requests, run=each_alone(1, 20, 63))


def _both_sides(kernel: CaseBuilder) -> Iterator[Case]:
    """Queries that see later keys."""
    mode = kernel.spec.mode
    later: dict[str, Any] = {"is_causal": False} | ({"q_len": SEVERAL} if mode in DECODES else {})
    # An interpreter would be slow on a whole prompt, or on several queries for each of many requests.
    requests = kernel.requests if kernel.on_gpu or mode in (MHA_EXTEND, MLA_PREFILL) else []
    yield kernel.case("not causal", [*requests, (5, 2), (2, 0)] if requests else kernel.few, **later)
    if requests:
        yield kernel.case("not causal, window", [*requests, (5, 2)], window_left=kernel.window, **later)
    # With q = 0 and value i at key i, a row in the middle is its own position.
    edges: dict[str, Any] = (
        {"window_left": 8, "window_right": 8} if kernel.on_gpu else {"window_left": 3, "window_right": 3}
    )
    yield kernel.case("window edges", [(64, 64)] if kernel.on_gpu else [(10, 35)], values="flat", **edges, **later)
    if kernel.on_gpu:
        for window in 1, 130, 2**30:
            yield kernel.case(f"right window of {window}", [*requests, (5, 2), (2, 0)], window_right=window, **later)


def _options(kernel: CaseBuilder) -> Iterator[Case]:
    """One at a time."""
    yield kernel.case("window", window_left=kernel.window)
    yield kernel.case("window of 0", kernel.few, window_left=0)
    yield kernel.case("logit cap", kernel.few, logit_cap=3.0)
    yield kernel.case("extreme capped scores", kernel.few, values="extreme", logit_cap=50.0)
    yield kernel.case("sinks", _empty_requests(kernel), sinks="fp32", wishes=({"padding_rows": 1},))
    for scale in (-0.2, 0.0, 0.37) if kernel.on_gpu else (-0.2, 0.0):
        yield kernel.case(f"softmax_scale={scale}", kernel.few, softmax_scale=scale)
    scales: dict[str, Any] = {key: scale for key, scale in SCALES.items() if key in OPTIONS[kernel.spec.mode]}
    for varied, scale in scales.items():
        # The others are 1 rather than absent, which a compiler would take for another kernel.
        numbers: dict[str, Any] = dict.fromkeys(scales, 1.0) | {varied: scale}
        yield kernel.case(varied, kernel.few, **numbers)
    yield kernel.case("k_scale alone, as a tensor", kernel.few, k_scale=0.3, tensor_scales=True)
    if kernel.spec.mode in DECODES:
        # Most queries of the request with 2 keys see none.
        requests = [*kernel.requests, *_empty_requests(kernel)] if kernel.on_gpu else [(7, 35), (7, 2)]
        yield kernel.case("several queries", requests, q_len=SEVERAL)
    yield from _both_sides(kernel)
    if kernel.on_gpu:
        yield _window_edge(kernel, 0)
        yield kernel.case("window past the start", window_left=2**30)
        yield kernel.case("long window", [(700, 9000), (1, 4097), (1, 1000)], window_left=4095)


def _geometries_and_layouts(kernel: CaseBuilder) -> Iterator[Case]:
    mode, roles = kernel.spec.mode, ROLES[kernel.spec.mode]
    for geometry in range(3 if kernel.on_gpu else 1, len(kernel.geometries)):
        yield kernel.case("sizes", None if kernel.on_gpu else [(3, 50)], geometry=geometry)
    yield kernel.laid_out("heads first", layouts.heads_first)
    yield kernel.laid_out("strided", layouts.strided)
    if not kernel.on_gpu:
        return
    yield kernel.laid_out("misaligned", layouts.misaligned)
    yield kernel.laid_out("odd strides", layouts.odd_pitch)
    yield kernel.case("stride 0 in q", placed={"q": layouts.broadcast})

    # Each operand takes gigabytes of address space. They share a case only where each would cost a compilation.
    yield from (kernel.far(axis, "q") for axis in ((0, 2) if mode == MLA_DECODE else (0, 1)))
    yield from (kernel.far(axis, *roles[1:]) for axis in ((-3,) if mode == MLA_DECODE else (-3, -2)))
    yield kernel.far(-1, *roles)
    if mode in PAGED:
        yield from (kernel.far(0, operand) for operand in (*roles[2:], "page_table"))
    if mode not in DECODES and kernel.spec.solution != "reference":  # That indexes nothing itself.
        window: dict[str, Any] = {"window_left": kernel.window} if mode == MHA_PREFILL else {}
        yield kernel.case("past 2^31 in the output", run=after_far_rows, **window)


def _batches(kernel: CaseBuilder) -> Iterator[Case]:
    """Other lengths, values and ways to call, for what has been compiled already."""
    mode = kernel.spec.mode
    three = [(70, 300), (33, 190), (5, 77)] if kernel.on_gpu else [(2, 5), (3, 6), (1, 3)]
    yield kernel.case("LSE base", [(8, 8)], values="flat")
    yield kernel.case("NaN query", three if kernel.on_gpu else three[:2], run=beside_nan(whole_request=False))
    yield kernel.case("NaN request", three, run=beside_nan(whole_request=True))
    yield kernel.case("hints too small", max_seqlen_k=1, wishes=({"max_seqlen_q": 1},))
    if mode == MHA_PREFILL:
        yield kernel.case("stale host offsets", three, run=with_stale_host_offsets)
    if kernel.on_gpu:
        yield kernel.case("1100 requests", [(index % 3, index % 3 + 67 * (index % 4)) for index in range(1100)])
        yield kernel.case("one long request", [(4100, 4100) if mode == MHA_PREFILL else (3, 32768)])
        yield kernel.case("whole tiles and pages", [(128, 1024), (64, 64), (256, 256)])
        yield kernel.case("side stream", run=on_side_stream)
    else:  # On a GPU every signature has these.
        yield kernel.case("empty requests", _empty_requests(kernel), wishes=({"padding_rows": 3},))
        yield kernel.case("extreme scores", kernel.few, values="extreme")
        if "determinism" in kernel.spec.tags:
            yield kernel.case("batch invariance", [(3, 5), kernel.requests[0]], run=each_alone(1))
    if kernel.on_gpu and kernel.spec.solution != "reference":  # That reads the lengths on the host, one by one.
        yield _many_requests(kernel)
        replay, requests = replayed_on_other_requests, [(150, 1100), (0, 0), (1, 65), (37, 37)]
        limit = {"max_seqlen_k": _CONTEXT_LIMIT} if mode in PAGED else {}
        yield kernel.case("CUDA graph", requests, run=replay, graph_capture=True, wishes=(limit,))
        yield kernel.with_every_option("CUDA graph, every option", requests, run=replay, graph_capture=True)
    # Last, because a kernel that follows such an id takes the process's GPU context with it.
    yield kernel.case("wild page ids", wild_pages=True)
    yield kernel.with_every_option("wild page ids, every option", wild_pages=True)
    yield from _outside(kernel)


def _outside(kernel: CaseBuilder) -> Iterator[Case]:
    """Offsets, lengths and page ids that point outside their tensors."""
    mode = kernel.spec.mode
    if mode not in DECODES:
        yield kernel.case("padding before the first offset", kernel.few, run=after_padding)
        yield kernel.case("offsets outside", kernel.few, run=with_offsets_outside)
        yield kernel.case("falling offsets", run=with_falling_offsets, wishes=({"padding_rows": 2},))
    if mode not in PAGED:
        return
    page = kernel.case("").shape["page_size"]
    # The third request starts in a missing page, and the fifth has no other.
    requests = [(9, 5 * page + 1), (1, 2 * page), (2, 3 * page), (0, 0), (2, page - 1)]
    if kernel.on_gpu:
        requests += [(150, 1100), (3, 20011)]
    for name, options in ("missing pages", {"missing_pages": True}), ("lengths past the table", {"table_width": 2}):
        yield kernel.case(name, requests, **options)
        yield kernel.with_every_option(f"{name}, every option", requests, **options)
    if kernel.on_gpu:  # Other sizes have other tiles, and other pages to a tile.
        for geometry in 1, 2:
            yield kernel.case("missing pages", requests, geometry=geometry, missing_pages=True, table_width=4500)


def _padded_requests(kernel: CaseBuilder) -> Requests:
    """One for each amount of left padding, with more queries than keys after it in the third, and an empty one."""
    if kernel.on_gpu:
        return [(150, 1100), (70, 300), (3, 130), (37, 37), (2, 65), (2, 0)]
    return [(3, 70), (1, 2), (2, 3), (1, 2), (1, 1)]


def _head_sizes(kernel: CaseBuilder) -> Iterator[Case]:
    """Those of MHA that have tiles of their own."""
    mode, is_main = kernel.spec.mode, kernel.signature == main_signature(kernel.spec)
    is_fp8 = dtypes(mode, kernel.signature)[1] in FP8_CACHE_DTYPES
    wide = {"num_q_heads": 8, "num_kv_heads": 1, "head_dim": 512}
    if not kernel.on_gpu:
        yield kernel.case("head size 512", [(2, 5)], sizes=wide)
        return
    yield kernel.case("narrower values", sizes={"head_dim": 192, "v_head_dim": 128})
    pages = {"page_size": 16} if mode in PAGED else {}
    yield kernel.case("head size 512", sizes=wide | pages if is_fp8 else wide)
    if is_main and not is_fp8:
        # Four warps take 32 rows, and from 64 on Hopper's warp groups share them.
        several = {"q_len": 9} if mode in DECODES else {}
        yield kernel.case("head size 512, small pages", sizes=wide | pages, wishes=(several, {"window_left": 300}))
        yield kernel.case("wider values", sizes={"head_dim": 96, "v_head_dim": 320}, wishes=(several,))


def _wide_indices(kernel: CaseBuilder) -> Iterator[Case]:
    if kernel.spec.mode not in DECODES:
        yield kernel.case("int64 offsets outside", kernel.few, run=with_offsets_outside, index_dtype="int64")
    if kernel.spec.mode not in PAGED:
        return
    page = kernel.case("").shape["page_size"]
    full = [(1, 2 * page), (1, 0)]
    yield kernel.case("int64 lengths outside", full, run=with_lengths_outside, index_dtype="int64", wild_pages=True)
    requests = [(2, 5 * page + 1), *(kernel.requests if kernel.on_gpu else [])]
    yield kernel.case("int64 missing pages", requests, index_dtype="int64", missing_pages=True)
    if kernel.on_gpu:  # Several pages to a tile.
        options: dict[str, Any] = {"geometry": 4, "index_dtype": "mixed", "wishes": ({"cache_leftpad": True},)}
        yield kernel.case("missing small pages", _padded_requests(kernel), missing_pages=True, **options)
        yield kernel.case("wild small pages", _padded_requests(kernel), wild_pages=True, **options)


def _dense_caches(kernel: CaseBuilder) -> Iterator[Case]:
    requests, dense = _padded_requests(kernel), {"page_size": 0}
    scales = {name: scale for name, scale in SCALES.items() if name in OPTIONS[kernel.spec.mode]}
    wishes = {"cache_leftpad": True}, scales | {"head_scales": "request"}, {"index_dtype": "mixed"}
    case = kernel.case("dense cache", requests, sizes=dense, dense_cache=True, wishes=wishes)
    yield attrs.evolve(case, run=with_leftpad_outside) if "cache_leftpad" in case.params else case
    if not kernel.on_gpu:
        return
    yield kernel.case("one page each, some missing", requests, sizes=dense, missing_pages=True)
    if kernel.spec.solution != "reference":
        options = {**case.options, "graph_capture": True}
        yield attrs.evolve(case, options=options, name="CUDA graph, dense cache", run=replayed_on_other_requests)


def _trees(kernel: CaseBuilder) -> Iterator[Case]:
    """A window of 2 ends within the tree. The larger tree has more nodes than a word has bits."""
    requests = [*_padded_requests(kernel), (1, 3)] if kernel.on_gpu else [(1, 35)]
    yield kernel.case("tree", requests, q_len=SEVERAL, tree_mask=True)
    yield kernel.case("tree, short window", requests, q_len=SEVERAL, tree_mask=True, window_left=2)
    if not kernel.on_gpu:
        return
    for window in 9, kernel.window:
        wishes = {"window_left": window}, {"cache_leftpad": True}, {"sinks": "fp32"}
        case = kernel.case(f"large tree, window of {window}", requests, q_len=45, tree_mask=True, wishes=wishes)
        yield case
    if kernel.spec.solution != "reference":
        options = {**case.options, "graph_capture": True}
        yield attrs.evolve(case, options=options, name="CUDA graph, tree", run=replayed_on_other_requests)


def _features(kernel: CaseBuilder) -> Iterator[Case]:
    """Several at a time, since most of them cost a compilation."""
    mode, stored = kernel.spec.mode, dtypes(kernel.spec.mode, kernel.signature)[1]
    is_main = kernel.signature == main_signature(kernel.spec)
    if kernel.on_gpu or (is_main and stored not in FP8_CACHE_DTYPES):
        requests = _padded_requests(kernel) if kernel.on_gpu else [(2, 0), (3, 40)]
        yield from filter(kernel.uses_a_feature, [kernel.with_every_feature("every feature", requests)])
        if mode not in (MLA_PREFILL, MLA_DECODE) and stored != E5M2:
            yield from _head_sizes(kernel)
    if not is_main or stored in FP8_CACHE_DTYPES:
        return
    if mode == MHA_DECODE:
        yield from _trees(kernel)
    if mode in PAGED:
        yield from _dense_caches(kernel)
    yield from _wide_indices(kernel)


def _cases(kernel: CaseBuilder) -> Iterator[Case]:
    yield from _every_signature(kernel)
    yield from _features(kernel)
    if kernel.signature != main_signature(kernel.spec):
        return
    fp8 = dtypes(kernel.spec.mode, kernel.signature)[1] in FP8_CACHE_DTYPES
    if not fp8:
        yield from _options(kernel)
        yield from _geometries_and_layouts(kernel)
    if kernel.on_gpu or not fp8:
        yield from _batches(kernel)


def main_signature(spec: KernelSpec) -> FormatSignature:
    """The one that gets the most cases: all bf16 if the kernel has it, and FP8 only if it has nothing else."""

    def rank(signature: FormatSignature) -> tuple[bool, bool, str]:
        stored = dtypes(spec.mode, signature)[1]
        return stored in FP8_CACHE_DTYPES, stored != torch.bfloat16, str(signature)

    return min(spec.format_signatures, key=rank)


def edge_cases(spec: KernelSpec, signature: FormatSignature, platform: PlatformInfo) -> list[Case]:
    kernel = CaseBuilder(spec, signature, not platform.is_cpu)
    return list(filter(kernel.takes, _cases(kernel)))
