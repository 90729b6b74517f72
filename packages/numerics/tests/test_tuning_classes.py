"""An op, its definition and a shape capture all put a call into the same shape class."""

import json
import math

import pytest
import torch

import tokenspeed_kernel as tk
from tokenspeed_kernel.numerics.definition import list_definitions
from tokenspeed_kernel.numerics.harness.classes import call_of, class_of
from tokenspeed_kernel.ops.tuning import shape_class
from tokenspeed_kernel.platform import builtin_platform, platform_for_device
from tokenspeed_kernel.profiling import capture, read_shapes, shape_capture
from tokenspeed_kernel.registry import KernelRegistry, load_builtin_kernels
from tokenspeed_kernel.workloads.captured import captured_workloads

CPU, H100 = platform_for_device("cpu"), builtin_platform("h100")
OPS = [op for op in list_definitions() if op.formats(H100) and op.family != "quantize"]


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_every_class_leads_back_to_a_call_of_that_class(op):
    load_builtin_kernels()
    signature = op.formats(H100)["bf16"]
    specs = KernelRegistry.get().get_for_operator(op.family, op.mode, format_signature=signature, solution="triton")
    calls = [case.params for spec in specs for case in op.cases(spec, signature, CPU)]
    calls += op.in_variants(op.benchmark_shapes(None), op.variants)
    for found in {class_of(op, signature, params) for params in calls}:
        assert class_of(op, signature, call_of(op, signature, found.largest, found.options, H100)) == found


def test_a_class_is_a_power_of_two_of_the_batch_and_ignores_a_cache_s_bound():
    def of(mode, **shape):
        return shape_class(mode, shape, {"m_class": str(shape), "head_dim": 64})

    assert of("mm", M=9, N=5) == of("mm", M=16, N=5) != of("mm", M=17, N=5)
    assert of("mm", M=9, N=5) != of("mm", M=9, N=6)
    decode = "mha_decode_with_kvcache"
    assert of(decode, q_len=3, kv_len=9, page_size=4) == of(decode, q_len=3, kv_len=9999, page_size=4)
    assert of(decode, q_len=3, page_size=4) != of(decode, q_len=4, page_size=4)
    assert of("mm", M=4, N=8).distance(of("mm", M=16, N=4)) == 5
    assert of("mm", M=4).distance(of("mm", N=4)) == math.inf


def norm(rows, **options):
    tk.rmsnorm(torch.ones(rows, 64), torch.ones(64), 1e-6, override="reference", **options)


def test_a_capture_gives_one_workload_for_each_class(tmp_path):
    with shape_capture(path := tmp_path / "shapes.json"):
        for rows in 5, 7, 7, 9:
            norm(rows)
        norm(7, residual=torch.ones(7, 64))
    found = [(each.shape, each.usage.calls) for each in captured_workloads([path], CPU)]
    assert found == [({"M": 7, "K": 64}, 3), ({"M": 9, "K": 64}, 1), ({"M": 7, "K": 64, "residual": True}, 1)]


def test_a_full_capture_still_counts_every_call_in_its_class(tmp_path, monkeypatch):
    monkeypatch.setattr(capture, "MAX_DISTINCT_SHAPES", 4)
    with shape_capture(path := tmp_path / "shapes.json"):
        for rows in range(1, 65):
            norm(rows)
    counts = {record.shape_params["M"]: record.count for record in read_shapes(path)}
    assert counts == {1: 1, 2: 1, 3: 1, 4: 1, 8: 4, 16: 8, 32: 16, 64: 32}


def test_a_capture_without_signatures_and_options_is_still_understood(tmp_path):
    load_builtin_kernels()
    layer = {"tokens": 3, "num_experts": 8, "top_k": 2, "hidden_size": 128, "intermediate_size": 128}
    paged = {"batch": 2, "q_len": 1, "kv_len": 131072, "num_q_heads": 8, "num_kv_heads": 2, "head_dim": 64}
    calls = [
        ("gemm.mm", "triton_mm_fp8_blockscale", "float8_e4m3fn", {"M": 3, "N": 128, "K": 256}),
        ("moe.apply", "triton_mxfp4_moe_apply", "bfloat16", layer),
        ("attention.mha_decode_with_kvcache", "a_kernel_that_is_gone", "float16", paged | {"page_size": 16}),
        ("toy.op", "toy", "float16", {"n": 1}),
        ("gemm.mm", "triton_mm", "float16", {"M": 3}),
    ]
    keys = ("family", "mode", "kernel_name", "dtype", "shape_params", "timestamp_ns")
    records = [
        dict(zip(keys, (*op.split("."), kernel, f"torch.{dtype}", shape, 1), strict=True))
        for op, kernel, dtype, shape in calls
    ]
    (path := tmp_path / "old.json").write_text(json.dumps(records))
    with pytest.warns(UserWarning) as warned:
        product, experts, decode = captured_workloads([path], H100)
    assert product.label == "gemm.mm fp8-block M=3 N=128 K=256"
    assert experts.shape == layer | {"weight_dtype": "mxfp4"}
    assert (decode.dtype, decode.shape["kv_len"]) == (torch.float16, 2048)
    assert ["toy.op" in str(warned[0].message), "missing 'N'" in str(warned[1].message)] == [True, True]
