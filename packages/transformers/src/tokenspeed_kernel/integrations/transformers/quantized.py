"""The modules that hold a quantized checkpoint's weights, in the layout that the ops read."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Self

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tokenspeed_kernel as tk
from tokenspeed_kernel.integrations.transformers import internals
from tokenspeed_kernel.ops.gemm.quantized_weight import QuantizedWeight

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class QuantizedModule(nn.Module):
    """Its tensors are buffers, which move with the model and are never cast."""

    def __init__(self, tensors: Mapping[str, Tensor], dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype, self.training = dtype, False  # that of the model
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        buffers = internals.buffers(self)
        for name, tensor in buffers.items():
            bits = tensor.view(_INTEGERS[tensor.itemsize])  # Casts leave integers alone.
            if (moved := fn(bits)).dtype != bits.dtype:
                raise TypeError(f"quantized weights cannot be cast to {moved.dtype}")
            buffers[name] = tensor if moved is bits else moved.view(tensor.dtype)
        self.dtype = fn(torch.empty(0, dtype=self.dtype, device=tensor.device)).dtype
        internals.forget(self)
        return self


class QuantizedLinear(QuantizedModule):
    def __init__(self, weight: QuantizedWeight, dtype: torch.dtype) -> None:
        super().__init__(weight.tensors(), dtype)
        self.out_features, self.in_features = weight.shape
        self._prepared = weight
        if weight.bias is None:
            self.bias = None

    @property
    def prepared(self) -> QuantizedWeight:
        buffers = internals.buffers(self)
        if any(getattr(self._prepared, name) is not tensor for name, tensor in buffers.items()):
            self._prepared = attrs.evolve(self._prepared, **buffers)
        return self._prepared

    @property
    def weight(self) -> Tensor:
        """For a model's own code, which mostly wants only its dtype or device."""
        return _Dequantized(self.prepared, self.dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn)
        self._prepared = self.prepared  # which lets go of the old tensors
        return self

    def forward(self, input: Tensor) -> Tensor:
        x = autocast(input)
        if x.requires_grad and torch.is_grad_enabled():
            result: Tensor = _Product.apply(x, self.prepared)  # type: ignore[no-untyped-call]
            return result
        return product(x, self.prepared)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, format={self._prepared.format}"


def autocast(x: Tensor) -> Tensor:
    kind = x.device.type
    return x.to(torch.get_autocast_dtype(kind)) if kind != "meta" and torch.is_autocast_enabled(kind) else x


def product(x: Tensor, weight: QuantizedWeight) -> Tensor:
    if x.itemsize > 2:  # No kernel multiplies these by a quantized weight, and 16 bits would lose what was asked for.
        return F.linear(x, weight.dequantize(x.dtype), None if weight.bias is None else weight.bias.to(x.dtype))
    return tk.mm(x, weight, enable_pdl=True)


class _Product(torch.autograd.Function):
    """The weight is frozen, and the gradient passes straight through any rounding of x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: QuantizedWeight) -> Tensor:
        ctx.weight = weight
        return product(x.detach(), weight).detach()  # A view could not be changed in place.

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0] @ ctx.weight.dequantize(gradients[0].dtype), None


class _Dequantized(Tensor):
    """A matrix that is made only when an op reads it."""

    source: QuantizedWeight

    def __new__(cls, source: QuantizedWeight, dtype: torch.dtype) -> Self:
        tensor = internals.without_storage(cls, source.shape, dtype, source.values.device)
        tensor.source = source
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def made(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [made(each) for each in value]
            return value.source.dequantize(value.dtype) if isinstance(value, cls) else value

        if func is torch.ops.aten.detach.default:
            return cls(args[0].source, args[0].dtype)
        if func.overloadpacket.__name__.endswith("_") and isinstance(args[0], cls):
            raise RuntimeError("a quantized weight cannot be changed in place")
        return func(*made(args), **{name: made(value) for name, value in (kwargs or {}).items()})
