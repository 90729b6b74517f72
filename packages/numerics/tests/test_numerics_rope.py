"""The definitions of the rotary embeddings and the KV store pass right kernels and catch planted faults."""

import pytest
import torch

from tokenspeed_kernel.numerics.check import Status, case_misfits, check_kernel
from tokenspeed_kernel.numerics.definition import get_definition
from tokenspeed_kernel.numerics.embedding.rope import torch_rope
from tokenspeed_kernel.numerics.embedding.rope_mla import torch_rope_mla
from tokenspeed_kernel.numerics.harness.memory import bits
from tokenspeed_kernel.numerics.kvcache.store_kv_cache import torch_store_kv_cache
from tokenspeed_kernel.numerics.quantization.fp8 import to_fp8
from tokenspeed_kernel.ops.tensors import as_factor
from tokenspeed_kernel.platform import builtin_platform, platform_for_device
from tokenspeed_kernel.registry import KernelRegistry, load_builtin_kernels, misfits, register_kernel

OPS = {
    torch_rope: "embedding.rope",
    torch_rope_mla: "embedding.rope_mla",
    torch_store_kv_cache: "kvcache.store_kv_cache",
}


def failures(reference, kernel):
    """The labels of the bf16 cases that a kernel fails, found one by one."""
    family, mode = OPS[reference].split(".")
    definition, platform = get_definition(family, mode), platform_for_device("cpu")
    signature = definition.formats(platform)["bf16"]
    declared = {"name": "planted", "solution": "planted", "signatures": [signature], "tags": {"determinism"}}
    register_kernel(family, mode, **declared)(lambda **call: kernel(call))
    spec = KernelRegistry.get().get_by_name("planted")
    for case in definition.cases(spec, signature, platform):
        result = check_kernel(spec, signature, case, device="cpu")
        assert result.status in (Status.PASSED, Status.FAILED), result.reason
        if result.status is Status.FAILED:
            yield case.label


def slot_count(call):
    return call["k_cache"].shape[:2].numel()


def converted(convert):
    """Changes to a call that do the conversion to FP8 beforehand."""

    def change(call):
        dtype = call["k_cache"].dtype
        if dtype == call["k"].dtype:
            return {}
        scales = {name: as_factor(call[f"{name}_scale"] or 1.0, "cpu") for name in "kv"}
        return {name: convert(call[name].float(), scale, dtype) for name, scale in scales.items()}

    return change


def as_if_dense(tensor):
    return tensor.as_strided(tensor.shape, torch.empty(tensor.shape).stride())


STORE_FAULTS = {
    "clamps slots": lambda c: {"slots": c["slots"].clamp(0, slot_count(c) - 1)},
    "counts negative slots from the end": lambda c: {"slots": c["slots"] + slot_count(c) * (c["slots"] < 0)},
    "cuts slots to 32 bits": lambda c: {"slots": c["slots"].int()},
    "skips slot 0": lambda c: {"slots": c["slots"].where(c["slots"] > 0, -1)},
    "takes pages for dense": lambda c: {"v_cache": as_if_dense(c["v_cache"])},
    "needs both scales": lambda c: (
        dict.fromkeys(("k_scale", "v_scale")) if None in (c["k_scale"], c["v_scale"]) else {}
    ),
    "scales v as k": lambda c: {"v_scale": c["k_scale"]},
    "multiplies by the reciprocal": converted(lambda x, scale, dtype: to_fp8(x * (1 / scale), dtype)),
    "does not saturate": converted(lambda x, scale, dtype: (x / scale).to(dtype)),
    "drops NaN": converted(lambda x, scale, dtype: to_fp8((x / scale).nan_to_num(), dtype)),
    "rounds twice": converted(lambda x, scale, dtype: to_fp8((x / scale).bfloat16().float(), dtype)),
}
ROTATION_FAULTS = {
    "ignores the pairing": lambda c: {"is_neox": True},
    "rounds the table": lambda c: {"cos_sin_cache": c["cos_sin_cache"].half()},
    "takes the table for dense": lambda c: {"cos_sin_cache": as_if_dense(c["cos_sin_cache"])},
    "ignores the positions": lambda c: {"positions": torch.arange(len(c["positions"]))},
    "clamps positions": lambda c: {"positions": c["positions"].clamp(0, len(c["cos_sin_cache"]) - 1)},
    "wraps -1": lambda c: {"positions": c["positions"].where(c["positions"] != -1, len(c["cos_sin_cache"]) - 1)},
    "cuts positions to 32 bits": lambda c: {"positions": c["positions"].int()},
}
LATENT_FAULTS = {
    "divides by the scale": lambda c: {"q_scale": 1 / c["q_scale"]},
    "scales keys as queries": lambda c: {"kv_scale": c["q_scale"]},
    "rounds the scale": lambda c: {"q_scale": as_factor(c["q_scale"], "cpu").bfloat16().float()},
    "forgets an output": lambda c: {"k_nope_out": c["k_nope_out"].clone()},
    "ignores the pairing": ROTATION_FAULTS["ignores the pairing"],
    "clamps positions": ROTATION_FAULTS["clamps positions"],
}


def planted(reference, faults):
    return [pytest.param(reference, fault, id=f"{reference.__name__} {name}") for name, fault in faults.items()]


