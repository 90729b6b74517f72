"""Gated MLPs."""

from __future__ import annotations

from collections.abc import Collection
from itertools import permutations

import attrs
from torch import Tensor, nn

import tokenspeed_kernel as tk
from tokenspeed_kernel.integrations.transformers import internals
from tokenspeed_kernel.integrations.transformers.linear import pack_together, project
from tokenspeed_kernel.integrations.transformers.probing import (
    SCALES,
    TOKENS,
    Mismatch,
    close,
    first_match,
    is_linear,
    noise,
    stand_in,
)
from tokenspeed_kernel.integrations.transformers.replacement import Form

_ACTIVATIONS = "silu_and_mul", "gelu_tanh_and_mul", "gelu_and_mul"


@attrs.frozen
class GatedMLP(Form):
    gate_up: tuple[str, ...]  # one child, or two
    down: str
    activation: str

    @property
    def description(self) -> str:
        return f"gated MLP with {self.activation}"

    def run(self, module: nn.Module, *args: Tensor) -> Tensor:
        gate_up = project(module, self.gate_up, args[0])
        return project(module, [self.down], getattr(tk, self.activation)(gate_up, enable_pdl=True))

    def pack(self, module: nn.Module) -> None:
        pack_together(module, self.gate_up)

    def absorbed(self, module: nn.Module) -> Collection[str]:
        return [name for name, child in module.named_children() if not is_linear(child)]


def recognize_mlp(module: nn.Module) -> GatedMLP | None:
    linears = {name: child for name, child in internals.children(module).items() if is_linear(child)}
    others = [child for child in module.children() if not is_linear(child)]
    if len(linears) not in (2, 3) or any(list(child.parameters()) for child in others):
        return None
    width = next(iter(linears.values())).in_features
    candidates = [
        GatedMLP(tuple(gate_up), down, activation)
        for *gate_up, down in permutations(linears)
        if sum(linears[name].out_features for name in gate_up) == 2 * linears[down].in_features
        for activation in _ACTIVATIONS
    ]
    if not candidates:
        raise Mismatch("it is not a gated MLP")
    probe = stand_in(module)
    cases = [(x, probe(x)) for x in (noise(2, TOKENS // 2, width) * scale for scale in SCALES)]
    return first_match(
        candidates,
        lambda form: all(close(form.run(probe, x), result) for x, result in cases),
        "it is not an MLP gated by SiLU or GELU",
    )
