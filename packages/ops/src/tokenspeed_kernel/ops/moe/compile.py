"""Under `torch.compile`, `moe_apply` is one opaque call. The plan and `w` go in as plain values and are rebuilt."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from tokenspeed_kernel.ops.core.compile import check_in_trace
from tokenspeed_kernel.ops.core.declaration import Values
from tokenspeed_kernel.ops.core.mutation import refuse
from tokenspeed_kernel.ops.core.op import Op
from tokenspeed_kernel.ops.core.plain import check_traced
from tokenspeed_kernel.ops.internals import process_group_named
from tokenspeed_kernel.ops.moe.attributes import (
    PLAIN_SETTINGS,
    PREPARATION_ATTRIBUTE,
    SETTINGS,
    TENSORS,
    correction_bias_in,
    holder,
    settings_of,
    unread,
)
from tokenspeed_kernel.ops.moe.binding import OP
from tokenspeed_kernel.ops.moe.fingerprint import IN_TRACE, are_counted
from tokenspeed_kernel.ops.moe.formats import Result
from tokenspeed_kernel.ops.moe.plan import REQUEST_KEYS, choice, registered
from tokenspeed_kernel.ops.moe.preparation import by_token

_PLAN_KEYS = (*REQUEST_KEYS, "apply_kernel_name", "deepep_low_latency_max_num_tokens_per_gpu")
_GROUP_KEYS = ("process_group", "deepep_group")
# Which tensors a layer has is up to its preprocessor, and its settings may be of any type. So the operator takes values
# sorted by type, and one string that names them and holds those that are strings.
_SCHEMA = "(str names, Tensor[] tensors, bool[] bools, SymInt[] ints, float[] floats) -> Tensor[]"
_KINDS: dict[str, Any] = {"tensor": torch.Tensor, "bool": bool, "int": (int, torch.SymInt), "float": float}

Parts = dict[str, dict[str, Any]]


def flattened(op: Op[Result]) -> Callable[[Values], Result]:
    """The op's `trace`."""
    opaque = torch.library.custom_op(f"tskernel::{op.name}", partial(_run, op), mutates_args=(), schema=_SCHEMA)
    opaque.register_fake(_fake)

    def trace(given: Values) -> Result:
        call, _ = check_in_trace(op, given)
        if call["overlap_fn"] is not None:
            call["overlap_fn"]()  # a function cannot enter the opaque call
        outputs = opaque(*_pack(_taken_apart(call)))
        result: Result = outputs[0] if call["do_finalize"] else tuple(outputs)
        return result

    return trace


def empty_result(x: torch.Tensor, top_k: int, do_finalize: bool) -> Result:
    """Unwritten tensors of the result's shapes, with one expert row for each choice."""
    if do_finalize:
        return x.new_empty(x.shape)
    tokens, hidden = x.shape
    weights, index = x.new_empty((tokens, top_k), dtype=torch.float32), x.new_empty(tokens * top_k, dtype=torch.int32)
    return x.new_empty((tokens * top_k, hidden)), weights, index


def _taken_apart(call: Values) -> Parts:
    plan, w = call["plan"], call["w"]
    if fault := unread(w, plan["weight_dtype"], routes=call["topk_ids"] is None):
        refuse(f"{OP}: {fault}")
    found = {name: getattr(w, name, None) for name in (*PLAIN_SETTINGS, "swiglu_arg", "routing_config")}
    preparation = getattr(w, PREPARATION_ATTRIBUTE, None)
    tensors = (*TENSORS[plan["weight_dtype"]], *(() if preparation is None else preparation.added_tensors))
    uses = {"process_group": plan["a2a_backend"] == "torch", "deepep_group": plan["a2a_backend"] == "deepep"}
    mode = getattr(plan["deepep_mode"], "value", plan["deepep_mode"])  # engines pass an enum
    plain = {"input_dtype": str(plan["input_dtype"]), "deepep_mode": mode, "fp8_scale_block_shape": None}
    return {
        "call": call | {"plan": None, "w": None, "overlap_fn": None},
        "plan": {key: plan[key] for key in _PLAN_KEYS} | plain,
        "block": dict(zip(("rows", "columns"), plan["fp8_scale_block_shape"] or (None, None), strict=True)),
        "groups": {key: plan[key].group_name if uses[key] and plan[key] is not None else None for key in _GROUP_KEYS},
        "settings": dict(zip(SETTINGS, settings_of(found), strict=True)),
        "w": {name: getattr(w, name, None) for name in tensors},
        "other": {
            "correction_bias": correction_bias_in(found),
            "preparation": None if preparation is None else preparation.token,
            "is_counted": preparation is not None
            and are_counted([getattr(w, x, None) for x in TENSORS[plan["weight_dtype"]]]),
        },
    }


