"""Causal self-attention.

A module of the usual shape runs as one GEMM, one kernel for RoPE and the KV store, attention and another GEMM. Any
other keeps its own code, with our op as its attention function.
"""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterator
from itertools import permutations, product
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, DynamicCache

import tokenspeed_kernel as tk
from tokenspeed_kernel.integrations.transformers import internals
from tokenspeed_kernel.integrations.transformers.kv import (
    KV,
    Dense,
    Paged,
    Requests,
    Softmax,
    causal_mask,
    left_padding,
    once_a_pass,
)
from tokenspeed_kernel.integrations.transformers.linear import pack_together, project
from tokenspeed_kernel.integrations.transformers.norm import Norm
from tokenspeed_kernel.integrations.transformers.probing import (
    SCALES,
    TOKENS,
    Mismatch,
    attempt,
    calls_of,
    close,
    is_linear,
    noise,
    stand_in,
)
from tokenspeed_kernel.integrations.transformers.replacement import Form, form_of, suits
from tokenspeed_kernel.ops.tensors import is_capturing

_IMPLEMENTATION = "tskernel"
_POSITIONS = "position_embeddings", "position_ids"
_LARGEST_HEAD = 512


@attrs.frozen
class Heads:
    queries: int
    keys: int
    size: int
    value_size: int


@attrs.frozen
class Rope:
    width: int  # of the model's cosines, which often hold each frequency twice
    pairs: int
    neox: bool

    def table(self, cos: Tensor, sin: Tensor, batch: int) -> tuple[Tensor, Tensor]:
        """Each token's row, and the rows."""
        halves = (tensor[..., : self.pairs].expand(batch, -1, -1) for tensor in (cos, sin))
        table = torch.cat(list(halves), dim=-1).flatten(0, 1)
        return torch.arange(len(table), dtype=torch.int32, device=table.device), table


@attrs.frozen
class Fusion:
    """The parts of a module of the usual shape, by the names of its children and parameters."""

    qkv: tuple[str, ...]
    out: str
    norms: tuple[str, ...]  # those of q and k, or none
    norm: Norm | None
    rope: Rope | None
    scale: float | None
    cap: float
    sinks: str | None

    def fits(self, x: Tensor, embeddings: Any) -> bool:
        if self.rope is None:
            return True
        return isinstance(embeddings, tuple) and embeddings[0].shape[1:] == (x.shape[1], self.rope.width)


