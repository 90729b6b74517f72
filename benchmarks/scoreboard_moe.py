"""The scoreboard's rows for Qwen3-30B-A3B's expert layer.

Our side is the whole layer, from the router's logits to the combined output. A peer's side is only its two grouped
GEMMs, on the same weights and with as many rows for each expert. It has no routing, gather, activation, quantization
or combine.
"""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any, NamedTuple

import attrs
import torch

from scoreboard_row import Call, Operands, Peer, Row
from tokenspeed_kernel import moe_apply, moe_plan, moe_process_weights
from tokenspeed_kernel.numerics.inputs import get_input_generator
from tokenspeed_kernel.numerics.runners import map_tensors
from tokenspeed_kernel.ops.moe.formats import FP8_BLOCK, signature
from tokenspeed_kernel.ops.quantization.formats import to_column_major
from tokenspeed_kernel.platform import load_library

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
BATCHES = (1, 64, 4096)
# DeepGEMM's contiguous layout gives each expert a multiple of this many rows.
_DEEP_GEMM_ROWS = 128


class Experts(NamedTuple):
    num_experts: int
    top_k: int
    hidden_size: int
    intermediate_size: int

    def shape(self, tokens: int, weight_dtype: str) -> dict[str, Any]:
        return {"tokens": tokens, **self._asdict(), "weight_dtype": weight_dtype}


QWEN3 = Experts(128, 8, 2048, 768)


@attrs.define
class _Layer:
    """One copy of the weights in each of a row's formats, and a batch."""

    sizes: Experts
    weights: dict[str, Any]
    x: torch.Tensor
    logits: torch.Tensor
    prepared: dict[str, Any] = attrs.Factory(dict)  # `w`, by the name of the kernel that it is ready for
    uses: int = 0


@attrs.define
class Copies:
    """Each call gives operands that read other memory than all before.

    One token reads a sixteenth of Qwen3's layer, so sixteen copies share weights and choose different experts.
    """

    sizes: Experts
    tokens: int
    weight_dtypes: tuple[str, ...]
    _latest: weakref.ref[_Layer] | None = None  # weak, so that a finished row holds no memory

    def _new_layer(self) -> _Layer:
        generator = get_input_generator("moe", "apply", BF16, {}, seed=int(torch.randint(2**31, ())))
        calls = {name: generator.generate(**self.sizes.shape(self.tokens, name)) for name in self.weight_dtypes}
        first = calls[self.weight_dtypes[0]]
        weights = {name: call["w"] for name, call in calls.items()}
        return _Layer(self.sizes, weights, first["x"], first["router_logits"])

    def __call__(self) -> Operands:
        experts, top_k = self.sizes.num_experts, self.sizes.top_k
        layer = self._latest() if self._latest and self.tokens == 1 else None
        if layer is None or layer.uses == experts // top_k:
            layer = self._new_layer()
            self._latest = weakref.ref(layer)
        # Each expert takes over the logit of the one that ranks so many places higher.
        ranked, order = layer.logits.sort(descending=True)
        logits = ranked.scatter(1, order.roll(-top_k * layer.uses, 1), ranked)
        layer.uses += 1
        counts = logits.topk(top_k).indices.flatten().bincount(minlength=experts)
        return {"layer": layer, "x": layer.x.clone(), "router_logits": logits, "counts": counts}


def arguments(weight_dtype: str, operands: Operands, override: str | None) -> Operands:
    """Those of `moe_apply`. The weights are shared with the peers, unless the kernel wants a layout of its own."""
    layer, block = operands["layer"], FP8_BLOCK if weight_dtype == "fp8" else None
    inner = layer.sizes.intermediate_size
    plan = moe_plan(weight_dtype, BF16, "silu", ispp=inner, fp8_scale_block_shape=block, override=override)
    if (kernel := plan["apply_kernel_name"]) not in layer.prepared:
        converts = plan["weight_preprocessor"] is not None
        held = map_tensors(layer.weights, lambda _, tensor: tensor.clone() if converts else tensor)
        layer.prepared[kernel] = held[weight_dtype]
    moe_process_weights(plan, layer.prepared[kernel])
    return {"plan": plan, "x": operands["x"], "w": layer.prepared[kernel], "router_logits": operands["router_logits"]}


def _rows_for(weight: torch.Tensor, count: int) -> torch.Tensor:
    return torch.randn(count, weight.shape[2], device=weight.device, dtype=BF16)


def grouped_mm(operands: Operands) -> Call:
    w, ends = operands["layer"].weights["unquant"], operands["counts"].cumsum(0).int()
    x, h = (_rows_for(weight, int(ends[-1])) for weight in (w.w13_weight, w.w2_weight))

    def run() -> torch.Tensor:
        torch._grouped_mm(x, w.w13_weight.mT, offs=ends)
        return torch._grouped_mm(h, w.w2_weight.mT, offs=ends)

    return run


def deep_gemm(weight_dtype: str, operands: Operands) -> Call:
    library, w = load_library("deep_gemm"), operands["layer"].weights[weight_dtype]
    owners = torch.repeat_interleave(operands["counts"] + -operands["counts"] % _DEEP_GEMM_ROWS).int()
    gemms = []
    for name in "w13", "w2":
        weight = getattr(w, f"{name}_weight")
        a, out = _rows_for(weight, len(owners)), weight.new_empty((len(owners), weight.shape[1]), dtype=BF16)
        if weight_dtype == "fp8":
            scales = to_column_major(torch.rand(len(a), a.shape[1] // FP8_BLOCK[1], device=a.device))
            pairs = (a.to(FP8), scales), (weight, getattr(w, f"{name}_weight_scale_inv"))
            gemms.append(partial(library.m_grouped_fp8_gemm_nt_contiguous, *pairs, out, owners))
        else:
            gemms.append(partial(library.m_grouped_bf16_gemm_nt_contiguous, a, weight, out, owners))

    def run() -> torch.Tensor:
        for gemm in gemms:
            gemm()
        result: torch.Tensor = out
        return result

    return run


def own_bf16(operands: Operands) -> Call:
    return partial(moe_apply, **arguments("unquant", operands, "triton"))


def moe_row(form: str, tokens: int, sizes: Experts = QWEN3, target: float | None = None) -> Row:
    forms: dict[str, tuple[str, dict[str, Peer]]] = {
        "bf16": ("unquant", {"DeepGEMM": partial(deep_gemm, "unquant"), "torch": grouped_mm}),
        "fp8-block": ("fp8", {"DeepGEMM": partial(deep_gemm, "fp8")}),
    }
    against_ours = form not in forms
    weight_dtype, peers = forms.get(form, (form, {"own bf16": own_bf16}))
    return Row(
        name=f"moe {form} {tokens}",
        op="moe.apply",
        signature=signature(BF16),
        shape=sizes.shape(tokens, weight_dtype),
        operands=Copies(sizes, tokens, (weight_dtype, "unquant") if against_ours else (weight_dtype,)),
        ours=moe_apply,
        arguments=partial(arguments, weight_dtype),
        peers=peers,
        selected_target=None,
        own_target=target,
        in_mean=not against_ours,
        needs=() if against_ours else ("deep_gemm",),
    )


def rows() -> list[Row]:
    targets: dict[str, tuple[float | None, ...]] = {
        "bf16": (1.0, 1.2, 0.85),
        "fp8-block": (1.0, 1.2, 0.85),
        "mxfp4": (None, 2.2, None),
        "nvfp4": (None, None, None),
    }
    return [
        moe_row(form, tokens, target=target)
        for form in targets
        for tokens, target in zip(BATCHES, targets[form], strict=True)
    ]
