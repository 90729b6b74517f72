"""Checkpoints that the compressed-tensors library has quantized, written and dequantized, in a process of its own."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tokenspeed_kernel.integrations.transformers import optimize, report

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = [pytest.mark.slow, *([pytest.mark.gpu] if DEVICE == "cuda" else [])]

ROUND_TO_NEAREST = """
import sys, torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams
from transformers import AutoModelForCausalLM

source, folder, *presets = sys.argv[1:]
torch.set_grad_enabled(False)
for preset in presets:
    scheme = preset_name_to_scheme(preset, ["Linear"])
    if scheme.weights.group_size == 128:
        scheme.weights.group_size = 64
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"]))
    for layer in (module for module in model.modules() if hasattr(module, "weight_scale")):
        groups = layer.weight.unflatten(1, (layer.weight_scale.shape[1], -1))
        scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights)
        layer.weight_scale.copy_(scale)
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.copy_(zero)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(f"{folder}/{preset}")
    compressor.update_config(f"{folder}/{preset}")
    compressor.decompress_model(model.float() if scheme.weights.type == "int" else model)
    weights = {name: tensor for name, tensor in model.state_dict().items() if name.endswith((".weight", ".bias"))}
    torch.save(weights, f"{folder}/{preset}.pt")
"""

ADOPT = """
import pytest, sys, torch
from transformers import AutoModelForCausalLM
from tokenspeed_kernel.integrations.transformers import TskernelConfig, optimize, report

device, *folders = sys.argv[1:]
ids = torch.arange(2, 14, device=device)[None]
for folder in folders:
    def load(**options):
        return AutoModelForCausalLM.from_pretrained(folder, device_map=device, **options)

    theirs, adopted, ours = load(), optimize(load()), optimize(load(quantization_config=TskernelConfig()))
    assert type(theirs.hf_quantizer).__name__ == "CompressedTensorsHfQuantizer"
    assert report(adopted).replaced == report(ours).replaced and report(adopted).advice is None, report(adopted)
    with torch.no_grad():
        assert torch.equal(adopted(ids).logits, ours(ids).logits)
        expected = theirs(ids).logits  # which dequantizes it
        assert (ours(ids).logits - expected).norm() < 0.1 * expected.norm()
        assert "quantization_config=TskernelConfig()" in str(report(optimize(theirs)))
        assert (theirs(ids).logits - expected).norm() < 0.1 * expected.norm()
    adopted.generate(ids, max_new_tokens=2)
    assert report(adopted).last_fallback is None

model = load()
model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: None)
with pytest.raises(ValueError, match="up_proj, which is not a plain linear layer. Load the model with"):
    optimize(model)
model(ids)
"""


@pytest.fixture(scope="module")
def with_library(tmp_path_factory):
    """Runs a program that can import compressed-tensors."""
    folder = tmp_path_factory.mktemp("library")
    if not shutil.which("uv"):
        pytest.skip("needs uv")
    install = ["uv", "pip", "install", "--python", sys.executable, "--no-deps", "--target", folder]
    if (done := subprocess.run([*install, "compressed-tensors", "loguru"], capture_output=True, text=True)).returncode:
        pytest.skip(f"needs a package index: {done.stderr.strip().splitlines()[-1]}")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), environment.get("PYTHONPATH")]))

    def run(program, *arguments):
        command = [sys.executable, "-c", program, *map(str, arguments)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-4000:]

    return run


def errors(logits, expected):
    return (logits.float().cpu() - expected).norm(dim=-1) / expected.norm(dim=-1)


def test_smollm2_in_int4_generates_with_the_logits_of_its_dequantized_weights(with_library, tmp_path):
    try:
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        theirs = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"could not download {MODEL}: {type(error).__name__}")
    with_library(ROUND_TO_NEAREST, MODEL, tmp_path, "W4A16")
    ours = optimize(AutoModelForCausalLM.from_pretrained(tmp_path / "W4A16", dtype="bfloat16", device_map=DEVICE))
    assert list(report(ours).replaced.values()).count("INT4 GEMM") == 30 * 7

    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    options = {"max_new_tokens": 16, "min_new_tokens": 16, "output_logits": True, "return_dict_in_generate": True}
    result = ours.generate(prompt.to(DEVICE), **options)
    assert report(ours).last_fallback is None
    ids, logits = result.sequences.cpu(), torch.stack(result.logits, dim=1)

    unquantized = theirs(ids).logits[:, -17:-1]
    theirs.load_state_dict(torch.load(tmp_path / "W4A16.pt"))
    expected = theirs(ids).logits[:, -17:-1]
    in_bf16 = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    in_bf16.load_state_dict(theirs.state_dict())
    found, rounding, loss = (errors(each, expected) for each in (logits, in_bf16(ids).logits[:, -17:-1], unquantized))
    answer = tokenizer.decode(ids[0, -16:])
    in_fp32 = optimize(AutoModelForCausalLM.from_pretrained(tmp_path / "W4A16", dtype=torch.float32))
    exact = errors(in_fp32(ids).logits[:, -17:-1], expected)
    figures = {"ours": found, "transformers in bf16": rounding, "ours in fp32": exact, "before quantization": loss}
    print(repr(answer), *(f"{name}: mean {e.mean():.3g}, worst {e.max():.3g}" for name, e in figures.items()), sep="\n")
    # Two runs in bf16 round differently, and the worst of 16 tokens varies much more than their mean.
    assert found.mean() < 2 * rounding.mean() < loss.mean() / 4 and found.max() < 4 * rounding.max()
    assert "Paris" in answer and exact.max() < 1e-4


def test_its_formats_load_without_it_and_its_layers_are_adopted(with_library, build, tmp_path):
    bounds = {"W4A16_ASYM": 0.02, "W8A16": 0.02, "W8A8": 0.04, "FP8_DYNAMIC": 0.1}
    theirs = build("qwen2", hidden_size=128, intermediate_size=256, num_hidden_layers=1)
    theirs.save_pretrained(tmp_path / "source")
    with_library(ROUND_TO_NEAREST, tmp_path / "source", tmp_path, *bounds)
    ids = torch.arange(2, 14)[None]
    for preset, bound in bounds.items():
        theirs.load_state_dict(torch.load(tmp_path / f"{preset}.pt"))
        ours = optimize(AutoModelForCausalLM.from_pretrained(tmp_path / preset, device_map=DEVICE))
        assert errors(ours(ids.to(DEVICE)).logits, theirs(ids).logits).median() < bound, preset
    with_library(ADOPT, DEVICE, *(tmp_path / preset for preset in bounds))
