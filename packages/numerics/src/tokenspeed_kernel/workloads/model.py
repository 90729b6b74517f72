"""A model as one tensor-parallel rank holds it: sizes and weight formats, and no tensors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import attrs
import torch

from tokenspeed_kernel.platform import PlatformInfo

__all__ = ["Attention", "Experts", "LatentAttention", "Layer", "Linear", "Mlp", "Model"]

FP8_BLOCK = 128
# What makes a fused norm or activation give MXFP8.
MXFP8_OPTIONS = {"group_size": 32, "scale_encoding": "ue8m0"}


@attrs.frozen
class Linear:
    outputs: int
    inputs: int
    weights: str = "unquant"
    """One of `WEIGHT_FORMATS`."""
    bias: bool = False

    @property
    def is_fp8(self) -> bool:
        """Whether its activations are rounded to FP8."""
        return self.weights.startswith("fp8") or self.weights == "mxfp8"

    def takes_fp4(self, platform: PlatformInfo) -> bool:
        """Whether its activations are rounded to 4 bits, which gains nothing without FP4 tensor cores."""
        return self.weights == "nvfp4" and "tensor_core:f4" in platform.features


@attrs.frozen(kw_only=True)
class Attention:
    qkv: Linear
    out: Linear
    q_heads: int
    kv_heads: int
    head_dim: int
    qk_norm: bool = False
    sinks: bool = False
    window_left: int = -1


@attrs.frozen(kw_only=True)
class LatentAttention:
    """DeepSeek's. `down` gives the compressed query if there is one, then the latent, then the rotary key."""

    down: Linear
    q: Linear
    """From the compressed query, or from the hidden state if `q_lora_rank` is 0."""
    kv_up: Linear
    out: Linear
    heads: int
    q_lora_rank: int
    kv_lora_rank: int
    nope_dim: int
    rope_dim: int
    v_dim: int
    is_neox: bool


@attrs.frozen
class Mlp:
    gate_up: Linear
    down: Linear


@attrs.frozen(kw_only=True)
class Experts:
    """Every expert, with this rank's share of its intermediate size."""

    router: Linear
    top_k: int
    intermediate_size: int
    weight_dtype: str
    """As `moe_plan` names it."""
    normalize: bool = True
    groups: tuple[int, int] | None = None
    """`n_group` and `topk_group` of DeepSeek's sigmoid routing, whose logits are float32. None is a softmax."""
    routed_scaling_factor: float = 1.0
    swiglu: tuple[float, float] | None = None
    """Alpha and the limit of GPT-OSS's activation, whose gate and up rows are interleaved. None is SiLU."""
    bias: bool = False
    shared: Mlp | None = None

    @property
    def count(self) -> int:
        return self.router.outputs


@attrs.frozen
class Layer:
    attention: Attention | LatentAttention
    mlp: Mlp | Experts


@attrs.frozen(kw_only=True)
class Model:
    name: str
    architecture: str
    """The config's `model_type`."""
    tp: int
    dtype: torch.dtype
    hidden_size: int
    vocab_size: int
    """Of the logits that are gathered from all ranks."""
    layers: tuple[Layer, ...] = attrs.field(repr=lambda layers: f"<{len(layers)}>")
    head: Linear


@attrs.frozen
class Cache:
    """The paged KV cache."""

    page_size: int
    dtype: torch.dtype

    @classmethod
    def of(cls, model: Model, platform: PlatformInfo, page_size: int, kv_dtype: str | None) -> Cache:
        check_sizes(page_size=[page_size])
        if kv_dtype not in (None, "fp8"):
            raise ValueError(f"kv_dtype must be 'fp8', or None for the model's dtype; got {kv_dtype!r}")
        return cls(page_size, platform.fp8e4m3fn.dtype if kv_dtype else model.dtype)

    @property
    def is_fp8(self) -> bool:
        return self.dtype.itemsize == 1


def check_sizes(**named: Iterable[object]) -> None:
    for name, sizes in named.items():
        for size in sizes:
            if type(size) is not int or size < 1:
                raise ValueError(f"{name} takes positive integers, got {size!r}")


def step_sizes(
    platform: PlatformInfo, batches: Sequence[int] | None, prefills: Sequence[int] | None
) -> tuple[Sequence[int], Sequence[int]]:
    """The requests of each decode step, and the tokens of each prefill: the given ones, checked, or the usual ones.

    A CPU runs the references, so it gets few.
    """
    if batches is None:
        batches = (1, 8) if platform.is_cpu else (1, 2, 4, 8, 16, 32, 64, 128, 256)
    if prefills is None:
        prefills = (32,) if platform.is_cpu else (512, 1024, 2048, 4096, 8192)
    check_sizes(batches=batches, prefills=prefills)
    return batches, prefills
