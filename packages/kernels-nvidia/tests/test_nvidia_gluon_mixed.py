"""The Gluon kernels for 4-bit weights and for INT8, on Hopper or under the stand-in for Gluon."""

import pytest
import torch

from tokenspeed_kernel import mm, prepare_weight
from tokenspeed_kernel.numerics.check import check_launches
from tokenspeed_kernel.numerics.definition import Case, get_definition
from tokenspeed_kernel.ops.gemm.formats import mm_traits
from tokenspeed_kernel.ops.gemm.gluon_sm90 import configs, mixed_mainloop
from tokenspeed_kernel.ops.gemm.gluon_sm90.mixed_configs import TILES, ranked
from tokenspeed_kernel.ops.moe import formats
from tokenspeed_kernel.ops.moe.gluon_sm90 import mixed_gemm
from tokenspeed_kernel.ops.quantization.microscaling import dequantize
from tokenspeed_kernel.platform import builtin_platform
from tokenspeed_kernel.selection import explain

from .hopper_helpers import (
    BF16,
    DEVICE,
    SMALL_HOPPER,
    assert_meets,
    cases_of,
    hopper_fixture,  # noqa: F401
    ignore,
    interpreted,
    spec_of,
)

FORMATS = get_definition("gemm", "mm").formats(SMALL_HOPPER)
NAMES = "int4", "mxfp4", "nvfp4"
H100 = builtin_platform("h100")


def check(name, signature, config, **params):
    (result,) = check_launches(spec_of(name), signature, Case(params), [config], device=DEVICE)
    return result


def check_mm(format, config, **params):
    return check(f"gluon_mm_{format.split('-')[1]}", FORMATS[format], config, **params)


@pytest.mark.parametrize("M", [1, 17, 256, 4096])
def test_hopper_selects_them(M):
    spec_of("gluon_mm_int8")
    request = {"platform": H100, "traits": mm_traits(M, 4096, 4096, BF16)}
    for name in NAMES:
        assert explain("gemm", "mm", FORMATS[f"bf16-{name}"], **request).selected == f"gluon_mm_{name}"
        chosen = explain("moe", "apply", formats.BF16, platform=H100, traits=formats.plan_traits(name, ispp=768))
        assert chosen.selected == f"gluon_sm90_{name}_moe_apply"
    assert explain("gemm", "mm", FORMATS["int8"], **request).selected == "gluon_mm_int8" + "_stream" * (M <= 32)


@pytest.mark.parametrize(
    ("M", "N", "K", "tokens", "splits"),
    [(1, 4096, 14336, 8, 8), (16, 28672, 4096, 16, 1), (64, 6144, 4096, 64, 2), (4096, 4096, 14336, 256, 1)],
)
def test_the_cost_model_picks_what_was_fastest_on_an_h200(M, N, K, tokens, splits):
    assert ranked(M, N, K, H100.sm_count)[0] == (tokens, splits)


@interpreted
@pytest.mark.parametrize("name", NAMES)
def test_it_meets_its_definition_s_cases(hopper, name):
    for case in cases_of(f"gluon_mm_{name}", FORMATS[f"bf16-{name}"], least=5):
        assert_meets(f"gluon_mm_{name}", FORMATS[f"bf16-{name}"], case)


@pytest.mark.parametrize(
    ("tokens", "splits", "format", "options"),
    [
        (256, 1, "bf16-int4", {"has_zeros": True, "bias": "fp32", "alpha": -0.5}),
        (128, 1, "bf16-nvfp4", {"swizzled": "b", "alpha": 2.0}),
        (64, 2, "bf16-mxfp4", {"bias": "bf16"}),
        (32, 1, "fp16-int4", {"block_k": 48, "has_zeros": True, "out_dtype": "fp32"}),
        (16, 16, "bf16-int4-fp16-scales", {"block_k": -1}),
        (8, 1, "fp16-int4", {"block_k": 16, "has_zeros": True}),
    ],
    ids=str,
)
def test_every_tile_with_every_edge_ragged(hopper, tokens, splits, format, options):
    """A program gets several items, and its ring goes round. One has more splits than it can use."""
    sizes = {"M": tokens + 3, "N": 133 if tokens > 32 else 517, "K": 3 * TILES[tokens].step + 32}
    result = check_mm(format, {"tokens": tokens, "splits": splits}, **sizes, **options)
    assert result.status == "passed", result.reason


