"""`attn_merge_state`."""

from __future__ import annotations

import math

import torch
from torch.compiler import is_compiling

from tokenspeed_kernel.ops.attention import checks, formats, options, traits
from tokenspeed_kernel.ops.attention.checks import Call, Layouts, Sizes
from tokenspeed_kernel.ops.core.aliasing import check_apart, collide
from tokenspeed_kernel.ops.core.dispatch import Dispatcher, PlanCache
from tokenspeed_kernel.ops.core.mutation import copy_each, mark_written
from tokenspeed_kernel.ops.core.plain import are_plain, call_plain
from tokenspeed_kernel.ops.core.scalars import check_range, flag
from tokenspeed_kernel.ops.recent import RecentPlans
from tokenspeed_kernel.ops.tensors import check_tensors
from tokenspeed_kernel.selection import SelectedKernel

State = tuple[torch.Tensor, torch.Tensor]

_OP = "attn_merge_state"
_LOG2_E = math.log2(math.e)
_OUT, _LSE = ("tokens", "num_heads", "head_dim"), ("tokens", "num_heads")
_LAYOUTS: Layouts = {"out_a": _OUT, "lse_a": _LSE, "out_b": _OUT, "lse_b": _LSE}
_IN_PLACE, _A_WITH_B = {"out_a": 0, "lse_a": 1}, ((0, 2), (0, 3), (1, 2), (1, 3))

_dispatchers: PlanCache[Dispatcher] = PlanCache()
_recent: RecentPlans[Dispatcher] = RecentPlans()


def attn_merge_state(
    out_a: torch.Tensor,
    lse_a: torch.Tensor,
    out_b: torch.Tensor,
    lse_b: torch.Tensor,
    *,
    lse_scale_log2: float = _LOG2_E,
    inplace: bool = False,
    enable_pdl: bool = False,
    override: str | None = None,
    solution: str | None = None,
) -> State:
    """Join the results of attention over two sets of keys into the (out, lse) of their union.

    The outputs are [T, H, D], and the LSEs are float32 [T, H]. A side weighs `2 ** (lse * lse_scale_log2)`, so the
    default suits natural logs and 1.0 suits base 2. `inplace` overwrites and returns `out_a` and `lse_a`.
    """
    if not are_plain(out_a, lse_a, out_b, lse_b):
        return call_plain(attn_merge_state, locals(), _IN_PLACE if inplace else ())
    inplace = inplace is not False and flag(_OP, "inplace", inplace)
    if not is_compiling():
        return _run(out_a, lse_a, out_b, lse_b, lse_scale_log2, inplace, enable_pdl, override, solution)
    if inplace:
        check_apart(_OP, {"out_a": out_a, "lse_a": lse_a})
    tensors = [x.detach() for x in (out_a, lse_a, out_b, lse_b)]
    out, lse = _traced(*tensors, lse_scale_log2, enable_pdl, override, solution)
    if inplace:
        out, lse = copy_each(_OP, {"out_a": out_a, "lse_a": lse_a}, (out, lse))
    return out, lse


