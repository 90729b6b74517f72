"""On a GPU, a replayed call gives the bits of an ordinary one: with new tensors, on other streams and in graphs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tokenspeed_kernel as tk
from tokenspeed_kernel.ops.triton_support import forget_replays, replayed
from tokenspeed_kernel.ops.triton_support.replay import cache
from tokenspeed_kernel.ops.triton_support.watching import watcher
from tokenspeed_kernel.platform import platform_for_device
from tokenspeed_kernel.registry import KernelRegistry, load_builtin_kernels

pytestmark = pytest.mark.gpu

FP8 = torch.float8_e4m3fn


def normal(*shape, dtype=torch.bfloat16, offset=0):
    return torch.randn(torch.Size(shape).numel() + offset, device="cuda").to(dtype)[offset:].view(shape)


def dense(offset=0):
    return {"A": normal(16, 4096, offset=offset), "B": normal(512, 4096)}


def blocks():
    scales = {"A_scales": normal(16, 16, dtype=torch.float32), "B_scales": normal(4, 16, dtype=torch.float32)}
    return {"A": normal(16, 2048, dtype=FP8), "B": normal(512, 2048, dtype=FP8), **scales, "block_size": [128, 128]}


def channels():
    scales = {"A_scales": normal(16, 1, dtype=torch.float32), "B_scales": normal(1, 512, dtype=torch.float32)}
    return {"A": normal(16, 2048, dtype=FP8), "B": normal(512, 2048, dtype=FP8).T, **scales}


def microscaled():
    codes, scales = torch.randint(256, (512, 1024), device="cuda"), torch.randint(120, 128, (512, 64), device="cuda")
    weight = {"B": codes.byte(), "B_scales": scales.byte(), "quant": "mxfp4", "scale_layout": "linear"}
    return {"A": normal(256, 2048), **weight}


def paged():
    table, lengths = torch.randint(32, (4, 16), device="cuda"), torch.randint(1, 1024, (4,), device="cuda")
    return {"page_table": table.int(), "cache_seqlens": lengths.int(), "max_seqlen_k": int(lengths.max())}


def decode():
    caches = {"k_cache": normal(32, 64, 2, 128), "v_cache": normal(32, 64, 2, 128)}
    return {"q": normal(4, 8, 128), **caches, **paged(), "max_seqlen_q": 1, "return_lse": True}


def latent():
    sizes = {"qk_nope_head_dim": 128, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "softmax_scale": 0.07}
    return {"q": normal(4, 1, 16, 576), "kv_cache": normal(32, 64, 1, 576), **paged(), **sizes}


CALLS = {
    "mm": (tk.mm, "triton_mm", dense),
    "split": (tk.mm, "triton_mm_splitk", dense),
    "misaligned": (tk.mm, "triton_mm_splitk", lambda: dense(offset=1)),
    "out": (
        tk.mm,
        "triton_mm_splitk",
        lambda: dense() | {"out": normal(16, 512), "bias": normal(512), "enable_pdl": True},
    ),
    "blocks": (tk.mm, "triton_mm_fp8_blockscale_splitk", blocks),
    "channels": (tk.mm, "triton_mm_fp8_scaled_splitk", channels),
    "microscaled": (tk.mm, "triton_mm_mxfp4", microscaled),
    "decode": (tk.mha_decode_with_kvcache, "triton_mha_decode_balanced", decode),
    "latent": (tk.mla_decode_with_kvcache, "triton_mla_decode_balanced", latent),
    "rmsnorm": (tk.rmsnorm, "triton_rmsnorm", lambda: {"x": normal(16, 512), "weight": normal(512), "eps": 1e-6}),
    "silu": (tk.silu_and_mul, "triton_silu_and_mul", lambda: {"x": normal(16, 512)}),
    "argmax": (tk.argmax, "triton_argmax", lambda: {"logits": normal(4, 128000)}),
    "quantize": (
        tk.quantize_fp8_with_scale,
        "triton_quantize_fp8_with_scale",
        lambda: {"x": normal(14, 512), "granularity": "token_group", "group_size": 128, "column_major_scales": True},
    ),
}


@pytest.fixture(autouse=True)
def fresh(device, caplog):
    if not platform_for_device(device).is_nvidia:
        pytest.skip("nothing is replayed here")
    forget_replays()
    with caplog.at_level("DEBUG", "tokenspeed_kernel.ops.triton_support.replay"):
        yield
    assert not [each for each in caplog.get_records("call") if "Triton's own launcher" in each.getMessage()]


def bits(result):
    tensors = result if isinstance(result, tuple) else (result,)
    return [(x.shape, x.stride(), x.dtype, x.contiguous().view(torch.uint8).tolist()) for x in tensors]


def replay(call, arguments):
    """The result, having checked that Triton's own launch path did not run."""
    launches = []
    watcher.notify = lambda kernel, *_: launches.append(kernel)
    try:
        result = call(**arguments)
    finally:
        watcher.notify = None
    assert not launches
    return result


def check(call, make):
    first, second = make(), make()
    expected = bits(call(**second))
    for _ in range(cache._PLAIN_CALLS + 1):
        call(**first)

    def spoilt():
        if "out" in second:
            second["out"].zero_()
        return second

    assert bits(replay(call, spoilt())) == expected

    # A is misaligned on purpose in one call.
    moved = {name: x.clone() if name != "A" and isinstance(x, torch.Tensor) else x for name, x in spoilt().items()}
    with ThreadPoolExecutor(1) as new_thread:
        assert bits(new_thread.submit(call, **moved).result()) == expected

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        assert bits(replay(call, spoilt())) == expected

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = replay(call, first)
    for name, value in first.items():
        if isinstance(value, torch.Tensor):
            value.copy_(spoilt()[name])
    graph.replay()
    assert bits(result) == expected


@pytest.mark.parametrize("name", CALLS)
def test_a_replay_equals_an_ordinary_call(name):
    op, kernel, make = CALLS[name]
    check(lambda **arguments: op(**arguments, override=kernel), make)


def test_a_gluon_kernel_with_descriptors(device):
    load_builtin_kernels()
    kernel = KernelRegistry.get().get_impl("gluon_mm_fp8")
    if kernel is None or platform_for_device(device).target != "sm_90":
        pytest.skip("needs Hopper and its kernels")
    check(replayed()(kernel), lambda: blocks() | {"out_dtype": torch.bfloat16})


def test_another_alignment_is_not_given_the_replay():
    shifted = dense(offset=1)
    expected = bits(tk.mm(**shifted, override="triton_mm"))
    for _ in range(cache._PLAIN_CALLS + 2):
        tk.mm(**dense(), override="triton_mm")
    assert bits(tk.mm(**shifted, override="triton_mm")) == expected


def test_a_call_can_be_recorded_during_capture():
    arguments, graph = dense(), torch.cuda.CUDAGraph()
    expected = bits(tk.mm(**arguments, override="triton_mm_splitk"))
    with torch.inference_mode(), torch.cuda.graph(graph):
        results = [tk.mm(**arguments, override="triton_mm_splitk") for _ in range(cache._PLAIN_CALLS + 3)]
    graph.replay()
    assert all(bits(result) == expected for result in results)
