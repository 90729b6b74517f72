"""The `return_lse` of a softmax attention op, and the float32 range of its numbers."""

from __future__ import annotations

from torch import Tensor

from tokenspeed_kernel.ops.attention.options import Scale
from tokenspeed_kernel.ops.core.scalars import LARGEST, check_range, flag

_LEAST = -LARGEST


def check_scalars(
    op: str, return_lse: bool, cap: float, softmax: float | None, q: Scale, k: Scale, v: Scale = None
) -> None:
    """The last four are the scales. It is spelt out because it runs on every call."""
    if type(return_lse) is not bool:
        flag(op, "return_lse", return_lse)
    if type(cap) is not float or cap:
        check_range(op, "logit_cap", cap, divides=True)
    if softmax is not None and not (type(softmax) is float and _LEAST <= softmax <= LARGEST):
        check_range(op, "softmax_scale", softmax)
    if q is not None and not (_LEAST <= q <= LARGEST if type(q) is float else type(q) is Tensor):
        check_range(op, "q_scale", q)
    if k is not None and not (_LEAST <= k <= LARGEST if type(k) is float else type(k) is Tensor):
        check_range(op, "k_scale", k)
    if v is not None and not (_LEAST <= v <= LARGEST if type(v) is float else type(v) is Tensor):
        check_range(op, "v_scale", v)
