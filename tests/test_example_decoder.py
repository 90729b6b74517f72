"""The example's engine against `transformers`, on random checkpoints: tiny ones, and one of Llama-3-8B's size."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

import checkpoint
from batching import Batch, Sampling, generate

CPU, BF16, FP32 = torch.device("cpu"), torch.bfloat16, torch.float32
# Neither width is a multiple of the FP8 block, and the heads do not add up to the hidden size.
TINY = {"hidden_size": 160, "intermediate_size": 208, "num_attention_heads": 4, "num_key_value_heads": 2}
TINY |= {"head_dim": 32, "num_hidden_layers": 2, "vocab_size": 301, "max_position_embeddings": 96}
SCALED = {"rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 24}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**TINY),
    "llama3_biases": lambda: transformers.LlamaConfig(
        attention_bias=True,
        mlp_bias=True,
        rope_parameters={"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED},
        **TINY,
    ),
    "qwen3_tied_yarn": lambda: transformers.Qwen3Config(
        tie_word_embeddings=True, attention_bias=True, rope_parameters={"rope_type": "yarn", **SCALED}, **TINY
    ),
}


def randomised(config, device):
    """In bf16. No norm is all ones and no bias zero, and every branch shows in the logits without swamping them."""
    torch.manual_seed(0)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=BF16).eval().requires_grad_(False)
    for name, tensor in model.named_parameters():
        if tensor.ndim == 1:
            tensor.normal_(float("norm" in name), 0.2)
        elif "embed" in name:
            tensor.normal_()
        else:
            depth = config.num_hidden_layers if "o_proj" in name or "down_proj" in name else 1
            tensor.normal_(0, (tensor.shape[1] * depth) ** -0.5)
    return model


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The first has one file of weights, and the others several."""
    made = {name: tmp_path_factory.mktemp(name) for name in CONFIGS}
    for name, folder in made.items():
        randomised(CONFIGS[name](), CPU).save_pretrained(folder, max_shard_size="1GB" if name == "llama" else "200KB")
        assert (folder / "model.safetensors.index.json").exists() == (name != "llama")
    return made


def pretrained(folder, dtype=FP32):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).requires_grad_(False)


def sequences(*lengths, vocabulary=TINY["vocab_size"]):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(vocabulary, (length,), generator=generator).tolist() for length in lengths]


def our_logits(model, texts, steps, page_size):
    """[requests, 1 + steps, vocabulary]: a prefill of all but the last `steps` tokens, and then each of those."""
    batch = Batch(model, [len(text) for text in texts], page_size=page_size)
    batch.cache.fill_(torch.nan)
    logits = [batch.prefill([text[:-steps] for text in texts])[0]]
    logits += [batch.decode([text[at] for text in texts])[0].clone() for at in range(-steps, 0)]
    assert (batch.graph is not None) == (batch.cache.is_cuda and batch.cache.dtype != FP32)
    return torch.stack(logits, dim=1).float().cpu()


def their_logits(model, texts, steps):
    outputs = (model(torch.tensor([text], device=model.device), logits_to_keep=1 + steps) for text in texts)
    return torch.cat([output.logits for output in outputs]).float().cpu()


def through_fp8(x, rows):
    """x rounded to e4m3, with a scale for each block of `rows` x 128."""
    (height, width), pad = x.shape, torch.nn.functional.pad
    blocks = pad(x, (0, -width % 128, 0, -height % rows)).unflatten(1, (-1, 128)).unflatten(0, (-1, rows))
    scales = blocks.abs().amax((1, 3), keepdim=True).clamp(min=1e-10) / 448
    return ((blocks / scales).to(torch.float8_e4m3fn).float() * scales).flatten(2).flatten(0, 1)[:height, :width]


def emulate_fp8(model):
    """Makes the projections of a float32 model round their weights and inputs as block FP8 does."""
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.weight.copy_(through_fp8(module.weight, 128))
            module.register_forward_pre_hook(lambda _, inputs: through_fp8(inputs[0][0], 1)[None])
    return model


def distances(logits, exact):
    return (logits - exact).norm(dim=-1) / exact.norm(dim=-1)


def assert_as_accurate(label, ours, theirs, exact):
    """Our worst row may be twice as far from float32 as the worst of `transformers` in the same format."""
    mine, yardstick = distances(ours, exact), distances(theirs, exact)
    print(f"\n{label}: largest relative distance from transformers in float32")
    for phase, steps in ("prefill", slice(1)), ("decode", slice(1, None)):
        print(f"  {phase}: ours {mine[:, steps].max():.5f}, transformers {yardstick[:, steps].max():.5f}")
    assert yardstick.max() < 0.2, "the model is too chaotic for this to show anything"
    assert mine.max() <= 2 * yardstick.max()


