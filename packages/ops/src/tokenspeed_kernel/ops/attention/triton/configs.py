"""Choosing tiles for a form, a number of rows and a GPU.

The choices were timed on an H200. Other chips get the same ones, shrunk to fit their shared memory, and have not been
timed. Nor have CDNA's, which were chosen by the registers and instructions of the compiled code.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch

from tokenspeed_kernel.ops.attention.formats import PLAIN_DTYPES, e5m2_signatures, fp8_signatures, plain_signatures
from tokenspeed_kernel.ops.attention.traits import FEATURES
from tokenspeed_kernel.ops.tensors import next_power_of_2
from tokenspeed_kernel.ops.triton_support.matrix import matrix_options
from tokenspeed_kernel.platform import PlatformInfo

MOST_ROWS = 128
DENSE = 2**30
"""The page size that stands for every length of a dense cache: all of a request's keys lie in its first page."""
_SM_REGISTERS = 65536
_SCRATCH_BYTES = 2048  # of shared memory, for reductions and barriers

_MHA_SIZES = dict.fromkeys(("head_dim", "v_head_dim"), frozenset(range(1, 513)))
_MLA_SIZES = {
    "mla_prefill": dict.fromkeys(("qk_head_dim", "v_head_dim"), frozenset(range(1, 257))),
    "mla_decode_with_kvcache": {"kv_lora_rank": frozenset(range(1, 513)), "qk_rope_head_dim": frozenset(range(129))},
}


def accepted(mode: str, fp8: torch.dtype | None) -> dict[str, Any]:
    """What a kernel declares of the calls that there are tiles for: those in one FP8 type, or those without any.

    Every chip can read e5m2, so it goes with e4m3fn, which every chip has kernels for.
    """
    formats = fp8_signatures(mode, fp8) if fp8 else plain_signatures(mode, PLAIN_DTYPES)
    return {
        "formats": formats + (e5m2_signatures(mode) if fp8 == torch.float8_e4m3fn else []),
        "traits": _MLA_SIZES.get(mode, _MHA_SIZES),
        "features": FEATURES[mode] | ({"out"} if mode in _MLA_SIZES else set()),
    }


class Form(NamedTuple):
    """What a kernel is compiled for, apart from its tiles. Nothing here depends on the batch or the lengths.

    Tiles have power-of-two sides, so a key is read as a `main` piece and an optional `rest`: 192 channels are 128 and
    64, and 96 are 64 and 32. In a `latent` cache the main piece is the value too.
    """

    group: int  # query heads for each KV head
    main: int
    rest: int
    v_size: int
    latent: bool
    page_size: int  # 0 for keys that are not paged, or DENSE
    k_token_stride: int
    v_token_stride: int
    itemsize: int  # of keys and values
    alignment: int
    contiguous: bool  # they can be copied 4 or more bytes at a time
    capped: bool
    late_scale: bool  # the scale is known to be positive, so it can wait until after the row maximum
    head_scales: bool = False  # a scale differs between KV heads or requests
    tree_words: int = 0  # of 32 bits, for a row of the tree mask


class Tiling(NamedTuple):
    """A tile is `rows` pairs of query token and head by `keys` keys. The widths are `Form`'s, padded."""

    rows: int
    keys: int
    main: int
    rest: int
    v_size: int
    warps: int = 4
    stages: int = 3
    per_sm: int = 1  # programs that share an SM
    pairs: bool = False  # FP8 values are read two at a time
    wide: bool = False  # two of Hopper's warp groups share the rows, and each takes half of the channels


def choose(form: Form, rows: int, platform: PlatformInfo) -> Tiling:
    """Tiles for requests that have `rows` pairs of query token and head for each KV head."""
    rows = min(max(next_power_of_2(rows), 16 if platform.is_amd else 8), MOST_ROWS)
    if platform.is_cdna3_plus:
        return _cdna(form, rows, platform.max_shared_memory_per_block)
    return _choose(form, rows, platform.is_hopper, platform.is_amd, platform.max_shared_memory_per_block)


