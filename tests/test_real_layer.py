"""The first layer of SmolLM2, quantized to each FP8 form, against its unquantized product.

Its sizes (576, 192 and 1536) leave ragged blocks, and its weights and activations have real outliers.
"""

import pytest
import torch.nn.functional as F

import tokenspeed_kernel as tk
from tokenspeed_kernel.ops.gemm.fp8_utils import per_block_quant_fp8

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Rounding to 3 mantissa bits errs by at most 2^-4 / sqrt(3) = 3.6% in RMS. Two operands err independently.
FP8_ERROR = 2**-4 * (2 / 3) ** 0.5


@pytest.fixture(scope="module")
def projections(device):
    """Name -> (activations of 40 tokens, weight)."""
    hub, safetensors = pytest.importorskip("huggingface_hub"), pytest.importorskip("safetensors")
    try:
        path = hub.hf_hub_download(MODEL, "model.safetensors")
    except Exception as error:
        pytest.skip(f"could not download {MODEL}: {type(error).__name__}")
    with safetensors.safe_open(path, "pt") as file:
        tokens = file.get_slice("model.embed_tokens.weight")[1000:1040].to(device)

        def weight(name):
            return file.get_tensor(f"model.layers.0.{name}.weight").to(device)

        attention = F.rms_norm(tokens, (576,), weight("input_layernorm"), 1e-5)
        mlp = F.rms_norm(tokens, (576,), weight("post_attention_layernorm"), 1e-5)
        inner = F.silu(F.linear(mlp, weight("mlp.gate_proj"))) * F.linear(mlp, weight("mlp.up_proj"))
        inputs = {"self_attn.k_proj": attention, "mlp.up_proj": mlp, "mlp.down_proj": inner}
        return {name: (x, weight(name)) for name, x in inputs.items()}


def product(form, x, weight):
    if form == "bf16":
        return tk.mm(x, weight)
    if form == "block":
        B, B_scales = per_block_quant_fp8(weight)
        return tk.mm(x, B, B_scales=B_scales, block_size=[128, 128])
    granularity = "token" if form == "channel" else "tensor"
    (A, A_scales), (B, B_scales) = (tk.quantize_fp8_with_scale(t, granularity) for t in (x, weight))
    return tk.mm(A, B.T, A_scales=A_scales, B_scales=B_scales)


@pytest.mark.parametrize("form", ["bf16", "tensor", "channel", "block"])
@pytest.mark.parametrize(("name", "tokens"), [("self_attn.k_proj", 40), ("mlp.up_proj", 8), ("mlp.down_proj", 16)])
def test_a_projection_keeps_its_answer(projections, name, tokens, form):
    x, weight = projections[name]
    exact = x[:tokens].double() @ weight.double().T
    error = (product(form, x[:tokens], weight) - exact).norm() / exact.norm()
    assert error < (2**-8 if form == "bf16" else FP8_ERROR)