def _run(
    out_a: torch.Tensor,
    lse_a: torch.Tensor,
    out_b: torch.Tensor,
    lse_b: torch.Tensor,
    lse_scale_log2: float,
    inplace: bool,
    enable_pdl: bool,
    override: str | None,
    solution: str | None,
) -> State:
    call: Call = {"out_a": out_a, "lse_a": lse_a, "out_b": out_b, "lse_b": lse_b}
    tensors = out_a, lse_a, out_b, lse_b
    try:
        shape = out_a.shape
        dispatcher = _recent.find((shape, override, solution), tensors)
        if is_new := dispatcher is None:
            key = (
                (shape[1:], out_a.dtype, out_a.device, override, solution),
                (lse_a.shape == shape[:2], lse_a.dtype, lse_a.device),
                (out_b.shape == shape, out_b.dtype, out_b.device),
                (lse_b.shape == lse_a.shape, lse_b.dtype, lse_b.device),
            )
            dispatcher = _dispatchers.get(key)
    except (AttributeError, TypeError):
        _check(call)  # names the argument at fault
        raise
    if dispatcher is None:
        dispatcher = _dispatchers.keep(key, _dispatcher(call, override, solution))
    if is_new:
        _recent.remember((shape, override, solution), tensors, dispatcher)
    factor = _LOG2_E if lse_scale_log2 is _LOG2_E else _checked_factor(lse_scale_log2)

    if 0 in shape:
        return (out_a, lse_a) if inplace else (out_a.new_empty(shape), lse_a.new_empty(lse_a.shape))
    direct = False
    if inplace:
        layout = dispatcher, shape[0], out_a.stride(), lse_a.stride(), out_b.stride(), lse_b.stride()
        # A kernel that wrote a while it still read b could overwrite its own input.
        direct = not collide(_OP, tensors, _IN_PLACE, _A_WITH_B, layout)
    call["lse_scale_log2"], call["inplace"] = factor, direct
    call["enable_pdl"] = flag(_OP, "enable_pdl", enable_pdl) if enable_pdl else False
    result = dispatcher.run(_invoke, call)
    if direct:
        mark_written((out_a, lse_a))
    elif inplace:
        out_a.detach().copy_(result[0])
        lse_a.detach().copy_(result[1])
    return (out_a, lse_a) if inplace else result


def _checked_factor(value: float) -> float:
    check_range(_OP, "lse_scale_log2", value, divides=True)
    if (factor := options.finite(_OP, "lse_scale_log2", value)) <= 0:
        raise ValueError(f"{_OP}: lse_scale_log2 must be positive, got {factor}")
    return factor


def _dispatcher(call: Call, override: str | None, solution: str | None) -> Dispatcher:
    sizes, out = _check(call), call["out_a"]
    return Dispatcher(
        "attention",
        _OP,
        formats.signature(_OP, out.dtype),
        device=out.device,
        dtype=out.dtype,
        shape=_measure,
        size=lambda call: call["out_a"].shape,
        traits=traits.merge(sizes["head_dim"]),
        solution=solution,
        override=override,
    )


def _check(call: Call) -> Sizes:
    check_tensors(_OP, call, {})
    sizes, a, b = _measure(call), call["out_a"].dtype, call["out_b"].dtype
    if a not in formats.PLAIN_DTYPES:
        raise ValueError(f"{_OP}: out_a must be bfloat16, float16 or float32, got {a}")
    if a != b:
        raise ValueError(f"{_OP}: out_a is {a} but out_b is {b}; they must have one dtype")
    for name in ("lse_a", "lse_b"):
        if call[name].dtype != torch.float32:
            raise ValueError(f"{_OP}: {name} must be float32, got {call[name].dtype}")
    return sizes


def _measure(call: Call) -> Sizes:
    return checks.measure(_OP, call, _LAYOUTS)


def _invoke(kernel: SelectedKernel, call: Call) -> State:
    state: State = kernel.impl(**call)
    return state


@torch.library.custom_op("tskernel::attn_merge_state", mutates_args=())
def _traced(
    out_a: torch.Tensor,
    lse_a: torch.Tensor,
    out_b: torch.Tensor,
    lse_b: torch.Tensor,
    lse_scale_log2: float,
    enable_pdl: bool,
    override: str | None,
    solution: str | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    out, lse = _run(out_a, lse_a, out_b, lse_b, lse_scale_log2, False, enable_pdl, override, solution)
    return out.contiguous(), lse.contiguous()


@_traced.register_fake
def _(out_a: torch.Tensor, lse_a: torch.Tensor, out_b: torch.Tensor, lse_b: torch.Tensor, *_: object) -> State:
    _check({"out_a": out_a, "lse_a": lse_a, "out_b": out_b, "lse_b": lse_b})
    return out_a.new_empty(out_a.shape), lse_a.new_empty(lse_a.shape)