def launch_options(t: Tiling, platform: PlatformInfo) -> dict[str, Any]:
    """The launch is never a programmatic one: started beside an earlier kernel, the programs fill the SMs unevenly."""
    options = matrix_options(t.warps, t.stages, platform)
    if platform.is_cdna3_plus and t.per_sm > 1:  # A CU has four SIMDs. The limit also spares copies through AGPRs.
        return options | {"waves_per_eu": t.per_sm * t.warps // 4}
    registers = _SM_REGISTERS // (t.per_sm * t.warps * 32) // 8 * 8  # for each thread, if `per_sm` programs are to fit
    return options | {"maxnreg": registers} if platform.is_nvidia and registers < 256 else options


def _padded(form: Form, rows: int) -> Tiling:
    main, rest, v_size = (max(next_power_of_2(size), 16) for size in (form.main, form.rest, form.v_size))
    return Tiling(rows, 64, main, rest if form.rest else 0, v_size)


@functools.lru_cache(maxsize=1024)
def _cdna(form: Form, rows: int, lds: int) -> Tiling:
    """Each wave takes 16 rows, or a share of the keys if there are few. Keys and values pass through LDS in 16 bits."""
    t = _padded(form, rows)
    if form.itemsize == 4:
        return _float32(t)
    channels = t.main + t.rest + t.v_size
    if _has_large_heads(form):
        return t._replace(rows=min(rows, 32), keys=32, stages=1)
    if t.v_size > 256:  # In a pipeline, a latent tile would be read as values one element at a time.
        has_room = rows == 16 and 64 * t.main * form.itemsize < lds
        return t._replace(rows=min(rows, 32), keys=64 if has_room else 32, stages=1)
    most_rows = 128 if max(t.main, t.v_size) <= 128 else 64 if channels <= 512 else 32
    t = t._replace(rows=min(rows, most_rows), keys=64 if channels <= 256 else 32)
    if t.rows == 128:
        return t._replace(warps=8, stages=2)
    # Without a pipeline, keys and values take turns in LDS, and more programs hide each other's loads.
    pipelined = 2 * t.keys * (channels + t.rows)
    stages = 2 if 2 * pipelined <= lds else 1
    return t._replace(stages=stages, per_sm=3 if t.rows == 16 and channels <= 256 else 2)


@functools.lru_cache(maxsize=1024)
def _choose(form: Form, rows: int, hopper: bool, amd: bool, shared_memory: int) -> Tiling:
    t = _padded(form, rows)
    can_pair = form.itemsize == 1 and form.contiguous and t.v_size >= 32 and not amd
    if shared_memory == 0:  # the interpreter, where small tiles let small tests cross their edges
        return t._replace(rows=16, keys=32, per_sm=4, pairs=can_pair and rows < 64)

    if form.itemsize == 4:
        return _float32(t)
    if _has_large_heads(form):
        t = _large_heads(form, t, hopper)
    elif t.v_size > 256:
        t = _latent(form, t, hopper)
    elif rows < 64:
        t = _few_rows(form, t)
    else:
        t = _many_rows(form, t)
    t = t._replace(pairs=can_pair and t.rows < 64)
    if amd or not form.contiguous:  # these loads pass through registers, so depth only adds spills
        t = t._replace(stages=2)
    if hopper and t.rows >= 64 and (form.itemsize == 1 or not form.contiguous):
        t = _equal_lines(t)
    return _fit(form, t, amd, shared_memory)


def _float32(t: Tiling) -> Tiling:
    """Full float32 GEMMs. NVIDIA's tensor cores have none, and each thread then holds whole rows of both sides."""
    return t._replace(rows=16, keys=16 if t.main + t.rest > 64 else 32, stages=1)


def _few_rows(form: Form, t: Tiling) -> Tiling:
    """Time goes into reading keys: an SM keeps about 128 KB of them on their way, shared among its programs."""
    key_bytes = (t.main + t.rest + t.v_size) * form.itemsize
    if key_bytes > 512:
        return t._replace(keys=32, per_sm=2)
    if key_bytes > 256 or t.rows > 16:
        return t._replace(per_sm=2)
    return t._replace(per_sm=4 if t.v_size <= 64 and t.rows == 8 else 3)


def _many_rows(form: Form, t: Tiling) -> Tiling:
    """Time goes into the GEMMs. Two programs on an SM hide each other's softmax, if their registers allow it."""
    channels = t.main + t.rest + t.v_size
    if t.rows == 64 or (form.itemsize == 1 and channels <= 256):
        return t._replace(rows=64, per_sm=2)
    if channels <= 128:
        return t._replace(warps=8, per_sm=2)
    if channels <= 256 and form.page_size == 0 and form.late_scale:
        return t._replace(warps=8, stages=2, per_sm=2)
    return t._replace(warps=8)


def _latent(form: Form, t: Tiling, hopper: bool) -> Tiling:
    """The accumulator of 64 rows of 512 channels takes half of an SM's registers."""
    if t.rows >= 64 and hopper:
        return t._replace(rows=64, warps=8, stages=2, wide=True)
    if form.itemsize == 1 and t.rows <= 16:
        return t._replace(stages=2, per_sm=2)
    return t._replace(rows=min(t.rows, 32), warps=8)


def _has_large_heads(form: Form) -> bool:
    return not form.latent and max(form.main + form.rest, form.v_size) > 256


def _large_heads(form: Form, t: Tiling, hopper: bool) -> Tiling:
    """As for a latent cache, but the values take as much shared memory again, so a tile has half as many keys."""
    if t.rows >= 64 and t.v_size > 256 and hopper:
        return t._replace(rows=64, keys=32, warps=8, stages=2, wide=True)
    return t._replace(rows=min(t.rows, 32), keys=64 // form.itemsize, warps=8)


def _equal_lines(t: Tiling) -> Tiling:
    """Pad the tiles so that all have the same layout in shared memory, which depends on a width up to 64.

    Tiles that pass through registers take turns at one address there. Given two layouts at one address, ptxas 12.8
    builds the second one's matrix descriptor from registers that it never set, and the results are wrong.
    """
    line = min(max(t.main, t.v_size), 64)
    return t._replace(main=max(t.main, line), rest=t.rest and max(t.rest, line), v_size=max(t.v_size, line))


def _fit(form: Form, t: Tiling, amd: bool, shared_memory: int) -> Tiling:
    """Give up depth, then keys, then rows, until the tiles fit."""
    room = shared_memory if amd else shared_memory - _SCRATCH_BYTES
    while (needed := _shared_bytes(form, t, amd)) > room:
        if t.stages > 2:
            t = t._replace(stages=t.stages - 1)
        elif t.keys > 32 or (t.keys > 16 and t.rows <= 32):
            t = t._replace(keys=t.keys // 2)
        elif t.rows > 16:
            t = t._replace(rows=t.rows // 2, warps=4, wide=False)
        else:
            break
    return t._replace(per_sm=max(min(t.per_sm, shared_memory // needed), 1))


def _shared_bytes(form: Form, t: Tiling, amd: bool) -> int:
    """The most that Triton uses for the tiles. On chips before Hopper and on AMD's it often needs less."""
    k_channels = t.main + t.rest
    channels = k_channels + (0 if form.latent and not (t.pairs or amd) else t.v_size)
    # The matrix instructions for 64 rows or more read shared memory while the next tile arrives.
    in_place = t.rows >= 64 and not amd
    buffers = t.stages if in_place and form.itemsize == 2 else t.stages - 1
    dequantized = 2 * t.keys * channels if form.itemsize == 1 and not t.pairs else 0
    weights = 2 * t.rows * t.keys if t.rows < 16 * t.warps else 0
    return buffers * t.keys * channels * form.itemsize + dequantized + 2 * t.rows * k_channels + weights
