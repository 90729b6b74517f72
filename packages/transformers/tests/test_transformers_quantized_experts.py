"""Small random models with quantized experts, against the same models with the dequantized weights."""

import re

import pytest
import torch
from transformers.integrations.finegrained_fp8 import FP8Experts

from tokenspeed_kernel.integrations.transformers import optimize, report
from tokenspeed_kernel.selection import kernel_override

from .checkpoint_formats import (
    DEVICE,
    FORMATS,
    GPTQ,
    LAYERS,
    SIZES,
    W4A16,
    blocks,
    compressed,
    formats,
    fp4,
    fp8,
    gptq,
    packed,
)
from .model_checks import IDS, assert_follows, error, forward_error, held, quantized

pytestmark = [pytest.mark.gpu] if DEVICE == "cuda" else []  # which lets the ops select their kernels
MOE = {"moe_intermediate_size": 128, "num_experts": 4}
NEMOTRON = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "n_group": 1,
    "topk_group": 1,
}
NEMOTRON |= {
    "moe_shared_expert_intermediate_size": 128,
    "layers_block_type": ["attention", "moe"],
    "num_hidden_layers": 2,
}
GEMMA4 = {"enable_moe_block": True, "top_k_experts": 2, "hidden_size_per_layer_input": 0, "global_head_dim": 64, **MOE}


def for_experts(name):
    make, seeds = FORMATS[name][1], iter(range(100))

    def alike(N, K):
        """An expert's gate and up share their order of columns, as they share their input."""
        torch.manual_seed(next(seeds) // 3)
        return make(N, K)

    return alike if "order" in name else make


@pytest.mark.parametrize("name", formats("gptq_act_order", "fp8_dynamic"))
def test_experts_in_each_format_give_the_logits_of_their_dequantized_weights(write, load, tmp_path, name):
    settings, make, bound = FORMATS[name]
    theirs = write(settings, {"experts": for_experts(name), LAYERS: make}, "qwen3_moe", **MOE)
    ours, found = load(output_loading_info=True)
    assert not any(found.values()) and "experts" in quantized(ours)
    assert_follows(ours, theirs, bound)
    assert re.fullmatch(r"fused \w+[48] experts", report(ours).replaced["model.layers.0.mlp.experts"])
    assert held(ours) < 1.1 * (tmp_path / "model.safetensors").stat().st_size


@pytest.mark.parametrize("name", formats())
def test_experts_in_each_format_run_on_the_triton_kernels(write, load, name):
    settings, _, bound = FORMATS[name]
    theirs = write(settings, {"experts": for_experts(name)}, "qwen3_moe", **MOE)
    ids, weights, x = torch.tensor([[0, 3], [2, 0], [1, 2]]), torch.rand(3, 2), torch.randn(3, 128).half()
    with kernel_override("moe", "apply", "triton"):
        result = load(dtype=torch.float16).model.layers[0].mlp.experts(*(t.to(DEVICE) for t in (x, ids, weights)))
    assert error(result, theirs.model.layers[0].mlp.experts(x.float(), ids, weights)) < bound


def test_renamed_experts_load_beside_dense_ones_in_another_dtype(write, load):
    theirs = write(GPTQ, {r"layers\.1\..*w\d": gptq()}, "mixtral", num_hidden_layers=2)
    ours, found = load(dtype=torch.float16, output_loading_info=True)
    assert not any(found.values()) and {parameter.dtype for parameter in ours.parameters()} == {torch.float16}
    assert_follows(ours, theirs, 0.005)
    assert [report(ours).replaced[f"model.layers.{i}.mlp.experts"] for i in (0, 1)] == [
        "fused experts",
        "fused INT4 experts",
    ]
    assert forward_error(load(dtype=torch.float32, device_map="cpu"), theirs) < 1e-5
    with torch.enable_grad():
        loss = ours(IDS.to(DEVICE), labels=IDS.to(DEVICE)).loss
        with pytest.raises(RuntimeError, match="quantized experts have no gradient"):
            loss.backward()


@pytest.mark.parametrize(("name", "sizes"), [("nemotron_h", NEMOTRON), ("gemma4_text", GEMMA4)])
def test_experts_with_gelu_or_without_a_gate_are_fused(build, name, sizes):
    theirs, ours = (build(name, **SIZES | sizes) for _ in range(2))
    assert "fused experts" in report(optimize(ours)).replaced.values()
    assert forward_error(ours, theirs) < 1e-5


def test_quantized_experts_without_a_gate(write, load):
    theirs = write(compressed(W4A16), {LAYERS: packed()}, "nemotron_h", **NEMOTRON)
    ours = optimize(load())
    assert "fused INT4 experts" in report(ours).replaced.values()
    assert forward_error(ours, theirs) < 0.02


def stacked(make, endings, transposes):
    """A maker for a stack of experts, whose entries follow its name without a dot."""

    def whole(count, *shape):
        made = [make(*shape[:: -1 if transposes else 1]) for _ in range(count)]
        entries = {end: torch.stack([each[name] for each, _ in made]) for name, end in endings.items()}
        weight = torch.stack([weight for _, weight in made])
        return entries, weight.mT.contiguous() if transposes else weight

    return {r"experts\.(gate_up|down)_proj$": whole}


def without_dots(stored, change=lambda key, tensor: tensor):
    for key in [key for key in stored if "_proj." in key and "experts" in key]:
        stored[key.replace("_proj.", "_proj")] = change(key, stored.pop(key)).contiguous()


def test_gpt_oss_keeps_its_experts_in_mxfp4(write, load):
    makers = stacked(fp4(32), {"weight_packed": "_blocks", "weight_scale": "_scales"}, transposes=True)
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}

    def edit(stored):
        without_dots(stored, lambda key, tensor: tensor.unflatten(2, (-1, 16)) if "blocks" in key else tensor)

    theirs = write(settings, makers, "gpt_oss", edit, num_hidden_layers=2)
    ours, found = load(output_loading_info=True)
    assert not any(found.values()) and quantized(ours) == {"experts"}
    assert_follows(ours, theirs, 0.02)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_fp8_experts_that_a_checkpoint_stacks(write, load, is_transposed):
    makers = stacked(fp8((64, 64)), {"weight": "", "weight_scale": "_scale_inv"}, transposes=False)

    def edit(stored):
        without_dots(stored, lambda _, tensor: tensor.mT if is_transposed else tensor)

    theirs = write(blocks([64, 64]), makers, "gemma4_text", edit, **GEMMA4)
    ours = load()
    assert quantized(ours) == {"experts"}
    assert forward_error(optimize(ours), theirs) < 0.05


