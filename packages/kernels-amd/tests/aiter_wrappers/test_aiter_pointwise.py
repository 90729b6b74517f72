"""aiter's norm and activation, on the stand-in."""

import attrs
import pytest
import torch

import tokenspeed_kernel as tk
from tokenspeed_kernel.numerics.check import Status, check_kernel
from tokenspeed_kernel.numerics.definition import Case
from tokenspeed_kernel.platform import CapabilityRequirement

from .checks import assert_meets_definition, spec_of


@pytest.mark.parametrize("op", ["rmsnorm", "silu_and_mul"])
@pytest.mark.parametrize(("chip", "dtype"), [("mi300x", "fp16"), ("mi355x", "bf16")])
def test_a_wrapper_meets_its_definition(simulate, chip, dtype, op):
    simulate(chip)
    assert_meets_definition(f"{op}_{dtype}", least=10)


def test_truncating_to_bf16_on_gfx942_would_break_the_bound(simulate):
    simulate("mi300x")
    spec = attrs.evolve(spec_of("rmsnorm_bf16"), capability=CapabilityRequirement())
    result = check_kernel(spec, *spec.format_signatures, Case({"M": 3, "K": 64}), device="cpu")
    assert result.status is Status.FAILED and "outside their bound" in result.reason


def test_a_residual_is_added_in_place_without_a_copy(simulate):
    aiter = simulate("mi355x")
    x, residual, weight = (torch.full(shape, 2.0).bfloat16() for shape in ((3, 64), (3, 64), (64,)))
    tk.rmsnorm(x, weight, 0.0, residual, x, residual_out=residual)
    keywords = aiter.calls_of("add_rmsnorm")[-1]
    assert (keywords["out"].data_ptr(), keywords["residual_out"].data_ptr()) == (x.data_ptr(), residual.data_ptr())
    assert (x == 2).all() and (residual == 4).all()
