"""`apply_rope_mla`."""

from __future__ import annotations

from typing import Any

import attrs
import torch
from torch.compiler import is_compiling

from tokenspeed_kernel.ops.core.aliasing import check_apart
from tokenspeed_kernel.ops.core.dispatch import Dispatcher, PlanCache
from tokenspeed_kernel.ops.core.mutation import copy_each, without_grad
from tokenspeed_kernel.ops.core.plain import are_plain, call_plain
from tokenspeed_kernel.ops.core.scalars import flag
from tokenspeed_kernel.ops.embedding import formats
from tokenspeed_kernel.ops.embedding.checks import check_rotation
from tokenspeed_kernel.ops.kvcache.operands import (
    flat,
    index_kind,
    joined_scale,
    kernel_scale,
    split_scale,
    token_kind,
    whole_kind,
)
from tokenspeed_kernel.ops.quantization.calling import invoke
from tokenspeed_kernel.ops.quantization.formats import FP8_MAX
from tokenspeed_kernel.ops.tensors import check_tensors, check_writable

_OP = "apply_rope_mla"
_PARTS = ("q_rope", "k_rope", "q_nope", "k_nope")
_OUTPUTS = tuple(f"{name}_out" for name in _PARTS)

Parts = tuple[torch.Tensor, ...]
"""In the order of `_PARTS`."""


@attrs.frozen
class _Plan:
    dispatcher: Dispatcher
    widths: tuple[int, int]
    """Of the nope and the rope part."""


_plans: PlanCache[_Plan] = PlanCache()


