"""Linear layers, and one GEMM for several that share an input."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations.finegrained_fp8 import FP8Linear

import tokenspeed_kernel as tk
from tokenspeed_kernel.integrations.transformers import internals
from tokenspeed_kernel.integrations.transformers.probing import TOKENS, Mismatch, close, is_linear, noise, stand_in
from tokenspeed_kernel.integrations.transformers.quantized import QuantizedLinear, product
from tokenspeed_kernel.integrations.transformers.replacement import FLOATS, Form, form_of
from tokenspeed_kernel.ops.gemm.quantized_weight import QuantizedWeight, concatenate

_TENSORS = "weight", "bias"
_decoding = ContextVar("decoding", default=False)


@contextlib.contextmanager
def decoding(is_on: bool = True) -> Iterator[None]:
    """Marks a step whose sizes recur, so that it is worth compiling GEMMs for them."""
    token = _decoding.set(is_on)
    try:
        yield
    finally:
        _decoding.reset(token)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # torch's BLAS compiles nothing for a new prompt length, and on a CPU it is much faster than the reference.
    if x.is_cpu or (x.is_cuda and not _decoding.get()):
        return F.linear(x, weight, bias)
    return tk.mm(x, weight, bias=bias, enable_pdl=True)


@attrs.frozen
class Linear(Form):
    @property
    def description(self) -> str:
        return "GEMM"

    def run(self, module: nn.Module, *args: Tensor) -> Tensor:
        return linear(args[0], module.weight, module.bias)  # type: ignore[arg-type]


@attrs.frozen
class Quantized(Form):
    """A linear layer of ours, or transformers' FP8 one."""

    name: str  # of its format

    @property
    def description(self) -> str:
        return f"{self.name} GEMM"

    @property
    def compiles_by_size(self) -> bool:
        return True

    @property
    def keeps_copies(self) -> bool:
        return True

    def run(self, module: nn.Module, *args: Tensor) -> Tensor:
        return product(args[0], _prepared(module))

    def pack(self, module: nn.Module) -> None:
        _prepared(module)  # Its checks wait for the device, so a graph's capture must not be the first.


def _prepared(module: Any) -> QuantizedWeight:
    if isinstance(module, QuantizedLinear):
        return module.prepared
    if (weight := _current([module])) is None:
        weight = _keep([module], tk.prepare_weight(_tensors(module), _fp8_config(module)))
    return weight


def _fp8_config(module: Any) -> dict[str, Any]:
    if tuple(module.block_size or ()) == (1, 32) and module.weight_scale_inv.itemsize == 1:
        return {"quant_method": "mxfp8"}
    return {
        "quant_method": "fp8",
        "weight_block_size": module.block_size,
        "activation_scheme": module.activation_scheme,
    }


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    found = internals.parameters(module) | internals.buffers(module)
    return {name: tensor for name, tensor in found.items() if tensor is not None}


def _current(layers: Sequence[nn.Module]) -> QuantizedWeight | None:
    """The weight that was kept for these layers, unless they have changed since."""
    stamp, weight = internals.kept(layers[0]).get(len(layers), (None, None))
    return weight if weight is not None and stamp == internals.stamp(layers) else None


def _keep(layers: Sequence[nn.Module], weight: QuantizedWeight) -> QuantizedWeight:
    internals.kept(layers[0])[len(layers)] = internals.stamp(layers), weight
    return weight


def recognize_linear(module: nn.Module) -> Linear | Quantized | None:
    if type(module) is QuantizedLinear:
        return _quantized(module)
    tensors = _tensors(module)
    if not is_linear(module) or internals.children(module) or "weight" not in tensors:
        return None
    dtype = tensors["weight"].dtype
    # The FP8 code is a GPU kernel from the hub, which no probe can run. Its class says what the scales mean.
    if dtype == torch.float8_e4m3fn and type(module).forward is FP8Linear.forward:
        return _quantized(module)
    if dtype not in FLOATS:
        raise Mismatch(f"its weight is {dtype}, in a format that has no replacement")
    small = {"weight": noise(8, 16), "bias": noise(8)}
    probe, form = stand_in(module, **small), Linear()
    for x in noise(2, TOKENS, 16), noise(TOKENS, 16) * 1000:
        if not close(form.run(probe, x), probe(x)):
            raise Mismatch("it is not a plain matrix product")
    return form


