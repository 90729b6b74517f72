"""From a config to one tensor-parallel rank, by way of transformers' model on the meta device."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import attrs
import torch

from tokenspeed_kernel.benchmark.weight_formats import WEIGHT_CONFIGS
from tokenspeed_kernel.integrations.transformers import linear, norm
from tokenspeed_kernel.integrations.transformers.capturing import Capture, ModuleCall, capture
from tokenspeed_kernel.integrations.transformers.moe import holds_experts
from tokenspeed_kernel.integrations.transformers.name_patterns import ANY
from tokenspeed_kernel.integrations.transformers.quantization_rules import Names, Rules, read_rules
from tokenspeed_kernel.integrations.transformers.skeleton import Skeleton, build_skeleton, text_config
from tokenspeed_kernel.numerics.harness.isolation import unrecorded
from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.workloads.blocks import NO_OP, LayerBlocks, checked_linear, is_idle
from tokenspeed_kernel.workloads.config import Config, check_built, check_given
from tokenspeed_kernel.workloads.model import Block, Experts, Gap, Model, Norm, Product, Router
from tokenspeed_kernel.workloads.sharding import Ranks
from tokenspeed_kernel.workloads.weights import Weights

_VOCABULARY_MULTIPLE = 64
# Checkpoints store each expert's projections, or stack those of all experts.
_EXPERT_NAMES = (
    ("0.gate_proj", "0.w1", "gate_up_proj"),
    ("0.up_proj", "0.w3", "gate_up_proj"),
    ("0.down_proj", "0.w2", "down_proj"),
)


def build_model(
    name: str, config: Config, dtype: torch.dtype, stored_dtype: torch.dtype, tp: int, weights: str | None
) -> Model:
    """With `weights`, each rank quantizes its own GEMMs. Otherwise it gets slices of the checkpoint's layers."""
    if weights is None:
        rules = read_rules(config.section("quantization_config").entries, config.text("expert_dtype"))
    else:
        rules = Rules([(ANY, WEIGHT_CONFIGS[weights])]).without(["lm_head"])
    check_given(config)
    decoder = text_config(config.entries, config.items("architectures", str), config.text("model_type"))
    check_built(config, Config(decoder.to_dict()))
    skeleton = build_skeleton(decoder)
    with unrecorded():  # Probes call the references.
        captured = capture(skeleton.decoder)
    format_of, head_format = _formats(skeleton, captured, rules, stored_dtype)

    layers, gaps = [], Counter[tuple[str, str]]()
    for index, call in enumerate(captured.layers):
        layer = LayerBlocks(call, Ranks(tp), partial(format_of, index), is_checkpoint=weights is None)
        layers.append(layer.blocks())
        gaps.update(layer.gaps.items())
    layers[0] = _without_first_residual(layers[0])
    _check_routing(decoder, {block for layer in layers for block in layer})

    others, final = [call for call in captured.others if not is_idle(call)], None
    if others and isinstance(form := others[-1].form, norm.Norm):
        last = others.pop()
        final = Norm("final norm", len(last.module.weight), last.takes_sum, form.gemma)
    outside = {call.name: "it is outside the layers" if call.form else call.reason or NO_OP for call in others}

    vocabulary, hidden = skeleton.head.weight.shape
    multiple = math.lcm(_VOCABULARY_MULTIPLE, tp) if tp > 1 else 1
    outputs = ceil_div(vocabulary, multiple) * multiple // tp
    return Model(
        name=name,
        architecture=decoder.model_type,
        tp=tp,
        dtype=dtype,
        hidden_size=hidden,
        vocab_size=vocabulary,
        layers=tuple(layers),
        norm=final,
        head=checked_linear("lm_head", outputs, hidden, head_format, skeleton.head.bias is not None),
        gaps=(*(Gap(*gap, count) for gap, count in gaps.items()), *(Gap(*gap, 0) for gap in outside.items())),
    )


def _check_routing(config: Any, blocks: set[Block]) -> None:
    """Engines honour two entries of DeepSeek's that some of transformers' models pass over."""
    routers = (block.router if isinstance(block, Experts) else block for block in blocks)
    scoring = {"sigmoid" if router.groups else "softmax" for router in routers if isinstance(router, Router)}
    if (named := getattr(config, "scoring_func", None)) and any(each != named for each in scoring):
        raise ValueError(f"scoring_func is {named!r:.60}, but transformers' {config.model_type} routes otherwise")
    every = getattr(config, "moe_layer_freq", 1)
    if type(every) is int and every != 1 and not hasattr(type(config), "moe_layer_freq"):
        raise ValueError(f"moe_layer_freq is {every}, which transformers' {config.model_type} does not support")


def _without_first_residual(blocks: tuple[Block, ...]) -> tuple[Block, ...]:
    """Nothing has yet been added to the embedding."""
    match blocks:
        case (Norm() as first, *rest):
            return attrs.evolve(first, residual=False), *rest
        case (Product(before=Norm() as first) as product, *rest):
            return attrs.evolve(product, before=attrs.evolve(first, residual=False)), *rest
    return blocks


def _prefixes(rules: Rules) -> tuple[str, str]:
    """The names that the patterns have for the decoder and the head. Those of multimodal checkpoints vary."""
    patterns = [pattern.text.replace("\\", "") for pattern, _ in rules.rules]
    if any("language_model.model" in pattern or "language_model.lm_head" in pattern for pattern in patterns):
        return "language_model.model", "language_model.lm_head"
    return "model.language_model" if any("language_model" in each for each in patterns) else "model", "lm_head"


def _formats(
    skeleton: Skeleton, captured: Capture, rules: Rules, stored_dtype: torch.dtype
) -> tuple[Callable[[int, ModuleCall], Weights], Weights]:
    """The format of a call in the layer of some index, and that of the head."""
    decoder, head = _prefixes(rules)

    def names(index: int, call: ModuleCall) -> Iterator[Names]:
        ours = f"{decoder}.{captured.layers_name}.{index}.{call.name}"
        both = dict.fromkeys([ours, skeleton.checkpoint_name(ours)])
        if holds_experts(call.module):
            projections = _EXPERT_NAMES if hasattr(call.module, "gate_up_proj") else _EXPERT_NAMES[1:]
            yield from (tuple(f"{name}.{end}" for name in both for end in ends) for ends in projections)
        elif isinstance(call.form, linear.Linear):
            yield tuple(both)

    modules = {
        (index, call): list(names(index, call))
        for index, layer in enumerate(captured.layers)
        for call in layer.walk()
        if isinstance(call.form, linear.Linear) or holds_experts(call.module)
    }
    head_names = head, skeleton.checkpoint_name(head)
    listed = [head_names, *(each for found in modules.values() for each in found)]
    configs = rules.without(skeleton.unquantized).configs(listed)
    formats = {names: Weights.of(settings, stored_dtype) for names, settings in configs.items()}

    def format_of(index: int, call: ModuleCall) -> Weights:
        if len(found := {formats[each] for each in modules[index, call]}) > 1:
            each = ", ".join(f"{names[0]} is {formats[names].format}" for names in modules[index, call])
            raise ValueError(f"the projections of experts need one format, but {each}")
        return found.pop()

    return format_of, Weights() if skeleton.is_tied else formats[head_names]
