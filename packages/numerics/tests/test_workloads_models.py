"""Reading configs: geometry, quantization, tensor parallelism, and what is refused."""

import json
from collections import Counter
from pathlib import Path

import huggingface_hub
import pytest
import torch
from huggingface_hub import errors

from tokenspeed_kernel.benchmark.weight_formats import WEIGHT_CONFIGS
from tokenspeed_kernel.ops.gemm.schemes import read_scheme
from tokenspeed_kernel.platform import builtin_platform
from tokenspeed_kernel.workloads import load_model
from tokenspeed_kernel.workloads.model import Attention, Experts, LatentAttention, Linear, Product

MODELS = Path(__file__).parents[3] / "benchmarks/models"
LLAMA, QWEN, QWEN_MOE, DEEPSEEK, GPT = "Llama-3-8B", "Qwen3-8B-FP8", "Qwen3-30B-A3B", "DeepSeek-V3", "GPT-OSS-20B"

TINY = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 8}


@pytest.fixture
def load(tmp_path):
    """A published config with some entries changed."""

    def changed(name, tp=1, weights=None, **entries):
        (tmp_path / "config.json").write_text(json.dumps(json.loads((MODELS / f"{name}.json").read_text()) | entries))
        return load_model(tmp_path, tp=tp, weights=weights)

    return changed


def blocks(model, kind):
    return [block for layer in model.layers for block in layer if isinstance(block, kind)]


def linears(layer):
    return {block.part.removesuffix(" projection"): block.linear for block in layer if isinstance(block, Product)}


def named(block):
    """The format of a linear layer or of experts as `--weights` names it, whichever tool stored it."""

    def traits(scheme):
        return scheme.format, scheme.block, scheme.activations, scheme.symmetric

    found = traits(getattr(block, "linear", block).weights.scheme)
    return next(name for name, config in WEIGHT_CONFIGS.items() if traits(read_scheme(config)) == found)


def outline(linear):
    return linear.outputs, linear.inputs, named(linear)


def parameters(model):
    """Of the matrices, with the embedding."""

    def count(part):
        if isinstance(part, Linear):
            return part.outputs * part.inputs
        fields = (getattr(part, field.name) for field in getattr(part, "__attrs_attrs__", ()))
        experts = 3 * part.count * part.intermediate_size * part.hidden_size if isinstance(part, Experts) else 0
        return experts + sum(map(count, fields))

    return sum(map(count, blocks(model, object))) + 2 * count(model.head)


@pytest.mark.parametrize(
    ("name", "billions"), [(LLAMA, 8.03), (QWEN, 8.19), (QWEN_MOE, 30.53), (DEEPSEEK, 671.03), (GPT, 20.91)]
)
def test_a_model_has_its_published_size(name, billions):
    model = load_model(MODELS / f"{name}.json")
    assert (model.name, model.dtype) == (name, torch.bfloat16)
    assert parameters(model) / 1e9 == pytest.approx(billions, abs=0.01)


def test_kv_heads_are_split_and_then_replicated(load):
    models = [load(QWEN_MOE, tp, num_hidden_layers=1) for tp in (2, 4, 8)]
    assert [{(a.q_heads, a.kv_heads) for a in blocks(m, Attention)} for m in models] == [{(16, 2)}, {(8, 1)}, {(4, 1)}]
    assert linears(models[2].layers[0]) == {"qkv": Linear(768, 2048), "output": Linear(2048, 512)}


def test_the_vocabulary_and_4_bit_experts_are_padded(load):
    assert [load(LLAMA, tp, vocab_size=32001).head.outputs for tp in (1, 2)] == [32001, 16032]
    assert [blocks(load(GPT, tp, num_hidden_layers=1), Experts)[0].intermediate_size for tp in (1, 4, 8)] == [
        2880,
        736,
        384,
    ]


