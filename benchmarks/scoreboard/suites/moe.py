"""The scoreboard's rows for the MoE layers of Qwen3-30B-A3B and gpt-oss-20b.

Every contender runs the whole layer on the same weights, from the router's logits to the combined output.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

import attrs
import torch

from scoreboard.peers import moe as peers
from scoreboard.peers.marlin import INT4_GROUP
from scoreboard.peers.wheels import MOE_CONFIGS
from scoreboard.row import Operands, Peer, Row
from tokenspeed_kernel import moe_apply, moe_plan, moe_process_weights
from tokenspeed_kernel.numerics.inputs import get_input_generator
from tokenspeed_kernel.numerics.runners import map_tensors
from tokenspeed_kernel.ops.moe.formats import FP8_BLOCK, signature

Converted = TypeVar("Converted")

BF16 = torch.bfloat16
BATCHES = (1, 8, 64, 256, 1024, 4096)
WEIGHT_DTYPES = {"bf16": "unquant", "fp8-block": "fp8", "mxfp4": "mxfp4", "int4": "int4"}
# The contenders round between the steps in different places. In FP8 they may also quantize the activations.
TOLERANCE = {"bf16": 0.04, "fp8-block": 0.12, "mxfp4": 0.04, "int4": 0.04}


class Experts(NamedTuple):
    num_experts: int
    top_k: int
    hidden_size: int
    intermediate_size: int


QWEN3, GPT_OSS = Experts(128, 8, 2048, 768), Experts(32, 4, 2880, 2880)
_GPT_OSS_OPTIONS = {"interleaved": True, "bias": "bf16", "activation": "swiglu", "alpha": 1.702, "limit": 7, "beta": 1}


@attrs.define
class Layer:
    """One copy of the weights, and a batch."""

    w: Any
    x: torch.Tensor
    logits: torch.Tensor
    uses: int = 0
    _converted: dict[str, Any] = attrs.Factory(dict)

    def converted(self, layout: str, convert: Callable[[Any], Converted]) -> Converted:
        """The weights in a contender's own layout, which are made once."""
        if layout not in self._converted:
            self._converted[layout] = convert(self.w)
        result: Converted = self._converted[layout]
        return result


@attrs.define
class Copies:
    """Each call gives operands that read other memory than all before.

    One token reads a sixteenth of Qwen3's layer, so sixteen copies share weights and choose different experts.
    """

    shape: Mapping[str, Any]
    _latest: weakref.ref[Layer] | None = None  # weak, so that a finished row holds no memory

    def _new_layer(self) -> Layer:
        generator = get_input_generator("moe", "apply", BF16, {}, seed=int(torch.randint(2**31, ())))
        call = generator.generate(**self.shape)
        return Layer(call["w"], call["x"], call["router_logits"])

    def __call__(self) -> Operands:
        experts, top_k = self.shape["num_experts"], self.shape["top_k"]
        layer = self._latest() if self._latest and self.shape["tokens"] == 1 else None
        if layer is None or layer.uses == experts // top_k:
            layer = self._new_layer()
            self._latest = weakref.ref(layer)
        # Each expert takes over the logit of the one that ranks so many places higher.
        ranked, order = layer.logits.sort(descending=True)
        logits = ranked.scatter(1, order.roll(-top_k * layer.uses, 1), ranked)
        layer.uses += 1
        return {"layer": layer, "x": layer.x.clone(), "router_logits": logits}


def _cloned(w: Any) -> Any:
    return map_tensors({"w": w}, lambda _, tensor: tensor.clone())["w"]


def arguments(shape: Mapping[str, Any], operands: Operands, override: str | None) -> Operands:
    """Those of `moe_apply`. The weights are shared with the peers, unless the kernel wants a layout of its own."""
    plan = moe_plan(
        shape["weight_dtype"],
        BF16,
        shape.get("activation", "silu"),
        ispp=shape["intermediate_size"],
        fp8_scale_block_shape=FP8_BLOCK if shape["weight_dtype"] == "fp8" else None,
        with_bias="bias" in shape,
        override=override,
    )
    layer = operands["layer"]
    w = layer.w if plan["weight_preprocessor"] is None else layer.converted(plan["apply_kernel_name"], _cloned)
    moe_process_weights(plan, w)
    return {"plan": plan, "x": operands["x"], "w": w, "router_logits": operands["router_logits"]}


def _peers(form: str, sizes: Experts, is_gpt_oss: bool) -> dict[str, Peer]:
    if form in ("mxfp4", "int4"):
        marlin = {"vLLM-Marlin": partial(peers.vllm_marlin, form)}
        return {**marlin, **({"triton_kernels": peers.triton_kernels} if is_gpt_oss else {})}
    tuned = MOE_CONFIGS[form] if sizes == QWEN3 else ()
    return {
        "vLLM-Triton": partial(peers.vllm_triton, form, None),
        **{f"vLLM-Triton/{origin}": partial(peers.vllm_triton, form, origin) for origin in tuned},
    }


def moe_row(form: str, tokens: int, sizes: Experts = QWEN3, is_gpt_oss: bool = False) -> Row:
    shape = {"tokens": tokens, **sizes._asdict(), "weight_dtype": WEIGHT_DTYPES[form]}
    shape |= _GPT_OSS_OPTIONS if is_gpt_oss else {}
    shape |= {"group_size": INT4_GROUP, "scale_dtype": "bf16"} if form == "int4" else {}
    return Row(
        name=f"moe {form} {'gpt-oss-20b ' if is_gpt_oss else ''}{tokens}",
        op="moe.apply",
        signature=signature(BF16),
        shape=shape,
        operands=Copies(shape),
        ours=moe_apply,
        arguments=partial(arguments, shape),
        peers=_peers(form, sizes, is_gpt_oss),
        tolerance=TOLERANCE[form],
    )


def rows() -> list[Row]:
    return [
        *(moe_row(form, tokens) for form in WEIGHT_DTYPES for tokens in BATCHES),
        *(moe_row("mxfp4", tokens, GPT_OSS, is_gpt_oss=True) for tokens in BATCHES),
    ]
