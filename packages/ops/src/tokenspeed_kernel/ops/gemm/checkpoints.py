"""`prepare_weight`: from a layer's entries in a checkpoint to a `QuantizedWeight`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs
import torch

from tokenspeed_kernel.ops.core.plain import check_plain
from tokenspeed_kernel.ops.core.scalars import describe
from tokenspeed_kernel.ops.gemm import integers
from tokenspeed_kernel.ops.gemm.quantized_weight import QuantizedWeight, by_group
from tokenspeed_kernel.ops.gemm.scaled_formats import as_float32
from tokenspeed_kernel.ops.gemm.schemes import DENSE, Scheme, read_scheme
from tokenspeed_kernel.ops.quantization.microscaling import FORMATS
from tokenspeed_kernel.ops.tensors import ceil_div, check_tensors

Tensors = Mapping[str, torch.Tensor]

_OP = "prepare_weight"
_SCALES = "scales", "weight_scale", "weight_scale_inv"
# These say how to round the layer's input or output, which need not be rounded.
_ROUNDING = {"input_scale", "input_global_scale", "input_zero_point", "input_scale_ub", "activation_scale"}
_ROUNDING |= {"output_scale", "output_zero_point", "q_scale", "k_scale", "v_scale", "kv_scale"}


def prepare_weight(tensors: Tensors, quantization_config: Mapping[str, Any] | None) -> QuantizedWeight:
    """One linear layer of a checkpoint, as `mm(x, prepared)` takes it.

    `tensors` has its entries by suffix, such as "qweight" and "bias". `quantization_config` is that of config.json,
    with only this layer's group if it has several. The tensors are not changed, but the result may share their memory.
    """
    if not isinstance(tensors, Mapping):
        raise TypeError(f"{_OP}: tensors must be a dict of the layer's entries, not {type(tensors).__name__}")
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    check_tensors(_OP, {name: given[name] for name in given if name != "weight_shape"}, {})
    check_tensors(_OP, {}, {"weight_shape": given.get("weight_shape")})  # Only the host reads it.
    check_plain(_OP, given)
    try:
        return _prepared(read_scheme(quantization_config), {name: each.detach() for name, each in given.items()})
    except ValueError as error:
        raise ValueError(f"{_OP}: {error}") from None


def _prepared(scheme: Scheme, tensors: Tensors) -> QuantizedWeight:
    is_float = "weight" in tensors and tensors["weight"].is_floating_point() and tensors["weight"].itemsize > 1
    if is_float and tensors.keys().isdisjoint(_SCALES):
        scheme = DENSE
    N, K = _sizes(scheme, tensors)
    found = _checked(scheme, tensors, N, K)
    common: dict[str, Any] = {"format": scheme.format, "shape": (N, K), "bias": found.get("bias")}
    if scheme.format == "dense":
        return QuantizedWeight(values=found["weight"].contiguous(), **common)
    if scheme.format in FORMATS:
        stored = _microscaled(scheme, found)
    else:
        stored = _packed(scheme, found, N, K) if scheme.packed else _bytes(scheme, found, N, K)
    weight = QuantizedWeight(**common, **stored, quantizes_input=scheme.activations is not None)
    if scheme.activations != "static":
        return weight
    # An expert that calibration never reached may have no usable scale, which matters only where it is used.
    name = "input_scale" if "input_scale" in found else "input_global_scale"
    return attrs.evolve(weight, input_scale=_factor(found, name, check=weight.quantizes_here))


def _sizes(scheme: Scheme, tensors: Tensors) -> tuple[int, int]:
    name = scheme.weight_entry
    if name not in tensors:
        raise _missing(name, tensors)
    if tensors[name].ndim != 2:
        raise ValueError(f"{name} must be a matrix, got {describe(tensors[name])}")
    (rows, columns), per_word = tensors[name].shape, 32 // scheme.bits
    if scheme.format in FORMATS:
        stored = FORMATS[scheme.format]
        if (K := columns * stored.per_byte) % stored.block:
            raise ValueError(f"{name} holds {K} columns, but {scheme.format} needs a multiple of {stored.block}")
        return rows, K
    if not scheme.packed:
        return rows, columns
    if scheme.method != "compressed-tensors":
        return (columns * per_word, rows) if scheme.method == "awq" else (columns, rows * per_word)
    if (stated := tensors.get("weight_shape")) is None:
        raise _missing("weight_shape", tensors)
    if stated.is_meta or stated.shape != (2,) or stated.is_floating_point():
        return rows, columns * per_word
    N, K = stated.tolist()
    if (rows, columns) != (N, ceil_div(K, per_word)):
        raise ValueError(f"weight_shape holds {[N, K]}, which does not pack into weight_packed's {[rows, columns]}")
    return N, K


def _missing(name: str, tensors: Tensors) -> ValueError:
    return ValueError(f"the entry {name} is missing; the layer has {', '.join(map(str, tensors)) or 'none':.200}")


def _checked(scheme: Scheme, tensors: Tensors, N: int, K: int) -> dict[str, torch.Tensor]:
    """The scheme's entries under their usual names and in their usual shapes. No other may affect the result."""
    found, unread = {}, dict(tensors)
    # With act-order, one rank's part of K has columns of every group.
    scales = tensors.get("scales", tensors.get("weight_scale")) if scheme.act_order else None
    groups = scales.shape[scheme.method != "gptq"] if scales is not None and scales.ndim == 2 else 0
    entries = scheme.entries(N, K, groups)
    for name, entry in entries.items():
        if entry.required and name not in tensors and entry.alias not in tensors:
            raise _missing(name, tensors)
    for name, entry in entries.items():
        key = name if name in unread or entry.alias not in unread else entry.alias
        if (tensor := unread.pop(key, None)) is None:
            continue
        is_alike = [n for n in tensor.shape if n != 1] == [n for n in entry.shape if n != 1]
        if not is_alike or tensor.dtype not in entry.dtypes:
            raise ValueError(
                f"{key} must be {' or '.join(map(str, entry.dtypes))} of shape {list(entry.shape)}, got "
                f"{describe(tensor)}. The config and {scheme.weight_entry} describe {scheme.format} weights of {[N, K]}"
                + ("" if scheme.format == "dense" else f" with a scale for each {list(scheme.block_for(N, K))}")
            )
        found[name] = tensor.reshape(entry.shape)
        if name in _SCALES and scheme.format not in FORMATS and not _all(as_float32(tensor).isfinite()):
            raise ValueError(f"{key} holds NaN or infinity")
    for name, tensor in unread.items():
        # Older files keep the zero points of a symmetric layer.
        if name not in _ROUNDING and not (name == "weight_zero_point" and _all(tensor.float() == 0)):
            raise ValueError(f"the config has no use for the entry {name}, and to drop it could change the result")
    return found