def _put_together(parts: Parts) -> Values:
    plan, block, others, other = parts["plan"], parts["block"], parts["w"], parts["other"]
    plan["input_dtype"] = getattr(torch, plan["input_dtype"].removeprefix("torch."))
    plan["fp8_scale_block_shape"] = block["rows"] and (block["rows"], block["columns"])
    plan |= {key: name and process_group_named(name) for key, name in parts["groups"].items()}
    plan |= choice(plan, registered(OP, plan["apply_kernel_name"]).spec)
    if other["preparation"] is not None:
        preparation = by_token[other["preparation"]]
        others |= {**preparation.added_objects, PREPARATION_ATTRIBUTE: preparation, IN_TRACE: other["is_counted"]}
    return parts["call"] | {"plan": plan, "w": holder(parts["settings"], other["correction_bias"], others)}


def _pack(parts: Parts) -> tuple[Any, ...]:
    values = {f"{part}.{name}": value for part, named in parts.items() for name, value in named.items()}
    check_traced(*values.values())
    names = []
    groups: dict[str, list[Any]] = {kind: [] for kind in _KINDS}
    for name, value in values.items():
        if value is None or isinstance(value, str):
            names.append(f"{name}:" + ("none" if value is None else "=" + value))
            continue
        kinds = [kind for kind, types in _KINDS.items() if isinstance(value, types)]
        if not kinds:
            raise ValueError(f"{OP}: {name} must be a tensor or a Python number, not {type(value).__name__}")
        names.append(f"{name}:{kinds[0]}")
        groups[kinds[0]].append(value.detach() if kinds[0] == "tensor" else value)
    return ";".join(names), *groups.values()


def _unpack(names: str, *groups: Sequence[Any]) -> Parts:
    sources, parts = dict(zip(_KINDS, map(iter, groups), strict=True)), Parts()
    for field in names.split(";"):
        path, kind = field.split(":", 1)
        part, name = path.split(".")
        value = None if kind == "none" else kind[1:] if kind[0] == "=" else next(sources[kind])
        parts.setdefault(part, {})[name] = value
    return parts


def _run(op: Op[Result], *args: Any) -> list[torch.Tensor]:
    result = op.run(**_put_together(_unpack(*args)))
    if isinstance(result, torch.Tensor):
        return [result.contiguous()]

    # The trace has promised one row for each choice, whatever the kernel pads to, and no alias of an input.
    rows, weights, index = result
    if len(rows) != len(index):
        rows = rows[index.clamp(min=0)] if len(rows) else rows.new_empty(len(index), rows.shape[1])
        index = torch.arange(len(index), dtype=torch.int32, device=index.device).where(index >= 0, -1)
    return [rows.contiguous(), *(x.clone(memory_format=torch.contiguous_format) for x in (weights, index))]


def _fake(*args: Any) -> list[torch.Tensor]:
    parts = _unpack(*args)
    result = empty_result(parts["call"]["x"], parts["settings"]["top_k"], parts["call"]["do_finalize"])
    return [result] if isinstance(result, torch.Tensor) else list(result)
