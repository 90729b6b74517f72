"""The tensors of an expert layer as a checkpoint holds them: their shapes, dtypes and devices."""

from __future__ import annotations

from collections.abc import Iterable

import attrs
import torch

from tokenspeed_kernel.ops.core.scalars import describe
from tokenspeed_kernel.ops.moe.attributes import TENSORS, Attributes
from tokenspeed_kernel.ops.moe.formats import FLOAT_DTYPES, FP8_BLOCK
from tokenspeed_kernel.ops.moe.layer import Layer
from tokenspeed_kernel.ops.moe.plan import Plan
from tokenspeed_kernel.ops.quantization.microscaling import FORMATS
from tokenspeed_kernel.ops.tensors import ceil_div, fresh_copy
from tokenspeed_kernel.registry import KernelSpec

_BLOCKS = {name: FORMATS[name].block for name in ("mxfp4", "nvfp4")}
_E2M1, _E8M0 = (
    (torch.uint8, *filter(None, [getattr(torch, name, None)])) for name in ("float4_e2m1fn_x2", "float8_e8m0fnu")
)
_BYTES = (*_E2M1[1:], *_E8M0[1:])
_E4M3, _FP32 = (torch.float8_e4m3fn,), (torch.float32,)


@attrs.frozen
class _Expected:
    dtypes: tuple[torch.dtype, ...]
    shape: tuple[int, ...]
    is_required: bool = True


def stored_sizes(
    op: str, plan: Plan, found: Attributes, local: int | None, hidden: int | None, inner: int | None
) -> tuple[int, int, int]:
    """Complete the sizes that the settings give. A 4-bit layer may store more than `inner`, as zero padding."""
    block = _BLOCKS.get(plan["weight_dtype"])
    packing = 2 if block else 1
    w13, w2 = (_shape(found.get(name)) for name in ("w13_weight", "w2_weight"))
    if w13 is not None:
        local, hidden = local or w13[0], hidden or w13[2] * packing
        is_padded = block and w2 is not None and w13[1] == 2 * w2[2] * packing
        inner = max(inner or 1, w13[1] // 2) if is_padded or not inner else inner
    if not (local and hidden and inner):
        raise ValueError(
            f"{op}: w.w13_weight must be a tensor of shape [experts, 2 * intermediate, hidden"
            f"{' / 2' * (packing - 1)}], got {describe(found.get('w13_weight'))}"
        )
    if block and hidden % block:
        raise ValueError(f"{op}: w.hidden_size must be a multiple of {block} for {plan['weight_dtype']}, got {hidden}")
    return local, hidden, ceil_div(inner, block) * block if block else inner


def check_weights(op: str, plan: Plan, spec: KernelSpec, layer: Layer, found: Attributes) -> None:
    for name, expected in _layout(plan, spec, layer, found).items():
        tensor = found.get(name)
        if tensor is None and not expected.is_required:
            continue
        if (
            not isinstance(tensor, torch.Tensor)
            or tensor.shape != expected.shape
            or tensor.dtype not in expected.dtypes
        ):
            dtype = "float" if expected.dtypes is FLOAT_DTYPES else expected.dtypes[0]
            raise ValueError(
                f"{op}: w.{name} must be a {dtype} tensor of shape {list(expected.shape)}, got {describe(tensor)}. "
                f"The plan is for {layer.weight_dtype} weights and {plan['input_dtype']} inputs, and this rank has "
                f"{layer.local_experts} experts of hidden size {layer.hidden} and intermediate size {layer.inner}"
            )


def tensors_in(found: Attributes, names: Iterable[str]) -> dict[str, torch.Tensor]:
    return {name: tensor for name in names if isinstance(tensor := found.get(name), torch.Tensor)}


def for_kernels(plan: Plan, found: Attributes, *, as_bytes: bool = True) -> dict[str, torch.Tensor]:
    """Replacements for the tensors that kernels cannot take as they are: they need last stride 1, and uint8 codes."""
    replaced = {}
    for name, tensor in tensors_in(found, TENSORS[plan["weight_dtype"]]).items():
        is_strided, is_code = tensor.stride(-1) != 1, tensor.dtype in _BYTES
        if is_strided or (is_code and as_bytes):
            values = tensor.detach().view(torch.uint8) if is_code else tensor.detach()
            values = fresh_copy(values) if is_strided else values
            replaced[name] = values if as_bytes else values.view(tensor.dtype)
    return replaced


def suits_kernels(plan: Plan, found: Attributes) -> bool:
    """Whether `for_kernels` would find nothing to replace."""
    tensors = tensors_in(found, TENSORS[plan["weight_dtype"]]).values()
    return all(tensor.stride(-1) == 1 and tensor.dtype not in _BYTES for tensor in tensors)


def _shape(value: object) -> torch.Size | None:
    return value.shape if isinstance(value, torch.Tensor) and value.ndim == 3 else None


def _layout(plan: Plan, spec: KernelSpec, layer: Layer, found: Attributes) -> dict[str, _Expected]:
    experts, hidden, inner, kind = layer.local_experts, layer.hidden, layer.inner, layer.weight_dtype
    layout = {}
    for name, rows, columns in ("w13", 2 * inner, hidden), ("w2", hidden, inner):
        weight = f"{name}_weight"
        if kind == "unquant":
            layout[weight] = _Expected((plan["input_dtype"],), (experts, rows, columns))
        elif kind == "fp8":
            height, width = plan["fp8_scale_block_shape"] or FP8_BLOCK
            blocks = ceil_div(rows, height)
            # Each half starts a block of its own. Interleaved rows have no halves, and so may have one block fewer.
            given = _shape(found.get(f"{weight}_scale_inv"))
            if name == "w13" and not (layer.interleaved and given is not None and given[1] == blocks):
                blocks = 2 * ceil_div(inner, height)
            layout[weight] = _Expected(_E4M3, (experts, rows, columns))
            layout[f"{weight}_scale_inv"] = _Expected(_FP32, (experts, blocks, ceil_div(columns, width)))
        elif kind in _BLOCKS:
            is_nvfp4 = kind == "nvfp4"
            factors = (experts, 2) if is_nvfp4 and name == "w13" else (experts,)
            quantizes = is_nvfp4 and "fp4" in spec.traits.get("activation_rounding", ())
            layout[weight] = _Expected(_E2M1, (experts, rows, columns // 2))
            layout[f"{weight}_scale"] = _Expected(
                _E4M3 if is_nvfp4 else _E8M0, (experts, rows, columns // _BLOCKS[kind])
            )
            if is_nvfp4:
                layout[f"{weight}_scale_2"] = _Expected(_FP32, factors)
            layout[f"{name}_input_scale"] = _Expected(_FP32, factors, quantizes)
        layout[f"{weight}_bias"] = _Expected(FLOAT_DTYPES, (experts, rows), False)
    return layout
