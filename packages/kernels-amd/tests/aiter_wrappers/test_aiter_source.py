"""The record, the stand-in and the wrappers' limits against aiter itself: installed, or checked out at AITER_SOURCE."""

import ast
import csv
import importlib.util
import os
import runpy
import types
from pathlib import Path

import pytest
import torch

from tokenspeed_kernel.ops.moe.aiter import LEAST_MASKED_TOKENS
from tokenspeed_kernel.platform import installed_libraries
from tokenspeed_kernel.registry import load_builtin_kernels

from . import moe_double
from .checks import SIGNATURES, spec_of
from .conftest import Aiter

recorder = types.SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[4] / "scripts" / "record_aiter.py")))


@pytest.fixture(scope="module")
def package():
    if source := os.environ.get("AITER_SOURCE"):
        return Path(source, "aiter")
    if "aiter" not in installed_libraries():
        pytest.skip("needs aiter, or its source at AITER_SOURCE")
    return Path(importlib.util.find_spec("aiter").origin).parent


def lifted(package, *paths, **names):
    """Functions of aiter's that need only PyTorch, without importing it."""
    scope = {"torch": torch, **names}
    exec(compile(ast.Module([recorder.definition(package, path) for path in paths], []), "aiter", "exec"), scope)
    return types.SimpleNamespace(**scope)


def rows_of(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_the_stand_in_has_exactly_the_recorded_functions():
    assert set(recorder.FUNCTIONS) == SIGNATURES.keys() == Aiter("mi300x").functions.keys()


@pytest.mark.parametrize("path", SIGNATURES)
def test_a_call_that_binds_to_the_record_binds_to_aiter(package, path):
    actual = recorder.signature(recorder.definition(package, path))
    added = {name: actual.pop(name) for name in actual.keys() - SIGNATURES[path].keys()}
    assert actual == SIGNATURES[path] and None not in added.values()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16])
def test_the_stand_in_shuffles_weights_as_aiter_does(package, dtype):
    aiter, values = lifted(package, "ops.shuffle.shuffle_weight"), torch.randint(256, (2, 64, 128)).to(dtype)
    assert torch.equal(aiter.shuffle_weight(values, (16, 16)), moe_double.shuffle_weight(None, values, (16, 16)))


@pytest.mark.parametrize("gate_up", [False, True])
@pytest.mark.parametrize(("part", "shape", "size"), [("weight", (2, 128, 256), 16), ("scale", (256, 24), 2)])
def test_the_stand_in_shuffles_mxfp4_as_aiter_does(package, part, shape, size, gate_up):
    name, codes = f"shuffle_{part}_a16w4", torch.randint(256, shape, dtype=torch.uint8)
    aiter = lifted(package, f"ops.shuffle.shuffle_{part}", f"ops.shuffle.{name}")
    expected = getattr(aiter, name)(codes, size, gate_up)
    assert torch.equal(getattr(moe_double, name)(None, codes, size, gate_up), expected)


@pytest.mark.parametrize("activation", moe_double.ActivationType)
def test_the_stand_in_computes_aiters_reference_layer(package, activation):
    generator, double = torch.Generator().manual_seed(0), Aiter("mi355x")
    is_mxfp4 = activation is moe_double.ActivationType.Swiglu
    aiter = lifted(
        package,
        *(f"fused_moe.{name}" for name in ("swiglu", "torch_moe_act", "torch_moe")),
        ActivationType=moe_double.ActivationType,
        dtypes=types.SimpleNamespace(fp32=torch.float32, i32=torch.int32),
        aiter=types.SimpleNamespace(get_torch_act=lambda _: torch.nn.functional.silu),
    )
    if is_mxfp4:  # `torch_moe` has no SwiGLU of its own.
        aiter.torch_moe.__globals__["torch_moe_act"] = lambda both, *_: aiter.swiglu(*both.chunk(2, dim=1))
    keywords, plain = {"gate_mode": "interleave" if is_mxfp4 else "separated"}, []
    for n, rows in (1, 512), (2, 256):
        codes = torch.randint(256, (2, rows, 128), generator=generator, dtype=torch.uint8)
        scales = torch.randint(122, 126, (2, rows, 8), generator=generator, dtype=torch.uint8)
        plain.append(moe_double.from_mxfp4(codes, scales).bfloat16())
        keywords[f"w{n}"] = moe_double.shuffle_weight(double, plain[-1], (16, 16))
        if is_mxfp4:
            keywords[f"w{n}"] = moe_double.shuffle_weight_a16w4(double, codes, 16, n == 1).view(torch.float4_e2m1fn_x2)
            keywords[f"w{n}_scale"] = moe_double.shuffle_scale_a16w4(double, scales.flatten(0, 1), 2, n == 1)
            keywords[f"bias{n}"] = torch.zeros(2, rows)
        keywords[f"w{n}"].is_shuffled = True
    x = torch.randn(3, 256, generator=generator).bfloat16()
    routes = {
        "topk_weight": torch.rand(3, 3, generator=generator),
        "topk_ids": torch.tensor([[1, 3, 4], [0, 2, 4], [3, 0, 4]], dtype=torch.int32),
        "expert_mask": torch.tensor([0, 1, 0, 1, 0], dtype=torch.int32),
    }
    keywords["quant_type"] = moe_double.QuantType["per_1x32" if is_mxfp4 else "No"]
    actual = double.call("fused_moe.fused_moe", hidden_states=x, activation=activation, **keywords, **routes).float()
    expected = aiter.torch_moe(x, *plain, **routes).float()
    assert (actual - expected).norm() < 0.01 * expected.norm()


def test_no_tuned_kernel_skips_the_sort_for_a_masked_batch(package):
    rows = [row for path in package.glob("configs/**/*tuned_fmoe*.csv") for row in rows_of(path)]
    wrapped = [row for row in rows if "Swiglu" in row["act_type"] or not row["q_type"].endswith("1x32")]
    unsorted = [row for row in wrapped if float(row.get("flat") or 0)]
    assert rows and all(row["q_type"].endswith("1x128") and int(row["token"]) < LEAST_MASKED_TOKENS for row in unsorted)


@pytest.mark.parametrize("chip", ["gfx942", "gfx950"])
def test_aiter_has_a_latent_kernel_for_each_number_of_heads(package, chip):
    load_builtin_kernels()
    (table,) = (path for root in ("hsa", "aiter_meta/hsa") for path in package.parent.glob(f"{root}/{chip}/mla/*.csv"))
    wanted = {"qType": "bf16", "kvType": "bf16", "ps": "0", "prefill": "0", "causal": "1", "lse": "0"}
    found = {(int(row["Gqa"]), int(row["qSeqLen"])) for row in rows_of(table) if wanted.items() <= row.items()}
    # aiter files its kernels for 32 and 128 heads under a length of 0.
    assert all((heads, int(heads not in (32, 128))) in found for heads in spec_of("mla_decode").traits["num_q_heads"])