@pytest.mark.slow
def test_which_layers_have_experts(load):
    def dense(model):
        return [index for index, layer in enumerate(model.layers) if "down" in linears(layer)]

    assert dense(load(DEEPSEEK)) == [0, 1, 2]
    assert dense(load(QWEN_MOE, num_hidden_layers=6, decoder_sparse_step=2, mlp_only_layers=[3])) == [0, 2, 3, 4]
    shared = linears(load(DEEPSEEK, 8, n_shared_experts=2, num_hidden_layers=4).layers[3])["shared down"]
    assert outline(shared) == (7168, 512, "fp8-block")
    assert "shared down" not in linears(load(DEEPSEEK, n_shared_experts=0, num_hidden_layers=4).layers[3])


@pytest.mark.slow
def test_which_layers_slide(load):
    def windows(name, **entries):
        return [a.window_left for a in blocks(load(name, num_hidden_layers=3, **entries), Attention)]

    assert windows(GPT) == [127, -1, 127]
    assert windows(GPT, layer_types=["full_attention", "sliding_attention", "full_attention"]) == [-1, 127, -1]
    assert windows(QWEN, sliding_window=512, max_window_layers=2) == [-1, -1, -1]
    assert windows(QWEN, sliding_window=512, max_window_layers=2, use_sliding_window=True) == [-1, -1, 511]
    assert windows(QWEN_MOE, use_sliding_window=True) == [4095] * 3


@pytest.mark.slow
def test_optional_entries(load):
    plain = load(DEEPSEEK, 8, q_lora_rank=None)
    found = linears(plain.layers[0])
    assert (found["latent"].outputs, outline(found["self_attn.q_proj"])) == (576, (3072, 7168, "fp8-block"))
    assert {(a.heads, a.kv_up.outputs, a.is_neox) for a in blocks(plain, LatentAttention)} == {(16, 4096, False)}
    biased = linears(load(LLAMA, attention_bias=True, mlp_bias=True, head_dim=64, num_key_value_heads=None).layers[0])
    assert (biased["qkv"], biased["down"].bias) == (Linear(6144, 4096, bias=True), True)
    assert load(LLAMA, dtype="float16").dtype == load(LLAMA, torch_dtype="float16").dtype == torch.float16
    assert load(LLAMA, torch_dtype="float32").dtype == torch.bfloat16
    assert load_model(MODELS / f"{LLAMA}.json", dtype=torch.float16).dtype == torch.float16
    kimi = load(DEEPSEEK, model_type="kimi_k2", n_routed_experts=384, n_group=1, topk_group=1)
    assert blocks(kimi, Experts)[0].count == 384
    assert load(LLAMA, architectures=["LLaMAForCausalLM"], model_type=None).architecture == "llama"


def compressed(weights, activations=None, ignore=("lm_head",), targets=("Linear",)):
    weights = {"type": "float", "num_bits": 8} | weights
    kind = {key: weights[key] for key in ("type", "num_bits")}
    layout = {("float", 4): "nvfp4-pack", ("int", 4): "pack"}.get(tuple(kind.values()), kind["type"])
    group = {"targets": targets, "weights": weights, "input_activations": activations and kind | activations}
    settings = {"format": f"{layout}-quantized", "config_groups": {"group_0": group}, "ignore": ignore}
    return {"quant_method": "compressed-tensors", **settings}