@pytest.mark.parametrize("M", [8, 32], ids=["by words", "by bytes"])
def test_every_code_under_every_scale(hopper, M):
    """Each token picks one column. The scales run from the subnormal 2^-127 to NaN."""
    x = torch.eye(M, 32, dtype=BF16, device=DEVICE)
    scales = torch.arange(256, device=DEVICE).byte().repeat_interleave(4)[:, None]
    codes = (
        torch.arange(1024 * 16, device=DEVICE).view(1024, 16) // 16 * 68 + 17 * torch.arange(16, device=DEVICE)
    ) % 256
    codes = (codes ^ 0xF0).byte()
    weights = dequantize(codes, scales, torch.float64).to(BF16).float()
    found = mm(x, codes, B_scales=scales, scale_layout="linear", out_dtype=torch.float32, override="gluon_mm_mxfp4")
    finite = weights.isfinite().all(1)
    assert torch.equal(found[:, finite], weights[finite, :M].T) and found[:, -4:].isnan().all()


@pytest.mark.parametrize(("group", "K"), [(8, 64), (32, 96)])
def test_a_prepared_weight_in_groups_that_it_takes_or_passes_on(hopper, group, K):
    torch.manual_seed(0)
    scheme = {"weights": {"num_bits": 4, "type": "int", "group_size": group}}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"group_0": scheme}}
    layer = {
        "weight_packed": torch.randint(-(2**31), 2**31, (40, K // 8), dtype=torch.int32),
        "weight_scale": 2.0 ** torch.randint(-2, 2, (40, K // group)).to(BF16),
        "weight_shape": torch.tensor([40, K]),
    }
    weight, x = prepare_weight(layer, config).to(DEVICE), torch.randint(-3, 4, (3, K), device=DEVICE).to(BF16)
    assert weight.scales.stride() == (1, 40)
    found = mm(x, weight, out_dtype=torch.float32, override="gluon_mm_int4")
    assert torch.equal(found.double(), x.double() @ weight.dequantize(torch.float64).T)


@interpreted
def test_the_stand_in_sees_a_slot_that_is_read_too_early(hopper, monkeypatch):
    config, sizes = {"tokens": 32, "splits": 1}, {"M": 17, "N": 64, "K": 128}
    assert check_mm("bf16-int4", config, **sizes).status == "passed"
    monkeypatch.setattr(mixed_mainloop, "consumer_wait", lambda pipeline, step: step % pipeline.full.shape[0])
    monkeypatch.setattr(mixed_mainloop, "hold", ignore)
    assert "Hazard" in check_mm("bf16-int4", config, **sizes).reason


GPT_OSS = {"interleaved": True, "bias": "bf16", "activation": "swiglu", "alpha": 1.702, "limit": 7, "beta": 1}


@pytest.mark.parametrize(
    ("name", "rows", "tokens", "options"),
    [
        ("mxfp4", 8, 9, GPT_OSS),
        ("nvfp4", 16, 20, {"activation": "gelu_tanh"}),
        ("int4", 32, 40, {"group_size": 32, "zero_points": True, "act_order": True}),
        ("int4", 64, 110, {"group_size": -1, "activation": "relu2"}),
        ("mxfp4", 128, 210, {"bias": "fp32"}),
    ],
    ids=str,
)
def test_experts_in_every_tile(hopper, monkeypatch, name, rows, tokens, options):
    """Experts have more than one tile, of which the last is narrow, and neither K is a whole number of steps."""
    tiles, project = [], mixed_gemm.project
    monkeypatch.setattr(mixed_gemm, "project", lambda *call: tiles.append(call[4].tokens) or project(*call))
    sizes = {"tokens": tokens, "num_experts": 3, "top_k": 2, "hidden_size": 288, "intermediate_size": 96}
    kernel, config = f"gluon_sm90_{name}_moe_apply", {"token_rows": rows}
    result = check(kernel, formats.BF16, config, **sizes, weight_dtype=name, **options)
    assert result.status == "passed", result.reason
    assert set(tiles) == {rows}


@pytest.mark.parametrize("tiling", [configs.LARGEST, configs.Tiling(2, 1, 64), configs.Tiling(1, 1, 32), None], ids=str)
def test_int8(hopper, tiling):
    name, M = ("gluon_mm_int8", 131) if tiling else ("gluon_mm_int8_stream", 5)
    result = check(name, FORMATS["int8"], tiling and tiling._asdict(), M=M, N=272, K=656, bias="bf16")
    assert result.status == "passed", result.reason
