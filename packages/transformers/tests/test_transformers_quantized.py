"""Small random models, written as quantized checkpoints, against the same models with the dequantized weights."""

import copy
import json
import logging
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import FP8Linear

import tokenspeed_kernel as tk
from tokenspeed_kernel.integrations.transformers import TskernelConfig, loading, optimize, report, restore
from tokenspeed_kernel.selection import kernel_override

from .checkpoint_formats import (
    DEVICE,
    FORMATS,
    FP8_DYNAMIC,
    GPTQ,
    LAYERS,
    SIZES,
    W4A16,
    awq,
    compressed,
    formats,
    fp4,
    fp8,
    gptq,
    int8,
    packed,
)
from .model_checks import IDS, assert_follows, error, forward_error, held, quantized

pytestmark = [pytest.mark.gpu] if DEVICE == "cuda" else []  # which lets the ops select their kernels


@pytest.fixture
def products(monkeypatch):
    """The rows of each quantized weight that `mm` gets."""
    seen, mm = [], tk.mm

    def record(x, weight, **options):
        seen.extend(weight.shape[:1] * isinstance(weight, tk.QuantizedWeight))
        return mm(x, weight, **options)

    monkeypatch.setattr(tk, "mm", record)
    return seen


@pytest.mark.parametrize(
    "name", formats("awq", "gptq_act_order", "w8a8", "fp8_static", "fp8_small_blocks", "modelopt_nvfp4")
)
def test_each_format_gives_the_logits_of_its_dequantized_weights(write, load, tmp_path, products, name):
    settings, make, bound = FORMATS[name]
    theirs = write(settings, {LAYERS: make}, "qwen2")
    ours, found = load(output_loading_info=True)
    assert not any(found.values()) and len(quantized(ours)) == 7
    assert_follows(ours, theirs, bound)
    assert set(report(ours).left) == {"model.embed_tokens", "model.rotary_emb"}
    assert held(ours) < 1.1 * (tmp_path / "model.safetensors").stat().st_size

    products.clear()
    ours(IDS.to(DEVICE))
    is_apart = name in ("gptq_act_order", "nvfp4a16", "modelopt_nvfp4")  # Each layer has its own order or factor.
    assert products == ([256, 128, 128, 128, 256, 256, 128] if is_apart else [512, 128, 512, 128])
    assert forward_error(load(dtype=torch.float32), theirs) < 1e-5


@pytest.mark.parametrize("name", formats("awq"))
def test_each_format_runs_on_the_triton_kernels(write, load, name):
    settings, make, bound = FORMATS[name]
    theirs = write(settings, {LAYERS: make})
    x, mlp = torch.randn(3, 128).half(), optimize(load(dtype=torch.float16)).model.layers[0].mlp
    with kernel_override("gemm", "mm", "triton"):
        assert error(mlp(x.to(DEVICE)), theirs.model.layers[0].mlp(x.float())) < bound


@pytest.mark.parametrize(
    ("settings", "makers", "expected"),
    [
        (
            compressed(
                W4A16 | {"targets": ["re:.*mlp.*"]},
                FP8_DYNAMIC | {"targets": ["re:.*[qk]_proj", "lm_head"]},
                ignore=["re:.*down_proj"],
            ),
            {"(gate|up)_proj$": packed(), "([qk]_proj|lm_head)$": fp8((1, None))},
            {"gate_proj", "up_proj", "q_proj", "k_proj", "lm_head"},
        ),
        (
            GPTQ | {"lm_head": True, "dynamic": {"-:.*self_attn.*": {}, "+:.*up_proj": {"bits": 8}}},
            {"up_proj$": gptq(8), "(gate_proj|down_proj|lm_head)$": gptq()},
            {"gate_proj", "up_proj", "down_proj", "lm_head"},
        ),
        (FORMATS["awq"][0] | {"modules_to_not_convert": ["mlp"]}, {"[qkv]_proj$": awq}, {"q_proj", "k_proj", "v_proj"}),
        (
            {
                "quant_method": "modelopt",
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {
                    "model.layers.0.self_attn.o_proj": {"quant_algo": "FP8"},
                    "model.layers.0.mlp.down_proj": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
                },
            },
            {"o_proj$": fp8(static="input_scale"), "down_proj$": fp4(16, "weight", "weight_scale_2")},
            {"o_proj", "down_proj"},
        ),
    ],
    ids=["groups", "dynamic", "skipped", "modelopt"],
)
def test_each_layer_gets_its_own_format_or_stays_dense(write, load, settings, makers, expected):
    theirs = write(settings, makers)
    ours = load()
    assert quantized(ours) == expected
    assert_follows(ours, theirs, 0.08)