FP4 = {"num_bits": 4, "strategy": "tensor_group", "group_size": 16}
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
MXFP8 = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        (None, "unquant"),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "fp8-block"),
        ({"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]}, "fp8-tensor"),
        ({"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": None}, "fp8-tensor-dynamic"),
        ({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, "fp8-channel"),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "fp8-tensor"),
        ({"quantization": {"quant_algo": "NVFP4", "exclude_modules": ["lm_head"]}}, "nvfp4"),
        (compressed({"strategy": "tensor"}, {"dynamic": False}), "fp8-tensor"),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}, "nvfp4-a16"),
        ({"quant_method": "modelopt", "quant_algo": "fp8_pb_wo"}, "fp8-block"),
        ({"quant_method": "modelopt", "quant_algo": "MXFP8"}, "mxfp8"),
        ({"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}, "unquant"),
        (compressed({"strategy": "tensor"}, {"dynamic": True}), "fp8-tensor-dynamic"),
        (compressed({"strategy": "channel"}), "fp8-a16"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, "fp8-block64"),
        ({"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM"}, "awq"),
        (compressed(INT4), "gptq"),  # which differs from int4 only in how it is stored
        (compressed({"type": "int", "strategy": "channel"}, {"dynamic": True}), "int8"),
        (compressed(MXFP8, {"dynamic": True}), "mxfp8"),
        (compressed(MXFP8), "mxfp8-a16"),
        (compressed({"strategy": "channel"}, {"dynamic": True}), "fp8-channel"),
        (compressed({"strategy": "block", "block_structure": [128, 128]}, {"dynamic": True}), "fp8-block"),
        (compressed(FP4, {"dynamic": "local"}), "nvfp4"),
        (compressed(FP4), "nvfp4-a16"),
    ],
)
def test_a_quantization_config_gives_the_format_of_all_but_the_head(load, settings, weights):
    model = load(LLAMA, quantization_config=settings, **TINY)
    assert set(map(named, blocks(model, Product))) == {weights}
    assert named(model.head) == "unquant"


@pytest.mark.slow
def test_listed_modules_stay_unquantized(load):
    def formats(name, settings):
        layers = load(name, quantization_config=settings).layers
        return Counter((named(linears(layer)["output"]), named(layer[-1])) for layer in layers)

    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    listed = fp8 | {"modules_to_not_convert": ["model.layers.1", "mlp.gate", "model.layers.2.self_attn.o_proj"]}
    assert formats(LLAMA, listed) == {("fp8-block",) * 2: 30, ("unquant",) * 2: 1, ("unquant", "fp8-block"): 1}
    modelopt = {"quant_algo": "NVFP4", "ignore": ["model.layers.*.self_attn*"]}
    assert formats(DEEPSEEK, modelopt) == {("unquant", "nvfp4"): 61}
    assert formats(QWEN_MOE, compressed(FP4, ignore=["re:.*mlp.gate$", "re:.*_attn"])) == {("unquant", "nvfp4-a16"): 48}
    assert formats(LLAMA, compressed(FP4, targets=["re:.*mlp.*"])) == {("unquant", "nvfp4-a16"): 32}
    assert formats(GPT, {"quant_method": "mxfp4"}) == {("unquant", "mxfp4"): 24}
    layers = {"model.layers.0.mlp.experts": {"quant_algo": "NVFP4"}, "self_attn.o_proj": {"quant_algo": "FP8"}}
    mixed = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    assert formats(QWEN_MOE, mixed) == {("fp8-tensor", "nvfp4"): 1, ("fp8-tensor", "unquant"): 47}
    whole = compressed({"strategy": "channel"}, {"dynamic": True}, ignore=[])
    heads = [named(load(LLAMA, quantization_config=whole, tie_word_embeddings=tied).head) for tied in (False, True)]
    assert heads == ["fp8-channel", "unquant"]


def test_weights_replace_even_a_format_without_a_kernel(load):
    model = load(QWEN_MOE, 4, "fp8-block", quantization_config={"quant_method": "bitsandbytes"})
    assert {(named(e), named(e.router)) for e in blocks(model, Experts)} == {("fp8-block", "unquant")}


def test_projections_in_different_formats_are_not_fused(load):
    found = linears(load(LLAMA, quantization_config=compressed(FP4, ignore=["k_proj"])).layers[0])
    assert outline(found["self_attn.q_proj + v_proj"]) == (5120, 4096, "nvfp4-a16")
    assert found["self_attn.k_proj"] == Linear(1024, 4096)


def test_projections_that_end_within_a_block_are_not_fused(load):
    found = linears(load(QWEN, **TINY, head_dim=32, num_key_value_heads=2).layers[0])
    assert [found[f"self_attn.{name}_proj"].outputs for name in "qkv"] == [256, 64, 64]


