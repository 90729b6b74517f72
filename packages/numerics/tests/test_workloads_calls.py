"""A model's workloads are the calls that its layers make, and the commands' options choose them."""

import argparse
import itertools
import json
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

import tokenspeed_kernel as tk
from tokenspeed_kernel.benchmark.measure import Usage
from tokenspeed_kernel.benchmark.weight_formats import WEIGHT_CONFIGS
from tokenspeed_kernel.cli import main
from tokenspeed_kernel.cli.command import add_workload_options
from tokenspeed_kernel.cli.workloads import chosen_workloads
from tokenspeed_kernel.integrations.transformers import TskernelConfig, optimize
from tokenspeed_kernel.numerics.harness.classes import class_of, explain_call
from tokenspeed_kernel.ops.gemm.schemes import read_scheme
from tokenspeed_kernel.ops.tuning import shape_class
from tokenspeed_kernel.platform import builtin_platform, platform_for_device
from tokenspeed_kernel.profiling import read_shapes, shape_capture
from tokenspeed_kernel.registry import KernelRegistry, load_builtin_kernels
from tokenspeed_kernel.selection import SelectionPolicy, explain, kernel_override, policy, select_kernel
from tokenspeed_kernel.signature import format_signature
from tokenspeed_kernel.workloads import WEIGHT_FORMATS, load_model, model_workloads, warm_up
from tokenspeed_kernel.workloads.layers import Head, Maker, attention_block, token_block
from tokenspeed_kernel.workloads.model import Attention, Cache, LatentAttention
from tokenspeed_kernel.workloads.steps import Batch, Step, prefixed_batches, ragged_batches, token_counts

MODELS = Path(__file__).parents[3] / "benchmarks/models"
LLAMA = str(MODELS / "Llama-3-8B.json")
CPU = torch.device("cpu")
SMALL = {"vocab_size": 200, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 3}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
SMALL |= {
    "moe_intermediate_size": 64,
    "num_experts": 4,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
}
SMALL |= {"first_k_dense_replace": 1, "mlp_only_layers": [1], "sliding_window": 8}
LATENT = {"num_key_value_heads": 4, "n_routed_experts": 4, "head_dim": 16}
LATENT |= {"q_lora_rank": 96, "kv_lora_rank": 64, "qk_nope_head_dim": 48, "qk_rope_head_dim": 16, "v_head_dim": 32}
GEMMA = {"enable_moe_block": True, "top_k_experts": 2, "hidden_size_per_layer_input": 0, "global_head_dim": 32}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}


@pytest.fixture
def small(tmp_path):
    def write(kind, **entries):
        sizes = SMALL | (LATENT if kind == "deepseek_v3" else {})
        (tmp_path / "config.json").write_text(json.dumps({"model_type": kind} | sizes | entries))
        return str(tmp_path)

    return write


@pytest.fixture
def references():
    """Without a GPU, the Triton kernels would otherwise be interpreted."""
    load_builtin_kernels()
    with ExitStack() as stack:
        for family, mode in KernelRegistry.get().list_operators():
            stack.enter_context(kernel_override(family, mode, "reference"))
        yield


def run_step(model, batch, kv_dtype):
    make = Maker(model, CPU)
    cache, step = Cache.of(model, make.platform, 16, kv_dtype), Step(batch, 16, CPU)
    for block in itertools.chain(*model.layers):
        if isinstance(block, Attention | LatentAttention):
            attention_block(block, make, cache, 32)(step, False)
        else:
            token_block(block, make)(batch.tokens, False)
    return Head(model, make)(batch.requests, False)