@pytest.mark.parametrize(
    ("gone", "message"),
    [
        ("experts.2.", "lacks expert 2"),
        ("experts.1.up_proj", "expert 1 must have"),
        ("3.down_proj.scales", "scales is missing"),
    ],
)
def test_incomplete_experts_are_refused(write, load, gone, message):
    def edit(stored):
        for key in [key for key in stored if gone in key]:
            del stored[key]

    write(GPTQ, {"experts": gptq()}, "qwen3_moe", edit, **MOE)
    with pytest.raises(ValueError, match=f"model.layers.0.mlp.experts: .*{message}"):
        load()


@pytest.mark.parametrize(
    ("block", "dtype"), [((64, 64), torch.bfloat16), ((128, 128), torch.float8_e8m0fnu), (None, torch.float32)]
)
def test_transformers_own_fp8_experts_in_other_forms(build, block, dtype):
    theirs, ours = build("qwen3_moe", **SIZES | MOE), build("qwen3_moe", **SIZES | MOE).bfloat16()
    ours.model.layers[0].mlp.experts = experts = FP8Experts(ours.config, block).eval()
    for name, weight in theirs.model.layers[0].mlp.experts.named_parameters():
        made = [fp8(block or (128, None), dtype=dtype)(*each.shape) for each in weight]
        weight.copy_(torch.stack([dense for _, dense in made]))
        for end, entry in ("", "weight"), ("_scale_inv", "weight_scale"):
            getattr(experts, name + end).data = torch.stack([entries[entry] for entries, _ in made])
    assert "fused experts" in report(optimize(ours.to(DEVICE))).replaced.values()
    assert forward_error(ours, theirs) < 0.05
