"""RMS norms."""

from __future__ import annotations

from typing import Any

import attrs
from torch import Tensor, nn

import tokenspeed_kernel as tk
from tokenspeed_kernel.integrations.transformers import internals
from tokenspeed_kernel.integrations.transformers.probing import SCALES, TOKENS, close, first_match, noise, stand_in
from tokenspeed_kernel.integrations.transformers.replacement import Form, form_of


@attrs.frozen
class Norm(Form):
    eps: float
    gemma: bool

    @property
    def description(self) -> str:
        return "RMS norm"

    def run(self, module: nn.Module, *args: Tensor) -> Any:
        weight: Any = module.weight
        if weight.dtype != args[0].dtype:  # Models differ in the dtype that they then return.
            return NotImplemented
        return tk.rmsnorm(args[0], weight, self.eps, gemma=self.gemma)


def recognize_norm(module: nn.Module) -> Norm | None:
    weight = internals.parameters(module).get("weight")
    if weight is None or weight.ndim != 1 or internals.children(module):
        return None
    probe = stand_in(module)
    # eps shows only on small values.
    inputs = [noise(2, TOKENS // 2, len(weight)) * scale for scale in (*SCALES, 1e-3, 1e-6)]
    cases = [(x, probe(x)) for x in inputs]
    numbers = [value for value in internals.attributes(module).values() if isinstance(value, float) and value >= 0]
    return first_match(
        (Norm(eps, gemma) for eps in numbers for gemma in (False, True)),
        lambda form: all(close(form.run(probe, x), result) for x, result in cases),
        "it is not an RMS norm",
    )


def add_norm(module: nn.Module, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
    """The norm of `x + residual`, and that sum. For an RMS norm it takes one kernel."""
    if residual is None:
        return module(x), x
    form, weight = form_of(module), internals.parameters(module).get("weight")
    if isinstance(form, Norm) and weight is not None and weight.dtype == x.dtype == residual.dtype:
        return tk.rmsnorm(x, weight, form.eps, residual, gemma=form.gemma)
    total = x + residual
    return module(total), total