def test_a_tied_model_takes_the_quantized_head_that_its_checkpoint_has(write, load, tmp_path):
    theirs = write(GPTQ | {"lm_head": True}, {"lm_head": gptq()})
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    (ours := load()).tie_weights()
    assert forward_error(ours, theirs) < 0.02


def test_modelopts_own_file_is_read_and_unused_cache_scales_are_named(write, load, tmp_path, caplog):
    scales = {f"model.layers.0.self_attn.{name}": torch.tensor(1.0) for name in ("k_proj.k_scale", "v_scale")}
    theirs = write(None, {LAYERS: fp8(static="input_scale")}, edit=lambda stored: stored.update(scales))
    settings = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    with caplog.at_level(logging.WARNING):
        ours, found = load(output_loading_info=True)
    assert "k_proj.k_scale and 1 more go unused" in caplog.text and not any(found.values())
    assert forward_error(ours, theirs) < 0.1


UP = "model.layers.0.mlp.up_proj"


def replacing(layer, entries):
    return lambda stored: stored.update({f"{layer}.{suffix}": tensor for suffix, tensor in entries.items()})


@pytest.mark.parametrize(
    ("settings", "edit", "message"),
    [
        ({}, lambda stored: stored.pop(f"{UP}.weight_scale"), f"{UP}: .*weight_scale is missing"),
        ({}, lambda stored: stored.pop("model.layers.0.self_attn.q_proj.bias"), "q_proj: the entry bias is missing"),
        ({}, lambda stored: stored.pop("model.norm.weight"), "lacks model.norm.weight$"),
        ({}, lambda stored: [stored.pop(key) for key in list(stored) if UP in key], f"lacks {UP}.weight$"),
        ({}, replacing(UP, {"pre_quant_scale": torch.ones(128)}), f"{UP}: .*pre_quant_scale"),
        ({}, replacing(UP, packed()(64, 128)[0]), rf"{UP}: its weight is \[64, 128\], but the model's is \[256, 128\]"),
        ({}, replacing("model.embed_tokens", int8(96, 128)[0]), "embed_tokens is quantized, but Embedding is not"),
        ({"ignore": [UP]}, None, f"{UP} has quantized entries .* leaves it out"),
        ({"transform_config": {"config_groups": {"R4": {"type": "hadamard"}}}}, None, "transform_config"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, None, "sparse-24-bitmask"),
    ],
)
def test_a_checkpoint_that_cannot_be_honoured_is_refused_by_name(write, load, settings, edit, message):
    write(compressed(W4A16) | settings, {LAYERS: packed()}, "qwen2", edit)
    with pytest.raises(ValueError, match=message):
        load()


def test_a_checkpoint_loads_as_a_base_model_or_under_a_new_head(write, load, tmp_path):
    theirs = write(GPTQ, {LAYERS: gptq()})
    base, found = transformers.AutoModel.from_pretrained(tmp_path, output_loading_info=True)
    assert set(found["unexpected_keys"]) == {"lm_head.weight"}
    assert error(base(IDS).last_hidden_state, theirs.model(IDS).last_hidden_state) < 0.02
    _, found = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path, output_loading_info=True)
    assert set(found["missing_keys"]) == {"score.weight"}


def test_an_installed_library_keeps_its_checkpoints_unless_ours_is_asked_for(write, load, monkeypatch):
    theirs = write(FORMATS["awq"][0], {LAYERS: awq})
    monkeypatch.setitem(loading.METHODS, "awq", lambda: True)

    def library(*args, **kwargs):
        raise ImportError("the other library's turn")

    monkeypatch.setattr(transformers.quantizers.quantizer_awq.AwqQuantizer, "validate_environment", library)
    with pytest.raises(ImportError, match="other library"):
        load()
    assert forward_error(load(quantization_config=TskernelConfig()), theirs) < 0.02
    with loading.preferring_ours():
        assert quantized(load())


def test_transformers_keeps_what_it_is_asked_for_and_what_ours_cannot_load(write, load):
    settings, make, _ = FORMATS["fp8_blocks"]
    theirs = write(settings, {LAYERS: make})
    dense = load(quantization_config=transformers.FineGrainedFP8Config(dequantize=True))
    assert not quantized(dense) and forward_error(dense, theirs) < 0.02

    write(settings, {LAYERS: make, "embed_tokens": make}, vocab_size=128)
    assert type(load().model.layers[0].mlp.up_proj) in (torch.nn.Linear, FP8Linear)
    with pytest.raises(ValueError, match="embed_tokens is quantized"):
        load(quantization_config=TskernelConfig())
    write(None, {})
    with pytest.raises(ValueError, match="this one is not quantized"):
        load(quantization_config=TskernelConfig())


