"""`hadamard_transform`."""

from __future__ import annotations

import torch
from torch.compiler import is_compiling

from tokenspeed_kernel.ops.core.dispatch import Dispatcher, PlanCache
from tokenspeed_kernel.ops.core.plain import are_plain, call_plain
from tokenspeed_kernel.ops.core.scalars import float32
from tokenspeed_kernel.ops.quantization.calling import as_rows, check_input, invoke
from tokenspeed_kernel.ops.rows import new_like, row_dispatcher
from tokenspeed_kernel.ops.transform import formats

_OP = "hadamard_transform"

_dispatchers: PlanCache[Dispatcher] = PlanCache()


def hadamard_transform(
    x: torch.Tensor,
    *,
    scale: float = 1.0,
    enable_pdl: bool = False,
    override: str | None = None,
    solution: str | None = None,
) -> torch.Tensor:
    """Return `x @ H * scale` as a new tensor, where H[i, j] is -1 if `i & j` has an odd number of bits, and else 1.

    The length K of x's last axis must be a power of two. `scale=K ** -0.5` makes the transform its own inverse.
    """
    if not are_plain(x):
        return call_plain(hadamard_transform, locals())
    check_input(_OP, x)
    if is_compiling():
        result: torch.Tensor = _traced(x.detach(), scale, enable_pdl, override, solution)
        return result
    return _run(x, scale, enable_pdl, override, solution)


def _run(x: torch.Tensor, scale: float, enable_pdl: bool, override: str | None, solution: str | None) -> torch.Tensor:
    K, scale = x.shape[-1], float32(_OP, "scale", scale)
    key = (K, x.dtype, x.device, override, solution)
    dispatcher = _dispatchers.get(key)
    if dispatcher is None:
        if K.bit_count() != 1:
            raise ValueError(f"{_OP}: the length of x's last axis must be a power of two, got {K}; pad it with zeros")
        dispatcher = _dispatchers.keep(key, row_dispatcher("transform", _OP, x, formats.traits(K), override, solution))
    out = new_like(x)
    if x.numel():
        dispatcher.run(invoke, ((as_rows(x),), {"scale": scale, "out": as_rows(out)}, enable_pdl, False))
    return out


_traced = torch.library.custom_op("tskernel::hadamard_transform", _run, mutates_args=())


@_traced.register_fake
def _(x: torch.Tensor, *_: object) -> torch.Tensor:
    return new_like(x)