def assert_tiny_model_is_accurate(folder, device, dtype, fp8, texts, steps, page_size):
    ours = our_logits(checkpoint.load(folder, dtype, device, fp8), texts, steps, page_size)
    theirs = their_logits(emulate_fp8(pretrained(folder)) if fp8 else pretrained(folder, dtype), texts, steps)
    assert_as_accurate(folder.name, ours, theirs, their_logits(pretrained(folder), texts, steps))


@pytest.mark.parametrize("name", CONFIGS)
def test_float32_logits_equal_those_of_transformers_across_pages(folders, reference_kernels, device, name):
    texts = sequences(11, 45, 18, 26)  # prompts of 1 token, of many pages, and that end on a page's last slot
    ours = our_logits(checkpoint.load(folders[name], FP32, device), texts, steps=10, page_size=8)
    assert distances(ours, their_logits(pretrained(folders[name]), texts, 10)).max() < 1e-5


@pytest.mark.parametrize(("dtype", "fp8"), [(BF16, False), (torch.float16, False), (BF16, True), (FP32, True)], ids=str)
def test_narrow_formats_lose_no_more_than_in_transformers(folders, reference_kernels, dtype, fp8):
    assert_tiny_model_is_accurate(folders["llama3_biases"], CPU, dtype, fp8, sequences(9, 40), steps=4, page_size=8)


@pytest.mark.parametrize(("name", "fp8"), [("qwen3_tied_yarn", False), ("llama3_biases", True)])
def test_the_triton_kernels_alone_run_a_model(folders, only, device, name, fp8):
    with only("triton"):
        assert_tiny_model_is_accurate(folders[name], device, BF16, fp8, sequences(2, 5), steps=1, page_size=4)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "fp8"), [(BF16, False), (torch.float16, False), (BF16, True)], ids=str)
@pytest.mark.parametrize("name", ["llama3_biases", "qwen3_tied_yarn"])
def test_a_graph_follows_requests_across_pages(folders, device, name, dtype, fp8):
    assert_tiny_model_is_accurate(folders[name], device, dtype, fp8, sequences(21, 90, 36), steps=20, page_size=16)


@pytest.mark.gpu
def test_llama_3_8b_is_as_accurate_as_in_transformers(device):
    if torch.cuda.get_device_properties(device).total_memory < 75e9:
        pytest.skip("needs a GPU of 80 GB")
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(
        num_hidden_layers=32,
        vocab_size=128256,
        max_position_embeddings=8192,
        rms_norm_eps=1e-5,
        rope_parameters={"rope_type": "default", "rope_theta": 500000.0},
        **sizes,
    )
    model, steps = randomised(config, device), 8
    texts = sequences(9, 68, 300, 1029, vocabulary=config.vocab_size)  # two cross a page while they decode
    readers = {name: tensor.detach for name, tensor in model.named_parameters()}
    bf16, fp8 = (
        our_logits(checkpoint.assemble(config, readers, BF16, device, quantize), texts, steps, page_size=64)
        for quantize in (False, True)
    )
    theirs = their_logits(model, texts, steps)
    exact = their_logits(model.float(), texts, steps)
    emulated = their_logits(emulate_fp8(model), texts, steps)
    del model, readers
    torch.cuda.empty_cache()
    assert_as_accurate("Llama-3-8B in bf16", bf16, theirs, exact)
    assert_as_accurate("Llama-3-8B in FP8", fp8, emulated, exact)


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True])
def test_a_decode_step_asks_torch_for_no_copy_or_arithmetic(folders, only, device, fp8):
    batch, seen = Batch(checkpoint.load(folders["llama"], BF16, device, fp8), [9, 9]), set()

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if not func.is_view and "empty" not in func.__name__:
                seen.add(func.overloadpacket.__name__)
            return func(*args, **(kwargs or {}))

    with only("triton"):
        batch.prefill(sequences(3, 5))
        batch.decode([1, 2])
        with Spy():
            batch._run(batch._step, batch._step.lengths)
    assert seen == {"embedding"}


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "fp8"), [("llama", False), ("qwen3_tied_yarn", True)])
def test_a_decode_step_compiles_as_one_graph(folders, device, name, fp8):
    model = checkpoint.load(folders[name], BF16, device, fp8)
    torch.compiler.reset()
    for lengths in [3], [3, 20, 9]:
        batch = Batch(model, [32] * len(lengths), page_size=8)
        batch.cache.zero_()
        batch.prefill(sequences(*lengths))
        before = batch.cache.clone()
        expected = batch.decode([1] * len(lengths))[0]
        assert torch.equal(torch.compile(model.__call__, fullgraph=True)(batch._step, before), expected)
        assert torch.equal(before, batch.cache)


