"""Rows at other shapes, written as the scoreboard names its own. They have the same peers."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path

import attrs

from scoreboard.row import Row
from scoreboard.suites.attention import (
    CONTEXT_LIMIT,
    LLAMA,
    Chunks,
    Heads,
    decode_row,
    extend_row,
    mla_row,
    prefill_row,
)
from scoreboard.suites.gemm import mm_row
from scoreboard.suites.moe import QWEN3, Experts, moe_row
from scoreboard.suites.pointwise import gate_row, norm_row
from scoreboard.suites.sampling import TOP_K, argmax_row, sample_row

_SIZE = "[1-9][0-9]{0,6}"
_N = f"({_SIZE})"
_MM_FORMATS, _MOE_FORMATS = "bf16|fp8-channel|fp8-block|int8|int4|mxfp4|nvfp4", "bf16|fp8-block|mxfp4|int4"
_HEADS, _CHUNKS = f"(?: q{_N} kv{_N} d{_N})?", f"{_SIZE}x{_SIZE} on (?:0|{_SIZE})"
_REQUESTS = rf"({_SIZE}x{_SIZE}(?:\+{_SIZE}x{_SIZE})*){_HEADS}"


def _require(holds: bool, rule: str) -> None:
    if not holds:
        raise ValueError(rule)


def _mm(form: str, *sizes: str) -> Row:
    (M, N, K), multiple = map(int, sizes), {"bf16": 1, "fp8-channel": 16, "int8": 16}.get(form, 128)
    _require(N % multiple == K % multiple == 0, f"the peers need N and K to be multiples of {multiple}")
    return mm_row(form, M, N, K)


def _context(length: int) -> int:
    _require(length <= CONTEXT_LIMIT, f"a request may have at most {CONTEXT_LIMIT} tokens")
    return length


def _heads(*sizes: str) -> Heads:
    heads = Heads(*map(int, sizes)) if sizes else LLAMA
    _require(heads.num_q_heads % heads.num_kv_heads == 0, "the query heads must be a multiple of the KV heads")
    return heads


def _mha(row: Callable[[str, list[int], Heads], Row], requests: str, *sizes: str) -> Row:
    groups = [group.split("x") for group in requests.split("+")]
    lengths = [_context(int(length)) for count, length in groups for _ in range(int(count))]
    return row(requests, lengths, _heads(*sizes))


def _extend(page_size: str, requests: str, *sizes: str) -> Row:
    chunks = [Chunks(*map(int, re.split("x| on ", group))) for group in requests.split("+")]
    _context(max(each.cached + each.new for each in chunks))
    _require(CONTEXT_LIMIT % int(page_size) == 0, f"the page size must divide {CONTEXT_LIMIT}")
    return extend_row(requests, chunks, _heads(*sizes), int(page_size))


def _moe(form: str, tokens: str, *sizes: str) -> Row:
    layer = Experts(*map(int, sizes)) if sizes else QWEN3
    _require(layer.top_k <= layer.num_experts, "top-k cannot exceed the number of experts")
    is_aligned = layer.hidden_size % 128 == layer.intermediate_size % 128 == 0
    _require(is_aligned, "the peers need both sizes to be multiples of 128")
    return moe_row(form, int(tokens), layer)


def _sample(batch: str, vocabulary: str) -> Row:
    _require(int(vocabulary) >= TOP_K, f"the vocabulary must hold the top {TOP_K}")
    return sample_row(int(batch), int(vocabulary), TOP_K)


# By first word: the rest as a user reads it, as a pattern, and the row for the pattern's groups.
_KINDS: dict[str, tuple[str, str, Callable[..., Row]]] = {
    "mm": (f"{_MM_FORMATS} MxNxK", f"({_MM_FORMATS}) {_N}x{_N}x{_N}", _mm),
    "decode": ("BATCHxCONTEXT[+...] [qHEADS kvHEADS dSIZE]", _REQUESTS, lambda *found: _mha(decode_row, *found)),
    "prefill": ("BATCHxTOKENS[+...] [qHEADS kvHEADS dSIZE]", _REQUESTS, lambda *found: _mha(prefill_row, *found)),
    "extend": (
        "pageSIZE BATCHxTOKENS on CACHED[+...] [qHEADS kvHEADS dSIZE]",
        rf"page{_N} ({_CHUNKS}(?:\+{_CHUNKS})*){_HEADS}",
        _extend,
    ),
    "mla": ("hHEADS BATCHxCONTEXT", f"h{_N} {_N}x{_N}", lambda h, b, n: mla_row(int(h), int(b), _context(int(n)))),
    "moe": (
        f"{_MOE_FORMATS} TOKENS [eEXPERTS topK HIDDENxINTERMEDIATE]",
        f"({_MOE_FORMATS}) {_N}(?: e{_N} top{_N} {_N}x{_N})?",
        _moe,
    ),
    "add-rmsnorm": ("TOKENSxWIDTH", f"{_N}x{_N}", lambda *sizes: norm_row(*map(int, sizes))),
    "silu-mul": ("TOKENSxWIDTH", f"{_N}x{_N}", lambda *sizes: gate_row(*map(int, sizes))),
    "top-k-top-p": ("BATCHxVOCABULARY", f"{_N}x{_N}", _sample),
    "top-p": ("BATCHxVOCABULARY", f"{_N}x{_N}", lambda batch, size: sample_row(int(batch), int(size), None)),
    "argmax": ("BATCHxVOCABULARY", f"{_N}x{_N}", lambda *sizes: argmax_row(*map(int, sizes))),
}


def parse_row(text: str) -> Row:
    """Raises ValueError, with the form that was expected."""
    name = " ".join(text.split())
    kind, _, rest = name.partition(" ")
    try:
        _require(kind in _KINDS, f"it must start with one of {', '.join(_KINDS)}")
        form, pattern, build = _KINDS[kind]
        if (found := re.fullmatch(pattern, rest)) is None:
            raise ValueError(f"expected `{kind} {form}`, with sizes from 1 to 9999999")
        row = build(*filter(None, found.groups()))
    except ValueError as error:
        raise ValueError(f"bad shape {name!r}: {error}") from None
    return attrs.evolve(row, name=name)


def read_rows(path: Path) -> list[Row]:
    """One shape a line. A `#` starts a comment."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise ValueError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    rows = []
    for number, line in enumerate(lines, 1):
        if text := line.partition("#")[0].strip():
            try:
                rows.append(parse_row(text))
            except ValueError as error:
                raise ValueError(f"{path}, line {number}: {error}") from None
    _require(bool(rows), f"{path} holds no shapes")
    return rows
