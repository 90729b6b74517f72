"""The Gluon GEMM for 4-bit weights, on Hopper or under the stand-in for Gluon."""

import pytest

from tokenspeed_kernel.numerics.check import check_launches
from tokenspeed_kernel.numerics.definition import Case, get_definition
from tokenspeed_kernel.ops.gemm.formats import mm_traits
from tokenspeed_kernel.ops.gemm.gluon_sm90 import mixed, mixed_mainloop
from tokenspeed_kernel.platform import builtin_platform
from tokenspeed_kernel.selection import SelectionObjective, explain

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


def check(format, config, **params):
    spec = spec_of(f"gluon_mm_{format.split('-')[1]}")
    (result,) = check_launches(spec, FORMATS[format], Case(params), [config], device=DEVICE)
    return result


@pytest.mark.parametrize("name", NAMES)
def test_no_objective_prefers_it_to_a_portable_kernel(name):
    spec = spec_of(f"gluon_mm_{name}")
    for M in 17, 256, 4096:
        request = {"platform": builtin_platform("h100"), "traits": mm_traits(M, 4096, 4096, BF16)}
        for objective in SelectionObjective:
            decision = explain("gemm", "mm", FORMATS[f"bf16-{name}"], objective=objective, **request)
            assert spec.name in [candidate.name for candidate in decision.candidates[1:]]


@interpreted
@pytest.mark.parametrize("name", NAMES)
def test_it_meets_its_definition_s_cases(hopper, name):
    for case in cases_of(f"gluon_mm_{name}", FORMATS[f"bf16-{name}"], least=5):
        assert_meets(f"gluon_mm_{name}", FORMATS[f"bf16-{name}"], case)


@pytest.mark.parametrize(
    ("tile", "splits", "format", "options"),
    [
        (mixed.TILES[0], 1, "bf16-int4", {"has_zeros": True, "bias": "fp32", "alpha": -0.5}),
        (mixed.TILES[1], 1, "bf16-nvfp4", {"swizzled": "b", "alpha": 2.0}),
        (mixed.TILES[2], 2, "bf16-mxfp4", {"bias": "bf16"}),
        (mixed.TILES[3], 1, "fp16-int4", {"block_k": 48, "has_zeros": True, "out_dtype": "fp32"}),
        (mixed.TILES[4], 8, "bf16-int4-fp16-scales", {"block_k": -1}),
    ],
    ids=str,
)
def test_every_tile_with_every_edge_ragged(hopper, tile, splits, format, options):
    """One program gets two items or more, and its ring goes round. The last has more splits than it can use."""
    t = mixed.Tiling(*tile, splits)
    K = 64 * (t.stages(SMALL_HOPPER) // 2) + 32
    result = check(format, t._asdict(), M=t.tokens + 3, N=2 * t.rows + 5, K=K, **options)
    assert result.status == "passed", result.reason


@interpreted
def test_the_stand_in_sees_a_slot_that_is_read_too_early(hopper, monkeypatch):
    config, sizes = mixed.Tiling(32, 64, 1)._asdict(), {"M": 17, "N": 64, "K": 128}
    assert check("bf16-int4", config, **sizes).status == "passed"
    monkeypatch.setattr(mixed_mainloop, "consumer_wait", lambda pipeline, step: step % pipeline.full.shape[0])
    monkeypatch.setattr(mixed_mainloop, "hold", ignore)
    assert "Hazard" in check("bf16-int4", config, **sizes).reason