def test_requests_stop_one_by_one_and_leave_the_others_alone(folders, reference_kernels):
    model, theirs = checkpoint.load(folders["llama"], FP32, CPU), pretrained(folders["llama"])
    prompts = sequences(5, 60, 17, 91)
    free = generate(model, prompts, 12)
    stop_ids = [free[0][0], free[2][4]]

    def alone(prompt):
        most = min(12, TINY["max_position_embeddings"] - len(prompt))
        ids = theirs.generate(torch.tensor([prompt]), max_new_tokens=most, eos_token_id=stop_ids, do_sample=False)
        return ids[0, len(prompt) :].tolist()

    outputs = generate(model, prompts, 12, stop_ids)
    assert outputs == [alone(prompt) for prompt in prompts]
    assert [len(output) for output in outputs] == [1, 12, 5, 5]  # the last reaches the context limit


def test_sampling_follows_the_seed_and_draws_afresh_at_each_step(folders, only, device):
    on_gpu = device.type == "cuda"
    model, prompts = checkpoint.load(folders["llama"], BF16 if on_gpu else FP32, device), sequences(6) * 2
    with only("triton" if on_gpu else "reference"):
        hot = generate(model, prompts, 12, sampling=Sampling(temperature=1e4, seed=7))
        assert hot[0] != hot[1] and len(set(hot[0])) > 8
        assert generate(model, prompts, 12, sampling=Sampling(temperature=1e4, seed=8))[0] == hot[1]
        greedy = generate(model, prompts, 4)
        for narrow in Sampling(temperature=0), Sampling(top_k=1), Sampling(top_p=1e-6):
            assert generate(model, prompts, 4, sampling=narrow) == greedy
        logits, tokens = Batch(model, [6, 6], Sampling(min_p=1.0)).prefill(prompts)
        assert torch.equal(logits.gather(1, tokens[:, None])[:, 0], logits.amax(1))


def edited(folder, tmp_path, settings=(), tensors=()):
    """A copy of the checkpoint. A tensor of None is dropped."""
    copy = shutil.copytree(folder, tmp_path / "edited")
    (copy / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | dict(settings)))
    if tensors:
        weights = load_file(folder / "model.safetensors") | tensors
        save_file({name: tensor for name, tensor in weights.items() if tensor is not None}, copy / "model.safetensors")
    return copy


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"model_type": "gemma2"}, {}, "model_type 'gemma2'"),
        ({"quantization_config": {"quant_method": "awq"}}, {}, "quantization_config"),
        ({"hidden_act": "gelu"}, {}, "hidden_act 'gelu'"),
        ({"sliding_window": 16}, {}, "sliding_window=16"),
        ({"model_type": "qwen3", "use_sliding_window": True, "sliding_window": 8}, {}, "sliding_window=8"),
        ({"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, {}, "rope_type 'dynamic'"),
        ({"partial_rotary_factor": 0.5}, {}, "partial_rotary_factor=0.5"),
        ({"num_key_value_heads": 1}, {}, r"k_proj.weight has shape \[64, 160\], but config.json implies \[32, 160\]"),
        ({}, {"lm_head.weight": None}, "has no lm_head.weight"),
        ({}, {"model.layers.1.self_attn.q_proj.bias": torch.ones(128)}, "would ignore, such as .*q_proj.bias"),
    ],
)
def test_what_would_run_wrongly_is_refused_by_name(folders, tmp_path, settings, tensors, message):
    with pytest.raises(ValueError, match=message):
        checkpoint.load(edited(folders["llama"], tmp_path, settings, tensors), FP32, CPU)


def test_the_frequencies_that_old_checkpoints_store_are_no_reason_to_refuse(folders, tmp_path):
    folder = edited(
        folders["llama"], tmp_path, tensors={"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16)}
    )
    assert len(checkpoint.load(folder, FP32, CPU).layers) == 2


def test_stop_tokens_come_from_both_files(folders, tmp_path):
    folder = edited(folders["llama"], tmp_path, {"eos_token_id": 0})
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 9]}))
    assert checkpoint.read_stop_ids(folder) == {0, 7, 9}
