"""The quantizer with which `from_pretrained` loads a checkpoint into our modules."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from transformers.quantizers.auto import AutoHfQuantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

import tokenspeed_kernel as tk
from tokenspeed_kernel.integrations.transformers import internals
from tokenspeed_kernel.integrations.transformers.checkpoint import CACHE_ENTRY, Layer, NoModule, find_layers
from tokenspeed_kernel.integrations.transformers.moe import Experts
from tokenspeed_kernel.integrations.transformers.quantized import QuantizedLinear, QuantizedModule
from tokenspeed_kernel.integrations.transformers.quantized_experts import load_experts, recognize_stored

_ROOM = "tskernel_room"
logger = logging.getLogger(__name__)


class TskernelConfig(QuantizationConfigMixin):
    """`from_pretrained(name, quantization_config=TskernelConfig())` loads a quantized checkpoint into tskernel's
    modules, even if another library for it is installed. The loaded model's own holds the checkpoint's settings."""

    def __init__(self, **settings: Any) -> None:
        vars(self).update({"quant_method": "tskernel"}, **settings)


class Quantizer(HfQuantizer):
    """transformers loads all else. Each quantized layer then goes from the files to its device, one at a time."""

    requires_calibration = True

    def __init__(self, config: TskernelConfig, has_fallback: bool = False) -> None:
        super().__init__(config, pre_quantized=True)
        self._has_fallback = has_fallback

    @property
    def is_trainable(self) -> bool:
        return False

    def is_serializable(self) -> bool:
        return True  # `get_state_dict_and_metadata` refuses, and can say why.

    def get_state_dict_and_metadata(self, model: Any) -> tuple[None, dict[str, str]]:
        if any(isinstance(module, QuantizedModule) for module in model.modules()):
            raise ValueError(
                "save_pretrained: tskernel has repacked this model's quantized weights, and cannot write them in the "
                "checkpoint's format; copy the checkpoint's files instead"
            )
        return None, {}

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        settings, files = self.quantization_config.to_dict(), options.get("checkpoint_files")
        try:
            if not files or getattr(model.config, "distributed_config", None) is not None:
                raise NoModule("a quantized checkpoint must come from files, and cannot be sharded")
            if settings.get("transform_config"):
                raise ValueError("quantization_config has a transform_config, and no kernel applies transforms")
            layers, unused = find_layers(model, files, settings)
            modules = [model.get_submodule(layer.name) for layer in layers]
            forms = list(map(recognize_stored, layers, modules))
        except NoModule as reason:
            if not self._has_fallback:
                raise ValueError(f"tskernel cannot load this checkpoint: {reason}") from None
            logger.warning("tskernel leaves this checkpoint to transformers: %s", reason)
            return self._become_theirs(model, settings, options)
        if unused:
            logger.warning(
                "tskernel keeps the KV cache unquantized, so %s and %d more go unused", unused[0], len(unused) - 1
            )
        for layer, module in zip(layers, modules, strict=True):
            _set_aside(model, layer, module)
        dtype = torch.get_default_dtype()  # the model's, while it is built
        dtypes = {name: parameter.dtype for name, parameter in model.named_parameters()}

        def finish(missing: set[str], unexpected: set[str]) -> None:
            _check_complete(model, missing)
            names = {layer.name for layer in layers}
            unexpected -= {key for key in unexpected if CACHE_ENTRY.search(key) or names & set(_owners(model, key))}
            internals.cast_renamed(model, dtypes, dtype)
            for layer, form in zip(layers, forms, strict=True):
                with torch.inference_mode(False), torch.no_grad():
                    model.set_submodule(layer.name, _load(layer, model.get_submodule(layer.name), form, dtype))

        internals.after_loading(model, finish)

    def _become_theirs(self, model: Any, settings: dict[str, Any], options: dict[str, Any]) -> None:
        """`from_pretrained` holds on to this object, and chose it before there was a model to look at."""
        theirs = AutoHfQuantizer.from_config(settings, pre_quantized=True)
        theirs.validate_environment(device_map=options.get("device_map"))
        self.__class__, self.__dict__ = type(theirs), vars(theirs)
        self.preprocess_model(model, **options)


def _set_aside(model: Any, layer: Layer, module: nn.Module) -> None:
    """Hides the module's parameters from transformers, which then only makes room for them on their device."""
    vars(module).update(internals.parameters(module))
    internals.parameters(module).clear()
    module.register_buffer(_ROOM, torch.empty(layer.nbytes, dtype=torch.uint8, device="meta"), persistent=False)
    if model.all_tied_weights_keys.pop(f"{layer.name}.weight", None):  # The checkpoint has a head of its own.
        model.config.tie_word_embeddings = False


def _owners(model: Any, key: str) -> Iterator[str]:
    """The names that a module which holds this key could have."""
    prefix = f"{model.base_model_prefix}."
    while key := key.rpartition(".")[0]:
        yield from (key, key.removeprefix(prefix), prefix + key)


def _check_complete(model: Any, missing: set[str]) -> None:
    """Only a head for another task may be new."""
    needed: Sequence[nn.Module | None] = model.base_model, model.get_output_embeddings()
    modules = {module for part in needed if part is not None for module in part.modules()}
    if keys := sorted(key for key in missing if model.get_submodule(key.rpartition(".")[0]) in modules):
        raise ValueError(f"the checkpoint lacks {', '.join(keys[:3])}" + f" and {len(keys) - 3} more" * (len(keys) > 3))


def _load(layer: Layer, module: Any, form: Experts | None, dtype: torch.dtype) -> nn.Module:
    device = internals.buffers(module).pop(_ROOM).device
    try:
        if form is not None:
            return load_experts(layer, module, form, device, dtype)
        entries = layer.parts[None].read(device)
        if module.bias is not None and "bias" not in entries:
            raise ValueError("the entry bias is missing")
        # AutoGPTQ wrote zeros for a layer without a bias.
        if module.bias is None and "bias" in entries and not entries["bias"].any():
            del entries["bias"]
        weight = tk.prepare_weight(entries, layer.config)
        if weight.shape != module.weight.shape:
            raise ValueError(f"its weight is {list(weight.shape)}, but the model's is {list(module.weight.shape)}")
        return QuantizedLinear(weight, dtype)
    except ValueError as error:
        raise ValueError(f"tskernel cannot load {layer.name}: {error}") from None
