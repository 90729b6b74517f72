"""Has each format's own library quantize small layers, and stores them for `test_gemm_checkpoints.py`.

    python scripts/pack_samples.py LIBRARY

The library must be installed, and needs no GPU. auto-gptq imports only under transformers 4, and compressed-tensors
writes `weight_g_idx` only in older releases, such as 0.10. Each release gets a file of its own. A sample has the
layer's entries, its config as the library writes it, an input `x`, and `rows` of the `weight` as the library reads it.
"""

import argparse
import copy
import importlib.metadata
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

FOLDER = Path(__file__).parents[1] / "packages/ops/tests/checkpoints"
MOST_ROWS = 32


class Sample(NamedTuple):
    name: str
    config: dict[str, Any]
    entries: dict[str, Tensor]
    weight: Tensor
    x: Tensor


def layer(N: int, K: int, dtype: torch.dtype, *, bias: bool = False, positive: bool = False) -> nn.Linear:
    """Rows and columns differ in size, so that a misplaced scale shows. `positive` rows have a zero point of 0."""
    made = nn.Linear(K, N, bias=bias).requires_grad_(False)
    made.weight.normal_(std=0.05).mul_(torch.rand(N, 1) + 0.3).mul_(torch.linspace(0.4, 2, K))
    if positive:
        made.weight[[1, 7, 10, 11]] = made.weight[[1, 7, 10, 11]].abs()
    return made.to(dtype)


def inputs(K: int, dtype: torch.dtype, rows: int = 3) -> Tensor:
    return ((torch.randn(rows, K) + 0.3) * (torch.rand(K) + 0.5)).to(dtype)


def autoawq() -> Iterator[Sample]:
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    for name, group, K in ("g32", 32, 96), ("g128", 128, 128):
        linear, config = layer(32, K, torch.float16, bias=group == 32, positive=True), AwqConfig(q_group_size=group)
        settings = SimpleNamespace(group_size=group, zero_point=True, w_bit=4)
        linear.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(settings, linear.weight.data)
        packed = WQLinear_GEMM.from_linear(linear, 4, group, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
        weight = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, group).T
        yield Sample(name, config.to_transformers_dict(), packed.state_dict(), weight, inputs(K, torch.float16))


def auto_gptq() -> Iterator[Sample]:
    """Its packer garbles a word with a zero point of 0, so there is no such sample."""
    from auto_gptq import BaseQuantizeConfig
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization import GPTQ

    N, K = 32, 64
    for name, bits, group, sym, desc_act in [
        ("4-sym", 4, 32, True, False),
        ("4-asym-act-order", 4, 16, False, True),
        ("8-sym-act-order", 8, 32, True, True),
        ("8-asym-one-group", 8, -1, False, False),
    ]:
        linear = layer(N, K, torch.float16, bias=sym)
        gptq = GPTQ(linear)
        gptq.quantizer.configure(bits, perchannel=True, sym=sym, mse=False)
        gptq.add_batch(inputs(K, torch.float16, 256), None)
        with mock.patch("torch.cuda.synchronize"):
            found = gptq.fasterquant(group_size=group, actorder=desc_act)
        packed = QuantLinear(bits, group, K, N, sym)
        packed.pack(linear, *found)
        entries, packed.bias = packed.state_dict(), None
        config = BaseQuantizeConfig(bits, group, desc_act=desc_act, sym=sym).to_dict()
        yield Sample(name, config, entries, packed(torch.eye(K, dtype=torch.float16)).T, inputs(K, torch.float16))


def gptqmodel() -> Iterator[Sample]:
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import FORMAT, GPTQ
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    N, K = 16, 96
    for name, form, bits, group, sym, desc_act in [
        ("v1-4-sym", "gptq", 4, 32, True, False),
        ("v1-4-sym-one-group", "gptq", 4, -1, True, True),
        ("v1-4-asym-act-order", "gptq", 4, 32, False, True),
        ("v1-4-zero-of-0", "gptq", 4, 32, False, False),
        ("v1-8-zero-of-0", "gptq", 8, 32, False, False),
        ("v2-4-sym-act-order-short-group", "gptq_v2", 4, 64, True, True),
        ("v2-4-zero-of-0", "gptq_v2", 4, 32, False, False),
        ("v2-8-asym-act-order", "gptq_v2", 8, 32, False, True),
        ("v2-8-sym-one-group", "gptq_v2", 8, -1, True, False),
    ]:
        settings = {"bits": bits, "group_size": group, "sym": sym, "desc_act": desc_act, "format": FORMAT(form)}
        config = QuantizeConfig(**settings, act_group_aware=False, offload_to_disk=False)
        # Its `save` signs the config so.
        config.meta_set_versionable("quantizer", [f"gptqmodel:{importlib.metadata.version('gptqmodel')}"])
        linear = layer(N, K, torch.float16, bias=desc_act, positive="zero-of-0" in name)
        gptq = GPTQ(linear, config)
        gptq.quantizer.configure(perchannel=True)
        gptq.add_batch(inputs(K, torch.float16, 256)[None], None)
        linear.weight.data, scales, zeros, index, *_ = gptq.quantize()
        assert "zero-of-0" not in name or (zeros == 0).any()
        packed = TorchLinear(bits, group, sym, desc_act, K, N, bias=desc_act)
        packed.pack_original(linear, scales, zeros, index)
        weight = packed.dequantize_weight().T.clone()
        if form == "gptq":
            convert_gptq_v2_to_v1_format_module(packed, config)
        yield Sample(name, config.to_dict(), packed.state_dict(), weight, inputs(K, torch.float16))