class _Passthrough:
    """The cache of a module that runs its own code, when the keys are stored after that, as it attends."""

    def __init__(self) -> None:
        self.stored: list[tuple[Tensor, Tensor]] = []

    def update(self, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.stored.append((k, v))
        return k, v


@attrs.frozen
class Attention(Form):
    layer: int
    window_left: int
    heads: Heads
    cache_name: str
    latent: bool  # transformers caches something else than the keys and values that are attended to
    fusion: Fusion | None = None

    @property
    def description(self) -> str:
        return "attention, in the module's own code" if self.fusion is None else "fused attention"

    def pack(self, module: nn.Module) -> None:
        if self.fusion is not None:
            pack_together(module, self.fusion.qkv)

    def absorbed(self, module: nn.Module) -> Collection[str]:
        return [name for name, child in module.named_children() if self.fusion and not is_linear(child)]

    def forward(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kwargs = dict(kwargs)
        x = args[0] if args else kwargs.pop("hidden_states", None)
        if len(args) > 1 or not suits(x) or x.ndim != 3 or not x.numel():
            return NotImplemented
        cache = internals.cache_in(kwargs)
        kv = cache if isinstance(cache, KV) else self._dense(module, x, cache, kwargs)
        return NotImplemented if kv is None else (self.attend(module, x, kwargs, kv), None)

    def _dense(self, module: nn.Module, x: Tensor, cache: Any, kwargs: dict[str, Any]) -> Dense | None:
        """None unless the call asks for causal attention over a batch that is padded on the left, and nothing more."""
        implementation, mask = internals.attention_implementation(module.config), kwargs.get("attention_mask")
        tensors = {name for name, value in kwargs.items() if isinstance(value, Tensor)}
        if (
            implementation not in ("sdpa", "eager")
            or not (cache is None or type(cache) is DynamicCache)
            or tensors - {"attention_mask", *_POSITIONS}
            or kwargs.get("output_attentions", getattr(module.config, "output_attentions", False))
            or kwargs.get("is_causal") is False
        ):
            return None
        batch, tokens = x.shape[:2]
        keys = tokens if cache is None else cache.get_mask_sizes(tokens, self.layer)[0]
        if mask is None:  # For SDPA that means causal, with the first query at the first key and no window.
            causal = implementation == "sdpa" and tokens in (1, keys) and not 0 <= self.window_left < keys - 1
            return Dense(cache, self.layer, batch, None) if causal else None
        if type(mask) is not Tensor or mask.shape != (batch, 1, tokens, keys) or is_capturing(mask):
            return None
        if not (mask.is_floating_point() or (mask.dtype == torch.bool and implementation == "sdpa")):
            return None
        causal, padding = once_a_pass(mask, self.window_left, self.layer, lambda: left_padding(mask, self.window_left))
        return Dense(cache, self.layer, batch, padding) if causal else None

    def attend(self, module: nn.Module, x: Tensor, kwargs: dict[str, Any], kv: KV) -> Tensor:
        """`x` is [batch, tokens, hidden size], and `kwargs` are those of the module's `forward`."""
        embeddings = kwargs.get("position_embeddings")
        if self.fusion is not None and self.fusion.fits(x, embeddings):
            return self._fused(module, self.fusion, x, embeddings, kv)

        def attend(q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
            softmax = Softmax(
                options.get("scaling"), self.window_left, options.get("softcap") or 0.0, options.get("s_aux")
            )
            if isinstance(kv, Dense):  # The module has updated the cache.
                return kv.attend_to_all(q, k, v, softmax)
            q, k, v = (tensor[0].transpose(0, 1) for tensor in (q, k, v))
            kv.store(k, v)
            return kv.attend(q, k, v, softmax)[None]

        if not isinstance(kv, Dense):
            kwargs = {name: value for name, value in kwargs.items() if name not in internals.CACHE_NAMES}
            kwargs |= {self.cache_name: _Passthrough(), "attention_mask": None}
        result: Tensor = _with_function(module, attend)(x, **kwargs)[0]
        return result

    def _fused(self, module: nn.Module, fusion: Fusion, x: Tensor, embeddings: Any, kv: KV) -> Tensor:
        heads, rope = self.heads, fusion.rope
        qkv = project(module, fusion.qkv, x.flatten(0, 1)).unflatten(1, (-1, heads.size))
        q, k, v = qkv.split_with_sizes([heads.queries, heads.keys, heads.keys], dim=1)
        if fusion.norm is not None:
            q_weight, k_weight = (internals.children(module)[name].weight for name in fusion.norms)
            q, k = tk.qk_rmsnorm(q, k, q_weight, k_weight, fusion.norm.eps, gemma=fusion.norm.gemma)
        if rope is None:
            kv.store(k, v)
        else:
            cos, sin = embeddings
            rows, table = once_a_pass(cos, rope, self.layer, lambda: rope.table(cos, sin, len(x)))
            store = None
            if (destination := kv.destination()) is not None:
                k_cache, v_cache, slots = destination
                store = tk.FusedSetKVBufferArg(v, k_cache, v_cache, k_scale=None, v_scale=None, cache_loc=slots)
            tk.apply_rope(rows, q, k, heads.size, table, rope.neox, fused_set_kv_buffer_arg=store, enable_pdl=True)
        sinks = None if fusion.sinks is None else getattr(module, fusion.sinks)
        out = kv.attend(q, k, v, Softmax(fusion.scale, self.window_left, fusion.cap, sinks))
        return project(module, [fusion.out], out.flatten(1)).view(*x.shape[:2], -1)


def _with_function(module: nn.Module, attend: Any) -> nn.Module:
    """A twin of the module that calls `attend` as its attention function. The model's own config stays as it is."""
    AttentionInterface.register(_IMPLEMENTATION, _attention_function)
    config = internals.with_attention(module.config, _IMPLEMENTATION)
    return internals.twin(module, config=config, tskernel_attend=attend)


def _attention_function(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    return module.tskernel_attend(q, k, v, attention_mask, options), None


def is_attention(module: nn.Module) -> bool:
    return isinstance(getattr(module, "layer_idx", None), int) and hasattr(module, "is_causal")


def recognize_attention(module: nn.Module, width: int, window_left: int, given: dict[str, Any]) -> Attention:
    """`given` has the arguments that the model passed to the module's layer for the probe's tokens."""
    accepted = inspect.signature(type(module).forward).parameters
    cache_name = next((name for name in internals.CACHE_NAMES if name in accepted), None)
    if cache_name is None or not module.is_causal:
        raise Mismatch("it is not causal self-attention with a cache")
    positions = {name: given[name] for name in _POSITIONS if name in given}
    mask = torch.where(causal_mask(TOKENS, TOKENS, window_left), 0.0, torch.finfo(torch.float32).min)[None, None]
    probe = stand_in(module)

    def original(module: nn.Module, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        cache = _Passthrough()
        result = module(x, attention_mask=mask, **positions, **{cache_name: cache})
        if len(cache.stored) != 1 or len(result) != 2:
            raise Mismatch("it does not cache keys and values of its own")
        return result[0], *cache.stored[0]

    cases = [(scale, x, *original(probe, x)) for scale in SCALES for x in [noise(1, TOKENS, width) * scale]]

    seen = []

    def observe(q: Tensor, k: Tensor, v: Tensor, passed: Any, options: dict[str, Any]) -> Tensor:
        seen.append((q, k, v, passed, options))
        return v.new_zeros(1, TOKENS, q.shape[1], v.shape[3])

    calls = calls_of(probe.named_children())
    _, *cached = original(_with_function(probe, observe), cases[0][1])
    order = [call.name for call in calls]
    if len(seen) != 1 or seen[0][3] is not mask:
        raise Mismatch("it does not hand its mask to one call of transformers' attention interface")
    q, k, v, _, options = seen[0]
    heads = Heads(q.shape[1], k.shape[1], k.shape[3], v.shape[3])
    if max(heads.size, heads.value_size) > _LARGEST_HEAD:
        raise Mismatch(f"its heads are larger than {_LARGEST_HEAD}")
    latent = not (close(k, cached[0]) and close(v, cached[1]))
    plain = Attention(module.layer_idx, window_left, heads, cache_name, latent)  # type: ignore[arg-type]

    def matches(form: Attention) -> bool:
        for scale, x, result, keys, values in cases:
            ours, k_cache, v_cache = _in_two_steps(form, probe, x, positions)
            if not close(ours, result, scale):
                return False
            if not (latent or (close(k_cache, keys) and close(v_cache, values))):
                return False
        return True

    for fusion in _fusions(module, probe, order, heads, positions.get("position_embeddings"), options):
        if attempt(matches, form := attrs.evolve(plain, fusion=fusion)) is True:
            return form
    if not matches(plain):
        raise Mismatch("it is not softmax attention as the ops compute it")
    return plain


def _in_two_steps(
    form: Attention, probe: nn.Module, x: Tensor, positions: dict[str, Any]
) -> tuple[Tensor, Tensor, Tensor]:
    """Prefills all tokens but one, and decodes that. Returns the result and the cache."""
    heads, last = form.heads, TOKENS - 1
    k_cache, v_cache = (torch.zeros(1, 16, heads.keys, size) for size in (heads.size, heads.value_size))
    numbers = torch.arange(TOKENS + 1, dtype=torch.int32)
    table = numbers[None, :1]
    prefill = Requests(numbers[:last], table, numbers[last:TOKENS], numbers[[0, last]], [0, last])
    decode = Requests(numbers[last:TOKENS], table, numbers[TOKENS:])

    def cut(value: Any, span: slice) -> Any:
        if isinstance(value, tuple):
            return tuple(cut(part, span) for part in value)
        return value[:, span] if isinstance(value, Tensor) else value

    results = []
    for span, requests in (slice(last), prefill), (slice(last, None), decode):
        kwargs = {name: cut(value, span) for name, value in positions.items()}
        results.append(form.attend(probe, x[:, span], kwargs, Paged(k_cache, v_cache, requests)))
    return torch.cat(results, dim=1), k_cache[:, :TOKENS].transpose(1, 2), v_cache[:, :TOKENS].transpose(1, 2)


def _fusions(
    module: nn.Module, probe: nn.Module, order: list[str], heads: Heads, embeddings: Any, options: dict[str, Any]
) -> Iterator[Fusion]:
    """The ways in which the module could have the usual shape, given the children that it called, in `order`."""
    children = internals.children(module)
    linears = [name for name in order if is_linear(children[name])]
    norms = [name for name in order if isinstance(form_of(children[name]), Norm)]
    others = [children[name] for name in order if name not in (*linears, *norms)]
    kinds: set[Any] = {form_of(children[name]) for name in norms}
    if len(linears) not in (2, 4) or len(norms) not in (0, 2) or len(kinds) > 1:
        return
    if any(not isinstance(child, nn.Dropout | nn.Identity) for child in others):
        return
    if any(children[name].weight.shape != (heads.size,) for name in norms):
        return
    sizes = [count * heads.size for count in (heads.queries, heads.keys, heads.keys)]
    projections = [
        names
        for names in permutations(linears[:-1])
        if [children[name].out_features for name in names] in (sizes, [sum(sizes)])
    ]
    ropes: list[Rope | None] = []
    if isinstance(embeddings, tuple):
        width = embeddings[0].shape[-1]
        ropes += [Rope(width, pairs, neox) for neox in (True, False) for pairs in (width // 2, width)]
    sinks = next(
        (name for name, tensor in probe.named_parameters(recurse=False) if tensor is options.get("s_aux")), None
    )
    softmax = options.get("scaling"), options.get("softcap") or 0.0, sinks
    for qkv, rope in product(projections, [*ropes, None]):
        yield Fusion(qkv, linears[-1], tuple(norms), next(iter(kinds), None), rope, *softmax)
