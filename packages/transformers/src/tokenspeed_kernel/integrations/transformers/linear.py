"""Linear layers, and one GEMM for several that share an input."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations.finegrained_fp8 import FP8Linear

import tokenspeed_kernel as tk
from tokenspeed_kernel.integrations.transformers import internals
from tokenspeed_kernel.integrations.transformers.probing import TOKENS, Mismatch, close, is_linear, noise, stand_in
from tokenspeed_kernel.integrations.transformers.replacement import FLOATS, Form, form_of

BLOCK = 128, 128
_TENSORS = "weight", "bias", "weight_scale_inv"
_decoding = ContextVar("decoding", default=False)


@contextlib.contextmanager
def decoding(is_on: bool = True) -> Iterator[None]:
    """Marks a step whose sizes recur, so that it is worth compiling GEMMs for them."""
    token = _decoding.set(is_on)
    try:
        yield
    finally:
        _decoding.reset(token)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, scales: Tensor | None = None) -> Tensor:
    if scales is not None:
        return tk.mm(x, weight, B_scales=scales.float(), block_size=BLOCK, bias=bias, enable_pdl=True)
    # torch's BLAS compiles nothing for a new prompt length, and on a CPU it is much faster than the reference.
    if x.is_cpu or (x.is_cuda and not _decoding.get()):
        return F.linear(x, weight, bias)
    return tk.mm(x, weight, bias=bias, enable_pdl=True)


@attrs.frozen
class Linear(Form):
    fp8: bool

    @property
    def description(self) -> str:
        return "block FP8 GEMM" if self.fp8 else "GEMM"

    @property
    def compiles_by_size(self) -> bool:
        return self.fp8

    def run(self, module: nn.Module, *args: Tensor) -> Tensor:
        scales = module.weight_scale_inv if self.fp8 and module.weight.dtype not in FLOATS else None
        return linear(args[0], module.weight, module.bias, scales)  # type: ignore[arg-type]


def recognize_linear(module: nn.Module) -> Linear | None:
    tensors = {name: tensor for name, tensor in internals.parameters(module).items() if tensor is not None}
    if not is_linear(module) or internals.children(module) or "weight" not in tensors:
        return None
    dtype = tensors["weight"].dtype
    # The FP8 code is a GPU kernel from the hub, which no probe can run. Its class says what the scales mean.
    fp8 = dtype == torch.float8_e4m3fn and type(module).forward is FP8Linear.forward
    if not (fp8 or dtype in FLOATS):
        raise Mismatch(f"its weight is {dtype}, in a format that has no replacement")
    if fp8 and (tuple(module.block_size or ()) != BLOCK or tensors.keys() - _TENSORS):  # type: ignore[arg-type]
        raise Mismatch("only FP8 in blocks of 128 x 128 with dynamic activation scales is replaced")
    small = {"weight": noise(8, 16), "bias": noise(8)}
    probe, form = stand_in(module, **small), Linear(fp8)
    for x in noise(2, TOKENS, 16), noise(TOKENS, 16) * 1000:
        if not close(form.run(probe, x), probe(x)):
            raise Mismatch("it is not a plain matrix product")
    return form


def project(module: nn.Module, names: Sequence[str], x: Tensor) -> Tensor:
    """The results of these children side by side. It takes one GEMM if `pack_together` has joined their weights."""
    layers = [internals.children(module)[name] for name in names]
    if len(layers) > 1 and (groups := _joinable(layers)):
        joined = {name: _joined(tensors) for name, tensors in groups.items()}
        if all(tensor is not None for tensor in joined.values()):
            return linear(x, *map(joined.get, _TENSORS))  # type: ignore[arg-type]
    results = [layer(x) for layer in layers]
    return torch.cat(results, dim=-1) if len(results) > 1 else results[0]


def pack_together(module: nn.Module, names: Sequence[str]) -> None:
    """Makes the children's parameters views of one allocation. A write to either is then a write to both."""
    for tensors in _joinable([internals.children(module)[name] for name in names]).values():
        if _joined(tensors) is None:
            rows = [len(tensor) for tensor in tensors]
            whole = tensors[0].new_empty(sum(rows), *tensors[0].shape[1:])
            for tensor, part in zip(tensors, whole.split(rows), strict=True):
                tensor.data = part.copy_(tensor)


def _joinable(layers: Sequence[nn.Module]) -> dict[str, list[Tensor]]:
    """The tensors to join, by name. It is empty unless the layers are plain and alike."""
    form = form_of(layers[0])
    if not isinstance(form, Linear) or any(form_of(layer) != form for layer in layers):
        return {}
    if form.fp8 and any(layer.out_features % BLOCK[0] for layer in layers[:-1]):  # type: ignore[operator]
        return {}
    groups = {}
    for name in _TENSORS if form.fp8 else _TENSORS[:2]:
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
