"""The experts and the router of a mixture of experts. The block that joins them keeps its own code."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from itertools import product
from types import SimpleNamespace
from typing import Any, ClassVar

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations.finegrained_fp8 import FP8Experts

import tokenspeed_kernel as tk
from tokenspeed_kernel.integrations.transformers import internals
from tokenspeed_kernel.integrations.transformers.linear import linear
from tokenspeed_kernel.integrations.transformers.probing import (
    SCALES,
    TOKENS,
    Mismatch,
    attempt,
    close,
    first_match,
    noise,
    stand_in,
)
from tokenspeed_kernel.integrations.transformers.replacement import FLOATS, Form

# transformers' names for the tensors of experts, and those of `moe_apply`. Experts without a gate have an `up_proj`.
_WEIGHTS = {"gate_up_proj": "w13_weight", "up_proj": "w13_weight", "down_proj": "w2_weight"}
_EXTRAS = {name + end: ours + end for name, ours in _WEIGHTS.items() for end in ("_bias", "_scale_inv")}
# The kernels measure the activations instead.
_UNUSED = {f"{name}_activation_scale" for name in _WEIGHTS}


@attrs.frozen
class Experts(Form):
    arity: ClassVar[int] = 3

    transposed: bool
    interleaved: bool
    activation: str
    swiglu: tuple[float, float | None, float] | None  # alpha, limit and beta
    _plans: dict[object, dict[str, Any]] = attrs.field(factory=dict, init=False, eq=False)

    @property
    def description(self) -> str:
        return "fused experts"

    @property
    def compiles_by_size(self) -> bool:
        return True

    def run(self, module: nn.Module, *args: Tensor) -> Any:
        x, found = args[0], internals.parameters(module)
        w = {
            ours: found[name].mT if self.transposed else found[name] for name, ours in _WEIGHTS.items() if name in found
        }
        fp8 = w["w2_weight"].dtype == torch.float8_e4m3fn
        if x.ndim != 2 or any(t.stride(-1) != 1 or not (fp8 or t.dtype == x.dtype) for t in w.values()):
            return NotImplemented
        extras = (name for name in _EXTRAS if found.get(name) is not None and (fp8 or name.endswith("bias")))
        w |= {_EXTRAS[name]: found[name] for name in extras}
        request = {
            "weight_dtype": "fp8" if fp8 else "unquant",
            "ispp": w["w2_weight"].shape[-1],
            "fp8_scale_block_shape": tuple(module.block_size or (-1, -1)) if fp8 else None,  # type: ignore[arg-type]
            "with_bias": "w2_weight_bias" in w,
        }
        return self.apply(w, request, *args)

    def apply(self, w: Mapping[str, Any], request: Mapping[str, Any], x: Tensor, ids: Tensor, weights: Tensor) -> Any:
        """`w` has the layer's attributes for `moe_apply`, and `request` what `moe_plan` must know of them."""
        layer = SimpleNamespace(**w)
        layer.top_k, layer.w13_input_layout = ids.shape[1], "interleaved" if self.interleaved else "concatenated"
        if self.swiglu is not None:
            alpha, limit, layer.swiglu_beta = self.swiglu
            layer.swiglu_arg = {"alpha": alpha, "limit": limit}
        return tk.moe_apply(self._plan(x, request), x, layer, None, weights, ids)

    def _plan(self, x: Tensor, request: Mapping[str, Any]) -> dict[str, Any]:
        key = x.dtype, x.device, *request.values()
        if key not in self._plans:
            own = {"input_dtype": x.dtype, "activation": self.activation, "routing_mode": "precomputed_topk"}
            plan = tk.moe_plan(**{**request, **own})
            # A kernel that repacks the weights would need a second copy, or change the state dict.
            if plan["weight_preprocessor"] is not None:
                plan = tk.moe_plan(**{**request, **own}, solution="reference" if x.is_cpu else "triton")
            self._plans[key] = plan
        return self._plans[key]

    def absorbed(self, module: nn.Module) -> Collection[str]:
        return [name for name, _ in module.named_children()]

    def pack(self, module: nn.Module) -> None:
        for weight in (tensor for name, tensor in internals.parameters(module).items() if name in _WEIGHTS):
            weight.data = weight.data.mT.contiguous().mT if self.transposed else weight.data.contiguous()


def holds_experts(module: nn.Module) -> bool:
    weight = internals.parameters(module).get("down_proj")
    return weight is not None and weight.ndim == 3


