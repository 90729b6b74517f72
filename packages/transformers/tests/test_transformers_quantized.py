"""Small random models, written as quantized checkpoints, against the same models with the dequantized weights."""

import copy
import json
import logging
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.integrations.finegrained_fp8 import FP8Experts, FP8Linear

import tokenspeed_kernel as tk
from tokenspeed_kernel.integrations.transformers import TskernelConfig, decoding, loading, optimize, report, restore
from tokenspeed_kernel.integrations.transformers.quantized import QuantizedModule
from tokenspeed_kernel.selection import kernel_override

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = [pytest.mark.gpu] if DEVICE == "cuda" else []  # which lets the ops select their kernels
SIZES = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}
LAYERS = r"(_proj|\.w\d)$"
FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def words(codes, bits):
    """Packed along the last axis."""
    fields = codes.long().unflatten(-1, (-1, 32 // bits)) << torch.arange(0, 32, bits)
    return fields.sum(-1).int()


def integers(N, K, bits, group, symmetric, shuffled=False):
    """Unsigned codes and zeros, scales, each column's group, and the weight that they stand for."""
    index = (torch.randperm(K) if shuffled else torch.arange(K)) // group
    codes, middle = torch.randint(1, 2**bits, (N, K)), 2 ** (bits - 1)
    zeros = middle + torch.randint(-2, 3, (N, K // group)) * (not symmetric)
    scales = ((torch.rand(N, K // group) + 0.5) * 1.7 / middle / K**0.5).half()
    return codes, zeros, scales, index.int(), (codes - zeros[:, index]) * scales.float()[:, index]


def awq(N, K):
    codes, zeros, scales, _, weight = integers(N, K, 4, 64, False)
    order = torch.arange(N).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
    return {"qweight": words(codes[order].T, 4), "qzeros": words(zeros[order].T, 4), "scales": scales.T}, weight


def gptq(bits=4, symmetric=True, shuffled=False, offset=1):
    def make(N, K):
        codes, zeros, scales, index, weight = integers(N, K, bits, 64, symmetric, shuffled)
        packed = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T - offset, bits)}
        return packed | {"scales": scales.T, "g_idx": index}, weight

    return make


def packed(bits=4, symmetric=True):
    def make(N, K):
        codes, zeros, scales, _, weight = integers(N, K, bits, 64, symmetric)
        entries = {"weight_packed": words(codes, bits), "weight_scale": scales, "weight_shape": torch.tensor([N, K])}
        return entries | ({} if symmetric else {"weight_zero_point": words(zeros.T, bits).T}), weight

    return make


def int8(N, K):
    codes, zeros, scales, _, weight = integers(N, K, 8, K, True)
    return {"weight": (codes - zeros).to(torch.int8), "weight_scale": scales}, weight


def fp8(block=None, name="weight_scale", dtype=torch.float32, static=None):
    def make(N, K):
        rows, columns = (N, K) if block is None else (block[0], block[1] or K)
        values = (torch.randn(N, K) * 64).to(FP8)
        scales = 2 ** (torch.rand(-(-N // rows), K // columns) * 2 - 7) / K**0.5
        scales = scales.to(dtype)
        weight = values.float() * scales.float().repeat_interleave(rows, 0)[:N].repeat_interleave(columns, 1)
        entries = {"weight": values, name: scales.reshape(()) if block is None else scales}
        return entries | ({static: torch.tensor(0.125)} if static else {}), weight

    return make


def mxfp8(name):
    def make(N, K):
        entries, weight = fp8((1, 32), name, torch.float8_e8m0fnu)(N, K)
        return entries | {name: entries[name].view(torch.uint8)}, weight

    return make


def fp4(block, name="weight_packed", factor=None):
    def make(N, K):
        codes = torch.randint(16, (N, K))
        entries = {name: (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8)}
        if block == 32:
            entries["weight_scale"] = torch.randint(121, 123, (N, K // 32), dtype=torch.uint8)
            scales = 2.0 ** (entries["weight_scale"].float() - 127)
        else:
            entries["weight_scale"], whole = (torch.rand(N, K // 16) * 200 + 100).to(FP8), (torch.rand(()) + 1) * 1e-4
            entries[factor] = whole if factor == "weight_scale_2" else 1 / whole[None]
            entries |= {"input_scale": torch.tensor(0.01)} if factor == "weight_scale_2" else {}
            scales = entries["weight_scale"].float() * whole
        return entries, E2M1[codes] * scales.repeat_interleave(block, 1)

    return make


def group(layout, kind, bits, strategy, inputs=None, targets=("Linear",), **weights):
    weights = {"type": kind, "num_bits": bits, "strategy": strategy, "symmetric": True, **weights}
    inputs = inputs and {"type": kind, "num_bits": bits, "symmetric": True, **inputs}
    return {"format": layout, "targets": list(targets), "weights": weights, "input_activations": inputs}


def compressed(*groups, **settings):
    named = {f"group_{index}": each for index, each in enumerate(groups)}
    layout = groups[0]["format"] if len(groups) == 1 else "mixed-precision"
    usual = {"quant_method": "compressed-tensors", "quantization_status": "compressed", "ignore": ["lm_head"]}
    return usual | {"format": layout, "config_groups": named} | settings


def blocks(size, **settings):
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": size} | settings


BY_TOKEN, STATIC = {"strategy": "token", "dynamic": True}, {"strategy": "tensor", "dynamic": False}
W4A16 = group("pack-quantized", "int", 4, "group", group_size=64)
FP8_DYNAMIC = group("float-quantized", "float", 8, "channel", BY_TOKEN)
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True, "desc_act": False}
# Each has its config, its layers, and the relative error of the logits: bf16's, or that of rounding the activations.
FORMATS = {
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "gemm"}, awq, 0.02),
    "gptq": (GPTQ, gptq(), 0.02),
    "gptq_act_order": (GPTQ | {"desc_act": True, "sym": False}, gptq(4, False, shuffled=True), 0.02),
    "gptq_v2_int8": (GPTQ | {"bits": 8, "checkpoint_format": "gptq_v2"}, gptq(8, offset=0), 0.02),
    "w4a16": (compressed(W4A16), packed(), 0.02),
    "w8a16_zeros": (
        compressed(group("pack-quantized", "int", 8, "group", group_size=64, symmetric=False)),
        packed(8, False),
        0.02,
    ),
    "w8a8": (compressed(group("int-quantized", "int", 8, "channel", BY_TOKEN)), int8, 0.04),
    "fp8_dynamic": (compressed(FP8_DYNAMIC), fp8((1, None), dtype=torch.bfloat16), 0.1),
    "fp8_static": (compressed(group("float-quantized", "float", 8, "tensor", STATIC)), fp8(static="input_scale"), 0.1),
    "nvfp4a16": (
        compressed(group("nvfp4-pack-quantized", "float", 4, "tensor_group", group_size=16)),
        fp4(16, factor="weight_global_scale"),
        0.02,
    ),
    "mxfp4a16": (compressed(group("mxfp4-pack-quantized", "float", 4, "group", group_size=32)), fp4(32), 0.02),
    "mxfp8a16": (compressed(group("mxfp8-quantized", "float", 8, "group", group_size=32)), mxfp8("weight_scale"), 0.02),
    "mxfp8": ({"quant_method": "mxfp8", "weight_block_size": [1, 32]}, mxfp8("weight_scale_inv"), 0.1),
    "fp8_blocks": (blocks([128, 128]), fp8((128, 128), "weight_scale_inv"), 0.1),
    "fp8_small_blocks": (blocks([64, 64]), fp8((64, 64), "weight_scale_inv", torch.bfloat16), 0.1),
    "fp8_e8m0": (blocks([128, 128], scale_fmt="ue8m0"), fp8((128, 128), "weight_scale_inv", torch.float8_e8m0fnu), 0.1),
    "fp8_tensor": ({"quant_method": "fp8", "activation_scheme": "static"}, fp8(static="input_scale"), 0.1),
    "modelopt_fp8": ({"quant_algo": "FP8", "ignore": ["lm_head"]}, fp8(static="input_scale"), 0.1),
    "modelopt_nvfp4": (
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16},
        fp4(16, "weight", "weight_scale_2"),
        0.4 if DEVICE == "cuda" and torch.cuda.get_device_capability() >= (10, 0) else 0.02,
    ),
}


def formats(*quick):
    return [pytest.param(name, marks=[] if name in quick else pytest.mark.slow) for name in FORMATS]


@pytest.fixture
def write(build, tmp_path):
    """Writes a checkpoint into `tmp_path`, and returns the float32 model that it stands for.

    `makers` has the function that makes the layers whose names match each pattern. `edit` changes the tensors.
    """

    def write(settings, makers, name="llama", edit=None, **sizes):
        build(name, **SIZES | sizes).bfloat16().save_pretrained(tmp_path)
        file = tmp_path / "model.safetensors"
        dense, stored = {key: tensor.float() for key, tensor in load_file(file).items()}, {}
        for key, tensor in dense.items():
            layer = key.removesuffix(".weight")
            if make := next((make for pattern, make in makers.items() if re.search(pattern, layer)), None):
                entries, dense[key] = make(*tensor.shape)
                stored |= {f"{layer}.{suffix}": entry.contiguous() for suffix, entry in entries.items()}
            else:
                stored[key] = tensor.bfloat16()
        save_file(dense, file)
        options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
        theirs = copy.deepcopy(AutoModelForCausalLM.from_pretrained(tmp_path, **options))
        if edit is not None:
            edit(stored)
        save_file(stored, file)
        config = json.loads((tmp_path / "config.json").read_text())
        (tmp_path / "config.json").write_text(
            json.dumps(config | ({"quantization_config": settings} if settings else {}))
        )
        return theirs

    return write


@pytest.fixture
def load(tmp_path, monkeypatch):
    """As on a machine without the other libraries."""
    monkeypatch.setattr(loading, "METHODS", dict.fromkeys(loading.METHODS, lambda: False))
    monkeypatch.setattr(decoding, "_WARM_UP_TOKENS", [4])
    return lambda **options: AutoModelForCausalLM.from_pretrained(tmp_path, **{"device_map": DEVICE} | options)


IDS = torch.randint(2, 96, (2, 12), generator=torch.Generator().manual_seed(1))


def error(logits, expected):
    """Rounding may route a token to another expert, hence the median."""
    return ((logits.float().cpu() - expected).norm(dim=-1) / expected.norm(dim=-1)).median()


def forward_error(ours, theirs):
    return error(ours(IDS.to(ours.device)).logits, theirs(IDS).logits)


def assert_follows(ours, theirs, bound):
    """Before `optimize`, after it, and in the fast loop."""
    assert forward_error(ours, theirs) < bound
    assert forward_error(optimize(ours), theirs) < bound
    logits = []
    record = [lambda _, scores: logits.append(scores) or scores]
    ids = ours.generate(IDS.to(ours.device), max_new_tokens=4, logits_processor=record).cpu()
    assert report(ours).last_fallback is None
    assert error(torch.stack(logits, dim=1), theirs(ids).logits[:, -5:-1]) < bound


def quantized(model):
    return {name.rpartition(".")[2] for name, module in model.named_modules() if isinstance(module, QuantizedModule)}


def held(model):
    """The bytes of every allocation that the model's modules can reach."""
    storages, seen, queue = {}, set(), list(model.modules())
    while queue:
        if id(value := queue.pop()) in seen or isinstance(value, type):
            continue
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            storages[value.untyped_storage().data_ptr()] = value.untyped_storage().nbytes()
        elif isinstance(value, tk.QuantizedWeight):
            queue += value.tensors().values()
        elif isinstance(value, dict | list | tuple):
            queue += value.values() if isinstance(value, dict) else value
        elif not isinstance(value, transformers.PreTrainedModel):
            queue += getattr(value, "__dict__", {}).values()
    return sum(storages.values())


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
