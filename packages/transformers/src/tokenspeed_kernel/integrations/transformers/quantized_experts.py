"""The experts of a quantized checkpoint."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import attrs
import torch
from torch import Tensor, nn

import tokenspeed_kernel as tk
from tokenspeed_kernel.integrations.transformers import internals
from tokenspeed_kernel.integrations.transformers.checkpoint import Layer, NoModule, Stored
from tokenspeed_kernel.integrations.transformers.moe import Experts, holds_experts, recognize_experts
from tokenspeed_kernel.integrations.transformers.probing import attempt, probing
from tokenspeed_kernel.integrations.transformers.quantized import QuantizedModule, autocast
from tokenspeed_kernel.integrations.transformers.replacement import Form

_STACKS = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}
# The endings of a stack's names, and the entries of one layer that they stand for.
_MXFP4 = {"_blocks": "weight_packed", "_scales": "weight_scale", "_bias": "bias"}
_FP8 = {"": "weight", "_scale_inv": "weight_scale_inv", "_activation_scale": "activation_scale", "_bias": "bias"}


class QuantizedExperts(QuantizedModule):
    def __init__(self, prepared: Mapping[str, Any], form: Experts, dtype: torch.dtype) -> None:
        super().__init__({name: value for name, value in prepared.items() if isinstance(value, Tensor)}, dtype)
        self._settings = {name: value for name, value in prepared.items() if not isinstance(value, Tensor)}
        self.request, self.form = self._settings.pop("plan_arguments"), form
        self.num_experts = len(prepared["w2_weight"])

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x = autocast(hidden_states)
        if torch.is_grad_enabled() and (x.requires_grad or top_k_weights.requires_grad):
            result: Tensor = _WithoutGradient.apply(self, x, top_k_index, top_k_weights)  # type: ignore[no-untyped-call]
            return result
        return self.run(x, top_k_index, top_k_weights)

    def run(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        result: Tensor = self.form.apply(self._settings | internals.buffers(self), self.request, x, ids, weights)
        return result

    def extra_repr(self) -> str:
        return f"num_experts={self.num_experts}, format={self.request['weight_dtype']}"


class _WithoutGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, module: QuantizedExperts, *args: Tensor) -> Tensor:
        return module.run(*(tensor.detach() for tensor in args)).detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise RuntimeError("tskernel's quantized experts have no gradient; train a model with 16-bit weights")


@attrs.frozen
class Loaded(Form):
    arity: ClassVar[int] = 3

    name: str  # of the format

    @property
    def description(self) -> str:
        return f"fused {self.name} experts"

    @property
    def compiles_by_size(self) -> bool:
        return True

    def run(self, module: Any, *args: Tensor) -> Any:
        return module.run(*args)


def recognize_loaded(module: nn.Module) -> Loaded | None:
    return Loaded(module.request["weight_dtype"].upper()) if type(module) is QuantizedExperts else None


def recognize_stored(layer: Layer, module: Any) -> Experts | None:
    """What transformers' experts would compute with the dequantized weights. None for a linear layer."""
    if not holds_experts(module):
        return None
    with probing(torch.device("cuda" if torch.cuda.is_available() else "cpu")):
        form = attempt(recognize_experts, module)
    if not isinstance(form, Experts):
        raise NoModule(f"{layer.name} has no kernel: {form or 'its weights are of an unknown kind'}")
    _apart(layer, module, form)
    return form


def load_experts(
    layer: Layer, module: Any, form: Experts, device: torch.device, dtype: torch.dtype
) -> QuantizedExperts:
    experts = _apart(layer, module, form)
    count, hidden, inner = (module.down_proj.mT if form.transposed else module.down_proj).shape
    if missing := [index for index in range(count) if index not in experts]:
        raise ValueError(f"the checkpoint lacks expert {missing[0]}")
    if len(experts) > count:
        raise ValueError(f"the checkpoint has {len(experts)} experts, but the model has {count}")
    if getattr(module, "down_proj_bias", None) is not None:
        for part in (part for expert in experts.values() for part in expert.values() if "bias" not in part.entries):
            raise ValueError(f"the entry bias of {part.name} is missing")
    prepared = vars(tk.prepare_experts(_Reader(experts, device), layer.config))
    rows = inner if form.activation == "relu2" else 2 * inner
    if (found := (prepared["w13_weight"].shape[1], prepared["w2_weight"].shape[1])) != (rows, hidden):
        raise ValueError(f"its projections have {list(found)} outputs, but the model's have {[rows, hidden]}")
    return QuantizedExperts(prepared, attrs.evolve(form, transposed=False, interleaved=False), dtype)


@attrs.frozen
class _Reader:
    """It has a length, so `prepare_experts` can stack each expert as it is read."""

    experts: Mapping[int, Mapping[str, Stored]]
    device: torch.device

    def __len__(self) -> int:
        return len(self.experts)

    def __iter__(self) -> Iterator[dict[str, dict[str, Tensor]]]:
        for index in range(len(self)):
            yield {role: part.read(self.device) for role, part in self.experts[index].items()}


def _apart(layer: Layer, module: Any, form: Experts) -> dict[int, dict[str, Stored]]:
    """Each expert's projections."""
    experts: dict[int, dict[str, Stored]] = defaultdict(dict)
    for place, part in layer.parts.items():
        if place is None and len(layer.parts) == 1:
            return _unstacked(part, module, form)
        if place is None or place[1] not in ("gate", "up", "down"):
            raise NoModule(f"{part.name} is not the gate, up or down projection of one expert")
        experts[place[0]][place[1]] = part
    return experts


def _unstacked(stored: Stored, module: Any, form: Experts) -> dict[int, dict[str, Stored]]:
    """GPT-OSS's MXFP4 and some FP8 checkpoints stack their experts, with gate and up in one matrix."""
    is_fp8 = "down_proj" in stored.entries
    known = {stack + end: (stack, entry) for stack in _STACKS for end, entry in (_FP8 if is_fp8 else _MXFP4).items()}
    if (unknown := stored.entries.keys() - known.keys()) or (is_fp8 and (form.interleaved or form.transposed)):
        raise NoModule(f"no kernel reads {stored.name}.{min(unknown or stored.entries)} as it is stacked")
    # Qwen3-VL's have their inputs first. One of the two matrices is not square.
    shapes = [(stored.entries[name].shape, getattr(module, name).shape) for name in _STACKS if name in stored.entries]
    is_transposed = any(found != wanted for found, wanted in shapes)
    experts: dict[int, dict[str, Stored]] = defaultdict(dict)
    for suffix, whole in stored.entries.items():
        stack, entry = known[suffix]
        whole = whole.flatten(2) if whole.ndim == 4 else whole.mT if is_transposed and whole.ndim == 3 else whole
        for index, tensor in enumerate(whole):
            parts = [tensor] * len(_STACKS[stack])  # A scale for the whole matrix serves both.
            if len(parts) == 2 and tensor.numel() > 1:
                parts = [tensor[0::2], tensor[1::2]] if form.interleaved else list(tensor.tensor_split(2))
            for role, part in zip(_STACKS[stack], parts, strict=True):
                experts[index].setdefault(role, Stored(f"{stored.name}.{stack}", {})).entries[entry] = part
    return experts