def recognize_experts(module: nn.Module) -> Experts | None:
    found = {name: tensor for name, tensor in internals.parameters(module).items() if tensor is not None}
    first = [name for name in ("gate_up_proj", "up_proj") if name in found and found[name].ndim == 3]
    if not holds_experts(module) or len(first) != 1:
        return None
    dtype, transposed = found["down_proj"].dtype, bool(getattr(module, "is_transposed", False))
    if unknown := dict(module.named_parameters()).keys() - {*_WEIGHTS, *_EXTRAS, *_UNUSED}:
        raise Mismatch(f"the fused experts have no use for its {min(unknown)}")
    if dtype not in FLOATS and not (dtype == torch.float8_e4m3fn and isinstance(module, FP8Experts)):
        raise Mismatch(f"its weights are {dtype}, in a format that has no replacement")

    experts, inner, hidden = min(4, len(found["down_proj"])), 16, found["down_proj"].shape[2 if transposed else 1]
    is_gated = first == ["gate_up_proj"]
    rows = 2 * inner if is_gated else inner
    small = {first[0]: noise(experts, rows, hidden) / hidden**0.5, "down_proj": noise(experts, hidden, inner)}
    small = {name: weight.mT if transposed else weight for name, weight in small.items()}
    probe = stand_in(
        module, **small, **{f"{first[0]}_bias": noise(experts, rows)}, down_proj_bias=noise(experts, hidden)
    )
    ids, weights = noise(TOKENS, experts).argsort()[:, :2].contiguous(), noise(TOKENS, min(2, experts))
    cases = [(x, probe(x, ids, weights)) for x in (noise(TOKENS, hidden) * scale for scale in SCALES)]

    alpha, limit = _setting(module, "alpha", "swiglu_alpha") or 1.0, _setting(module, "limit", "swiglu_limit")
    gates = ("silu", None), ("swiglu", (alpha, limit, 1.0)), ("swiglu", (alpha, limit, 0.0)), ("gelu_tanh", None)
    gated = (Experts(transposed, interleaved, *gate) for gate, interleaved in product(gates, (False, True)))
    form = first_match(
        gated if is_gated else [Experts(transposed, False, "relu2", None)],
        lambda form: all(close(form.run(probe, x, ids, weights), result) for x, result in cases),
        "its experts are not gated by SiLU, SwiGLU or GELU with tanh"
        if is_gated
        else "its experts are not squared ReLUs",
    )
    return attrs.evolve(form)  # without the probe's plans


@attrs.frozen
class Router(Form):
    """It returns the logits, and each token's weights and ids."""

    top_k: int
    normalize: bool
    factor: float
    correction: str | None  # the bias of sigmoid routing; None is a softmax
    groups: tuple[int | None, int | None]
    wide_logits: bool  # float32, whatever the dtype of the input
    wide_weights: bool
    flattens: bool  # takes any leading axes

    @property
    def description(self) -> str:
        return f"{'softmax' if self.correction is None else 'sigmoid'} top-k router"

    def run(self, module: nn.Module, *args: Tensor) -> Any:
        if args[0].ndim != 2 and not self.flattens:
            return NotImplemented
        x, found = args[0].flatten(0, -2), internals.parameters(module)
        weight, bias = found["weight"], found.get("bias")
        if self.wide_logits:
            logits = F.linear(x.float(), weight.float(), None if bias is None else bias.float())
        else:
            logits = linear(x, weight, bias)
        if self.correction is None:
            weights, ids = tk.moe_softmax_topk(
                logits, self.top_k, renormalize=self.normalize, routed_scaling_factor=self.factor
            )
        else:
            weights, ids = tk.moe_sigmoid_bias_topk(
                *(logits, getattr(module, self.correction).float(), self.top_k),
                routed_scaling_factor=self.factor,
                normalize_topk_weights=self.normalize,
                n_group=self.groups[0],
                topk_group=self.groups[1],
            )
        return logits, weights if self.wide_weights else weights.to(x.dtype), ids.long()


def recognize_router(module: nn.Module) -> Router | None:
    weight, top_k = internals.parameters(module).get("weight"), _setting(module, "top_k")
    if weight is None or weight.ndim != 2 or top_k is None or internals.children(module):
        return None
    probe = stand_in(module)
    # Larger logits would saturate the scores, and so tie.
    cases = [(x, probe(x)) for x in (noise(8 * TOKENS, weight.shape[1]) * scale for scale in (0.5, 2.0))]
    x, result = cases[0]
    if not isinstance(result, tuple) or len(result) != 3 or result[2].dtype != torch.int64:
        raise Mismatch("it does not return logits, weights and ids")
    narrow = stand_in(module, **{name: t.bfloat16() for name, t in probe.named_parameters()})(x.bfloat16())
    batched = attempt(probe, x[None])
    flattens = not isinstance(batched, Mismatch) and all(map(close, batched, result))

    tensors = internals.parameters(module) | internals.buffers(module)
    corrections: list[str | None] = [
        name for name, t in tensors.items() if t is not None and name not in ("weight", "bias")
    ]
    groups = _setting(module, "num_group", "n_group"), _setting(module, "topk_group")
    factor = _setting(module, "routed_scaling_factor") or 1.0
    wide_logits, wide_weights = (tensor.dtype == torch.float32 for tensor in narrow[:2])

    def same(ours: tuple[Tensor, ...], theirs: tuple[Tensor, ...]) -> bool:
        """The order of a token's experts does not matter."""
        spread = [torch.zeros_like(logits).scatter(1, ids, weights) for logits, weights, ids in (ours, theirs)]
        return close(ours[0], theirs[0]) and close(*spread)  # type: ignore[arg-type]

    return first_match(
        (
            Router(top_k, normalize, factor, correction, groups, wide_logits, wide_weights, flattens)
            for correction, normalize in product(corrections or [None], (True, False))
        ),
        lambda form: all(same(form.run(probe, x), result) for x, result in cases),
        "it is not a softmax or sigmoid top-k router",
    )


def _setting(module: nn.Module, *names: str) -> Any:
    """A guess from the usual names, which the probe then checks."""
    return next((value for name in names if isinstance(value := getattr(module, name, None), int | float)), None)
