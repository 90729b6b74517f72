"""Architectures that the ops cover only in part, multimodal ones, and code that must not run."""

import json
import os
import sys

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations import hub_kernels

from tokenspeed_kernel.integrations.transformers import recognition
from tokenspeed_kernel.workloads import load_model
from tokenspeed_kernel.workloads.model import Attention, Experts, LatentAttention, Linear, Norm, Product, Router

SIZES = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 2}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


@pytest.fixture
def load(tmp_path):
    def written(kind, tp=1, **entries):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": kind} | entries))
        return load_model(tmp_path, tp=tp)

    return written


def linears(layer):
    return {block.part: block.linear for block in layer if isinstance(block, Product)}


def gaps(model):
    return {gap.module: gap.layers for gap in model.gaps if gap.layers}


def matrix_weights(block):
    match block:
        case Product(linear=linear) | Router(linear=linear) | LatentAttention(kv_up=linear):
            return linear.outputs * linear.inputs
        case Experts():
            return 3 * block.count * block.hidden_size * block.intermediate_size + matrix_weights(block.router)
    return 0


@pytest.mark.parametrize(
    "kind",
    [
        *("phi3", "qwen3_next"),
        *(
            pytest.param(kind, marks=pytest.mark.slow)
            for kind in ("mixtral", "gemma3_text", "qwen2_moe", "glm4_moe", "olmo2", "minimax_m2")
        ),
    ],
)
def test_each_matrix_of_transformers_model_is_in_one_block(load, kind):
    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES))
    for ours, layer in zip(load(kind, **SIZES).layers, theirs.model.layers, strict=True):
        matrices = [weight for name, weight in layer.named_parameters() if weight.ndim > 1 and "conv" not in name]
        assert sum(map(matrix_weights, ours)) == sum(weight.numel() for weight in matrices)


@pytest.mark.slow
def test_only_one_layer_of_each_kind_is_probed(load, monkeypatch):
    probed, recognize = [], recognition.recognize_attention
    monkeypatch.setattr(recognition, "recognize_attention", lambda *args: probed.append(args[2]) or recognize(*args))
    state = torch.get_rng_state()
    model = load("gemma2", **SIZES | {"num_hidden_layers": 20, "sliding_window": 64})
    assert sorted(probed) == [-1, 63] and len(model.layers) == 20
    assert torch.equal(torch.get_rng_state(), state)


def test_an_override_does_not_change_the_model(load, monkeypatch):
    plain, variable = load("llama", **SIZES), "TOKENSPEED_KERNEL_OVERRIDE_LAYERNORM_RMSNORM"
    monkeypatch.setenv(variable, "a_kernel_for_gpus")
    assert load("llama", **SIZES) == plain and os.environ[variable] == "a_kernel_for_gpus"


def test_only_a_norm_that_follows_an_addition_has_a_residual(load):
    def residuals(layer):
        norms = (block.before if isinstance(block, Product) else block for block in layer)
        return [norm.residual for norm in norms if isinstance(norm, Norm)]

    model = load("gemma2", **SIZES)
    assert [residuals(layer) for layer in model.layers[:2]] == [[False, False, True, False], [True, False, True, False]]
    assert model.norm.residual and model.norm.gemma


