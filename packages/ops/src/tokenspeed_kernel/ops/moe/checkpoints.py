"""`prepare_experts`: from each expert's entries in a checkpoint to the stacked tensors of a layer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sized
from types import SimpleNamespace
from typing import Any

import attrs
import torch

from tokenspeed_kernel.ops.gemm.checkpoints import Tensors, prepare_weight
from tokenspeed_kernel.ops.gemm.quantized_weight import QuantizedWeight
from tokenspeed_kernel.ops.gemm.schemes import Scheme, read_scheme
from tokenspeed_kernel.ops.moe.formats import ALL, INTEGERS, PER_CHANNEL, PER_TENSOR, Block

_OP = "prepare_experts"
_STACKS = {"gate": "w13", "up": "w13", "down": "w2"}
_ENDS = {
    "values": "weight",
    "scales": "weight_scale",
    "zeros": "weight_zero_point",
    "order": "weight_order",
    "global_scale": "weight_scale_2",
    "input_scale": "input_scale",
    "bias": "weight_bias",
}

Expert = dict[str, QuantizedWeight]


def prepare_experts(
    experts: Iterable[Mapping[str, Tensors]], quantization_config: Mapping[str, Any] | None
) -> SimpleNamespace:
    """One rank's experts as the `w` of `moe_apply`, which still needs `top_k` and any other settings.

    Each expert is {"gate": entries, "up": entries, "down": entries}, with entries as for `prepare_weight`. Without a
    gate the activation is "relu2". The result shares no memory with them, and its `plan_arguments` are for `moe_plan`.
    Their device holds the result and one expert at a time: those of an iterable without a length wait on the host.
    """
    if isinstance(experts, Mapping | torch.Tensor) or not isinstance(experts, Iterable):
        raise TypeError(f"{_OP}: experts must be an iterable with a dict for each, not {type(experts).__name__}")
    try:
        scheme = read_scheme(quantization_config)
    except ValueError as error:
        raise ValueError(f"{_OP}: {error}") from None
    prepared, device = _prepared(experts, quantization_config), None
    if isinstance(experts, Sized):
        count = len(experts)
    else:
        waiting = []
        for expert in prepared:
            device = expert["up"].values.device
            # Also on the host it is a copy, since the caller may load the next expert into the same memory.
            waiting.append({role: _on_host(weight) for role, weight in expert.items()})
            expert.clear()
        count = len(waiting)
        prepared = (waiting.pop(0) for _ in range(count))
    if not count:
        raise ValueError(f"{_OP}: there are no experts")

    stacks = _Stacks(count, scheme, device)
    for expert in prepared:
        stacks.add(expert)
        expert.clear()
    if stacks.filled != count:
        raise ValueError(f"{_OP}: experts has the length {count}, but gave {stacks.filled}")
    return SimpleNamespace(**stacks.attributes)


def _on_host(weight: QuantizedWeight) -> QuantizedWeight:
    copies = {name: x if x.is_meta else x.to("cpu", copy=True) for name, x in weight.tensors().items()}
    return attrs.evolve(weight, **copies)  # type: ignore[arg-type]


def _prepared(experts: Iterable[Mapping[str, Tensors]], config: Mapping[str, Any] | None) -> Iterator[Expert]:
    """Each of them, checked against the first."""
    first: dict[str, dict[str, object]] = {}
    index = 0
    for given in experts:
        if not isinstance(given, Mapping):
            raise TypeError(f"{_OP}: expert {index} must be a dict of its projections, not {type(given).__name__}")
        roles = [role for role, entries in given.items() if entries is not None]
        wanted = list(first) or [role for role in _STACKS if role != "gate" or role in roles]
        if set(roles) != set(wanted):
            raise ValueError(f"{_OP}: expert {index} must have {wanted}, got {roles!s:.200}")
        expert = {role: _weight(f"expert {index}, {role}", given[role], config) for role in wanted}
        outlines = {role: _outline(weight) for role, weight in expert.items()}
        if not first:
            first = outlines
            up = outlines["up"]
            down = {key: up[key] for key in ("format", "device")} | {"shape": list(expert["up"].shape[::-1])}
            _check_alike("expert 0, down", outlines["down"], "up", down)
        for role in wanted:
            _check_alike(f"expert {index}, {role}", outlines[role], "expert 0", first[role])
        if "gate" in expert:
            _check_alike(f"expert {index}, gate", outlines["gate"], "up", outlines["up"])
            _check_one_order(index, expert["gate"].order, expert["up"].order)
        del given
        yield expert
        del expert
        index += 1  # noqa: SIM113 (enumerate would hold this expert while the next is loaded)


def _weight(place: str, entries: Tensors, config: Mapping[str, Any] | None) -> QuantizedWeight:
    try:
        return prepare_weight(entries, config)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{_OP}: {place}: {str(error).removeprefix('prepare_weight: ')}") from None


def _outline(weight: QuantizedWeight) -> dict[str, object]:
    """What all that go into one stack must share."""
    tensors = weight.tensors()
    dtypes = {f"dtype of the {name}": tensors[name].dtype for name in ("values", "scales") if name in tensors}
    sizes = {"shape": list(weight.shape), "block of a scale": list(weight.block)}
    return {"format": weight.format, "device": weight.values.device, **sizes, **dtypes}


def _check_alike(place: str, outline: Mapping[str, object], other: str, wanted: Mapping[str, object]) -> None:
    for key, value in wanted.items():
        if outline[key] != value:
            raise ValueError(f"{_OP}: {place}: the {key} is {outline[key]}, but to go with {other} it must be {value}")


def _check_one_order(index: int, gate: torch.Tensor | None, up: torch.Tensor | None) -> None:
    if gate is not up and (gate is None or up is None or not (gate.is_meta or torch.equal(gate, up))):
        raise ValueError(
            f"{_OP}: expert {index}: gate and up have different g_idx, but a fused layer reads its input in one order"
        )


class _Stacks:
    """The layer's attributes, filled in expert by expert."""

    def __init__(self, count: int, scheme: Scheme, device: torch.device | None) -> None:
        self.count, self.device, self.filled = count, device, 0
        self.block: Block = scheme.block[0] or ALL, scheme.block[1] or ALL
        self.attributes: dict[str, Any] = {}

    def add(self, expert: Expert) -> None:
        if self.filled == self.count:
            raise ValueError(f"{_OP}: experts has the length {self.count}, but gave more")
        if not self.filled:
            self.attributes |= self._settings(expert)
        for name in "w13", "w2":
            weights = [weight for role, weight in expert.items() if _STACKS[role] == name]
            for part, weight in enumerate(weights):
                for field, tensor in weight.tensors().items():
                    self._put(name, field, tensor, weight, part, len(weights))
        self.filled += 1

    def _settings(self, expert: Expert) -> dict[str, Any]:
        up, down = expert["up"], expert["down"]
        plan: dict[str, Any] = {"weight_dtype": "unquant" if up.format == "dense" else up.format}
        settings = {"plan_arguments": plan, "hidden_size": up.shape[1]}
        if up.format == "fp8":
            plan["fp8_scale_block_shape"] = self.block
        if up.format in INTEGERS:
            settings |= {"group_size": up.block[1], "w2_group_size": down.block[1]}
        return settings if "gate" in expert else settings | {"activation": "relu2"}

    def _put(self, name: str, field: str, tensor: torch.Tensor, weight: QuantizedWeight, part: int, parts: int) -> None:
        kind, end = weight.format, _ENDS[field]
        if kind == "fp8" and field in ("zeros", "order"):
            raise ValueError(f"{_OP}: expert {self.filled}: FP8 experts cannot have a {end}")
        if field == "input_scale" and kind != "nvfp4":  # No kernel of the others has a use for a static one.
            return
        if field == "bias":
            self.attributes["plan_arguments"]["with_bias"] = True
        if field == "order":
            part, parts = 0, 1
        elif field in ("scales", "zeros") and kind in INTEGERS and weight.block[0] > 1:
            tensor = tensor.repeat_interleave(weight.block[0], 0)[: weight.shape[0]]
        elif field in ("global_scale", "input_scale") or (field, kind, self.block) == ("scales", "fp8", PER_TENSOR):
            tensor = tensor.reshape(() if parts == 1 else (1,))
        elif (field, kind) == ("scales", "fp8") and self.block != PER_CHANNEL:
            end = "weight_scale_inv"
        shape = [parts * len(tensor), *tensor.shape[1:]] if tensor.ndim else []
        stack = self._stack(f"{name}_{end}", field, shape, tensor, weight)[self.filled]
        if field == "order":
            stack.fill_(-1)
        if tensor.ndim:
            stack = stack.narrow(0, part * len(tensor), len(tensor))
        (stack[:, : tensor.shape[1]] if tensor.ndim == 2 else stack).copy_(tensor)

    def _stack(self, key: str, field: str, shape: list[int], like: torch.Tensor, w: QuantizedWeight) -> torch.Tensor:
        """It is made when an expert first needs it, and is neutral for those that lack it.

        It is widened when an order has more padding than any before.
        """
        old: torch.Tensor | None = self.attributes.get(key)
        if old is not None and (not shape or old.shape[-1] >= shape[-1]):
            return old
        options: dict[str, Any] = {"dtype": like.dtype, "device": self.device or like.device}
        new = torch.empty(self.count, *shape, **options)  # Codes that an order leaves out meet zeros, so any will do.
        if field == "order":
            columns = torch.arange(shape[0], **options)
            new.copy_(columns.where(columns < w.shape[1], -1))
        elif field in ("zeros", "bias") or (field == "scales" and w.format in INTEGERS):
            new.fill_(8 if (field, w.format) == ("zeros", "int4") else 0)
        if old is not None:
            new[..., : old.shape[-1]] = old
        self.attributes[key] = new
        return new
