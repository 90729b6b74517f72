"""`moe_apply` against the expert blocks of `transformers`, small and randomly initialised, routing included."""

from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

import tokenspeed_kernel as tk

transformers = pytest.importorskip("transformers", minversion="5.0")

HIDDEN, INNER = 64, 48


def build(model, name, config):
    """Weights that bf16 holds exactly, in an fp32 block, so that one expected result serves both precisions."""
    config._experts_implementation = "eager"
    block = getattr(import_module(f"transformers.models.{model}.modeling_{model}"), name)(config).eval()
    generator = torch.Generator().manual_seed(0)
    for tensor in block.state_dict().values():
        tensor.copy_((torch.randn(tensor.shape, generator=generator) / 8).bfloat16())
    return block.requires_grad_(False)


def qwen3(normalise):
    sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": INNER, "num_experts": 6, "num_experts_per_tok": 2}
    block = build("qwen3_moe", "Qwen3MoeSparseMoeBlock", transformers.Qwen3MoeConfig(norm_topk_prob=normalise, **sizes))
    w = {"w13_weight": block.experts.gate_up_proj, "w2_weight": block.experts.down_proj, "top_k": 2}
    w["routing_config"] = {"routing_method_type": 1 if normalise else 0}
    return w, lambda x: x @ block.gate.weight.T, lambda x: block(x[None])[0]


def deepseek_v3():
    routing = {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
    sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": INNER, "n_routed_experts": 12, "num_experts_per_tok": 3}
    block = build("deepseek_v3", "DeepseekV3MoE", transformers.DeepseekV3Config(**sizes, **routing))
    w = {"w13_weight": block.experts.gate_up_proj, "w2_weight": block.experts.down_proj, "top_k": 3}
    w["routing_config"] = {"routing_method_type": 2, "correction_bias": block.gate.e_score_correction_bias, **routing}
    return w, lambda x: x @ block.gate.weight.T, lambda x: block(x[None])[0] - block.shared_experts(x)


def gpt_oss():
    sizes = {"hidden_size": HIDDEN, "intermediate_size": INNER, "num_local_experts": 6, "num_experts_per_tok": 4}
    block = build("gpt_oss", "GptOssMLP", transformers.GptOssConfig(**sizes))
    experts = block.experts
    experts.gate_up_proj.mul_(8)  # so that the limit of 7 bites
    w = {
        "w13_weight": experts.gate_up_proj.mT,
        "w2_weight": experts.down_proj.mT,
        "w13_weight_bias": experts.gate_up_proj_bias,
        "w2_weight_bias": experts.down_proj_bias,
        "w13_input_layout": "interleaved",
        "activation": "swiglu",
        "swiglu_arg": SimpleNamespace(alpha=experts.alpha, limit=experts.limit),
        "swiglu_beta": 1.0,
        "top_k": 4,
    }
    return w, lambda x: x @ block.router.weight.T + block.router.bias, lambda x: block(x[None])[0][0]


def routed(experts, **w):
    """For experts that take a top-k: the first columns of x are the logits."""

    def block(x):
        weights, ids = x[:, :6].topk(2)
        return experts(x, ids, weights.softmax(1))

    return w | {"w2_weight": experts.down_proj, "top_k": 2}, lambda x: x[:, :6], block


def gemma4():
    if not hasattr(transformers, "Gemma4TextConfig"):
        pytest.skip("this transformers has no Gemma 4")
    config = transformers.Gemma4TextConfig(hidden_size=HIDDEN, moe_intermediate_size=INNER, num_experts=6)
    experts = build("gemma4", "Gemma4TextExperts", config)
    return routed(experts, w13_weight=experts.gate_up_proj, activation="gelu_tanh")


def nemotron_h():
    if not hasattr(transformers, "NemotronHConfig"):
        pytest.skip("this transformers has no Nemotron-H")
    config = transformers.NemotronHConfig(hidden_size=HIDDEN, moe_intermediate_size=INNER, n_routed_experts=6)
    experts = build("nemotron_h", "NemotronHExperts", config)
    return routed(experts, w13_weight=experts.up_proj, activation="relu2")


MODELS = {
    "qwen3": lambda: qwen3(True),
    "qwen3_unnormalised": lambda: qwen3(False),
    "deepseek_v3": deepseek_v3,
    "gpt_oss": gpt_oss,
    "gemma4": gemma4,
    "nemotron_h": nemotron_h,
}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("solution", "dtype", "tokens", "tolerance"),
    [("reference", torch.float32, 33, 1e-5), ("triton", torch.bfloat16, 7, 2**-6)],
    ids=["reference", "triton"],
)
def test_a_block_agrees_with_moe_apply(device, model, solution, dtype, tokens, tolerance):
    attributes, router, block = MODELS[model]()
    x = torch.randn(tokens, HIDDEN, generator=torch.Generator().manual_seed(1)).bfloat16().float()
    w = SimpleNamespace(**{k: v.to(device, dtype) if torch.is_tensor(v) else v for k, v in attributes.items()})
    if model == "deepseek_v3":
        w.routing_config["correction_bias"] = w.routing_config["correction_bias"].to(device)
    plan = tk.moe_plan("unquant", dtype, solution=solution)
    tk.moe_process_weights(plan, w)

    out, expected = tk.moe_apply(plan, x.to(device, dtype), w, router(x).to(device)), block(x)
    error = (out.float().cpu() - expected).abs() / expected.abs().amax(1, keepdim=True)
    assert out.dtype == dtype and error.max() < tolerance