@pytest.mark.parametrize(
    ("kind", "weights", "tp", "kv_dtype", "entries"),
    [
        *(("llama", weights, 1, None, {}) for weights in WEIGHT_FORMATS),
        *(
            pytest.param("qwen3_moe", weights, 1, None, {}, marks=() if weights == "awq" else pytest.mark.slow)
            for weights in WEIGHT_FORMATS
        ),
        ("gemma4_text", "fp8-channel", 1, None, GEMMA),  # experts with GELU
        ("llama", "fp8-tensor", 1, "fp8", {"dtype": "float16", "attention_bias": True, "mlp_bias": True}),
        ("qwen3", "fp8-block", 4, "fp8", {}),
        ("qwen3_moe", None, 2, None, {}),
        ("qwen3_moe", "nvfp4", 1, None, {"dtype": "float16"}),
        ("deepseek_v3", "fp8-block", 2, None, {}),
        ("deepseek_v3", "fp8-tensor", 1, "fp8", {"q_lora_rank": None}),
        ("gpt_oss", "mxfp4", 1, None, {}),
        ("gpt_oss", None, 2, "fp8", {}),
        ("gemma2", "fp8-block", 1, None, {}),  # GELU, a soft cap, and norms after the branches
        ("glm4", None, 1, None, {"pad_token_id": 0}),  # a partial, interleaved rotation
        ("minimax_m2", "fp8-block", 1, "fp8", {}),  # attention in its own code, and routes from elsewhere
        ("mimo_v2_flash", None, 2, None, {"head_dim": 48, "v_head_dim": 32, "n_routed_experts": 4}),
        ("nemotron_h", None, 2, None, {"hybrid_override_pattern": "*E-", "n_routed_experts": 4}),  # no gate
    ],
)
@pytest.mark.usefixtures("references")
def test_the_workloads_are_the_calls_of_the_layers(small, tmp_path, kind, weights, tp, kv_dtype, entries):
    model, platform = load_model(small(kind, **entries), tp=tp, weights=weights), platform_for_device(CPU)
    for batch, sizes in (Batch("decode", 3, 3, 31), ([3], [])), (Batch("prefill", 1, 20), ([], [20])):
        workloads = model_workloads(model, platform, *sizes, context=32, page_size=16, kv_dtype=kv_dtype)
        with shape_capture(tmp_path / "shapes.json"):
            logits = run_step(model, batch, kv_dtype)
        assert logits.shape == (batch.requests, 200) and logits.isfinite().all()

        made, listed = Counter(), Counter()
        for call in read_shapes(tmp_path / "shapes.json"):
            made[call.mode, call.signature, shape_class(call.mode, call.shape_params, call.options)] += call.count
        for w in workloads:
            found = class_of(w.definition, w.signature, w.shape)
            listed[w.definition.mode, w.signature.text, found] += w.usage.calls
        assert made == listed


def write_checkpoint(folder):
    """Any values will do, if they pass the checks."""
    config = AutoConfig.from_pretrained(folder)
    scheme = read_scheme(vars(config).pop("quantization_config"))
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(Path(folder, "plain"))
    tensors = load_file(Path(folder, "plain/model.safetensors"))
    for layer in [name.removesuffix("weight") for name in tensors if name.endswith("_proj.weight")]:
        N, K = tensors.pop(f"{layer}weight").shape
        for name, entry in scheme.entries(N, K).items():
            known = {"weight_shape": torch.tensor([N, K]), "g_idx": torch.arange(K).flip(0) // 32}
            middle = 0x77777777 if name == "qzeros" else 1
            if entry.required:
                tensors[layer + name] = known.get(name, torch.full(entry.shape, middle)).to(entry.dtypes[0])
    save_file(tensors, Path(folder, "model.safetensors"))


@pytest.mark.parametrize(
    "settings",
    [
        GPTQ | {"desc_act": True},
        WEIGHT_CONFIGS["fp8-tensor"],
        *(
            pytest.param(WEIGHT_CONFIGS[name] | {"ignore": ["lm_head"]}, marks=pytest.mark.slow, id=name)
            for name in WEIGHT_FORMATS[2:]
        ),
    ],
)
@pytest.mark.usefixtures("references")
def test_the_gemms_and_experts_are_those_of_the_loaded_checkpoint(small, tmp_path, settings):
    folder = small("qwen3_moe", quantization_config=settings, moe_intermediate_size=128)
    write_checkpoint(folder)
    loaded = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, quantization_config=TskernelConfig())
    optimize(loaded)
    with shape_capture(tmp_path / "shapes.json"), torch.no_grad():
        loaded(torch.arange(20)[None])
    made = {
        (call.signature, shape_class(call.mode, call.shape_params, call.options))
        for call in read_shapes(tmp_path / "shapes.json")
        if call.mode in ("mm", "apply")
    }
    listed = {
        (w.signature.text, class_of(w.definition, w.signature, w.shape))
        for w in model_workloads(load_model(folder), platform_for_device(CPU), [], [20])
        if w.definition.mode in ("mm", "apply") and w.usage.part not in ("router", "LM head")  # torch's, on a CPU
    }
    assert made == listed and len(made) >= 4


