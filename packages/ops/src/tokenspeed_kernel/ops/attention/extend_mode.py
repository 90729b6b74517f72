"""`mha_plan`."""

from __future__ import annotations

import torch

from tokenspeed_kernel.ops.attention import formats, options, traits
from tokenspeed_kernel.ops.core.scalars import check_range, flag
from tokenspeed_kernel.platform import current_platform
from tokenspeed_kernel.registry import KernelRegistry, Priority, load_builtin_kernels, spec_matches_traits


def mha_plan(
    dtype: torch.dtype,
    head_dim: int,
    window_left: int = -1,
    logit_cap: float = 0.0,
    sinks: torch.Tensor | None = None,
    return_lse: bool = False,
    solution: str | None = None,
) -> dict[str, str]:
    """How to run a batch without cached prefixes on the current platform, as `{"extend_mode": ...}`. No kernel runs.

    "postwrite" means `mha_prefill`, then store the keys and values. "prewrite" means store them, then
    `mha_extend_with_kvcache` with `is_causal=True`. The first needs a fast prefill kernel, and no FP8 `dtype`.
    """
    op = "mha_plan"
    if dtype not in (*formats.PLAIN_DTYPES, *formats.FP8_DTYPES):
        raise ValueError(
            f"{op}: dtype must be torch's bfloat16, float16, float32, float8_e4m3fn or float8_e4m3fnuz, got {dtype!r}"
        )
    if options.count(op, "head_dim", head_dim) == 0:
        raise ValueError(f"{op}: head_dim must be at least 1")
    check_range(op, "logit_cap", logit_cap, divides=True)
    wanted = {"head_dim": int(head_dim), "graph_capture": False} | traits.option_traits(
        window_left=options.window(op, window_left),
        logit_cap=options.cap(op, logit_cap),
        has_sinks=sinks is not None,
        return_lse=flag(op, "return_lse", return_lse),
    )
    if dtype in formats.FP8_DTYPES:
        return {"extend_mode": "prewrite"}
    load_builtin_kernels()
    specs = KernelRegistry.get().get_for_operator(
        "attention",
        "mha_prefill",
        platform=current_platform(),
        format_signature=formats.signature("mha_prefill", dtype),
        solution=solution,
    )
    is_fast = any(spec.priority >= Priority.PERFORMANT and spec_matches_traits(spec, wanted) for spec in specs)
    return {"extend_mode": "postwrite" if is_fast else "prewrite"}
