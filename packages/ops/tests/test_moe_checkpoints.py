"""`prepare_experts`, against each expert's three layers as `prepare_weight` reads them one by one."""

import re
import weakref

import pytest
import torch
from torch.nn.functional import linear, silu

import tokenspeed_kernel as tk

EXPERTS, HIDDEN, INNER, FP8 = 3, 192, 96, torch.float8_e4m3fn


def compressed(form, bits, kind, strategy, inputs=None, **weights):
    group = {"weights": {"num_bits": bits, "type": kind, "strategy": strategy, **weights}, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": {"group_0": group}}


def codes(*shape, dtype=torch.int32):
    return torch.randint(0, 256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).view(dtype)


def scales(*shape, size=0.02, dtype=torch.float32):
    return (size * (0.5 + torch.rand(shape))).to(dtype)


def gptq(bits, groups_of):
    def entries(N, K):
        groups, index = groups_of(K)
        words = {"qweight": codes(K * bits // 32, N), "qzeros": codes(groups, N * bits // 32)}
        return words | {"scales": scales(groups, N, size=0.2 / 2**bits, dtype=torch.float16), "g_idx": index.int()}

    return entries


def shuffled(K):
    """Gate and up get the same order, and the second expert none."""
    turn = torch.initial_seed()
    return K // 32, (torch.arange(K) if turn == 1 else torch.randperm(K, generator=seeded(turn))) // 32


def one_rank(K):
    """A part of K has a different number of columns in each group, and more groups than it would by its size."""
    if K == HIDDEN:
        return K // 64, torch.arange(K) // 64
    return 2, (torch.randperm(K, generator=seeded(0)) >= (31, 1, 47)[torch.initial_seed()]).long()


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def fp8(name, shape, dtype=torch.float32):
    return lambda N, K: {"weight": torch.randn(N, K).to(FP8), name: scales(*shape(N, K), size=0.08, dtype=dtype)}


def blocks(size):
    return lambda N, K: (-(-N // size), -(-K // size))


def nvfp4(N, K):
    return codes(N, K // 2, dtype=torch.uint8), scales(N, K // 16, size=8, dtype=FP8)


def exponents(N, K, least):
    return torch.randint(least, least + 3, (N, K // 32), dtype=torch.uint8)


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": True}
INT8 = {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True}
CHECKPOINTS = {
    "dense": (None, lambda N, K: {"weight": torch.randn(N, K) / 12, "bias": torch.randn(N)}),
    "awq": (
        {"quant_method": "awq", "group_size": 64},  # which does not divide down's 96 columns
        lambda N, K: {
            "qweight": codes(K, N // 8),
            "qzeros": codes(-(-K // 64), N // 8),
            "scales": scales(-(-K // 64), N, dtype=torch.float16),
        },
    ),
    "gptq act-order": (GPTQ, gptq(4, shuffled)),
    "gptq 8 bits": (GPTQ | {"bits": 8}, gptq(8, shuffled)),
    "gptq on one rank": (GPTQ | {"group_size": 64}, gptq(4, one_rank)),
    "packed": (
        compressed("pack-quantized", 4, "int", "group", group_size=32),
        lambda N, K: {
            "weight_packed": codes(N, K // 8),
            "weight_scale": scales(N, K // 32, dtype=torch.bfloat16),
            "weight_shape": torch.tensor([N, K]),
        },
    ),
    "w8a8 by tensor": (
        compressed("int-quantized", 8, "int", "tensor", INT8),
        lambda N, K: {"weight": codes(N, K, dtype=torch.int8), "weight_scale": scales(1, size=0.001)},
    ),
    "fp8 128": (
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        fp8("weight_scale_inv", blocks(128), torch.float8_e8m0fnu),
    ),
    "fp8 64": (
        {"quant_method": "fp8", "weight_block_size": [64, 64]},
        fp8("weight_scale_inv", blocks(64), torch.bfloat16),
    ),
    "fp8 by channel": (compressed("float-quantized", 8, "float", "channel"), fp8("weight_scale", lambda N, K: (N, 1))),
    "fp8 by tensor": (
        {"quant_method": "modelopt", "quant_algo": "FP8"},
        lambda N, K: fp8("weight_scale", lambda N, K: ())(N, K) | {"input_scale": scales()},
    ),
    "nvfp4": (
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        lambda N, K: (
            dict(zip(("weight", "weight_scale"), nvfp4(N, K), strict=True))
            | {"weight_scale_2": scales(size=0.004), "input_scale": scales()}
        ),
    ),
    "nvfp4 weights only": (
        compressed("nvfp4-pack-quantized", 4, "float", "tensor_group", group_size=16),
        lambda N, K: (
            dict(zip(("weight_packed", "weight_scale"), nvfp4(N, K), strict=True))
            | {"weight_global_scale": scales(1, size=250)}
        ),
    ),
    "mxfp4": (
        compressed("mxfp4-pack-quantized", 4, "float", "group", group_size=32),
        lambda N, K: {"weight_packed": codes(N, K // 2, dtype=torch.uint8), "weight_scale": exponents(N, K, 121)},
    ),
    "mxfp8": (
        {"quant_method": "modelopt", "quant_algo": "MXFP8"},
        lambda N, K: {"weight": torch.randn(N, K).to(FP8), "weight_scale": exponents(N, K, 122)},
    ),
}


def checkpoint(name, gated=True, device="cpu"):
    config, entries = CHECKPOINTS[name]
    sizes = {"gate": (INNER, HIDDEN)} if gated else {}
    sizes |= {"up": (INNER, HIDDEN), "down": (HIDDEN, INNER)}
    experts = []
    for seed in range(EXPERTS):
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            layers = {role: entries(*shape) for role, shape in sizes.items()}
        experts.append({role: {key: x.to(device) for key, x in layer.items()} for role, layer in layers.items()})
    return experts, config


def one_by_one(experts, config, x, weights, ids):
    def layer(entries, rows):
        return linear(rows, tk.prepare_weight(entries, config).dequantize(), entries.get("bias"))

    out = torch.zeros_like(x)
    for index, expert in enumerate(experts):
        up = layer(expert["up"], x)
        h = silu(layer(expert["gate"], x)) * up if "gate" in expert else up.relu() ** 2
        out += layer(expert["down"], h) * (weights * (ids == index)).sum(1, keepdim=True)
    return out


def check(name, gated, solution, tokens, device, dtype=torch.float32, given=list, call=tk.moe_apply):
    experts, config = checkpoint(name, gated, device)
    w = tk.prepare_experts(given(experts), config)
    w.top_k = 2
    plan = tk.moe_plan(**w.plan_arguments, input_dtype=dtype, solution=solution)
    tk.moe_process_weights(plan, w)
    x = torch.randn(tokens, HIDDEN, generator=seeded(5)).to(device, dtype)
    weights, ids = torch.rand(tokens, EXPERTS, generator=seeded(6)).to(device).topk(2)
    expected = one_by_one(experts, config, x.float(), weights, ids)
    error = (call(plan, x, w, None, weights, ids) - expected).abs() / expected.abs().amax(1, keepdim=True)
    assert error.max() < (1e-5 if dtype == torch.float32 else 2**-5)


@pytest.mark.parametrize("name", CHECKPOINTS)
@pytest.mark.parametrize(("gated", "given"), [(True, list), (False, iter)], ids=["gated", "relu2"])
def test_the_layer_is_that_of_its_experts(name, gated, given):
    check(name, gated, "reference", 6, "cpu", given=given)


def test_the_kernel_takes_experts_whose_orders_differ_in_length(device):
    check("gptq on one rank", True, "triton", 3, device, torch.bfloat16)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CHECKPOINTS if name not in ("dense", "fp8 128")])
@pytest.mark.parametrize(("gated", "dtype"), [(True, torch.bfloat16), (False, torch.float16)], ids=["gated", "relu2"])
@pytest.mark.parametrize("tokens", [1, 6, 40])
def test_the_kernel_takes_every_format(name, gated, dtype, tokens, device):
    check(name, gated, "triton", tokens, device, dtype)


@pytest.mark.parametrize(("name", "gated"), [("gptq on one rank", True), ("fp8 by tensor", False)])
def test_a_compiled_call_gets_every_tensor_and_setting(name, gated):
    torch.compiler.reset()
    call = torch.compile(lambda *arguments: tk.moe_apply(*arguments), fullgraph=True, backend="eager")
    check(name, gated, "reference", 6, "cpu", call=call)


@pytest.mark.parametrize("name", [name for name in CHECKPOINTS if name != "gptq on one rank"])
def test_meta_tensors_give_the_same_outline(name):
    def outline(device):
        found = vars(tk.prepare_experts(*checkpoint(name, device=device)))
        assert all(x.device.type == device for x in found.values() if torch.is_tensor(x))
        return {key: (x.shape, x.stride(), x.dtype) if torch.is_tensor(x) else x for key, x in found.items()}

    assert outline("meta") == outline("cpu")


def test_no_expert_is_held_while_the_next_is_loaded():
    class Reader:
        def __len__(self):
            return EXPERTS

        def __iter__(self):
            for index in range(EXPERTS):
                assert not any(each() for each in read)
                yield self.load(index)

        def load(self, index):
            expert = checkpoint("packed")[0][index]
            read.extend(weakref.ref(entries["weight_packed"].untyped_storage()) for entries in expert.values())
            return expert

    for given in Reader(), iter(Reader()):
        read = []
        w = tk.prepare_experts(given, CHECKPOINTS["packed"][0])
        assert len(read) == 3 * EXPERTS and not any(each() for each in read) and len(w.w2_weight) == EXPERTS


def test_what_only_some_experts_have_is_neutral_for_the_others():
    experts, config = checkpoint("gptq act-order")
    for expert in experts[0], experts[2]:
        for entries in expert.values():
            entries["qzeros"].fill_(0x77777777)
    experts[1]["up"]["bias"] = torch.ones(INNER)
    w = tk.prepare_experts(experts, config | {"sym": True})
    assert (w.w13_weight_zero_point[::2] == 8).all() and (w.w2_weight_zero_point[1] != 8).any()
    assert w.w13_weight_bias[1, INNER:].all() and w.w13_weight_bias.sum() == INNER and w.plan_arguments["with_bias"]


@pytest.mark.parametrize(
    ("spoil", "text"),
    [
        (lambda experts: experts[2]["down"].pop("qzeros"), "expert 2, down: the entry qzeros is missing"),
        (lambda experts: experts[1]["up"].update(scales=torch.ones(2)), "expert 1, up: scales must be"),
        (lambda experts: experts[1].pop("gate"), "expert 1 must have ['gate', 'up', 'down'], got ['up', 'down']"),
        (lambda experts: experts[0].update(w3={}), "expert 0 must have"),
        (lambda experts: experts[0].update(down=experts[0]["up"]), "expert 0, down: the shape is [96, 192], but"),
        (lambda experts: experts[2].update(up=experts[2]["down"]), "expert 2, up: the shape is [192, 96], but"),
        (lambda experts: experts[0].update(gate=experts[0]["down"]), "expert 0, gate: the shape is"),
        (lambda experts: experts[1].update(up={"weight": torch.ones(INNER, HIDDEN)}), "1, up: the format is dense"),
        (lambda experts: experts[2].update(gate=experts[0]["gate"]), "expert 2: gate and up have different g_idx"),
        (lambda experts: experts[1].update(gate=experts[0]["gate"]), "expert 1: gate and up have different g_idx"),
        (list.clear, "there are no experts"),
    ],
)
def test_a_fault_is_named_with_its_expert(spoil, text):
    experts, config = checkpoint("gptq act-order")
    spoil(experts)
    with pytest.raises(ValueError, match=f"^prepare_experts: .*{re.escape(text)}"):
        tk.prepare_experts(experts, config)


def test_arguments_of_the_wrong_kind():
    experts, config = checkpoint("awq")
    for given, text in (experts[0], "experts must be"), ([[]], "expert 0 must be"), ([experts[0] | {"up": 1}], "0, up"):
        with pytest.raises(TypeError, match=text):
            tk.prepare_experts(given, config)
    with pytest.raises(ValueError, match=r"prepare_experts: quantization_config\.quant_method"):
        tk.prepare_experts(experts, {"quant_method": "other"})
