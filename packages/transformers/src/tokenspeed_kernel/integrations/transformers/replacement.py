"""A module's new `forward`, and the guards that send a call back to the original."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tokenspeed_kernel.integrations.transformers import internals

FLOATS = torch.bfloat16, torch.float16, torch.float32
SCALARS = bool, int, float, str, type(None)


class Form:
    """What a module was found to compute. It holds no weights, and reads the module's own at every call."""

    arity: ClassVar[int] = 1

    @property
    def description(self) -> str:
        """For the report."""
        raise NotImplementedError

    @property
    def compiles_by_size(self) -> bool:
        """Whether its ops choose among kernels by the number of tokens, even outside a decode step."""
        return False

    @property
    def keeps_copies(self) -> bool:
        """Whether `pack` derives tensors from the module's, which a write to those makes stale."""
        return False

    def run(self, module: nn.Module, *args: Tensor) -> Any:
        """The module's result, or NotImplemented to leave this call to the original."""
        raise NotImplementedError

    def forward(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs or len(args) != self.arity or not suits(args[0]):
            return NotImplemented
        return self.run(module, *args)

    def pack(self, module: nn.Module) -> None:
        """Lays the weights out in memory as the ops read them. Their names, shapes and values stay."""

    def absorbed(self, module: nn.Module) -> Collection[str]:
        """The children whose work the form does itself."""
        return ()


def suits(x: object) -> bool:
    return type(x) is Tensor and x.dtype in FLOATS and (x.is_cuda or x.is_cpu or x.is_meta)


def is_inference() -> bool:
    """The ops have no gradients and ignore autocast, and a compiler does better with the original code."""
    return not (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or torch.is_autocast_enabled("cuda")
        or torch.is_autocast_enabled("cpu")
        or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        or internals.has_global_hooks()
    )


class Replacement:
    """Set as a module's `forward`. The module keeps its class, its children and its parameters."""

    def __init__(self, module: nn.Module, form: Form) -> None:
        self.module, self.form = module, form
        self._probed = [
            (part, type(part).forward, vars(part).get("forward"), _settings(part), dict(internals.children(part)))
            for part in module.modules()
        ]

    @property
    def __wrapped__(self) -> Any:
        """The original, whose signature transformers reads."""
        return type(self.module).forward.__get__(self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_inference() and self._is_as_probed():
            result = self.form.forward(self.module, args, kwargs)
            if result is not NotImplemented:
                return result
        return type(self.module).forward(self.module, *args, **kwargs)

    def _is_as_probed(self) -> bool:
        """A form may skip the calls of the module's children, so none of them may have changed or gained a hook."""
        for part, method, forward, settings, children in self._probed:
            state = vars(part)
            if not (state.items() >= settings.items() and type(part).forward is method):
                return False
            if internals.children(part) != children:
                return False
            if part is not self.module and (state.get("forward") is not forward or internals.has_hooks(part)):
                return False
            if part is self.module or isinstance(forward, Replacement):  # The ops read the weights of these.
                for parameter in internals.parameters(part).values():
                    if parameter is not None and type(parameter) is not nn.Parameter:  # such as a quantized tensor
                        return False
        return True


def _settings(module: nn.Module) -> dict[str, Any]:
    found = internals.attributes(module).items()
    settings = {name: value for name, value in found if isinstance(value, SCALARS) and name[0] != "_"}
    return settings | {"training": False} if has_training_mode(module) else settings


def has_training_mode(module: nn.Module) -> bool:
    """torch's plain layers have none, and resizing a vocabulary leaves them with the flag set."""
    return type(module) not in (nn.Linear, nn.Embedding)


def form_of(module: nn.Module) -> Form | None:
    forward = vars(module).get("forward")
    return forward.form if isinstance(forward, Replacement) else None