def test_a_sharded_checkpoint_loads_with_a_layer_on_disk(write, load, tmp_path):
    theirs = write(GPTQ, {LAYERS: gptq()}, num_hidden_layers=2)
    stored = load_file(tmp_path / "model.safetensors")
    files = {key: f"part-{index % 2}.safetensors" for index, key in enumerate(sorted(stored))}
    for file in set(files.values()):
        save_file({key: stored[key] for key in files if files[key] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (tmp_path / "model.safetensors").unlink()
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    ours = load(device_map=places | {"model.layers.1": "disk"}, offload_folder=tmp_path / "offloaded")
    assert forward_error(ours, theirs) < 0.02


def test_gradients_flow_through_the_frozen_weights(write, load):
    theirs = write(GPTQ, {LAYERS: gptq()})
    ours = optimize(load())
    with torch.enable_grad():
        for model in ours, theirs:
            model(IDS.to(model.device), labels=IDS.to(model.device)).loss.backward()
    assert error(*(model.model.embed_tokens.weight.grad[IDS[:, :-1].unique()] for model in (ours, theirs))) < 0.04


@pytest.mark.parametrize("name", ["awq", "fp8_static"])
def test_moving_casting_copying_and_reloading_keep_the_weights(write, load, tmp_path, name):
    settings, make, bound = FORMATS[name]
    theirs = write(settings, {LAYERS: make})
    ours = optimize(load(device_map=None).to(DEVICE))
    size, layer = held(ours), ours.model.layers[0].mlp.up_proj
    assert forward_error(ours.to(torch.float32), theirs) < 0.01
    assert (layer.weight.dtype, layer.weight.device.type) == (torch.float32, DEVICE)
    torch.testing.assert_close(layer.weight.T.cpu(), theirs.model.layers[0].mlp.up_proj.weight.T)
    with pytest.raises(RuntimeError, match="cannot be changed in place"):
        layer.weight.data.zero_()
    assert_follows(twin := copy.deepcopy(ours.to(torch.bfloat16)), theirs, bound)
    assert held(restore(twin)) <= size
    assert {tensor.device.type for tensor in twin.to("meta").state_dict().values()} == {"meta"}
    with pytest.raises(ValueError, match="save_pretrained: tskernel has repacked"):
        ours.save_pretrained(tmp_path / "saved")

    ours.generate(IDS.to(DEVICE), max_new_tokens=2)
    other = write(settings, {LAYERS: lambda N, K: (make(N, K), make(N, K))[1]})  # with later random numbers
    ours.load_state_dict(load().state_dict())
    assert forward_error(ours, other) < bound < forward_error(ours, theirs)


def test_generate_batch_runs_the_quantized_layers(write, load):
    theirs = write(GPTQ, {LAYERS: gptq()})
    config = transformers.GenerationConfig(max_new_tokens=4, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=64)
    results = optimize(load()).generate_batch(IDS.tolist(), config, batching, progress_bar=False)
    ids = torch.tensor([result.prompt_ids + result.generated_tokens for result in results.values()])
    logits = theirs(ids).logits[:, -5:-1]
    assert ids.shape == (2, 16) and (logits.amax(2) - logits.gather(2, ids[:, -4:, None])[..., 0]).max() < 0.1


@pytest.mark.parametrize(
    ("block", "dtype", "static"),
    [
        ((64, 64), torch.bfloat16, None),
        ((128, 128), torch.float8_e8m0fnu, None),
        (None, torch.float32, "activation_scale"),
    ],
)
def test_transformers_own_fp8_layers_take_the_same_path(build, products, block, dtype, static):
    theirs, ours = build("llama", **SIZES), build("llama", **SIZES).bfloat16()

    def fill():
        for name, module in theirs.named_modules():
            if re.search(LAYERS, name):
                entries, module.weight.data = fp8(block, "weight_scale_inv", dtype, static)(*module.weight.shape)
                yield name, module, entries

    for name, module, entries in fill():
        layer = FP8Linear(module.in_features, module.out_features, block, "static" if static else "dynamic")
        layer.load_state_dict(entries, assign=True)
        ours.set_submodule(name, layer.eval())
    size = held(ours.to(DEVICE))
    assert forward_error(optimize(ours), theirs) < 0.1 and products == [512, 128, 512, 128]
    assert held(ours) < 1.02 * size
    for name, _, entries in fill():
        ours.get_submodule(name).load_state_dict(entries)
    assert forward_error(ours, theirs) < 0.1
