"""Finding a checkpoint's quantized layers, and the modules of the model that they belong to."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Transpose, WeightRenaming
from transformers.modeling_utils import load_state_dict

from tokenspeed_kernel.integrations.transformers.moe import holds_experts
from tokenspeed_kernel.integrations.transformers.quantization_rules import Settings, read_rules

_QUANTIZED = re.compile(r"^qweight$|weight_packed|weight_scale|scale_inv$|_proj_blocks$")
_ALIASES = {"scale": "weight_scale_inv", "qscale_weight": "weight_scale_inv"}
_EXPERT = re.compile(r"(.+)\.(\d+)\.(\w+)")
_PROJECTIONS = {"gate_proj": "gate", "w1": "gate", "up_proj": "up", "w3": "up", "down_proj": "down", "w2": "down"}
# What rounds the keys, values and queries of attention, which stay in the model's dtype here.
CACHE_ENTRY = re.compile(r"(^|\.)(([qkv]|kv|prob)_(scale|zero_point)|[kv]_proj\.([kv]_bias|output_scale))$")


class NoModule(ValueError):
    """The checkpoint may be sound, but no module of ours can take this part of it."""


@attrs.frozen
class Stored:
    """The tensors under one name of the checkpoint, by suffix. They are mapped from its files, and not yet read."""

    name: str
    entries: dict[str, Tensor]

    @property
    def is_quantized(self) -> bool:
        return any(
            _QUANTIZED.search(suffix) or (tensor.itemsize == 1 and (suffix == "weight" or tensor.is_floating_point()))
            for suffix, tensor in self.entries.items()
        )

    def read(self, device: torch.device) -> dict[str, Tensor]:
        return {_ALIASES.get(suffix, suffix): tensor.to(device, copy=True) for suffix, tensor in self.entries.items()}


@attrs.frozen
class Layer:
    """A linear layer, or the experts of one block."""

    name: str  # in the model
    config: Settings
    parts: dict[tuple[int, str] | None, Stored]  # by expert and projection, if the checkpoint has them apart

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for part in self.parts.values() for tensor in part.entries.values())


def find_layers(model: Any, files: Iterable[str], settings: Settings) -> tuple[list[Layer], list[str]]:
    """Also returns the checkpoint's keys that only quantize a KV cache. A layer without quantized entries is dense."""
    rules = read_rules(settings, getattr(model.config, "expert_dtype", None))
    tensors = {key: tensor for file in files for key, tensor in load_state_dict(file).items()}
    unused = sorted(filter(CACHE_ENTRY.search, tensors))
    by_name: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key in sorted(tensors.keys() - unused):
        name, _, suffix = key.rpartition(".")
        by_name[name][suffix] = tensors[key]

    names = _Names(model)
    found: dict[str, dict[tuple[int, str] | None, Stored]] = defaultdict(dict)
    for stored in map(Stored, by_name, by_name.values()):
        if (place := names.place(stored)) is not None:
            found[place[0]][place[1]] = stored
    found = {name: parts for name, parts in found.items() if any(part.is_quantized for part in parts.values())}
    # A config may go by either name.
    both = {part.name: (part.name, names.renamed(part.name)) for parts in found.values() for part in parts.values()}
    configs = rules.configs(list(both.values()))
    layers = []
    for name, parts in found.items():
        module = names.modules[name]
        if not (holds_experts(module) or type(module).forward is nn.Linear.forward):
            raise NoModule(f"{name} is quantized, but {type(module).__name__} is not a linear layer or experts")
        layers.append(
            Layer(name, _shared(parts.values(), {p.name: configs[both[p.name]] for p in parts.values()}), parts)
        )
    return layers, unused


def _shared(parts: Iterable[Stored], configs: Mapping[str, Settings | None]) -> Settings:
    first, config = next(iter(configs.items()))
    for part in parts:
        if configs[part.name] is None and part.is_quantized:
            entries = ", ".join(part.entries)
            raise ValueError(f"{part.name} has quantized entries ({entries}), but quantization_config leaves it out")
        if configs[part.name] != config or not part.is_quantized:
            raise NoModule(f"the experts of a layer must share one format, but {first} and {part.name} do not")
    assert config is not None
    return config


class _Names:
    """Takes the checkpoint's names to the model's, as transformers does for the tensors that it loads."""

    def __init__(self, model: Any) -> None:
        transforms = get_model_conversion_mapping(model)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters: list[Any] = [each for each in transforms if not isinstance(each, WeightRenaming)]
        self._prefix = f"{model.base_model_prefix}."
        self.modules: dict[str, nn.Module] = dict(model.named_modules())
        self._parameters = dict(model.named_parameters())

    def renamed(self, name: str) -> str:
        key = f"{name}.weight"
        for renaming in self._renamings:
            key = renaming.rename_source_key(key)[0]
        return key.removesuffix(".weight")

    def _among(self, known: Mapping[str, object], name: str) -> str | None:
        return next(
            (each for each in (name, name.removeprefix(self._prefix), self._prefix + name) if each in known), None
        )

    def place(self, stored: Stored) -> tuple[str, tuple[int, str] | None] | None:
        """The module, and the part of it. None for what the model lacks, which transformers reports."""
        name = self.renamed(stored.name)
        if module := self._among(self.modules, name) or self._among(self.modules, stored.name):
            for suffix in ("weight", *stored.entries) if stored.is_quantized else ():
                self._check_unconverted(stored, f"{name}.{suffix}")
            return module, None
        expert = _EXPERT.fullmatch(name)
        if expert and (module := self._among(self.modules, expert[1])) and holds_experts(self.modules[module]):
            return module, (int(expert[2]), _PROJECTIONS.get(expert[3], expert[3]))
        if stored.is_quantized:
            if self._among(self._parameters, name):
                raise NoModule(f"{stored.name} is quantized, but is not a layer of the model")
            self._check_unconverted(stored, f"{name}.weight")
        return None

    def _check_unconverted(self, stored: Stored, key: str) -> None:
        """transformers splits, joins or permutes some weights, which it cannot do to packed ones."""
        for converter in self._converters:
            target, pattern = converter.rename_source_key(key)
            is_stack = not key.endswith(".weight") and all(isinstance(each, Transpose) for each in converter.operations)
            if pattern is not None and not is_stack and self._among(self._parameters, target):
                raise NoModule(f"{stored.name} is quantized, and would have to be rearranged into {target}")
