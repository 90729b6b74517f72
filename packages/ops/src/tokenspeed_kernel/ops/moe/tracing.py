"""Under `torch.compile`, `moe_apply` is one opaque call. The plan and `w` go in as plain values and are rebuilt."""

from __future__ import annotations

from typing import Any

import torch

from tokenspeed_kernel.ops import packing
from tokenspeed_kernel.ops.core.mutation import refuse
from tokenspeed_kernel.ops.internals import process_group_named
from tokenspeed_kernel.ops.moe.attributes import (
    PLAIN_SETTINGS,
    PREPARATION_ATTRIBUTE,
    SETTINGS,
    TENSORS,
    correction_bias_in,
    holder,
    settings_of,
)
from tokenspeed_kernel.ops.moe.binding import OP, Call
from tokenspeed_kernel.ops.moe.eager import Result, empty_result, run
from tokenspeed_kernel.ops.moe.plan import REQUEST_KEYS, choice, registered
from tokenspeed_kernel.ops.moe.preparation import by_token
from tokenspeed_kernel.ops.moe.unread import unread
from tokenspeed_kernel.ops.moe.watch import IN_TRACE, are_counted

_BLOCK = "fp8_scale_block_shape"
_PLAN_KEYS = (*REQUEST_KEYS, "apply_kernel_name", "deepep_low_latency_max_num_tokens_per_gpu")
_GROUP_KEYS = ("process_group", "deepep_group")


def trace(call: Call, low_latency: bool | None) -> Result:
    plan, w = call["plan"], call["w"]
    if fault := unread(w, plan["weight_dtype"], routes=call["topk_ids"] is None):
        refuse(f"{OP}: {fault}")
    found = {name: getattr(w, name, None) for name in (*PLAIN_SETTINGS, "swiglu_arg", "routing_config")}
    preparation = getattr(w, PREPARATION_ATTRIBUTE, None)
    tensors = (*TENSORS[plan["weight_dtype"]], *(() if preparation is None else preparation.added_tensors))
    uses = {"process_group": plan["a2a_backend"] == "torch", "deepep_group": plan["a2a_backend"] == "deepep"}
    mode = getattr(plan["deepep_mode"], "value", plan["deepep_mode"])  # engines pass an enum
    parts = {
        "call": {name: value for name, value in call.items() if name not in ("plan", "w")},
        "plan": {key: plan[key] for key in _PLAN_KEYS} | {"input_dtype": str(plan["input_dtype"]), "deepep_mode": mode},
        "groups": {key: plan[key].group_name if uses[key] and plan[key] is not None else None for key in _GROUP_KEYS},
        "settings": dict(zip(SETTINGS, settings_of(found), strict=True)),
        "w": {name: getattr(w, name, None) for name in tensors},
        "other": {
            "correction_bias": correction_bias_in(found),
            "preparation": None if preparation is None else preparation.token,
            "is_counted": preparation is not None
            and are_counted([getattr(w, x, None) for x in TENSORS[plan["weight_dtype"]]]),
            "low_latency": low_latency,
        },
    }
    values = {f"{part}.{name}": value for part, named in parts.items() for name, value in named.items()}
    outputs = _opaque(*packing.pack(OP, values, sequence=f"plan.{_BLOCK}", strings=True))
    result: Result = outputs[0] if call["do_finalize"] else tuple(outputs)
    return result


def _parts(args: tuple[Any, ...]) -> dict[str, dict[str, Any]]:
    parts: dict[str, dict[str, Any]] = {}
    for path, value in packing.unpack(*args).items():
        part, name = path.split(".")
        parts.setdefault(part, {})[name] = value
    return parts


def _run(*args: Any) -> list[torch.Tensor]:
    parts = _parts(args)
    plan, others, other = parts["plan"], parts["w"], parts["other"]
    plan["input_dtype"] = getattr(torch, plan["input_dtype"].removeprefix("torch."))
    plan[_BLOCK] = plan[_BLOCK] and tuple(plan[_BLOCK])
    plan |= {key: name and process_group_named(name) for key, name in parts["groups"].items()}
    plan |= choice(plan, registered(OP, plan["apply_kernel_name"]).spec)
    if other["preparation"] is not None:
        preparation = by_token[other["preparation"]]
        others |= {**preparation.added_objects, PREPARATION_ATTRIBUTE: preparation, IN_TRACE: other["is_counted"]}
    w = holder(parts["settings"], other["correction_bias"], others)
    result = run({"plan": plan, "w": w, **parts["call"]}, other["low_latency"], None)
    if isinstance(result, torch.Tensor):
        return [result.contiguous()]

    # The trace has promised one row for each choice, whatever the kernel pads to, and no alias of an input.
    rows, weights, index = result
    if len(rows) != len(index):
        rows = rows[index.clamp(min=0)] if len(rows) else rows.new_empty(len(index), rows.shape[1])
        index = torch.arange(len(index), dtype=torch.int32, device=index.device).where(index >= 0, -1)
    return [rows.contiguous(), *(x.clone(memory_format=torch.contiguous_format) for x in (weights, index))]


def _describe(*args: Any) -> list[torch.Tensor]:
    parts = _parts(args)
    result = empty_result(parts["call"]["x"], parts["settings"]["top_k"], parts["call"]["do_finalize"])
    return [result] if isinstance(result, torch.Tensor) else list(result)


_opaque = torch.library.custom_op(
    "tskernel::moe_apply", _run, mutates_args=(), schema=f"({packing.SCHEMA}) -> Tensor[]"
)
_opaque.register_fake(_describe)