@pytest.mark.slow
@pytest.mark.parametrize("weights", WEIGHT_FORMATS)
def test_every_format_has_gpu_kernels(small, weights):
    load_builtin_kernels()
    model = load_model(small("qwen3_moe"), weights=weights)
    for platform in map(builtin_platform, ("h100", "a100", "b200", "mi300x")):
        for w in model_workloads(model, platform, [8], []):
            chosen = explain_call(w.definition, w.signature, w.shape, platform=platform).selected
            assert KernelRegistry.get().get_by_name(chosen).solution != "reference", w.label


@pytest.mark.parametrize("path", sorted(MODELS.glob("*.json")), ids=lambda path: path.stem)
def test_every_call_of_a_published_model_has_a_gpu_kernel(path):
    load_builtin_kernels()
    h100 = builtin_platform("h100")
    for tp, kv_dtype in (1, None), (8, "fp8"):
        for w in model_workloads(load_model(path, tp=tp), h100, [1, 256], [8192], kv_dtype=kv_dtype):
            op = w.definition
            kernel = select_kernel(
                op.family, op.mode, w.signature, platform=h100, traits=op.traits(w.signature, w.shape)
            )
            assert kernel.spec.solution != "reference", w.label
            assert op.cost(w.signature, w.shape).bytes > 0


@pytest.mark.parametrize(("chip", "forms"), [("b200", {"nvfp4"}), ("h100", {"bf16-nvfp4"})])
def test_activations_are_rounded_to_fp4_only_for_fp4_tensor_cores(chip, forms):
    workloads = model_workloads(load_model(LLAMA, weights="nvfp4"), builtin_platform(chip), [8], [])
    found = {w.definition.format_name(w.signature) for w in workloads if w.usage.part.endswith("projection")}
    assert found == forms
    assert any(w.definition.name == "quantization.nvfp4" for w in workloads) == (chip == "b200")


def chosen(*arguments, platform="h100"):
    parser = argparse.ArgumentParser()
    add_workload_options(parser)
    return chosen_workloads(parser.parse_args(arguments), builtin_platform(platform))


def test_the_options_choose_the_steps():
    def steps(*arguments, **options):
        return list(
            dict.fromkeys((w.usage.phase, w.usage.batch) for w in chosen("--model", LLAMA, *arguments, **options))
        )

    assert chosen() is None
    assert len(steps()) == 9 + 5
    assert steps(platform="cpu") == [("decode", 1), ("decode", 8), ("prefill", 32)]
    assert steps("--batch", "64, 1", "--batch", "8,1", "--prefill", "none") == [("decode", size) for size in (1, 8, 64)]

    options = "--tp 2 --batch 4 --prefill 100 --context 999 --page-size 16 --kv-dtype FP8 --dtype fp16"
    by_part = {(w.usage.phase, w.usage.part): w for w in chosen("--model", LLAMA, *options.split())}
    attention = by_part["decode", "attention"]
    assert attention.label.startswith("attention.mha_decode_with_kvcache fp16-fp8kv batch=4 kv_len=999 num_q_heads=16")
    assert attention.shape["page_size"] == 16
    assert attention.usage == Usage("Llama-3-8B, tp=2", "attention", "decode", 4, 32)
    assert by_part["prefill", "LM head"].shape == {"M": 1, "N": 64128, "K": 4096}


def test_bad_options_are_refused(capsys):
    with pytest.raises(ValueError, match="--page-size needs --model"):
        chosen("--shapes-file", "shapes.json", "--page-size", "16")
    with pytest.raises(ValueError, match="nothing to run"):
        chosen("--model", LLAMA, "--batch", "none", "--prefill", "none")
    for arguments, message in ("--batch 1,0", "'0' is not a positive"), ("--shapes-file a", "not allowed with"):
        with pytest.raises(SystemExit):
            chosen("--model", LLAMA, *arguments.split())
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(("most_requests", "most_tokens"), [(1, 1), (6, 77), (48, 300)])
def test_the_sweep_touches_every_class_of_prefill(most_requests, most_tokens):
    def classes(batches):
        return {((b.requests - 1).bit_length(), (b.longest - 1).bit_length()) for b in batches}

    every = [Batch("", r, t) for r in range(1, most_requests + 1) for t in range(r, most_tokens + 1)]
    swept = list(ragged_batches(most_requests, most_tokens, 2048))
    for phase in "prefill", "extend":
        assert classes(batch for batch in swept if batch.phase == phase) == classes(every)


