"""Quantized models that another library has loaded."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

import tokenspeed_kernel as tk
from tokenspeed_kernel.integrations.transformers import internals
from tokenspeed_kernel.integrations.transformers.loading import METHODS
from tokenspeed_kernel.integrations.transformers.moe import holds_experts
from tokenspeed_kernel.integrations.transformers.probing import is_linear
from tokenspeed_kernel.integrations.transformers.quantized import QuantizedLinear
from tokenspeed_kernel.integrations.transformers.quantizer import Quantizer, TskernelConfig
from tokenspeed_kernel.integrations.transformers.replacement import form_of

_HOOK = "ct_decompress_hook"
_NOTE = "_tskernel_adoption"


def adopt(model: Any) -> None:
    """Takes over compressed-tensors' layers. They hold the checkpoint's entries until a first call."""
    if _HOOK not in vars(model):
        return
    settings = model.config.quantization_config.to_dict()
    schemes = {name: getattr(module, "quantization_scheme", None) for name, module in model.named_modules()}
    adopted = {}
    try:
        if settings.get("transform_config") or getattr(model.hf_quantizer.compressor, "transform_config", None):
            raise ValueError("the checkpoint has transforms")
        for name, scheme in schemes.items():
            if scheme is not None:
                adopted[name] = _ours(name, model.get_submodule(name), scheme, settings, model.dtype)
    except ValueError as error:
        # Its first call would dequantize the model, and that fails on modules whose `forward` is ours.
        raise ValueError(
            f"optimize cannot take over from compressed-tensors: {error}. Load the model with "
            "quantization_config=TskernelConfig(), or call it once first, so that the library dequantizes it"
        ) from None
    for name, module in adopted.items():
        model.set_submodule(name, module)
    vars(model).pop(_HOOK).remove()
    if any(map(holds_experts, model.modules())):
        vars(model)[_NOTE] = "Any quantized experts were dequantized when compressed-tensors loaded them"
    model.config.quantization_config = TskernelConfig(**settings | {"quant_method": "compressed-tensors"})
    model.hf_quantizer = Quantizer(model.config.quantization_config)


def _ours(name: str, module: nn.Module, scheme: Any, settings: dict[str, Any], dtype: torch.dtype) -> QuantizedLinear:
    if type(module) is not nn.Linear or internals.children(module) or internals.has_hooks(module):
        raise ValueError(f"it quantizes {name}, which is not a plain linear layer")
    config = {"quant_method": "compressed-tensors", "format": settings.get("format")}
    with torch.inference_mode(False):
        weight = tk.prepare_weight(module.state_dict(), config | {"config_groups": {name: scheme.model_dump()}})
    return QuantizedLinear(weight, dtype)


def advice(model: Any) -> str | None:
    """For a model whose quantized layers were left, or have been dequantized."""
    note, quantizer = vars(model).get(_NOTE), getattr(model, "hf_quantizer", None)
    if note is None and quantizer is not None and not isinstance(quantizer, Quantizer):
        method = getattr(model.quantization_method, "value", model.quantization_method)
        layers = (module for name, module in model.named_modules() if is_linear(module) or name.endswith(".experts"))
        if method in METHODS and None in map(form_of, layers):
            note = f"Another library holds the {method} weights"
    return note and f"{note}. For tskernel's kernels, load the model with quantization_config=TskernelConfig()"