def test_a_recurrent_layer_gives_its_gemms_and_is_listed(load):
    heads = {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_key_head_dim": 32}
    sizes = SIZES | heads | {"linear_value_head_dim": 16, "head_dim": 64}
    model = load("qwen3_5_text", 4, **sizes)
    assert gaps(model) == {"linear_attn": 3, "self_attn": 1}
    recurrent, last = linears(model.layers[0]), model.layers[3]
    assert recurrent["linear_attn.in_proj_qkv"] == Linear((2 * 4 * 32 + 8 * 16) // 4, 256)
    assert recurrent["linear_attn.out_proj"] == Linear(256, 8 * 16 // 4)
    # Each of a rank's two query heads has a gate, and its one KV head is a copy.
    assert linears(last)["qkv projection"] == Linear((2 * 2 + 2) * 64, 256)
    assert [block.rows for block in last if isinstance(block, Norm)] == [2, 1]
    with pytest.raises(ValueError, match=r"tp=8 does not divide num_k_heads of linear_attn \(4\)"):
        load("qwen3_5_text", 8, **sizes)


@pytest.mark.slow
def test_a_layer_that_cannot_be_split_is_refused_only_with_several_ranks(load):
    assert "mixer.x_proj" in linears(load("mamba", **SIZES).layers[0])
    with pytest.raises(ValueError, match=r"not known how ranks share mixer\.x_proj"):
        load("mamba", 2, **SIZES)


@pytest.mark.slow
def test_matrices_that_are_no_linear_layers_are_listed(load):
    model = load("gpt2", n_layer=2)
    assert {"attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"} <= gaps(model).keys()
    assert not linears(model.layers[0])


@pytest.mark.parametrize("decoder", ["model.language_model", "language_model.model"])
def test_a_multimodal_config_means_its_text_decoder(load, decoder):
    ignored = [f"{decoder}.layers.1.self_attn*", "model.visual*", "mtp.layers.0*", "lm_head"]
    settings = {"quant_algo": "NVFP4", "ignore": ignored}
    model = load("qwen3_vl", text_config=SIZES | {"dtype": "float16", "quantization_config": settings})
    assert (model.architecture, model.dtype, model.head) == ("qwen3_vl_text", torch.float16, Linear(512, 256))
    assert [linears(layer)["qkv projection"].weights.format for layer in model.layers] == [
        "nvfp4",
        "dense",
        *["nvfp4"] * 2,
    ]


def test_patterns_may_have_the_checkpoints_names(load):
    model = load("mixtral", **SIZES, quantization_config=FP8 | {"ignore": ["model.layers.2.block_sparse_moe.experts"]})
    assert [layer[-1].weights.format for layer in model.layers] == ["fp8", "fp8", "dense", "fp8"]


@pytest.mark.slow
def test_experts_may_have_a_format_of_their_own(load):
    converted = {"quantized_layers": {"layers.1.ffn.experts": {"quant_algo": "NVFP4"}}, "ignore": ["*.attn.*"]}
    model = load("deepseek_v4", 8, num_hidden_layers=4, expert_dtype="fp4", quantization_config=FP8 | converted)
    experts = [block for layer in model.layers for block in layer if isinstance(block, Experts)]
    assert [each.weights.format for each in experts] == ["mxfp4", "nvfp4", "mxfp4", "mxfp4"]
    found = linears(model.layers[0])
    assert [
        found[part].weights.format
        for part in ("output projection", "self_attn.compressor.kv_proj + gate_proj", "router")
    ] == ["fp8", "dense", "dense"]
    assert not any(isinstance(block, Attention) for block in model.layers[0]) and "self_attn" in gaps(model)


def test_a_models_own_code_is_never_run(load, tmp_path):
    (tmp_path / "acme.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    code = {"auto_map": {"AutoConfig": "acme.Config", "AutoModelForCausalLM": "acme.Model"}, "trust_remote_code": True}
    assert load("llama", **SIZES, **code) == load("llama", **SIZES)
    with pytest.raises(ValueError, match="own code is never run"):
        load("acme", **SIZES, **code)
    assert not (tmp_path / "ran").exists()


def test_no_kernel_is_fetched_from_the_hub(load, monkeypatch):
    fetched = []
    for owner in pytest.importorskip("kernels"), hub_kernels:
        monkeypatch.setattr(owner, "get_kernel", lambda name, **_: fetched.append(name))
    named = dict.fromkeys(("attn_implementation", "_attn_implementation"), "acme/attention")
    assert load("llama", **SIZES, **named) == load("llama", **SIZES)
    # RWKV asks for one as it is built, on a machine with a GPU.
    load("rwkv", num_hidden_layers=2)
    for name in "is_ninja_available", "is_torch_cuda_available":
        monkeypatch.setattr(sys.modules["transformers.models.rwkv.modeling_rwkv"], name, lambda: True)
    load("rwkv", num_hidden_layers=2)
    assert not fetched
