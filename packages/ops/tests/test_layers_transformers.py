"""The norms and activations against the modules of `transformers`, small and randomly initialised."""

from importlib import import_module

import pytest
import torch

import tokenspeed_kernel as tk

transformers = pytest.importorskip("transformers", minversion="5.0")

HIDDEN, INNER = 72, 40
pytestmark = pytest.mark.parametrize("solution", ["reference", "triton"])


@pytest.fixture
def build(device):
    def build(model, name, *args, **keywords):
        module = getattr(import_module(f"transformers.models.{model}.modeling_{model}"), name)(*args, **keywords)
        generator = torch.Generator().manual_seed(0)
        for tensor in module.state_dict().values():
            tensor.copy_(torch.randn(tensor.shape, generator=generator) / 2)
        return module.to(device).requires_grad_(False)

    return build


@pytest.fixture
def x(device):
    return torch.randn(2, 3, HIDDEN, generator=torch.Generator().manual_seed(1)).to(device)


def assert_agree(result, expected):
    torch.testing.assert_close(result, expected, rtol=0, atol=2e-6 * float(expected.abs().max()))


@pytest.mark.parametrize(("model", "name"), [("llama", "Llama"), ("gemma", "Gemma"), ("gpt_oss", "GptOss")])
def test_norms(build, x, solution, model, name):
    module, how = build(model, f"{name}RMSNorm", HIDDEN, eps=0.01), {"gemma": model == "gemma", "solution": solution}
    assert_agree(tk.rmsnorm(x, module.weight, 0.01, x.flip(0), **how)[0], module(x + x.flip(0)))
    # Llama's module rounds before it applies the weight, so in bfloat16 it may be a step away.
    x, module = x.bfloat16(), module.bfloat16()
    torch.testing.assert_close(tk.rmsnorm(x, module.weight, 0.01, **how), module(x), rtol=2**-7, atol=0)


def test_qwen3_norms_of_heads(build, x, solution):
    config = transformers.Qwen3Config(hidden_size=HIDDEN, num_attention_heads=4, num_key_value_heads=2, head_dim=24)
    attention, x = build("qwen3", "Qwen3Attention", config, 0), x.flatten(0, 1)
    q, k, norms = attention.q_proj(x), attention.k_proj(x), (attention.q_norm, attention.k_norm)
    results = tk.qk_rmsnorm(q, k, norms[0].weight, norms[1].weight, config.rms_norm_eps, solution=solution)
    for result, norm, projected in zip(results, norms, (q, k), strict=True):
        assert_agree(result, norm(projected.unflatten(1, (-1, 24))).flatten(1))


@pytest.mark.parametrize(
    ("model", "name", "activation", "op"),
    [
        ("llama", "Llama", "silu", "silu_and_mul"),
        ("qwen3", "Qwen3", "silu", "silu_and_mul"),
        ("gemma", "Gemma", "gelu_pytorch_tanh", "gelu_tanh_and_mul"),
        ("llama", "Llama", "gelu", "gelu_and_mul"),
    ],
)
def test_mlps(build, x, solution, model, name, activation, op):
    sizes = {"hidden_size": HIDDEN, "intermediate_size": INNER, "num_attention_heads": 4}
    mlp = build(model, f"{name}MLP", getattr(transformers, f"{name}Config")(hidden_act=activation, **sizes))
    gate_up = torch.cat([mlp.gate_proj(x), mlp.up_proj(x)], -1)
    assert_agree(mlp.down_proj(getattr(tk, op)(gate_up, solution=solution)), mlp(x))


def test_a_gpt_oss_expert(build, x, solution):
    config = transformers.GptOssConfig(hidden_size=HIDDEN, intermediate_size=INNER, num_local_experts=1)
    config._experts_implementation = "eager"
    experts, x = build("gpt_oss", "GptOssExperts", config), x.flatten(0, 1)
    # The checkpoint interleaves gate and up.
    gate_up = (x @ experts.gate_up_proj[0] + experts.gate_up_proj_bias[0]).unflatten(1, (-1, 2)).mT.flatten(1)
    assert (gate_up[:, :INNER] > experts.limit).any() and (gate_up[:, INNER:] < -experts.limit).any()
    result = tk.swiglu_oai(gate_up, solution=solution) @ experts.down_proj[0] + experts.down_proj_bias[0]
    assert_agree(result, experts(x, x.new_zeros(6, 1, dtype=torch.long), x.new_ones(6, 1)))
