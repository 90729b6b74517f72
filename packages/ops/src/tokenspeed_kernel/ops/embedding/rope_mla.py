"""`apply_rope_mla`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tokenspeed_kernel.ops.core.arguments import (
    FLAG,
    FLOATS,
    PDL,
    Call,
    Input,
    Layout,
    Output,
    Problem,
    Result,
    Scalar,
    Sizes,
    Static,
)
from tokenspeed_kernel.ops.core.op import Op
from tokenspeed_kernel.ops.embedding.formats import mla_signature
from tokenspeed_kernel.ops.embedding.rope import rotary_channels
from tokenspeed_kernel.ops.kvcache.formats import Scale
from tokenspeed_kernel.ops.kvcache.store import INDICES, count_tokens, positive_scale, scale_views
from tokenspeed_kernel.ops.quantization.formats import FP8_MAX
from tokenspeed_kernel.selection import SelectedKernel

_OP = "apply_rope_mla"
_PARTS = ("q_rope", "k_rope", "q_nope", "k_nope")


def _fp8(op: str, name: str, dtype: Any) -> Any:
    if dtype not in FP8_MAX:
        raise ValueError(f"{op}: {name} must be torch.float8_e4m3fn or torch.float8_e4m3fnuz, got {dtype}")
    return dtype


def _joined(rope: str) -> Result:
    return Result(layout=lambda a, size: Layout((*getattr(a, rope).shape[:-1], size.width), a.quantize_dtype))


def _copy_of(part: str) -> Output:
    return Output(layout=lambda a, size: Layout(getattr(a, part).shape, a.quantize_dtype), given=f"{part}_out")


ROPE_MLA: Op[tuple[torch.Tensor, ...]] = Op(
    "embedding.rope_mla",
    name=_OP,
    q_rope=Input(dtypes=FLOATS),
    k_rope=Input(dtypes="q_rope"),
    q_nope=Input(dtypes="q_rope"),
    k_nope=Input(dtypes="q_rope"),
    positions=Input(dtypes=INDICES),
    cos_sin_cache=Input(dtypes=FLOATS),
    is_neox=FLAG,
    quantize_dtype=Static(torch.dtype, _fp8, keyword=None),
    quant_scale_q=Scalar(float, positive_scale),
    quant_scale_kv=Scalar(float, positive_scale),
    query=_joined("q_rope"),
    key=_joined("k_rope"),
    q_rope_out=_copy_of("q_rope"),
    k_rope_out=_copy_of("k_rope"),
    q_nope_out=_copy_of("q_nope"),
    k_nope_out=_copy_of("k_nope"),
    enable_pdl=PDL,
    varying=("tokens",),
)


@ROPE_MLA.check
def _(a: Call, size: Sizes) -> None:
    size.tokens = count_tokens(_OP, a, _PARTS, "positions")
    a.rotary_dim, a.nope_dim = rotary_channels(_OP, a.cos_sin_cache), a.q_nope.shape[-1]
    size.width = a.nope_dim + a.rotary_dim
    if a.q_rope.ndim != 3:
        raise ValueError(f"{_OP}: q_rope must be [tokens, heads, channels], got shape {list(a.q_rope.shape)}")
    for name in _PARTS:
        shape, model = getattr(a, name).shape, f"{name[0]}_rope"
        width, source = (a.rotary_dim, "cos_sin_cache") if name == model else (a.nope_dim, "q_nope")
        if shape != (wanted := (*getattr(a, model).shape[:-1], width)):
            raise ValueError(
                f"{_OP}: {name} must have shape {list(wanted)}, with the heads of {model} and the channels of "
                f"{source}, got {list(shape)}"
            )
    a.views = scale_views(_OP, a, "quant_scale_q", "quant_scale_kv")


@ROPE_MLA.describe
def _(a: Call, size: Sizes) -> Problem:
    heads = {"q": a.q_rope.shape[1], "k": a.k_rope.shape[1] if a.k_rope.ndim == 3 else 1}
    views = {"positions": (size.tokens,), "cos_sin_cache": a.cos_sin_cache.shape}
    views["key"] = size.tokens, heads["k"], size.width
    for name in _PARTS:
        views[name] = views[f"{name}_out"] = size.tokens, heads[name[0]], getattr(a, name).shape[-1]
    channels = {"rotary_dim": a.rotary_dim, "nope_dim": a.nope_dim}
    return Problem(
        mla_signature(a.q_rope.dtype),
        shape={"tokens": size.tokens, "num_q_heads": heads["q"], "num_kv_heads": heads["k"], **channels},
        options={
            **channels,
            "table_dtype": a.cos_sin_cache.dtype,
            "is_neox": a.is_neox,
            "quantize_dtype": a.quantize_dtype,
            "has_scale_q_tensor": isinstance(a.quant_scale_q, torch.Tensor),
            "has_scale_kv_tensor": isinstance(a.quant_scale_kv, torch.Tensor),
        },
        views=views | a.views,
    )


@ROPE_MLA.adapt
def _(kernel: SelectedKernel, a: Call, constants: dict[str, Any]) -> Callable[..., None]:
    """A kernel's outputs are the parts of the two results, which are then copied into any that the caller gave."""
    rotate, widths = partial(kernel.impl, **constants), (a.nope_dim, a.rotary_dim)

    def launch(
        query: Any,
        key: Any,
        quant_scale_q: Scale,
        quant_scale_kv: Scale,
        q_rope_out: torch.Tensor | None,
        k_rope_out: torch.Tensor | None,
        q_nope_out: torch.Tensor | None,
        k_nope_out: torch.Tensor | None,
        **inputs: torch.Tensor,
    ) -> None:
        q_nope, q_rope = query.split_with_sizes(widths, -1)
        k_nope, k_rope = key.split_with_sizes(widths, -1)
        rotate(
            q_scale=1.0 if quant_scale_q is None else quant_scale_q,
            kv_scale=1.0 if quant_scale_kv is None else quant_scale_kv,
            q_rope_out=q_rope,
            k_rope_out=k_rope,
            q_nope_out=q_nope,
            k_nope_out=k_nope,
            **inputs,
        )
        for out, part in (q_rope_out, q_rope), (k_rope_out, k_rope), (q_nope_out, q_nope), (k_nope_out, k_nope):
            if out is not None:
                out.copy_(part)

    return launch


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
    inputs = q_rope, k_rope, q_nope, k_nope, positions, cos_sin_cache
    options = is_neox, quantize_dtype, quant_scale_q, quant_scale_kv
    copies = q_rope_out, k_rope_out, q_nope_out, k_nope_out
    results = ROPE_MLA.call(*inputs, *options, *copies, enable_pdl, override, solution)
    return results[0], results[1]
