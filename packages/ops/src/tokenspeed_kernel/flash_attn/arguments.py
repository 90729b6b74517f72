"""Checks of flash-attn's arguments, and its options in the terms of the attention ops."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch

from tokenspeed_kernel.ops.attention.softmax import INDEX, cap
from tokenspeed_kernel.ops.core.scalars import count, describe, flag, is_number

PADDED, RAGGED = "batch, seqlen, heads, head_dim", "tokens, heads, head_dim"
CACHE = "batch or pages, seqlen or page size, heads, head_dim"

# These choose among ways to compute one result. `deterministic` concerns only the backward pass.
_HINTS = ("deterministic", "num_splits", "pack_gqa", "scheduler_metadata", "sm_margin")
# By name: the number that switches it off, as None does, and advice.
_UNSUPPORTED: dict[str, tuple[int | None, str]] = {
    "dropout_p": (0, "; pass 0.0, as these calls are for inference"),
    "return_attn_probs": (0, "; for the log-sum-exp, pass return_softmax_lse=True"),
    "seqused_q": (None, "; leave the unused queries out of cu_seqlens_q"),
    **dict.fromkeys(("qv", "q_v"), (None, "; for latent attention, call mla_decode_with_kvcache")),
    **dict.fromkeys(("attention_chunk", "cp_rank"), (0, "")),
    "cp_world_size": (1, ""),
    **dict.fromkeys(("alibi_slopes", "aux_tensors", "cp_tot_seqused_k", "dynamic_causal", "mask_mod"), (None, "")),
    "output_scale": (None, ""),
}


class Options(NamedTuple):
    """Keywords of the attention ops."""

    softmax_scale: float | None
    is_causal: bool
    window_left: int
    window_right: int
    logit_cap: float
    sinks: torch.Tensor | None
    return_lse: bool
    q_scale: torch.Tensor | None
    k_scale: torch.Tensor | None
    v_scale: torch.Tensor | None


def options(
    op: str,
    tensors: Sequence[torch.Tensor],
    descales: Sequence[torch.Tensor | None],
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int] | None,
    softcap: float,
    s_aux: torch.Tensor | None,
    return_softmax_lse: bool,
) -> Options:
    """`tensors` are q, the keys and the values. As in flash-attn, a descale belongs only to one that is FP8."""
    left, right = _window(op, window_size)
    is_causal = flag(op, "causal", causal) or right == 0
    q_scale, k_scale, v_scale = (scale if x.itemsize == 1 else None for x, scale in zip(tensors, descales, strict=True))
    mask = is_causal, left, -1 if is_causal else right
    return_lse = flag(op, "return_softmax_lse", return_softmax_lse)
    return Options(softmax_scale, *mask, cap(op, "softcap", softcap), s_aux, return_lse, q_scale, k_scale, v_scale)


def _window(op: str, size: Any) -> tuple[int, int]:
    if size is None:
        return -1, -1
    is_pair = isinstance(size, list | tuple) and len(size) == 2
    if not is_pair or not all(type(side) is int or is_number(side, Integral) for side in size):
        raise ValueError(f"{op}: window_size must be two integers, with -1 for an open side, got {describe(size)}")
    return max(int(size[0]), -1), max(int(size[1]), -1)


def refuse_unsupported(op: str, others: dict[str, Any], **named: Any) -> None:
    for name, value in {**named, **others}.items():
        if name in _HINTS:
            continue
        if name not in _UNSUPPORTED:
            raise TypeError(f"{op}() got an unexpected keyword argument {name!r}")
        off, advice = _UNSUPPORTED[name]
        if value is not None and not (isinstance(value, int | float | Real) and value == off):
            raise NotImplementedError(f"{op}: {name} is not supported, got {describe(value)}{advice}")


def refuse_gradients(op: str, **tensors: Any) -> None:
    for name, x in tensors.items() if torch.is_grad_enabled() else ():
        if isinstance(x, torch.Tensor) and x.requires_grad:
            raise NotImplementedError(
                f"{op}: {name} requires a gradient, but there is no backward pass; "
                "call it under torch.no_grad() or torch.inference_mode()"
            )


def check_axes(op: str, axes: str, **tensors: Any) -> None:
    """The tensors have these comma-separated axes, and agree on all but the last."""
    first = next(iter(tensors))
    for name, x in tensors.items():
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"{op}: {name} must be a torch.Tensor, not {type(x).__name__}")
        if x.ndim != axes.count(",") + 1:
            raise ValueError(f"{op}: {name} must be [{axes}], got shape {list(x.shape)}")
        if name != first and x.shape[:-1] != tensors[first].shape[:-1]:
            raise ValueError(
                f"{op}: {first} and {name} must agree on all axes but the last, "
                f"got shapes {list(tensors[first].shape)} and {list(x.shape)}"
            )


def check_indices(op: str, q: torch.Tensor, rows: int | None, rank: int = 1, /, **tensors: Any) -> None:
    """Each is None, or holds integers on the device of q. `rows` is the size of the first axis, if that is known."""
    for name, x in tensors.items():
        if x is None:
            continue
        if not isinstance(x, torch.Tensor) or x.dtype not in INDEX or x.ndim != rank:
            raise ValueError(f"{op}: {name} must be a {rank}-D int32 or int64 tensor, got {describe(x)}")
        if rows is not None and x.shape[0] != rows:
            raise ValueError(f"{op}: the first axis of {name} must have size {rows}, got shape {list(x.shape)}")
        if x.device != q.device:
            raise ValueError(f"{op}: {name} is on {x.device} but q is on {q.device}; move them to one device")


def count_requests(op: str, q: torch.Tensor, cu_seqlens_q: Any) -> int:
    check_indices(op, q, None, cu_seqlens_q=cu_seqlens_q)
    if cu_seqlens_q is None or cu_seqlens_q.shape[0] == 0:
        raise ValueError(f"{op}: cu_seqlens_q must hold batch + 1 offsets, got {describe(cu_seqlens_q)}")
    batch: int = cu_seqlens_q.shape[0] - 1
    return batch


def page_table_of(op: str, q: torch.Tensor, rows: int | None, block_table: Any, page_table: Any) -> torch.Tensor | None:
    if block_table is not None and page_table is not None:
        raise TypeError(f"{op}: block_table and page_table are two names of one argument; pass only one")
    check_indices(op, q, rows, 2, block_table=block_table, page_table=page_table)
    table: torch.Tensor | None = page_table if block_table is None else block_table
    return table


def bound(op: str, name: str, longest: Any, limit: int) -> int:
    """A `max_seqlen`. Reading one that is a tensor would wait for the GPU, so `limit` stands in for it."""
    return limit if isinstance(longest, torch.Tensor) else count(op, name, longest)
