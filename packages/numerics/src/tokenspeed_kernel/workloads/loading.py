"""`load_model`: a model's name and options to the sizes and formats of one tensor-parallel rank."""

from __future__ import annotations

import os

import torch

from tokenspeed_kernel.benchmark.weight_formats import WEIGHT_FORMATS
from tokenspeed_kernel.workloads.config import Config, read_config
from tokenspeed_kernel.workloads.model import Model, check_sizes

__all__ = ["load_model"]

# Engines serve a float32 checkpoint in 16 bits.
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.bfloat16}


def load_model(
    name: str | os.PathLike[str], *, tp: int = 1, weights: str | None = None, dtype: torch.dtype | None = None
) -> Model:
    """One of `tp` ranks of the model whose config is in this folder or file, or on the hub under this name.

    `weights` replaces the config's quantization, as in an engine that quantizes at load, and `dtype` its dtype.
    """
    check_sizes(tp=[tp])
    if weights is not None and weights not in WEIGHT_FORMATS:
        raise ValueError(f"weights must be one of {', '.join(WEIGHT_FORMATS)}; got {weights!r}")
    if dtype not in (None, *_DTYPES.values()):
        raise ValueError(f"dtype must be torch.bfloat16 or torch.float16; got {dtype!r}")
    label, entries = read_config(name, quantization=weights is None)
    try:
        config = Config(entries)
        stored = _dtype_name(config)
        if dtype is None and stored not in _DTYPES:
            raise ValueError(f"the dtype {stored!r:.60} is not supported, only {', '.join(_DTYPES)}")
        dtype = dtype or _DTYPES[stored]

        from tokenspeed_kernel.workloads.building import build_model  # Importing transformers takes seconds.

        return build_model(label, config, dtype, getattr(torch, stored) if stored in _DTYPES else dtype, tp, weights)
    except ValueError as error:
        raise ValueError(f"{os.fspath(name)}: {error}") from error


def _dtype_name(config: Config) -> str:
    given = (part.text(key) for part in (config.section("text_config"), config) for key in ("dtype", "torch_dtype"))
    return next(filter(None, given), "bfloat16").removeprefix("torch.")