@pytest.mark.parametrize(
    ("reference", "fault"),
    planted(torch_store_kv_cache, STORE_FAULTS)
    + planted(torch_rope, ROTATION_FAULTS)
    + planted(torch_rope_mla, LATENT_FAULTS),
)
def test_a_kernel_that_misreads_its_call_is_caught(planting, reference, fault):
    assert next(failures(reference, lambda call: reference(**call | fault(call))), None)


def unrounded(call):
    """The rotated q and k in float32. Nothing is written."""
    q, k = call["q"].float(), call["k"].float()
    return torch_rope(**call | {"q": q, "k": k, "q_out": q, "k_out": k, "v": None})


def store(call, k):
    if call["v"] is not None:
        torch_store_kv_cache(k=k, **{n: call[n] for n in ("v", "k_cache", "v_cache", "slots", "k_scale", "v_scale")})


def truncates(call):
    for name, result in zip(("q_out", "k_out"), unrounded(call), strict=True):
        bits(call[name]).copy_(bits(result) >> 16)
    store(call, call["k_out"])


def stores_unrounded_keys(call):
    k = unrounded(call)[1]
    torch_rope(**call)
    if call["v"] is not None and call["k_cache"].itemsize == 1:
        store(call, k)


def stores_unrotated_keys(call):
    k = call["k"].clone()
    torch_rope(**call)
    store(call, k)


def leaves_the_tail_unwritten(call):
    turned = {name: call[name][..., : call["cos_sin_cache"].shape[1]] for name in ("q", "k", "q_out", "k_out")}
    torch_rope(**call | turned | {"v": None})
    store(call, call["k_out"])


def also_rotates_its_input(call):
    torch_rope(**call)
    if 0 not in call["q"].stride():
        call["q"].copy_(call["q_out"])


@pytest.mark.parametrize(
    "fault",
    [truncates, stores_unrounded_keys, stores_unrotated_keys, leaves_the_tail_unwritten, also_rotates_its_input],
)
def test_a_wrong_rotation_is_caught(planting, fault):
    assert next(failures(torch_rope, lambda call: fault(call) or (call["q_out"], call["k_out"])), None)


def test_other_right_arithmetic_passes(planting):
    """Exact products, as a fused multiply-add has one of, and the first of a slot's tokens."""

    def kernel(call):
        table, positions = call["cos_sin_cache"], call["positions"]
        inside = positions.clamp(0, len(table) - 1)
        cos, sin = table[inside].double().where((inside == positions)[:, None], torch.nan)[:, None].chunk(2, dim=-1)
        for name in "qk":
            x = call[name].double()
            rotary = x[..., : table.shape[1]]
            a, b = rotary.chunk(2, dim=-1) if call["is_neox"] else (rotary[..., ::2], rotary[..., 1::2])
            a[:], b[:] = a * cos - b * sin, b * cos + a * sin
            call[f"{name}_out"].copy_(x.float())
        if call["v"] is not None:
            store(call | {name: call[name].flip(0) for name in ("v", "slots")}, call["k_out"].flip(0))
        return call["q_out"], call["k_out"]

    assert not list(failures(torch_rope, kernel))


@pytest.mark.parametrize("gpu", ["h100", "mi300x"])
def test_every_kernel_of_a_gpu_meets_the_hazards_of_memory_and_streams(gpu):
    load_builtin_kernels()
    platform = builtin_platform(gpu)
    specs = [s for s in KernelRegistry.get().list_kernels() if f"{s.family}.{s.mode}" in OPS.values()]
    for spec in (spec for spec in specs if not misfits(spec, platform=platform)):
        definition = get_definition(spec.family, spec.mode)
        signature = definition.formats(platform)["bf16"]
        cases = definition.cases(spec, signature, platform)
        labels = " ".join(case.label for case in cases if not case_misfits(spec, signature, case))
        for hazard in "past 2^31", "CUDA graph", "side stream", "strided", "misaligned", "special values":
            assert hazard in labels, spec.name


def test_costs_count_each_byte_once():
    shape = {"tokens": 10, "num_q_heads": 3, "num_kv_heads": 1, "head_size": 8, "rotary_dim": 4}
    rope, store = get_definition("embedding", "rope"), get_definition("kvcache", "store_kv_cache")
    signature = rope.formats(None)["bf16"]
    assert rope.cost(signature, shape).bytes == 10 * (4 * 4 * 2 * 2 + 4 * 4)
    assert rope.cost(signature, shape | {"cache_dtype": "fp8"}).bytes == 10 * (64 + 16 + 4 * 2 + 8 * 2 + 2 * 8)
    shape = {"tokens": 10, "num_kv_heads": 2, "head_dim": 8, "v_head_dim": 4, "cache_dtype": "fp8"}
    assert store.cost(store.formats(None)["bf16"], shape).bytes == 10 * 2 * 12 * 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rotary_dim": 3}, "must be even"),
        ({"rotary_dim": 10}, "at most head_size"),
        ({"page_size": 4}, "unknown shape keys"),
        ({"cache_dtype": "same", "k_scale": 2.0}, "need a conversion"),
        ({"cache_dtype": "fp8", "k_scale": -1.0}, "must be positive"),
    ],
)
def test_a_slip_in_a_shape_is_named(change, message):
    definition = get_definition("embedding", "rope")
    shape = {"tokens": 1, "num_q_heads": 1, "num_kv_heads": 1, "head_size": 8}
    with pytest.raises(ValueError, match=message):
        definition.traits(definition.formats(None)["bf16"], shape | change)
