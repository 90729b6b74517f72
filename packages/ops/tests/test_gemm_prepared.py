"""`prepare_weight` and `mm(x, prepared)`, on layers that are packed here field by field, from the formats' rules."""

import copy
import pickle

import pytest
import torch

import tokenspeed_kernel as tk
from tokenspeed_kernel.ops.gemm.quantized_weight import concatenate
from tokenspeed_kernel.ops.quantization.microscaling import dequantize
from tokenspeed_kernel.platform import Platform, builtin_platform
from tokenspeed_kernel.profiling import read_shapes, shape_capture

FP8 = torch.float8_e4m3fn


def words(fields, bits, order=None):
    """Packs the last axis."""
    count = 32 // bits
    fields = torch.nn.functional.pad(fields.long(), (0, -fields.shape[-1] % count)).unflatten(-1, (-1, count))
    return sum(fields[..., source] << bits * place for place, source in enumerate(order or range(count))).int()


def integer_layer(bits, N, K, group, *, symmetric=False, index=None, seed=0):
    """Codes, zeros, scales, each column's group, and the weight that they stand for."""
    rng = torch.Generator().manual_seed(seed)
    index = torch.arange(K) // (K if group == -1 else group) if index is None else index
    shape = N, -(-K // group) if group > 0 else 1
    codes, zeros = (torch.randint(2**bits, size, generator=rng) for size in ((N, K), shape))
    zeros[0, 0] = 0
    zeros = zeros.fill_(2 ** (bits - 1)) if symmetric else zeros
    scales = ((0.5 + torch.rand(shape, generator=rng)) / 2**bits).half()
    return codes, zeros, scales, index.int(), (codes - zeros[:, index]) * scales[:, index].double()


def awq(N=24, K=96, group=32):
    codes, zeros, scales, _, weight = integer_layer(4, N, K, group)
    order = 0, 2, 4, 6, 1, 3, 5, 7
    layer = {"qweight": words(codes.T, 4, order), "qzeros": words(zeros.T, 4, order), "scales": scales.T.contiguous()}
    return layer, {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM"}, weight


def gptq(bits=4, N=24, K=96, group=32, sym=False, version="gptq", index=None, seed=0):
    codes, zeros, scales, g_idx, weight = integer_layer(bits, N, K, group, symmetric=sym, index=index, seed=seed)
    zeros = words((zeros.T - int(version == "gptq")) % 2**bits, bits)
    layer = {"qweight": words(codes, bits).T.contiguous(), "qzeros": zeros, "scales": scales.T, "g_idx": g_idx}
    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": sym, "checkpoint_format": version}
    return layer, config | {"desc_act": index is not None}, weight


def part_of(layer, config, weight, K=32):
    return layer | {"qweight": layer["qweight"][: K // 8], "g_idx": layer["g_idx"][:K]}, config, weight[:, :K]


def compressed(layout, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"group_0": group}}


def packed(bits=4, N=21, K=75, group=32, symmetric=False, index=None):
    codes, zeros, scales, g_idx, weight = integer_layer(bits, N, K, group, symmetric=symmetric, index=index)
    layer = {"weight_packed": words(codes, bits), "weight_scale": scales, "weight_shape": torch.tensor([N, K])}
    layer |= {} if symmetric else {"weight_zero_point": words(zeros.T, bits).T}
    layer["weight_g_idx"] = torch.full_like(g_idx, -1) if index is None else g_idx
    scheme = {"num_bits": bits, "type": "int", "symmetric": symmetric, "strategy": "group", "group_size": group}
    return layer, compressed("pack-quantized", scheme), weight


def w8a8(inputs, symmetric=True, seed=0):
    codes, zeros, scales, _, weight = integer_layer(8, 24, 96, -1, symmetric=symmetric, seed=seed)
    layer = {"weight": (codes - 128).char(), "weight_scale": scales}
    layer |= {} if symmetric else {"weight_zero_point": (zeros - 128).char()}
    layer |= {} if inputs.get("dynamic") else {"input_scale": torch.tensor([1 / 32])}
    scheme = {"num_bits": 8, "type": "int", "symmetric": symmetric, "strategy": "channel"}
    return layer, compressed("int-quantized", scheme, {"num_bits": 8, "type": "int"} | inputs), weight


def fp8(config, block, name="weight_scale", dtype=torch.float32, N=160, K=192, **more):
    rng = torch.Generator().manual_seed(N)
    values, block = (torch.randn(N, K, generator=rng) * 32).to(FP8), (block[0] or N, block[1] or K)
    scales = torch.exp2(torch.randint(-9, -5, (-(-N // block[0]), -(-K // block[1])), generator=rng)).to(dtype)
    each = scales.double()[torch.arange(N) // block[0]][:, torch.arange(K) // block[1]]
    more = {key: torch.tensor(value) for key, value in more.items()}
    return {"weight": values, name: scales.squeeze(), **more}, config, values.double() * each


def blocks(size, dtype=torch.float32, **sizes):
    return fp8({"quant_method": "fp8", "weight_block_size": size}, size, "weight_scale_inv", dtype, **sizes)


def fp4(name, modelopt=False, inputs=None):
    x = torch.randn(24, 96, generator=torch.Generator().manual_seed(0))
    scheme = {"num_bits": 4, "type": "float", "group_size": 16 if name == "nvfp4" else 32}
    config = compressed(f"{name}-pack-quantized", scheme, inputs and scheme)
    if name == "mxfp4":
        values, scales = tk.quantize_mxfp4(x, scale_layout="linear")
        return {"weight_packed": values, "weight_scale": scales}, config, dequantize(values, scales).double()
    values, scales = tk.quantize_nvfp4(x, 2**-9, scale_layout="linear")
    layer = {"weight_packed": values, "weight_global_scale": torch.tensor([2.0**9])}
    layer |= {"input_global_scale": torch.tensor([2.0**8])} if inputs else {}
    if modelopt:
        layer = {"weight": values, "weight_scale_2": torch.tensor(2.0**-9), "input_scale": torch.tensor(2.0**-8)}
        config = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    return layer | {"weight_scale": scales}, config, dequantize(values, scales).double() * 2**-9


def dense():
    weight = torch.randn(24, 96, generator=torch.Generator().manual_seed(0)).bfloat16().half()
    return {"weight": weight}, awq()[1], weight.double()


SHUFFLED = torch.randperm(96, generator=torch.Generator().manual_seed(1))
FLOAT8, MODELOPT = {"num_bits": 8, "type": "float"}, {"quant_method": "modelopt", "quant_algo": "FP8"}
CHANNEL = FLOAT8 | {"strategy": "channel"}
# Those whose activations stay in 16 bits.
EXACT = {
    "awq": awq,
    "awq, one group": lambda: awq(group=-1),
    "gptq": gptq,
    "gptq v2": lambda: gptq(version="gptq_v2"),
    "gptq symmetric": lambda: gptq(sym=True),
    "gptq 8 bits": lambda: gptq(8),
    "gptq 8 bits symmetric, one group": lambda: gptq(8, group=-1, sym=True),
    "gptq, a short last group": lambda: gptq(K=576, group=128),
    "gptq act-order": lambda: gptq(index=SHUFFLED // 32),
    "gptq act-order, a rank's part": lambda: part_of(*gptq(index=SHUFFLED // 32)),
    "gptq act-order, a part in order": lambda: part_of(*gptq(index=torch.arange(96) // 32)),
    "gptq 8 bits act-order, unequal groups": lambda: gptq(8, sym=True, index=SHUFFLED**2 // 4700 * 2),
    "packed": packed,
    "packed symmetric": lambda: packed(symmetric=True),
    "packed 8 bits": lambda: packed(8),
    "packed in groups of 25": lambda: packed(group=25),
    "packed act-order": lambda: packed(K=96, index=SHUFFLED // 32),
    "w8a8, asymmetric weights": lambda: w8a8({"dynamic": True}, symmetric=False),
    "w8a8, asymmetric inputs": lambda: w8a8({"symmetric": False}),
    "fp8 beside 16 bits": lambda: fp8(compressed("float-quantized", CHANNEL), (1, 0)),
    "fp8 in blocks of 32 x 48": lambda: blocks([32, 48]),
    "mxfp4": lambda: fp4("mxfp4"),
    "nvfp4": lambda: fp4("nvfp4"),
    "a skipped layer": dense,
}
# With the relative error of x's rounding.
ROUNDED = {
    "w8a8 dynamic": (lambda: w8a8({"dynamic": True}), 0.015),
    "w8a8 static": (lambda: w8a8({"dynamic": False}), 0.015),
    "fp8 blocks": (lambda: blocks([128, 128]), 0.04),
    "fp8 blocks, bf16 scales": (lambda: blocks([128, 128], torch.bfloat16), 0.04),
    "fp8 blocks of 64, e8m0 scales": (lambda: blocks([64, 64], torch.float8_e8m0fnu), 0.04),
    "fp8 tensor": (lambda: fp8({"quant_method": "fp8"}, (0, 0)), 0.04),
    "fp8 static": (
        lambda: fp8({"quant_method": "fp8", "activation_scheme": "static"}, (0, 0), activation_scale=0.01),
        0.04,
    ),
    "fp8 channel": (lambda: fp8(compressed("naive-quantized", CHANNEL, FLOAT8 | {"dynamic": True}), (1, 0)), 0.04),
    "modelopt fp8": (lambda: fp8(MODELOPT, (0, 0), input_scale=0.01), 0.04),
    "modelopt nvfp4": (lambda: fp4("nvfp4", modelopt=True), 0.15),
    "nvfp4 w4a4": (lambda: fp4("nvfp4", inputs=True), 0.15),
    "mxfp4 w4a4": (lambda: fp4("mxfp4", inputs=True), 0.15),
}
LAYERS = {name: (build, 0.006) for name, build in EXACT.items()} | ROUNDED


def tokens(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(2)).to(dtype)


def error(result, truth):
    return ((result.double().cpu() - truth).norm() / truth.norm()).item()


def on(device, layer):
    return {name: tensor if name == "weight_shape" else tensor.to(device) for name, tensor in layer.items()}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_gives_the_product_with_its_weight(name, device):
    (layer, config, weight), allowed = LAYERS[name][0](), LAYERS[name][1]
    bias = tokens(len(weight), dtype=torch.float16)
    layer = on(device, layer | {"bias": bias})
    before = copy.deepcopy(layer)
    prepared = tk.prepare_weight(layer, config)
    assert prepared.shape == weight.shape
    assert torch.equal(prepared.dequantize(torch.float64).cpu(), weight)
    for dtype, shape in (torch.bfloat16, (2, 3)), (torch.float16, ()):
        x = tokens(*shape, weight.shape[1], dtype=dtype)
        result = tk.mm(x.to(device), prepared)
        assert (result.dtype, result.shape) == (dtype, (*shape, len(weight)))
        assert error(result, x.double() @ weight.T + bias.double()) < allowed
    assert tk.mm(x.to(device).new_empty(0, len(x)), prepared).shape == (0, len(weight))
    assert all(torch.equal(layer[key].double(), before[key].double()) for key in before)


@pytest.mark.parametrize("name", LAYERS)
def test_meta_entries_give_the_same_kind_of_weight(name):
    layer, config, _ = LAYERS[name][0]()
    real, meta = tk.prepare_weight(layer, config), tk.prepare_weight(on("meta", layer), config)
    assert (meta.format, meta.shape, meta.zeros is None) == (real.format, real.shape, real.zeros is None)


def test_a_static_scale_rounds_and_clips_x(device):
    layer, config, weight = w8a8({"dynamic": False})
    x = tokens(5, 96) * 3
    rounded = (x.double() * 32).round().clamp(-128, 127) / 32
    result = tk.mm(x.to(device), tk.prepare_weight(on(device, layer), config), out_dtype=torch.float32)
    assert error(result, rounded @ weight.T) < 1e-6 and error(result, x.double() @ weight.T) > 0.1


def test_x_may_come_quantized(device):
    layer, config, _ = w8a8({"dynamic": True})
    prepared, x = tk.prepare_weight(on(device, layer), config), tokens(5, 96).to(device)
    values, scales = tk.quantize_int8(x)
    assert torch.equal(tk.mm(values, prepared, A_scales=scales), tk.mm(x, prepared))


@pytest.mark.parametrize("name", ["gptq act-order", "w8a8 dynamic", "w8a8 static", "modelopt fp8"])
def test_nan_stays_in_its_row(name, device):
    layer, config, weight = LAYERS[name][0]()
    x = tokens(3, weight.shape[1])
    x[1, 7] = torch.nan
    result = tk.mm(x.to(device), tk.prepare_weight(on(device, layer), config))
    assert result[1].isnan().all() and result[::2].isfinite().all()


@pytest.mark.parametrize("name", ["awq", "nvfp4", "a skipped layer"])
def test_the_options_of_mm_apply(name, device):
    layer, config, weight = EXACT[name]()
    x, (own, bias) = tokens(5, 96), tokens(2, 24)
    prepared, out = tk.prepare_weight(on(device, layer | {"bias": own}), config), torch.empty(5, 24, device=device)
    assert tk.mm(x.to(device), prepared, bias=bias.to(device), alpha=-0.5, out=out) is out
    assert error(out, -0.5 * x.double() @ weight.T + own.double() + bias.double()) < 0.006


@pytest.mark.parametrize(
    ("chip", "name", "a"),
    [
        ("h100", "fp8 blocks", "mxfp8"),
        ("a100", "fp8 blocks", "dense"),
        ("a100", "w8a8 static", "int8"),
        ("h100", "modelopt nvfp4", "dense"),
        ("b200", "modelopt nvfp4", "nvfp4"),
        ("b200", "mxfp4 w4a4", "mxfp4"),
        ("b200", "nvfp4", "dense"),
    ],
)
def test_x_is_quantized_where_the_config_asks_and_the_chip_has_a_kernel(chip, name, a, tmp_path):
    (layer, config, weight), allowed = LAYERS[name][0](), LAYERS[name][1]
    Platform.override(builtin_platform(chip))
    try:
        prepared = tk.prepare_weight(layer, config)
    finally:
        Platform.reset()
    x = tokens(5, weight.shape[1])
    with shape_capture(tmp_path / "shapes.json"):
        assert error(tk.mm(x, prepared), x.double() @ weight.T) < allowed
    assert f"a={a}[" in str(read_shapes(tmp_path / "shapes.json"))


def test_a_weight_can_be_copied_stored_and_moved(device):
    layer, config, _ = gptq(index=SHUFFLED // 32)
    prepared, x = tk.prepare_weight(layer, config).to(device), tokens(2, 96).to(device)
    for other in copy.deepcopy(prepared), pickle.loads(pickle.dumps(prepared)), prepared.to("cpu").to(device):
        assert torch.equal(tk.mm(x, other), tk.mm(x, prepared))
    assert prepared.nbytes == 24 * 48 + 24 * 3 * 3 + 96 * 4


@pytest.mark.parametrize("group", [32, -1])
def test_a_rank_s_outputs_may_be_a_view_of_the_entries(group):
    layer, config, weight = awq(group=group)
    part = {name: tensor[:, 8:16] if name == "scales" else tensor[:, 1:2] for name, tensor in layer.items()}
    assert torch.equal(tk.prepare_weight(part, config).dequantize(torch.float64), weight[8:16])


def test_weights_in_the_kernels_layout_are_not_copied():
    layer, config, _ = packed(K=96)
    assert tk.prepare_weight(layer, config).values.data_ptr() == layer["weight_packed"].data_ptr()


@pytest.mark.parametrize(
    ("layers", "joins"),
    [
        ([gptq(), gptq(N=8, seed=1)], True),
        ([gptq(index=SHUFFLED // 32), gptq(index=SHUFFLED // 32, seed=1)], True),
        ([gptq(index=SHUFFLED // 32), gptq(index=SHUFFLED % 3)], False),
        ([gptq(), gptq(sym=True)], False),
        ([gptq(), gptq(group=48)], False),
        ([blocks([64, 64], N=128), blocks([64, 64])], True),
        ([blocks([64, 64]), blocks([64, 64])], False),
        ([fp8(MODELOPT, (0, 0), input_scale=0.01, N=N) for N in (16, 48)], True),
        ([fp8(MODELOPT, (0, 0), input_scale=scale) for scale in (0.01, 0.02)], False),
        ([fp4("nvfp4"), fp4("nvfp4")], True),
        ([dense(), dense()], True),
    ],
)
def test_layers_are_joined_if_one_gemm_gives_their_results(layers, joins):
    parts = [tk.prepare_weight(layer, config) for layer, config, _ in layers]
    joined, x = concatenate(parts), tokens(3, parts[0].shape[1])
    assert (joined is not None) == joins
    if joins:
        torch.testing.assert_close(tk.mm(x, joined), torch.cat([tk.mm(x, part) for part in parts], dim=1))


@pytest.mark.parametrize("name", LAYERS)
def test_a_missing_or_malformed_entry_is_named(name):
    layer, config, _ = LAYERS[name][0]()
    unneeded = {"weight_g_idx", "g_idx"} if not config.get("desc_act") else set()
    unneeded |= {"input_scale"} if name == "w8a8, asymmetric inputs" else set()
    for key, tensor in layer.items():
        usual = "input_scale" if key == "activation_scale" else key
        if key not in unneeded and name != "a skipped layer":
            with pytest.raises(ValueError, match=f"prepare_weight: the entry {usual}(_inv)? is missing"):
                tk.prepare_weight({other: layer[other] for other in layer if other != key}, config)
        for wrong in [] if key == "input_scale" and key in unneeded else [tensor.double(), torch.stack([tensor] * 2)]:
            with pytest.raises(ValueError, match=f"prepare_weight: {key} must be"):
                tk.prepare_weight(layer | {key: wrong}, config)


@pytest.mark.parametrize(
    ("build", "entries", "settings", "message"),
    [
        (awq, {}, {"quant_method": "bitsandbytes"}, "quant_method is 'bitsandbytes', but must be one of awq"),
        (awq, {}, {"quant_method": None}, "quant_method is missing"),
        (awq, {}, {"version": "gemv"}, "version is 'gemv', but must be 'gemm'"),
        (awq, {}, {"zero_point": False}, "zero_point is False"),
        (awq, {}, {"group_size": 48}, r"scales must be .* of shape \[2, 24\]"),
        (awq, {}, {"group_size": "32"}, "group_size is '32'"),
        (awq, {"scales": torch.full((3, 24), torch.nan)}, {}, "scales holds NaN"),
        (awq, {"pre_quant_scale": torch.ones(96)}, {}, "no use for the entry pre_quant_scale"),
        (awq, {"bias": torch.ones(96)}, {}, r"bias must be .* of shape \[24\]"),
        (awq, {"scales": torch.ones(3, 24, device="meta")}, {}, "scales is on meta"),
        (gptq, {}, {"bits": 3}, "bits is 3, but must be 4 or 8"),
        (gptq, {}, {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        (gptq, {}, {"format": "gptq_v2"}, "the same as checkpoint_format"),
        (gptq, {"g_idx": torch.arange(96)}, {}, "g_idx must name groups from 0 to 2, got 0 to 95"),
        (lambda: gptq(sym=True), {}, {"checkpoint_format": "gptq_v2"}, "qzeros is in the format gptq, but"),
        (lambda: gptq(sym=True, version="gptq_v2"), {}, {"checkpoint_format": None}, "qzeros is in the format gptq_v2"),
        (packed, {"weight_shape": torch.tensor([21, 96])}, {}, r"weight_shape holds \[21, 96\]"),
        (packed, {}, {"format": "marlin-24"}, "format is 'marlin-24'"),
        (packed, {}, {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (packed, {}, {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config.format"),
        (lambda: packed(symmetric=True), {"weight_zero_point": torch.ones(3, 3)}, {}, "entry weight_zero_point"),
        (lambda: fp8(MODELOPT, (0, 0), input_scale=0.0), {}, {}, "input_scale must be positive and finite, got 0.0"),
        (lambda: fp8(MODELOPT, (0, 0)), {}, {"quant_algo": "W4A8_AWQ"}, "quant_algo is 'W4A8_AWQ'"),
        (lambda: fp4("nvfp4"), {"weight_global_scale": torch.zeros(1)}, {}, "weight_global_scale must be positive"),
        (lambda: fp4("mxfp4"), {"weight_packed": torch.ones(24, 8).byte()}, {}, "needs a multiple of 32"),
        (lambda: blocks([128, 128]), {"weight": torch.ones(160, 192)}, {}, "weight must be torch.float8_e4m3fn"),
    ],
)
def test_what_cannot_be_read_is_refused(build, entries, settings, message):
    layer, config, _ = build()
    with pytest.raises(ValueError, match=message):
        tk.prepare_weight(layer | entries, config | settings)


def test_a_config_of_several_schemes_must_be_narrowed():
    layer, config, _ = packed()
    config["config_groups"]["group_1"] = packed(8)[1]["config_groups"]["group_0"]
    with pytest.raises(ValueError, match="keep only the group whose targets name this layer"):
        tk.prepare_weight(layer, config)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"A": tokens(2, 95)}, ValueError, r"A must be \[..., 96\] for a weight of \[24, 96\]"),
        ({"A": tokens(2, 97)}, ValueError, r"A must be \[..., 96\]"),
        ({"A": torch.ones(2, 96)}, ValueError, "A must be bfloat16 or float16"),
        ({"A": tokens(2, 96).to("meta")}, ValueError, "B is on cpu but A is on meta"),
        ({"A": [1.0]}, TypeError, "A must be a torch.Tensor"),
        ({"A_scales": torch.ones(1)}, ValueError, "without A_scales"),
        ({"B_scales": torch.ones(1)}, ValueError, "drop B_scales"),
        ({"quant": "fp8"}, ValueError, "drop quant"),
        ({"bias": torch.ones(1)}, ValueError, r"bias must be a float tensor of shape \[24\]"),
    ],
)
def test_mm_refuses_what_does_not_go_with_the_weight(arguments, kind, message):
    layer, config, _ = gptq(index=SHUFFLED // 32)
    with pytest.raises(kind, match=message):
        tk.mm(**{"A": tokens(2, 96), "B": tk.prepare_weight(layer | {"bias": torch.ones(24)}, config)} | arguments)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e8m0fnu])
@pytest.mark.parametrize("size", [64, 128])
def test_mm_itself_takes_block_scales_as_they_are_stored(dtype, size, device):
    layer, x = on(device, blocks([size, size], dtype)[0]), tokens(2, 3, 192).to(device)
    scales, call = layer["weight_scale_inv"], {"B": layer["weight"], "block_size": [size, size]}
    assert torch.equal(tk.mm(x, **call, B_scales=scales), tk.mm(x, **call, B_scales=scales.float()))
    values, exponents = tk.quantize_fp8_with_scale(x, "token_group", size, "ue8m0")
    wanted = tk.mm(values, **call, A_scales=torch.exp2(exponents - 127.0), B_scales=scales.float())
    assert torch.equal(tk.mm(values, **call, A_scales=exponents, B_scales=scales), wanted)