def test_the_sweep_touches_every_class_of_latent_extend():
    def classes(triples):
        return {tuple((size - 1).bit_length() for size in triple) for triple in triples}

    every = [(r, *pair) for r in range(1, 7) for pair in itertools.product(range(1, 70 // r + 1), repeat=2)]
    assert classes((b.requests, b.longest, b.cached) for b in prefixed_batches(6, 70)) == classes(every)


def test_the_sweep_touches_every_count_of_tiles_with_both_kinds_of_stride():
    def kinds(counts):
        return {(-(-count // 64), -(-count // 4) % 4 == 0) for count in counts}

    for most in 100, 5000, 8192:
        assert kinds(token_counts(most)) == kinds(range(1, most + 1))


@pytest.mark.usefixtures("references")
def test_a_warm_up_tunes_nothing_and_stays_out_of_a_capture(small, tmp_path, monkeypatch):
    strategies, state = [], torch.get_rng_state()
    monkeypatch.setattr(policy, "_policy", SelectionPolicy("autotune"))

    def watch(*_):
        strategies.append(explain("gemm", "mm", format_signature()).strategy.value)

    with shape_capture(tmp_path / "shapes.json"):
        done = warm_up(load_model(small("deepseek_v3")), CPU, [2], [5], context=8, on_progress=watch)
        tk.argmax(torch.zeros(1, 4))
    assert strategies == ["heuristic"] * done.steps
    assert [call.mode for call in read_shapes(tmp_path / "shapes.json")] == ["argmax"]
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.usefixtures("references")
def test_the_command(small, capsys):
    arguments = ["warmup", "--model", small("gpt_oss"), "--batch", "2", "--prefill", "9", "--context", "16"]
    assert main([*arguments, "--platform", "cpu", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["max_batch"], report["max_prefill"], report["compiled"]) == (2, 9, {}) and report["steps"] > 0
    assert main([*arguments, "--platform", "h100"]) == 2
    assert "a simulated h100 cannot" in capsys.readouterr().err
    assert main(["warmup", "--model", small("acme")]) == 2
    assert "no language model (model_type 'acme')" in capsys.readouterr().err


def test_explain_gives_each_call_its_kernel_and_says_what_is_not_covered(small, capsys):
    path, h100 = small("minimax_m2"), builtin_platform("h100")
    arguments = ["explain", "--model", path, "--tp", "2", "--batch", "1,256", "--prefill", "64", "--platform", "h100"]
    assert main([*arguments, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    workloads = model_workloads(load_model(path, tp=2), h100, [1, 256], [64])
    assert [(call["part"], call["batch"], call["shape"], call["selected"]) for call in report["calls"]] == [
        (w.usage.part, w.usage.batch, w.shape, explain_call(w.definition, w.signature, w.shape, platform=h100).selected)
        for w in workloads
    ]
    gaps = {gap["module"]: (gap["layers"], gap["reason"]) for gap in report["not_covered"]}
    assert gaps["self_attn.q_norm"] == (3, "it needs a sum over the ranks") and gaps["embed_tokens"][0] == 0

    assert main([*arguments, "mm"]) == 0
    text = capsys.readouterr().out
    assert "qkv projection (x3): gemm.mm bf16 N=128 K=128" in text and "mlp.gate (x3): only its GEMM" in text
    assert "moe.apply" not in text
    assert main([*arguments, "--solution", "flashinfer"]) == 1
    assert "no kernel fits" in capsys.readouterr().err
    assert main(["explain", "mm", "--tp", "2"]) == 2
    assert "--tp needs --model" in capsys.readouterr().err


def test_the_other_commands_warn_of_what_is_not_covered(small, capsys):
    chosen("--model", small("llama"), "--batch", "1")
    assert not capsys.readouterr().err
    chosen("--model", small("minimax_m2"), "--batch", "1")
    assert "do not cover all of self_attn, mlp.gate;" in capsys.readouterr().err
