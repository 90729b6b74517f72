"""Small random models of real architectures, and the kernels that they run on."""

import copy
import functools
import json
import re
from contextlib import ExitStack

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import FP8Experts, FP8Linear

from tokenspeed_kernel.integrations.transformers import decoding, loading, optimize
from tokenspeed_kernel.ops.gemm.fp8_utils import per_block_quant_fp8
from tokenspeed_kernel.registry import KernelRegistry, load_builtin_kernels
from tokenspeed_kernel.selection import kernel_override

from . import checkpoint_formats

SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
WINDOW = {"sliding_window": 5}
MIXED = {"head_dim": 32, "layer_types": ["sliding_attention", "full_attention"], **WINDOW}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
GROUPS = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, **EXPERTS}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
SETTINGS = {
    "llama": {},
    "qwen2": {},
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True},
    "qwen3_moe": {"num_experts": 8, "norm_topk_prob": True, **EXPERTS},
    "mistral": WINDOW,
    "mixtral": {"num_local_experts": 4},
    "phi3": {},
    "gemma2": {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 16, **MIXED},
    "gemma3_text": MIXED,
    "glm4_moe": {"head_dim": 32, "use_qk_norm": True, "attention_bias": True, "routed_scaling_factor": 2.5, **GROUPS},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "max_position_embeddings": 131072, **MIXED},
    "deepseek_v3": {"num_key_value_heads": 4, **LATENT, **GROUPS},
}


def build(name, **settings):
    """With eager attention and experts. Norms and biases are random too, so that leaving one out shows."""
    config = transformers.AutoConfig.for_model(name, **copy.deepcopy(SIZES | SETTINGS.get(name, {}) | settings))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    model.set_experts_implementation("eager")
    for key, tensor in model.state_dict().items():
        if not tensor.is_meta:
            tensor.normal_(std=tensor.shape[-1] ** -0.5 if tensor.ndim > 1 else 0.2)
            tensor.add_(int("norm" in key and "gemma" not in name))
    return model


@pytest.fixture(name="build", scope="session")
def build_fixture():
    return build


@pytest.fixture(scope="session")
def pair():
    """`pair("llama")` is that model as it is, and a copy that is optimized. Tests share them, so leave them alone."""
    made = {}

    def get(name):
        if name not in made:
            made[name] = build(name), optimize(build(name))
        return made[name]

    return get


@pytest.fixture
@torch.no_grad()
def fp8_pair():
    """A model in bf16, and one with the same values as block FP8 in its attention and its experts."""
    sizes = {"hidden_size": 128, "head_dim": 64, "moe_intermediate_size": 128, "num_hidden_layers": 1, "num_experts": 2}
    theirs, ours = build("qwen3_moe", **sizes).bfloat16(), build("qwen3_moe", **sizes).bfloat16()

    def quantize(weight):
        """Leaves in `weight` what the FP8 values stand for."""
        values, scales = per_block_quant_fp8(weight.flatten(0, -2))
        weight.copy_((values.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)).view_as(weight))
        return values.view_as(weight), scales.view(*weight.shape[:-2], -1, scales.shape[-1])

    source, layer = theirs.model.layers[0], ours.model.layers[0]
    for name in "q_proj", "k_proj", "v_proj", "o_proj":
        weight = getattr(source.self_attn, name).weight
        setattr(layer.self_attn, name, new := FP8Linear(*weight.shape[::-1], block_size=(128, 128)))
        new.weight.data, new.weight_scale_inv.data = quantize(weight)
    layer.mlp.experts = new = FP8Experts(ours.config, block_size=(128, 128))
    new.gate_up_proj.data, new.gate_up_proj_scale_inv.data = quantize(source.mlp.experts.gate_up_proj)
    new.down_proj.data, new.down_proj_scale_inv.data = quantize(source.mlp.experts.down_proj)
    return theirs, ours.eval()


@pytest.fixture
def write(build, tmp_path):
    """Writes a checkpoint into `tmp_path`, and returns the float32 model that it stands for.

    `makers` has the function that makes the layers whose names match each pattern. `edit` changes the tensors.
    """

    def write(settings, makers, name="llama", edit=None, **sizes):
        build(name, **checkpoint_formats.SIZES | sizes).bfloat16().save_pretrained(tmp_path)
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
        theirs = copy.deepcopy(transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options))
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
    return functools.partial(
        transformers.AutoModelForCausalLM.from_pretrained, tmp_path, device_map=checkpoint_formats.DEVICE
    )


@pytest.fixture(params=SETTINGS)
def architecture(request):
    return request.param


@pytest.fixture
def prompts():
    """Three, padded on the left. One has a single token, and one is longer than the windows."""
    ids = torch.randint(2, SIZES["vocab_size"], (3, 9), generator=torch.Generator().manual_seed(1))
    mask = (torch.arange(9) >= torch.tensor([[0], [3], [8]])).long()
    return {"input_ids": ids * mask, "attention_mask": mask}


@pytest.fixture(autouse=True)
def reference_kernels(request, monkeypatch):
    """Without a GPU, the tests would otherwise select the Triton kernels, and interpret them."""
    load_builtin_kernels()
    with ExitStack() as stack, torch.no_grad():
        if not request.node.get_closest_marker("gpu") and "triton" not in request.node.name:
            for family, mode in KernelRegistry.get().list_operators():
                stack.enter_context(kernel_override(family, mode, "reference"))
                # Continuous batching runs in a thread of its own.
                monkeypatch.setenv(f"TOKENSPEED_KERNEL_OVERRIDE_{family}_{mode}".upper(), "reference")
        yield
