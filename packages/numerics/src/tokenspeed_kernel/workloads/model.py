"""A model as one tensor-parallel rank holds it: sizes and weight formats, and no tensors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from types import SimpleNamespace

import attrs
import torch

from tokenspeed_kernel.ops.gemm.quantized_weight import QuantizedWeight
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.workloads.weights import Weights

__all__ = ["Model"]


@attrs.frozen
class Linear:
    outputs: int
    inputs: int
    weights: Weights = attrs.Factory(Weights)
    bias: bool = False
    parts: tuple[int, ...] = ()
    """The outputs of each layer, if it joins several that were quantized apart."""

    def prepared(self, dtype: torch.dtype, platform: PlatformInfo) -> QuantizedWeight:
        """On the meta device."""
        weight = self.weights.joined(self.parts or [self.outputs], self.inputs, dtype, self.bias)
        assert weight is not None
        return attrs.evolve(weight, platform=platform)


@attrs.frozen
class Norm:
    """An RMS norm. Here and below, `part` is the name that reports give it."""

    part: str
    width: int
    residual: bool = False
    gemma: bool = False
    rows: int = 1
    """For each token."""


@attrs.frozen
class Activation:
    """That of a gated MLP."""

    part: str
    name: str
    """As `act_and_mul_quantize_fp8` has it."""


@attrs.frozen
class Product:
    """A GEMM, and any op `before` it whose result nothing else reads. That op also quantizes for an FP8 GEMM."""

    part: str
    linear: Linear
    before: Norm | Activation | None = None
    is_wide: bool = False
    """Whether its result is float32."""


@attrs.frozen
class Rope:
    rotary_dim: int
    is_neox: bool


@attrs.frozen(kw_only=True)
class Attention:
    """All that lies between the projections."""

    q_heads: int
    kv_heads: int
    head_dim: int
    v_dim: int
    qk_norm: Norm | None
    rope: Rope | None
    sinks: bool
    window_left: int
    cap: float


@attrs.frozen(kw_only=True)
class LatentAttention:
    """DeepSeek's, from the queries, the normed latent and the rotary key on."""

    kv_up: Linear
    heads: int
    nope_dim: int
    rope_dim: int
    v_dim: int
    is_neox: bool | None
    """None if it is not known, which leaves the rotation out."""

    @property
    def kv_lora_rank(self) -> int:
        return self.kv_up.inputs


@attrs.frozen
class Router:
    linear: Linear
    top_k: int
    normalize: bool
    groups: tuple[int, int] | None
    """`n_group` and `topk_group` of DeepSeek's sigmoid routing. None is a softmax."""
    routed_scaling_factor: float
    is_wide: bool
    """Whether its logits are float32."""

    @property
    def product(self) -> Product:
        return Product("router", self.linear, is_wide=self.is_wide)


@attrs.frozen(kw_only=True)
class Experts:
    """Every expert, with this rank's share of its intermediate size."""

    router: Router | None
    """None if they get their routes from elsewhere."""
    count: int
    top_k: int
    hidden_size: int
    intermediate_size: int
    weights: Weights
    activation: str
    """As `moe_plan` names it."""
    swiglu: tuple[float, float | None, float] | None
    """Its alpha, limit and beta."""
    interleaved: bool
    bias: bool

    def prepared(self, dtype: torch.dtype) -> SimpleNamespace:
        """One of them, on the meta device."""
        sizes = self.hidden_size, self.intermediate_size
        return self.weights.one_expert(*sizes, dtype, self.bias, is_gated=self.activation != "relu2")


Block = Norm | Product | Attention | LatentAttention | Router | Experts


@attrs.frozen
class Gap:
    """A module whose work is not among the calls, or only in part."""

    module: str
    reason: str
    layers: int
    """How many have it. It is 0 for a module outside them, such as the embedding."""


@attrs.frozen(kw_only=True)
class Model:
    name: str
    architecture: str
    """The `model_type` of the decoder's config."""
    tp: int
    dtype: torch.dtype
    hidden_size: int
    vocab_size: int
    """Of the logits that are gathered from all ranks."""
    layers: tuple[tuple[Block, ...], ...] = attrs.field(repr=lambda layers: f"<{len(layers)}>")
    norm: Norm | None
    head: Linear
    gaps: tuple[Gap, ...]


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