def test_each_layer_has_the_settings_that_gptqmodel_gave_it(load):
    dynamic = {r"+:.*\.1\.mlp\.down": {"bits": 8}, r"-:.*\.0\.mlp\.down": {}}
    model = load(LLAMA, quantization_config=GPTQ | {"dynamic": dynamic}, **TINY | {"num_hidden_layers": 3})
    assert [linears(layer)["down"].weights.format for layer in model.layers] == ["dense", "int8", "int4"]


def test_ranks_may_share_a_group_that_is_a_whole_row(load):
    model = load(LLAMA, 8, quantization_config=GPTQ | {"group_size": -1, "desc_act": True}, **TINY)
    assert linears(model.layers[0])["down"].prepared(model.dtype, builtin_platform("h100")).block == (1, 32)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (LLAMA, {"architectures": ["AcmeForCausalLM"]}, "no language model AcmeForCausalLM .model_type 'llama'"),
        (LLAMA, {"architectures": None, "model_type": "vit"}, "no language model .model_type 'vit'"),
        (LLAMA, {"architectures": None, "model_type": None}, "no Hugging Face model config"),
        (LLAMA, {"quantization_config": {"quant_method": "bitsandbytes"}}, "quant_method is 'bitsandbytes'"),
        (LLAMA, {"quantization_config": {"load_in_8bit": True}}, "no quant_method"),
        (LLAMA, {"quantization_config": {"quant_algo": "W4A16_AWQ"}}, "quant_algo is 'W4A16_AWQ'"),
        (LLAMA, {"quantization_config": GPTQ | {"bits": 3}}, "bits is 3"),
        (LLAMA, {"quantization_config": GPTQ, "tp": 32}, "448 channels of mlp.down_proj, .* INT4 groups of 128"),
        (LLAMA, {"quantization_config": GPTQ | {"desc_act": True}, "tp": 2}, "o_proj, which act-order scatters"),
        (QWEN_MOE, {"quantization_config": compressed(INT4), "tp": 4}, "192 channels of mlp.experts, .* groups of 128"),
        (LLAMA, {"weights": "awq", "intermediate_size": 1001}, "2002 outputs on a rank, .* multiple of 8"),
        (QWEN_MOE, {"quantization_config": compressed(FP4, ignore=["up_proj"])}, "one format, .*up_proj is dense"),
        (LLAMA, {"quantization_config": {"quant_method": "fp8"}, "expert_dtype": "int4"}, "no kernel .* 'int4'"),
        (LLAMA, {"quantization_config": compressed(FP4, ignore=["re:("])}, "bad pattern"),
        (LLAMA, {"vocab_size": 2**24, "hidden_size": 2**16}, "lm_head has .* over the limit"),
        (QWEN_MOE, {"moe_intermediate_size": 2**20}, "experts has .* over the limit"),
        (LLAMA, {"tp": 3}, r"tp=3 does not divide num_attention_heads \(32\)"),
        (
            LLAMA,
            {"tp": 2, "hidden_size": 3072, "num_attention_heads": 24, "num_key_value_heads": 3},
            "not divide num_key_value_heads",
        ),
        (DEEPSEEK, {"tp": 32}, "576 channels of .*FP8 blocks"),
        (LLAMA, {"tp": 0}, "tp takes positive integers"),
        (LLAMA, {"weights": "int3"}, "weights must be one of"),
        (LLAMA, {"hidden_size": "4096"}, 'hidden_size must be an integer of 1 or more, got "4096"'),
        (LLAMA, {"hidden_act": "sliu"}, "cannot build the model: .*'sliu'"),
        (LLAMA, {"mlp_bias": "no"}, "refuses the config: .*mlp_bias"),
        (LLAMA, {"num_key_value_heads": 5}, r"num_key_value_heads \(5\) does not divide"),
        (LLAMA, {"architectures": None, "model_type": "qwen3_vl", "hidden_size": 2048}, "belong in text_config"),
        (GPT, {"layer_types": ["full_attention"]}, "num_hidden_layers.*layer_types"),
        (GPT, {"num_experts_per_tok": 33}, "from 1 to the 32 experts"),
        (DEEPSEEK, {"scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        (DEEPSEEK, {"moe_layer_freq": 2}, "moe_layer_freq is 2"),
        (DEEPSEEK, {"routed_scaling_factor": float("nan")}, "routed_scaling_factor must be a finite number"),
        (DEEPSEEK, {"n_group": 7}, "n_group=7"),
    ],
)
def test_a_refusal_names_its_cause(load, name, changes, message):
    with pytest.raises(ValueError, match=message):
        load(name, **{"num_hidden_layers": 4} | changes)


