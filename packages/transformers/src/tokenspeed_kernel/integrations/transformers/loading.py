"""Which quantized checkpoints `from_pretrained` gives to our quantizer, and not to another library's."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from transformers.utils import import_utils

from tokenspeed_kernel.integrations.transformers.quantizer import Quantizer, TskernelConfig

_MODELOPT_FILE = "hf_quant_config.json"
_preferred = ContextVar("preferred", default=False)


def _runs_fp8() -> bool:
    has_fp8 = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)
    return (has_fp8 or import_utils.is_torch_xpu_available()) and _runs_from_the_hub()


def _runs_from_the_hub() -> bool:
    return bool(import_utils.is_kernels_available() and import_utils.is_accelerate_available())


# For each method that we load, whether transformers has what it needs to run such a checkpoint.
METHODS: dict[str, Callable[[], bool]] = {
    "awq": import_utils.is_gptqmodel_available,
    "gptq": lambda: import_utils.is_gptqmodel_available() and import_utils.is_optimum_available(),
    "compressed-tensors": import_utils.is_compressed_tensors_available,
    "fp8": _runs_fp8,
    "mxfp8": _runs_fp8,
    "mxfp4": _runs_from_the_hub,
    "modelopt": lambda: "modelopt" in AUTO_QUANTIZER_MAPPING,
}


@contextlib.contextmanager
def preferring_ours() -> Iterator[None]:
    """For a model that is sure to be optimized."""
    token = _preferred.set(True)
    try:
        yield
    finally:
        _preferred.reset(token)


def choose_quantizer(config: Any, given: Any, find_file: Callable[[str], str | None]) -> Quantizer | None:
    """None leaves the checkpoint to transformers. `given` is the argument `quantization_config`."""
    if given is not None and not isinstance(given, TskernelConfig):
        return None
    is_asked = given is not None or isinstance(getattr(config, "quantization_config", None), TskernelConfig)
    settings = _settings(config, find_file)
    if (method := settings.get("quant_method")) not in METHODS:
        if is_asked:
            found = f"this one's quant_method is {method!r}" if settings else "this one is not quantized"
            raise ValueError(f"TskernelConfig loads checkpoints in {', '.join(METHODS)}, but {found}")
        return None
    # transformers takes FP8 without a block size for blocks of 128, and does not know ModelOpt's layers in it.
    is_misread = method == "fp8" and ("weight_block_size" not in settings or "quantized_layers" in settings)
    they_run, is_dequantized = METHODS[method]() and not is_misread, settings.pop("dequantize", False)
    if not is_asked and (is_dequantized or (they_run and not _preferred.get())):
        return None
    they_load = they_run or (method in ("fp8", "mxfp8", "mxfp4") and not is_misread)
    config.quantization_config = TskernelConfig(**settings)
    return Quantizer(config.quantization_config, has_fallback=they_load and not is_asked)


def _settings(config: Any, find_file: Callable[[str], str | None]) -> dict[str, Any]:
    """ModelOpt may name no method, and its older releases have a file of their own."""
    holders = config, config.get_text_config(decoder=True)
    found = next(filter(None, (getattr(holder, "quantization_config", None) for holder in holders)), None)
    if found is None and (path := find_file(_MODELOPT_FILE)) is not None:
        try:
            found = dict(json.loads(Path(path).read_bytes())["quantization"])
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} has no quantization settings: {error!r}") from None
    settings = dict(found.to_dict() if hasattr(found, "to_dict") else found or {})  # type: ignore[union-attr]
    method = settings.get("quant_method") or ("modelopt" if "quant_algo" in settings else None)
    if isinstance(method, str):
        method = method.lower().replace("compressed_", "compressed-")
        settings["quant_method"] = "modelopt" if method.startswith("modelopt_") else method
    return settings
