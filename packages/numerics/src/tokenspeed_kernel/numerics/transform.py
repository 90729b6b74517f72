"""The inputs, reference, truth, bound and cases of `transform.hadamard_transform`."""

import math
from collections.abc import Iterator
from typing import Any

import attrs
import torch

from tokenspeed_kernel.numerics.definition import Case, Cost, Inputs, Params, meta, sized, sizes
from tokenspeed_kernel.numerics.harness.options import choice, number_option
from tokenspeed_kernel.numerics.quantization.fp8 import stored_dtype
from tokenspeed_kernel.numerics.rowwise import (
    ROUNDING,
    Exact,
    Operands,
    Plan,
    Results,
    RowInputGenerator,
    copied,
    define_rowwise,
    in_a_projection,
    memory_cases,
    row_reference,
    upcast,
)
from tokenspeed_kernel.ops.transform.hadamard import HADAMARD
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import KernelSpec
from tokenspeed_kernel.signature import FormatSignature

_VALUES = ("normal", "zeros", "offset", "huge", "nonfinite")
_OPERANDS = Operands(("x",), ("out",))


def _dimensions(params: Params) -> tuple[int, int]:
    choice("values", params.get("values", "normal"), _VALUES)
    number_option(params, "scale")
    M, K = sizes(params, "M", "K", options=("values", "scale", "enable_pdl"))
    if K.bit_count() != 1:
        raise ValueError(f"shape entry 'K' must be a power of two, got {K}")
    return M, K


class HadamardInputGenerator(RowInputGenerator):
    """Shape keys M and K. Options: `scale` and `values`."""

    def generate(self, **shape: Any) -> Inputs:
        M, K = _dimensions(shape)
        x, values = self.unlike_rows(M, K), shape.get("values", "normal")
        if values == "zeros":
            x[::2] = 0.0
        elif values == "offset":  # Every sum but the first cancels.
            x += 4.0
        elif values == "huge":  # With a scale of 1 / K the results fit, though in float16 the sums do not.
            x = self.within(min(torch.finfo(self.dtype).max, 1e30), M, K)
        elif values == "nonfinite":
            x[1::3, K // 2] = math.nan
        scale = float(shape.get("scale", 1.0))
        return {"x": x.to(self.dtype), "scale": scale, "out": self.unwritten(M, K)} | self.hints(shape)


@row_reference(HADAMARD.id, name="torch_hadamard_transform")
def torch_hadamard_transform(x: torch.Tensor, *, scale: float, out: torch.Tensor) -> torch.Tensor:
    """One level of butterflies for each bit of the column's index."""
    values = upcast(x, out)
    for bit in range(x.shape[1].bit_length() - 1):
        low, high = values.unflatten(1, (-1, 2, 1 << bit)).unbind(2)
        values = torch.stack((low + high, low - high), dim=2).flatten(1)
    return copied(values * scale, out)


def _matrix(bits: int, device: torch.device) -> torch.Tensor:
    """Entry (i, j) is -1 to the number of bits that i and j share."""
    digits = (torch.arange(1 << bits, device=device)[:, None] >> torch.arange(bits, device=device) & 1).double()
    return 1 - 2 * (digits @ digits.T % 2)


def _exact(inputs: Inputs) -> Results:
    """The matrix is the Kronecker product of two smaller ones.

    A partial sum is a signed mean of some of its row's results, and the squares of those that feed one result add up to
    no more than the largest result's square. Their rounding errors are independent, so they add up as squares too. Each
    level is allowed twice that, which also covers tensor cores, which truncate.
    """
    x = inputs["x"].double()
    bits = x.shape[1].bit_length() - 1
    outer, inner = _matrix(bits // 2, x.device), _matrix(bits - bits // 2, x.device)
    value = (outer @ x.reshape(-1, len(outer), len(inner)) @ inner).flatten(1) * inputs["scale"]
    return {"out": Exact(value, 2 * ROUNDING * (bits + 1) * value.abs().amax(1, keepdim=True))}


def _cases(plan: Plan) -> Iterator[Case]:
    on_cpu = plan.platform.is_cpu
    yield plan.case("huge values", {"values": "huge", "scale": 1 / plan.shape["K"]})
    yield from plan.values("offset", "nonfinite")
    yield plan.case("scaled", {"scale": -0.3})
    if plan.is_main:
        yield from plan.values("zeros")
        yield from memory_cases(plan, _OPERANDS)
        lengths = [1, 13] if on_cpu else list(range(1, 18))
    else:
        yield in_a_projection(plan, _OPERANDS)
        lengths = [] if on_cpu else [5, 15]
    for bits in lengths:
        yield plan.case("normalised", {"scale": 2 ** (-bits / 2)}, {"M": 2 if on_cpu else 19, "K": 1 << bits})
    if plan.is_main and not on_cpu:
        # A long row may take a kernel more than one pass, with scratch in between.
        yield from memory_cases(attrs.evolve(plan, shape={"M": 3, "K": 8192}), _OPERANDS)
        yield plan.case("", shape={"M": 2, "K": 2**22})
        yield plan.case("more rows than a grid axis", shape={"M": 70001})


def _edge_cases(spec: KernelSpec, signature: FormatSignature, platform: PlatformInfo) -> list[Case]:
    K = min(spec.traits.get("last_dim", [128]), key=lambda size: abs(math.log2(size / 128)))
    plan = Plan(spec, signature, platform, {"M": 5 if platform.is_cpu else 67, "K": K})
    return list(filter(plan.takes, _cases(plan)))


def _cost(signature: FormatSignature, params: Params) -> Cost:
    """A sum for each element and level, and the scale."""
    M, K = _dimensions(params)
    return Cost(M * K * K.bit_length(), dict.fromkeys(("x", "out"), M * K * stored_dtype(signature).itemsize))


define_rowwise(
    HADAMARD.id,
    _exact,
    generator=HadamardInputGenerator,
    standard_shapes=sized([(1, 1), (1, 128), (515, 128), (67, 4096)], cpu=[(1, 1), (9, 128)], keys=("M", "K")),
    timing_shapes=sized(
        [(64, 128), (262144, 128), (8192, 4096)], [(1, 128), (1024, 128)], [(1, 128), (16, 128)], keys=("M", "K")
    ),
    hazards=_edge_cases,
    problem=lambda signature, params: HADAMARD.problem(x=meta(_dimensions(params), stored_dtype(signature))),
    cost=_cost,
)
