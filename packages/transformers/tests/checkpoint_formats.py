"""Each quantized format's config, and random layers in it with the weights that they stand for."""

import pytest
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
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