def _quantized(module: nn.Module) -> Quantized:
    try:
        weight = _prepared(module)
    except ValueError as error:
        raise Mismatch(str(error)) from None
    return Quantized(weight.format.upper())


def project(module: nn.Module, names: Sequence[str], x: Tensor) -> Tensor:
    """The results of these children side by side. It takes one GEMM if `pack_together` has joined their weights."""
    layers = [internals.children(module)[name] for name in names]
    if len(layers) > 1 and _are_quantized(layers) and (weight := _current(layers)) is not None:
        return product(x, weight)
    if len(layers) > 1 and (groups := _joinable(layers)):
        joined = {name: _joined(tensors) for name, tensors in groups.items()}
        if all(tensor is not None for tensor in joined.values()):
            return linear(x, *map(joined.get, _TENSORS))  # type: ignore[arg-type]
    results = [layer(x) for layer in layers]
    return torch.cat(results, dim=-1) if len(results) > 1 else results[0]


def pack_together(module: nn.Module, names: Sequence[str]) -> None:
    """Makes the children's tensors views of one allocation. A write to either is then a write to both."""
    layers = [internals.children(module)[name] for name in names]
    if len(layers) > 1 and _are_quantized(layers) and _current(layers) is None:
        _pack_quantized(layers)
    for tensors in _joinable(layers).values():
        if _joined(tensors) is None:
            rows = [len(tensor) for tensor in tensors]
            whole = tensors[0].new_empty(sum(rows), *tensors[0].shape[1:])
            for tensor, part in zip(tensors, whole.split(rows), strict=True):
                tensor.data = part.copy_(tensor)


def _are_quantized(layers: Sequence[nn.Module]) -> bool:
    return all(isinstance(form_of(layer), Quantized) for layer in layers)


def _pack_quantized(layers: Sequence[nn.Module]) -> None:
    """Only scales that had to be widened or repeated are not shared."""
    internals.forget(layers[0])
    weights = [_prepared(layer) for layer in layers]
    if weights[0].values.is_meta or (whole := concatenate(weights)) is None:
        return
    for name, joined in whole.tensors().items():
        parts = [getattr(weight, name) for weight in weights]
        if sum(rows := [len(part) for part in parts]) != len(joined):
            continue
        for layer, part, view in zip(layers, parts, joined.split(rows), strict=True):
            for tensor in _tensors(layer).values():
                if (tensor.data_ptr(), tensor.shape) == (part.data_ptr(), part.shape):
                    tensor.data = view.view(tensor.dtype)
                    break
            internals.forget(layer)
    _keep(layers, whole)


def _joinable(layers: Sequence[nn.Module]) -> dict[str, list[Tensor]]:
    """The tensors to join, by name. It is empty unless the layers are plain and alike."""
    if not all(isinstance(form_of(layer), Linear) for layer in layers):
        return {}
    groups = {}
    for name in _TENSORS:
        tensors = [internals.parameters(layer).get(name) for layer in layers]
        kinds = {None if tensor is None else (tensor.dtype, tensor.shape[1:]) for tensor in tensors}
        if len(kinds) > 1 or (name == "weight" and None in kinds):
            return {}
        if None not in kinds:
            groups[name] = tensors
    return groups  # type: ignore[return-value]


def _joined(tensors: Sequence[Tensor]) -> Tensor | None:
    """One view of tensors that follow each other in memory. Nothing keeps it, so it cannot go stale."""
    first = tensors[0]
    storage, offset, rows = first.untyped_storage(), first.storage_offset(), 0
    for tensor in tensors:
        if tensor.untyped_storage() is not storage or tensor.storage_offset() != offset or not tensor.is_contiguous():
            return None
        offset, rows = offset + tensor.numel(), rows + tensor.shape[0]
    return first.as_strided((rows, *first.shape[1:]), (*first.shape[1:], 1))