def _all(condition: torch.Tensor) -> bool:
    return condition.is_meta or bool(condition.all())


def _factor(found: Tensors, name: str, check: bool = True) -> torch.Tensor:
    """A scale for a whole tensor, as one that multiplies. compressed-tensors stores the reciprocals of global ones."""
    factor = 1 / found[name].float() if name.endswith("global_scale") else found[name].float()
    if check and not _all(factor.isfinite() & (factor > 0)):
        raise ValueError(f"{name} must be positive and finite, got {found[name].item()}")
    return factor


def _microscaled(scheme: Scheme, found: Tensors) -> dict[str, Any]:
    stored, second = FORMATS[scheme.format], "weight_scale_2" if scheme.method == "modelopt" else "weight_global_scale"
    return {
        "values": found[scheme.weight_entry].view(stored.dtype).contiguous(),
        "scales": found["weight_scale"].view(stored.scale_dtype).contiguous(),
        "block": (1, stored.block),
        "global_scale": _factor(found, second) if scheme.format == "nvfp4" else None,
    }


def _bytes(scheme: Scheme, found: Tensors, N: int, K: int) -> dict[str, Any]:
    block = scheme.block_for(N, K)
    shape = tuple(map(ceil_div, (N, K), block))
    scales = as_float32(found["weight_scale_inv" if scheme.method == "fp8" else "weight_scale"]).reshape(shape)
    zeros = found.get("weight_zero_point")
    if zeros is not None and not _all(zeros == (zeros := zeros.to(torch.int8))):
        raise ValueError("weight_zero_point must lie between -128 and 127")
    zeros = None if zeros is None else zeros.reshape(shape)
    return {"values": found["weight"].contiguous(), "scales": scales.contiguous(), "zeros": zeros, "block": block}