def test_a_folder_or_a_file_in_any_unicode_encoding(tmp_path):
    folder = tmp_path / "my-model"
    folder.mkdir()
    (folder / "config.json").write_text('{"model_type": "qwen3_moe", "num_local_experts": 16}', encoding="utf-16")
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}', encoding="utf-8-sig")
    model = load_model(folder)
    assert model == load_model(folder / "config.json")
    assert model.name == "my-model" and {(e.count, named(e)) for e in blocks(model, Experts)} == {(16, "nvfp4")}


def test_compression_config_is_a_quantization_config(load):
    model = load(LLAMA, compression_config=compressed(FP4, {"dynamic": "local"}, ignore=["lm_head", "down_proj"]))
    assert tuple(named(linears(model.layers[0])[part]) for part in ("gate and up", "down")) == ("nvfp4", "unquant")


def test_a_model_on_the_hub_has_the_format_of_its_modelopt_file(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_bytes((MODELS / f"{QWEN_MOE}.json").read_bytes())
    excluded = ["model.layers.0.mlp.gate", "model.layers.1.self_attn*", "lm_head"]
    settings = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4", "exclude_modules": excluded}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(settings))
    absent = None

    def download(name, file):
        if absent and file != "config.json":
            raise absent.__new__(absent)
        return tmp_path / file

    def formats(**options):
        layers = load_model("owner/model", **options).layers
        return named(layers[0][-1]), named(linears(layers[0])["qkv"]), named(linears(layers[1])["qkv"])

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert formats() == ("nvfp4", "nvfp4", "unquant")
    absent = errors.EntryNotFoundError
    assert set(formats()) == {"unquant"}
    absent = errors.LocalEntryNotFoundError  # Offline, nothing says that the file is absent.
    with pytest.raises(ValueError, match="--weights"):
        formats()
    assert set(formats(weights="unquant")) == {"unquant"}


def test_a_bad_path_is_not_sent_to_the_hub(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_: pytest.fail("the hub was asked"))
    (tmp_path / "cut.json").write_text('{"model_type": ')
    (tmp_path / "list.json").write_text("[]")
    for name, message in [
        (tmp_path / "absent", "no file or folder"),
        ("./absent", "no file or folder"),
        ("models/absent.json", "no file or folder"),
        ("absent", "no file or folder"),
        (tmp_path, "has no config.json"),
        (tmp_path / "cut.json", "is not JSON"),
        (tmp_path / "list.json", "JSON object"),
        ("", "empty"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_model(name)


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        ("owner/model", errors.GatedRepoError, "gated"),
        ("owner/model", errors.RepositoryNotFoundError, "no such model"),
        ("owner/model", errors.LocalEntryNotFoundError, "cannot be reached"),
        ("owner/model", errors.EntryNotFoundError, "has no config.json"),
        ("models/slip", errors.LocalEntryNotFoundError, "^there is no file or folder models/slip$"),
    ],
)
def test_a_failure_of_the_hub_is_one_line(tmp_path, monkeypatch, name, kind, message):
    def download(*_):
        raise kind.__new__(kind)

    (tmp_path / "models").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(ValueError, match=message):
        load_model(name)


def test_a_config_from_the_hub():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        huggingface_hub.hf_hub_download(name, "config.json")
    except Exception as error:
        pytest.skip(f"the hub cannot be reached: {error}")
    model = load_model(name)
    assert (model.name, len(model.layers), linears(model.layers[0])["qkv"]) == (name, 30, Linear(960, 576))
