"""An expert layer in float64. It shares no code with the reference kernel, not even the decoding of weights."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from tokenspeed_kernel.numerics.definition import Inputs
from tokenspeed_kernel.numerics.moe.routing import Routes, route
from tokenspeed_kernel.ops.moe.layer import Activation, correction_bias_of, layer_of

# A sign, two bits of exponent and one of mantissa.
_MAGNITUDES = [(code & 1) / 2 if code < 2 else (2 + (code & 1)) * 2.0 ** ((code >> 1) - 2) for code in range(8)]
_E2M1 = [*_MAGNITUDES, *(-value for value in _MAGNITUDES)]


class Linear(NamedTuple):
    matrix: torch.Tensor
    bias: torch.Tensor

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        return rows @ self.matrix.T + self.bias


class Visit(NamedTuple):
    """One expert, and the routes to it."""

    tokens: torch.Tensor
    weights: torch.Tensor  # a column
    weight_error: torch.Tensor
    gate_up: Linear  # the gate rows, then the up rows
    down: Linear


def _linear(w: Any, name: str, expert: int) -> Linear:
    layer, stored = layer_of(w), getattr(w, f"{name}_weight")[expert].detach()
    height, width = (2 * layer.inner, layer.hidden) if name == "w13" else (layer.hidden, layer.inner)
    row, column = (torch.arange(size, device=stored.device) for size in (height, width))
    half = row // layer.inner if name == "w13" else row * 0
    if name == "w13" and layer.interleaved:
        row = 2 * (row % layer.inner) + half

    if layer.weight_dtype == "unquant":
        matrix = stored.double()[row]
    elif layer.weight_dtype == "fp8":
        block = row // 128
        if name == "w13" and not layer.interleaved:
            block = half * -(-layer.inner // 128) + row % layer.inner // 128
        scales = getattr(w, f"{name}_weight_scale_inv")[expert].double()
        matrix = stored.double()[row] * scales[block][:, column // 128]
    else:
        codes = stored.view(torch.uint8)[row][:, column // 2].long() >> column % 2 * 4 & 15
        matrix = torch.tensor(_E2M1, dtype=torch.float64, device=stored.device)[codes]
        scales = getattr(w, f"{name}_weight_scale")[expert]
        if layer.weight_dtype == "mxfp4":
            exponents = scales.view(torch.uint8)[row].double()
            matrix *= (exponents - 127).exp2().masked_fill(exponents == 255, torch.nan)[:, column // 32]
        else:
            second = getattr(w, f"{name}_weight_scale_2")[expert].double().reshape(-1)
            matrix *= scales.double()[row][:, column // 16] * second[half, None]
    bias = getattr(w, f"{name}_weight_bias", None)
    return Linear(matrix, matrix.new_zeros(height) if bias is None else bias[expert].double()[row])


def _routes(inputs: Inputs) -> Routes:
    if inputs.get("topk_ids") is None:
        return route(inputs["router_logits"], correction_bias_of(inputs["w"]), layer_of(inputs["w"]).routing)
    weights = inputs["topk_weights"].double()
    return Routes(weights, inputs["topk_ids"].long(), torch.zeros_like(weights))


def visits(inputs: Inputs) -> Iterator[Visit]:
    """Each of this rank's experts that is in use."""
    w, (weights, ids, error) = inputs["w"], _routes(inputs)
    layer = layer_of(w)
    for chosen in sorted(set(ids.flatten().tolist())):
        if 0 <= (expert := chosen - layer.first_expert) < layer.local_experts:
            where = (ids == chosen).nonzero(as_tuple=True)
            projections = _linear(w, "w13", expert), _linear(w, "w2", expert)
            yield Visit(where[0], weights[where][:, None], error[where][:, None], *projections)


def gate_factor(gate: torch.Tensor, activation: Activation) -> torch.Tensor:
    gate = gate.clamp_max(activation.limit)
    return gate / (1 + (-activation.alpha * gate).exp())


def up_factor(up: torch.Tensor, activation: Activation) -> torch.Tensor:
    return up.clamp(-activation.limit, activation.limit) + activation.beta


@torch.no_grad()
def evaluate(inputs: Inputs) -> torch.Tensor:
    x, activation = inputs["x"].double(), layer_of(inputs["w"]).activation
    out = torch.zeros(x.shape, dtype=torch.float64, device=x.device)
    for visit in visits(inputs):
        gate, up = visit.gate_up(x[visit.tokens]).chunk(2, dim=1)
        rows = visit.down(gate_factor(gate, activation) * up_factor(up, activation))
        out.index_add_(0, visit.tokens, visit.weights * rows)
    return out