def compressed_tensors() -> Iterator[Sample]:
    from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme

    def changed(preset: str, activations: dict[str, Any] | None = None, **weights: Any) -> Any:
        scheme = preset_name_to_scheme(preset, ["Linear"])
        scheme.weights = QuantizationArgs(**scheme.weights.model_dump() | weights)
        if activations:
            scheme.input_activations = QuantizationArgs(num_bits=8, strategy="tensor", **activations)
        return scheme

    if importlib.metadata.version("compressed-tensors").startswith("0.10."):
        for name, symmetric in ("4-sym-act-order", True), ("4-asym-act-order", False):
            scheme = changed("W4A16", group_size=32, symmetric=symmetric, actorder="group")
            yield _compressed(name, scheme, 16, 96, "pack-quantized")  # It pads other N on the wrong axis.
        yield _compressed("w8a8-dynamic", changed("W8A8"), 12, 64, "int-quantized")
        return
    channel: dict[str, Any] = {"strategy": "channel", "group_size": None}
    for name, scheme, N, K in [
        ("4-sym", changed("W4A16"), 8, 256),
        ("4-asym", changed("W4A16_ASYM", group_size=32), 13, 96),
        ("4-asym-channel-odd", changed("W4A16_ASYM", **channel), 11, 45),
        ("8-sym-channel-odd", changed("W8A16", **channel), 11, 45),
        ("8-asym", changed("W8A16", strategy="group", group_size=32, symmetric=False), 13, 64),
        ("w4a8", changed("W4A8", group_size=32), 12, 64),
        ("w4afp8", changed("W4AFP8", group_size=32), 12, 64),
        ("w8a8-dynamic", changed("W8A8"), 12, 64),
        ("w8a8-static", changed("W8A8", {"symmetric": True}), 12, 64),
        ("w8a8-static-tensor", changed("W8A8", {"symmetric": True}, strategy="tensor"), 12, 64),
        ("w8a8-asym-input", changed("W8A8", {"symmetric": False}), 12, 64),
        ("w8a8-asym-weight", changed("W8A8", symmetric=False), 12, 64),
        ("fp8-tensor", changed("FP8"), 12, 64),
        ("fp8-channel", changed("FP8_DYNAMIC"), 12, 64),
        ("fp8-block", changed("FP8_BLOCK"), 136, 256),
        *((name.lower(), changed(name), 12, 64) for name in ("NVFP4", "NVFP4A16", "MXFP4", "MXFP4A16", "MXFP8")),
    ]:
        yield _compressed(name, scheme, N, K)


def _compressed(name: str, scheme: Any, N: int, K: int, layout: str | None = None) -> Sample:
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model: Any = nn.Sequential(layer(N, K, torch.bfloat16, bias=N == 13))
    x = inputs(K, torch.bfloat16)
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}))
    weight = model[0].weight.data
    if "act-order" in name:
        model[0].weight_g_idx.data = (torch.randperm(K) // scheme.weights.group_size).int()
        weight = weight[:, model[0].weight_g_idx.argsort()]
    _calibrate(model[0], "weight", weight, scheme.weights)
    if scheme.input_activations is not None:
        _calibrate(model[0], "input", x, scheme.input_activations)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=layout)
    fake = copy.deepcopy(model[0])
    compressor.compress_model(model)
    entries = copy.deepcopy(model[0].state_dict())
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text("{}")
        compressor.update_config(folder)
        config = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
    if layout is None:
        compressor.decompress_model(model)
        return Sample(name, config, entries, model[0].weight.data, x)

    from compressed_tensors.quantization.lifecycle.forward import forward_quantize

    # Older releases cannot read their own packed zero points back.
    return Sample(name, config, entries, forward_quantize(fake, fake.weight.data, "weight", scheme.weights), x)