def apply_rope_mla(
    positions: torch.Tensor,
    q_rope: torch.Tensor,
    k_rope: torch.Tensor,
    q_nope: torch.Tensor,
    k_nope: torch.Tensor,
    cos_sin_cache: torch.Tensor,
    is_neox: bool = True,
    quantize_dtype: torch.dtype = torch.float8_e4m3fn,
    quant_scale_q: torch.Tensor | float = 1.0,
    quant_scale_kv: torch.Tensor | float = 1.0,
    q_rope_out: torch.Tensor | None = None,
    k_rope_out: torch.Tensor | None = None,
    q_nope_out: torch.Tensor | None = None,
    k_nope_out: torch.Tensor | None = None,
    enable_pdl: bool = False,
    solution: str | None = None,
    override: str | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Rotate the rope parts, and return a new FP8 (query, key), each with its nope part first.

    The parts are [T, heads, channels], and the key's two may be [T, channels]. The scales multiply the values, which
    then saturate. Each `*_out` that is given also receives its part.
    """
    if not are_plain(
        positions,
        q_rope,
        k_rope,
        q_nope,
        k_nope,
        cos_sin_cache,
        quant_scale_q,
        quant_scale_kv,
        q_rope_out,
        k_rope_out,
        q_nope_out,
        k_nope_out,
    ):
        return call_plain(apply_rope_mla, locals(), _OUTPUTS)
    parts, options = (q_rope, k_rope, q_nope, k_nope), (is_neox, quantize_dtype, enable_pdl, solution, override)
    if is_compiling():
        flag(_OP, "is_neox", is_neox)
        scales = *split_scale(quant_scale_q), *split_scale(quant_scale_kv)
        query, key = _traced(positions, [part.detach() for part in parts], cos_sin_cache.detach(), *scales, *options)
    else:
        query, key = _run(positions, parts, cos_sin_cache, quant_scale_q, quant_scale_kv, *options)
    if not (q_rope_out is None and k_rope_out is None and q_nope_out is None and k_nope_out is None):
        _fill((q_rope_out, k_rope_out, q_nope_out, k_nope_out), query, key, q_nope.shape[-1])
    return query, key


def _fill(outputs: tuple[torch.Tensor | None, ...], query: torch.Tensor, key: torch.Tensor, nope: int) -> None:
    parts = zip(_OUTPUTS, outputs, (query, key, query, key), (True, True, False, False), strict=True)
    given = [(name, out, x[..., nope:] if rope else x[..., :nope]) for name, out, x, rope in parts if out is not None]
    for name, out, result in given:
        check_tensors(_OP, {"q_rope": result, name: out}, {})
        if out.shape != result.shape or out.dtype != result.dtype:
            raise ValueError(
                f"{_OP}: {name} must be {result.dtype} of shape {list(result.shape)}, "
                f"got {out.dtype} of shape {list(out.shape)}"
            )
        check_writable(_OP, name, out)
    named = {name: out for name, out, _ in given}
    check_apart(_OP, named)
    if is_compiling():
        copy_each(_OP, named, [result for _, _, result in given])
    else:
        for _, out, result in given:
            without_grad(out).copy_(result)


def _run(
    positions: torch.Tensor,
    parts: Parts,
    table: torch.Tensor,
    q_scale: torch.Tensor | float | None,
    kv_scale: torch.Tensor | float | None,
    is_neox: bool,
    dtype: torch.dtype,
    enable_pdl: bool,
    solution: str | None,
    override: str | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    tensor_scales = isinstance(q_scale, torch.Tensor), isinstance(kv_scale, torch.Tensor)
    options = is_neox, dtype, tensor_scales, solution, override
    try:
        tokens = parts[0].shape[0]
        key = (index_kind(positions, tokens), whole_kind(table), options, *[token_kind(x, tokens) for x in parts])
        plan = _plans.get(key)
    except (AttributeError, IndexError, TypeError):
        _plan(positions, parts, table, *options)  # names the argument at fault
        raise
    if plan is None:
        plan = _plans.keep(key, _plan(positions, parts, table, *options))
    call: dict[str, Any] = {
        "q_scale": kernel_scale(_OP, "quant_scale_q", q_scale, table) if q_scale is not None else 1.0,
        "kv_scale": kernel_scale(_OP, "quant_scale_kv", kv_scale, table) if kv_scale is not None else 1.0,
    }
    results = _allocate(parts, dtype)
    if tokens:
        call["positions"], call["cos_sin_cache"], call["is_neox"] = flat(positions), without_grad(table), bool(is_neox)
        for name, part in zip(_PARTS, parts, strict=True):
            call[name] = _with_heads(without_grad(part))
        call["q_nope_out"], call["q_rope_out"] = results[0].split_with_sizes(plan.widths, -1)
        call["k_nope_out"], call["k_rope_out"] = _with_heads(results[1]).split_with_sizes(plan.widths, -1)
        plan.dispatcher.run(invoke, ((), call, enable_pdl, False))
    return results


def _with_heads(part: torch.Tensor) -> torch.Tensor:
    return part if part.ndim == 3 else part.unsqueeze(1)


def _allocate(parts: Parts, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    q_rope, k_rope, q_nope, _ = parts
    *q_rows, rope = q_rope.shape
    *k_rows, _width = k_rope.shape
    width = q_nope.shape[-1] + rope
    return q_rope.new_empty(*q_rows, width, dtype=dtype), k_rope.new_empty(*k_rows, width, dtype=dtype)


def _plan(
    positions: torch.Tensor,
    parts: Parts,
    table: torch.Tensor,
    is_neox: bool,
    dtype: torch.dtype,
    tensor_scales: tuple[bool, bool],
    solution: str | None,
    override: str | None,
) -> _Plan:
    named = dict(zip(_PARTS, parts, strict=True))
    check_tensors(_OP, {**named, "positions": positions, "cos_sin_cache": table}, {})
    rotary_dim = check_rotation(_OP, positions, is_neox, named, table)
    if dtype not in FP8_MAX:
        raise ValueError(f"{_OP}: quantize_dtype must be torch.float8_e4m3fn or torch.float8_e4m3fnuz, got {dtype}")
    q_rope, k_rope, q_nope, _ = parts
    if q_rope.ndim != 3:
        raise ValueError(f"{_OP}: q_rope must be [tokens, heads, channels], got shape {list(q_rope.shape)}")
    nope_dim = q_nope.shape[-1]
    for name, part in named.items():
        model = f"{name[0]}_rope"
        width, source = (rotary_dim, "cos_sin_cache") if name == model else (nope_dim, "q_nope")
        if part.shape != (wanted := (*named[model].shape[:-1], width)):
            raise ValueError(
                f"{_OP}: {name} must have shape {list(wanted)}, with the heads of {model} and the channels of "
                f"{source}, got {list(part.shape)}"
            )
    sizes = {"num_q_heads": q_rope.shape[1], "num_kv_heads": _with_heads(k_rope).shape[1]}
    sizes |= {"rotary_dim": rotary_dim, "nope_dim": nope_dim}
    dispatcher = Dispatcher(
        "embedding",
        "rope_mla",
        formats.mla_signature(q_rope.dtype),
        device=q_rope.device,
        dtype=q_rope.dtype,
        shape=lambda call: {"tokens": len(call[1]["q_rope"]), **sizes},
        size=lambda call: call[1]["q_rope"].shape[0],
        traits=formats.mla_traits(rotary_dim, nope_dim, table.dtype, bool(is_neox), dtype, *tensor_scales),
        solution=solution,
        override=override,
    )
    return _Plan(dispatcher, (nope_dim, rotary_dim))


@torch.library.custom_op("tskernel::apply_rope_mla", mutates_args=())
def _traced(
    positions: torch.Tensor,
    parts: list[torch.Tensor],
    table: torch.Tensor,
    q_scale: torch.Tensor | None,
    q_number: float | None,
    kv_scale: torch.Tensor | None,
    kv_number: float | None,
    is_neox: bool,
    dtype: torch.dtype,
    enable_pdl: bool,
    solution: str | None,
    override: str | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    scales = joined_scale(q_scale, q_number), joined_scale(kv_scale, kv_number)
    return _run(positions, tuple(parts), table, *scales, is_neox, dtype, enable_pdl, solution, override)


@_traced.register_fake
def _(positions: torch.Tensor, parts: list[torch.Tensor], *rest: Any) -> tuple[torch.Tensor, torch.Tensor]:
    dtype = next(argument for argument in rest if isinstance(argument, torch.dtype))
    return _allocate(tuple(parts), dtype)
