"""Which layers a `quantization_config` quantizes, by the rules of the tool that wrote it."""

import pytest

from tokenspeed_kernel.integrations.transformers import name_patterns
from tokenspeed_kernel.integrations.transformers.quantization_rules import MXFP4, read_rules

NAMES = {
    "q": "model.layers.1.self_attn.q_proj",
    "q11": "model.layers.11.self_attn.q_proj",
    "router": "model.layers.1.mlp.gate",
    "gate": "model.layers.0.mlp.gate_proj",
    "expert": "model.layers.1.mlp.experts.7.up_proj",
    "shared": "model.layers.1.mlp.shared_experts.up_proj",
    "head": "lm_head",
}
FP8, AWQ, GPTQ = ({"quant_method": method, "bits": 4} for method in ("fp8", "awq", "gptq"))


def configs(config, **options):
    found = read_rules(config, **options).configs([(name,) for name in NAMES.values()])
    return dict(zip(NAMES, found.values(), strict=True))


def compressed(*groups, **entries):
    made = {f"group_{at}": {"targets": each, "weights": {"num_bits": at}} for at, each in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": made, **entries}


@pytest.mark.parametrize(
    ("config", "skipped"),
    [
        (None, " ".join(NAMES)),
        (FP8, "head"),
        (FP8 | {"modules_to_not_convert": ["mlp.gate", "model.layers.1.self_attn"]}, "q router head"),
        (FP8 | {"ignored_layers": ["model.layers.1."]}, "q router expert shared head"),
        (FP8 | {"modules_to_not_convert": [r".*\.(gate|shared_experts)"]}, "router shared head"),
        (AWQ | {"modules_to_not_convert": ["mlp.gate", "layers.11."]}, "q11 router gate head"),
        (AWQ | {"modules_to_not_convert": None}, "head"),
        (GPTQ | {"lm_head": True}, ""),
        (GPTQ | {"modules_in_block_to_quantize": [["self_attn.q_proj"], ["up_proj"]]}, "router gate head"),
        (GPTQ | {"dynamic": {"+:.*": {"bits": 8}, r"-:.*\.1\.": {}, "-:gate": {}}}, "q router expert shared head"),
        ({"quant_algo": "NVFP4", "ignore": ["model.layers.1.self_attn*", "*.shared_experts.*"]}, "q shared"),
        ({"quantization": {"quant_algo": "FP8", "exclude_modules": ["lm_head", "model.layers.0.mlp.gate"]}}, "head"),
        ({"quant_algo": "FP8"}, "head"),
        ({"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}, " ".join(NAMES)),
        ({"quant_method": "mxfp4"}, "q q11 router gate shared head"),
        (compressed(["Linear"]), ""),
        (compressed(["Linear"], ignore=["lm_head", "re:.*gate$", "re:q_proj", "model.layers.1"]), "router head"),
        (compressed(["re:.*experts", "Embedding"]), "q q11 router gate head"),
    ],
)
def test_which_layers_are_skipped(config, skipped):
    assert [name for name, found in configs(config).items() if found is None] == skipped.split()


def test_gptqmodel_overrides_apply_from_the_first_match():
    found = configs(GPTQ | {"dynamic": {r"+:.*\.11\.": {"bits": 8}, ".*q_proj": {"group_size": 32}}})
    assert (found["q11"], found["q"], found["gate"]) == (GPTQ | {"bits": 8}, GPTQ | {"group_size": 32}, GPTQ)


def test_a_compressed_tensors_layer_gets_its_most_specific_group():
    config = compressed(["Linear"], ["re:.*q_proj"], ["re:.*11"], [NAMES["q"]], format="mixed-precision")
    config["config_groups"]["group_3"]["format"] = "pack-quantized"
    found = configs(config)
    groups = [list(found[name]["config_groups"].values()) for name in ("gate", "q11", "q")]
    assert [[group["weights"]["num_bits"] for group in each] for each in groups] == [[0], [2], [3]]
    assert found["q"]["format"] == "pack-quantized"


def test_modelopts_mixed_precision_is_resolved():
    layers = {"model.layers.1.mlp.experts": {"quant_algo": "NVFP4"}, "lm_head": {"quant_algo": "FP8"}}
    found = configs({"quant_algo": "MIXED_PRECISION", "quantized_layers": layers})
    assert {name: each for name, each in found.items() if each} == {
        "expert": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        "head": {"quant_method": "modelopt", "quant_algo": "FP8"},
    }


def test_fp4_experts_beside_fp8():
    found = configs(FP8, expert_dtype="fp4")
    assert (found["expert"], found["shared"]) == (MXFP4, FP8)
    layers = {"layers.1.mlp.experts": {"quant_algo": "NVFP4"}}
    found = configs(FP8 | {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers, "ignore": ["*.self_attn.*"]})
    assert (found["expert"]["quant_algo"], found["q"]) == ("NVFP4", FP8)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("awq", "must be an object"),
        ({"bits": 4}, "no quant_method"),
        (AWQ | {"modules_to_not_convert": "gate"}, "modules_to_not_convert must be a list"),
        (GPTQ | {"modules_in_block_to_quantize": [[1]]}, "modules_in_block_to_quantize must list strings"),
        (GPTQ | {"dynamic": {"+:(": {}}}, "bad pattern"),
        (GPTQ | {"dynamic": {"+:.*": 8}}, "must be an object"),
        ({"quant_algo": "MIXED_PRECISION"}, "needs quantized_layers"),
        (compressed(["Linear"], sparsity_config={"format": "sparse-24-bitmask"}), "sparse format"),
    ],
)
def test_a_bad_config_names_its_entry(config, message):
    with pytest.raises(ValueError, match=message):
        configs(config)


def test_a_regex_that_never_ends_is_refused(monkeypatch):
    monkeypatch.setattr(name_patterns, "MOST_SECONDS", 0.3)
    with pytest.raises(ValueError, match=r"limit of 0\.3 s"):
        configs(GPTQ | {"dynamic": {"-:(.*.*)*X": {}}})