def _calibrate(module: nn.Module, base: str, values: Tensor, args: Any) -> None:
    """The library leaves it to its caller to find the least and greatest of the values that share a scale."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    options = {}
    if (whole := getattr(module, f"{base}_global_scale", None)) is not None:
        whole.data = options["global_scale"] = generate_gparam(values.min(), values.max()).reshape(1)
    if (scale := getattr(module, f"{base}_scale", None)) is None:
        return
    height, width = args.block_structure or (len(values) if scale.ndim == 1 else 1, args.group_size or values.shape[1])
    most, least = (sign * torch.max_pool2d(sign * values[None], (height, width), ceil_mode=True)[0] for sign in (1, -1))
    scales, zeros = calculate_qparams(least, most, args, **options)
    scale.data = scales.reshape(scale.shape).to(scale.dtype)
    if (zero := getattr(module, f"{base}_zero_point", None)) is not None:
        zero.data = zeros.reshape(zero.shape).to(zero.dtype)


def transformers() -> Iterator[Sample]:
    from transformers import FineGrainedFP8Config

    fp8: Any = importlib.import_module("transformers.integrations.finegrained_fp8")
    settings: Any
    for name, N, K, settings in [
        ("fp8-block", 256, 128, {}),
        ("fp8-block-64-ue8m0", 64, 192, {"weight_block_size": (64, 64), "scale_fmt": "ue8m0"}),
        ("fp8-tensor", 12, 64, {"weight_block_size": None}),
    ]:
        owner = SimpleNamespace(quantization_config=FineGrainedFP8Config(**settings))
        found = fp8.Fp8Quantize(owner).convert({"layer.weight": layer(N, K, torch.bfloat16).weight.data})
        entries = {key.removeprefix("layer."): tensor for key, tensor in found.items()}
        weight = fp8.Fp8Dequantize(owner)._dequantize_one(entries["weight"], entries["weight_scale_inv"])
        yield Sample(name, owner.quantization_config.to_dict(), entries, weight, inputs(K, torch.bfloat16))


def nvidia_modelopt() -> Iterator[Sample]:
    """It exports only whole models, so each sample is a layer of a tiny Llama."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization.qtensor import MXFP8QTensor, NVFP4QTensor
    from transformers import LlamaConfig, LlamaForCausalLM

    prefix = "model.layers.0.mlp.down_proj"
    for name, recipe, N, K in [
        ("fp8", mtq.FP8_DEFAULT_CFG, 32, 64),
        ("fp8-channel", mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG, 32, 64),
        ("fp8-block", mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG, 128, 256),
        ("mxfp8", mtq.MXFP8_DEFAULT_CFG, 32, 64),
        ("nvfp4", mtq.NVFP4_DEFAULT_CFG, 32, 64),
        ("nvfp4-a16", mtq.W4A16_NVFP4_CFG, 32, 64),
    ]:
        sizes: Any = {"hidden_size": N, "intermediate_size": K, "num_hidden_layers": 1, "num_attention_heads": 1}
        model = LlamaForCausalLM(LlamaConfig(vocab_size=32, architectures=["LlamaForCausalLM"], **sizes)).bfloat16()
        model.model.layers[0].mlp.down_proj, x = layer(N, K, torch.bfloat16), inputs(K, torch.bfloat16)

        def calibrate(model: Any, x: Tensor = x) -> None:
            model(torch.arange(8)[None])
            model.get_submodule(prefix)(x)

        linear = mtq.quantize(model, recipe, calibrate).get_submodule(prefix)
        weight = linear.weight_quantizer(linear.weight.data) if name == "fp8-block" else None
        for module in model.modules():  # The export runs the model, and only CUDA can fake the microscaled formats.
            if isinstance(module, mtq.nn.TensorQuantizer):
                module.forward = lambda values: values
        with tempfile.TemporaryDirectory() as folder:
            export_hf_checkpoint(model, export_dir=folder)
            config = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
            stored = load_file(Path(folder, "model.safetensors"))
        entries = {key.rpartition(".")[2]: tensor for key, tensor in stored.items() if key.startswith(prefix)}
        if name in ("fp8", "fp8-channel"):
            weight = from_quantized_weight(entries["weight"], entries["weight_scale"][..., None], "fp8", torch.bfloat16)
        elif weight is None:
            kind = MXFP8QTensor if name == "mxfp8" else NVFP4QTensor
            weight = kind(torch.Size((N, K)), torch.bfloat16, entries["weight"]).dequantize(
                scale=entries["weight_scale"], double_scale=entries.get("weight_scale_2"), block_sizes={-1: 16}
            )
        yield Sample(name, config, entries, weight, x)


LIBRARIES = {
    pack.__name__.replace("_", "-"): pack
    for pack in (autoawq, auto_gptq, gptqmodel, compressed_tensors, transformers, nvidia_modelopt)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("library", choices=LIBRARIES)
    library = parser.parse_args().library
    version, tensors, configs = importlib.metadata.version(library), dict[str, Tensor](), {}
    torch.manual_seed(0)
    for name, config, entries, weight, x in LIBRARIES[library]():
        rows = torch.arange(len(weight)) if len(weight) <= MOST_ROWS else torch.linspace(0, len(weight) - 1, 6).long()
        own = {f"entries/{key}": tensor for key, tensor in entries.items()}
        own |= {"weight": weight[rows], "rows": rows.short(), "x": x}
        tensors |= {f"{name}/{key}": tensor.detach().contiguous().clone() for key, tensor in own.items()}
        configs[name] = config
    FOLDER.mkdir(exist_ok=True)
    path = FOLDER / f"{library}-{version}.safetensors"
    save_file(tensors, path, {"library": library, "version": version, "configs": json.dumps(configs)})
    print(f"{path.name}: {len(configs)} samples, {path.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