def _packed(scheme: Scheme, found: Tensors, N: int, K: int) -> dict[str, Any]:
    bits, (height, size) = scheme.bits, scheme.block_for(N, K)
    if scheme.method == "awq":
        values = integers.pack_nibbles(integers.awq_fields_of(found["qweight"]).T)
    else:
        words = found["qweight"].T if scheme.method == "gptq" else found["weight_packed"]
        values = integers.bytes_of(words)[:, : ceil_div(K * bits, 8)]
    scales = found["scales"].T if "scales" in found else found["weight_scale"]
    zeros, order = _zeros(scheme, found, len(scales)), None

    index = _group_index(scheme, found, scales.shape[1], size, K)
    if index is not None and (regrouped := integers.grouping(index, scales.shape[1], size)):
        order, size, groups, padding = regrouped
        codes = (integers.unpack_nibbles(values) if bits == 4 else values).index_select(1, order)
        if groups is not None and padding is not None:
            scales, zeros = scales[:, groups], None if zeros is None else zeros[:, groups]
            blank = None if zeros is None else zeros.repeat_interleave(height, 0)[:N].repeat_interleave(size, 1)
            codes = torch.where(padding, 2 ** (bits - 1) if blank is None else blank, codes)
        values = integers.pack_nibbles(codes) if bits == 4 else codes
    if bits == 8:
        values, scales, zeros = (
            integers.signed(values),
            scales.float(),
            None if zeros is None else integers.signed(zeros),
        )
    zeros = None if zeros is None else by_group(zeros.view(torch.int8))
    return {"values": values, "scales": by_group(scales), "zeros": zeros, "order": order, "block": (height, size)}


def _zeros(scheme: Scheme, found: Tensors, rows: int) -> torch.Tensor | None:
    """Unsigned, as [rows, groups]. None if all are in the middle of the range."""
    bits, middle = scheme.bits, 2 ** (scheme.bits - 1)
    if scheme.method == "awq":
        return integers.awq_fields_of(found["qzeros"]).T
    if scheme.method != "gptq":
        return None if scheme.symmetric else integers.fields_of(found["weight_zero_point"].T, bits, rows).T
    if scheme.zeros_borrow:
        zeros = integers.fields_of(found["qzeros"] + (2**32 - 1) // (2**bits - 1), bits, rows).T  # 1 in each field
    else:
        zeros = integers.fields_of(found["qzeros"], bits, rows).T.add(scheme.zero_offset).bitwise_and(2**bits - 1)
    if not scheme.symmetric:
        return zeros
    if _all(zeros == middle):
        return None
    if _all(zeros == middle + 2 * scheme.zero_offset - 1):
        stated, real = ("gptq", "gptq_v2") if scheme.zero_offset else ("gptq_v2", "gptq")
        raise ValueError(f"qzeros is in the format {real}, but the config says {stated}; set its checkpoint_format")
    return zeros


def _group_index(scheme: Scheme, found: Tensors, groups: int, size: int, K: int) -> torch.Tensor | None:
    """Each column's group, unless the kernels can read the groups as they lie."""
    name = "g_idx" if scheme.method == "gptq" else "weight_g_idx"
    index = found.get(name)
    if index is not None and index.is_meta:
        return index if scheme.act_order and groups > 1 else None
    if index is None or (name == "weight_g_idx" and bool((index == -1).any())):  # which marks it as unused
        is_readable = size % 4 == 0 or groups == 1
        return None if is_readable else torch.arange(K, device=found[scheme.weight_entry].device) // size
    if not _all((index >= 0) & (index < groups)):
        raise ValueError(f"{name} must name groups from 0 to {groups - 1}, got {index.min():d} to {index.max():d}")
    return index
