"""`moe_process_weights`."""

from __future__ import annotations

from typing import Any

import torch

from tokenspeed_kernel.ops.moe.attributes import (
    PREPARATION_ATTRIBUTE,
    TENSORS,
    attributes_of,
    check_holder,
    settings_of,
)
from tokenspeed_kernel.ops.moe.layer import LAYER_ATTRIBUTE, layer_of
from tokenspeed_kernel.ops.moe.marks import changes, marks_of, not_covered
from tokenspeed_kernel.ops.moe.plan import Plan, check_plan, kernel_on
from tokenspeed_kernel.ops.moe.preparation import RELOAD, Preparation, target_of
from tokenspeed_kernel.ops.moe.settings import read_layer
from tokenspeed_kernel.ops.moe.weights import for_kernels, tensors_in
from tokenspeed_kernel.ops.tensors import check_tensors
from tokenspeed_kernel.platform import LibraryUnavailableError

_OP = "moe_process_weights"


def moe_process_weights(plan: Plan, w: Any) -> None:
    """Check a loaded layer against the plan, and put its weights into the layout that the plan's kernel reads.

    That may reorder, replace or free attributes of `w`. A second call changes nothing, unless the weights have been
    loaded again since, in which case it prepares the new ones.
    """
    check_plan(_OP, plan)
    check_holder(_OP, w)
    found = dict(attributes_of(w))
    earlier: Preparation | None = found.get(PREPARATION_ATTRIBUTE)
    names = TENSORS[plan["weight_dtype"]]
    tensors = tensors_in(found, (*names, *(earlier.added_tensors if earlier else ())))
    device = next((tensor.device for tensor in tensors.values()), torch.device("cpu"))
    kernel, changed = kernel_on(_OP, plan, device)
    actual = {**plan, **changed} if changed else plan
    if earlier is not None and not _is_reloaded(earlier, found):
        earlier.check(_OP, actual, found)
        return

    layer = read_layer(_OP, actual, kernel.spec, found)
    check_tensors(_OP, {f"w.{name}": tensor for name, tensor in tensors_in(found, names).items()}, {})
    has_preprocessor = actual["weight_preprocessor"] is not None
    # Codes keep their dtype where they can, since a loader's copy_ into uint8 would convert their values.
    for name, tensor in for_kernels(actual, found, as_bytes=has_preprocessor).items():
        _replace(w, name, tensor)
    del found, tensors  # so that a preprocessor can free the old tensors as it goes
    setattr(w, LAYER_ATTRIBUTE, layer)
    vars(w).pop(PREPARATION_ATTRIBUTE, None)
    if has_preprocessor:
        try:
            _preprocess(actual, w, earlier)
        except LibraryUnavailableError:
            # The failure has taken that library's kernels out of the running.
            if PREPARATION_ATTRIBUTE in vars(w) or kernel_on(_OP, plan, device)[0].name == kernel.name:
                raise
            moe_process_weights(plan, w)


def _is_reloaded(earlier: Preparation, found: dict[str, Any]) -> bool:
    """Whether all that the preprocessor converted has been overwritten. A mixture of layouts is refused."""
    marks = marks_of(tensors_in(found, earlier.tensor_names))
    since = changes(earlier.marks, marks)
    if not since:
        return not earlier.converted and earlier.settings != settings_of(found)
    stale = not_covered(earlier.converted, since)
    # A cast changes every byte but not their order.
    stale += [
        name
        for name, experts in earlier.converted.items()
        if experts is not None and name in marks and marks[name].dtype != earlier.marks[name].dtype
    ]
    if stale and earlier.failure is None:
        raise ValueError(
            f"{_OP}: w.{next(iter(since))} has changed since w was prepared for {earlier.target[0]}, but some or all "
            f"of w.{stale[0]} is still in that kernel's layout; {RELOAD}"
        )
    return not stale


def _replace(w: Any, name: str, tensor: torch.Tensor) -> None:
    """A parameter stays the same object, with whatever a loader has attached to it."""
    old = getattr(w, name)
    if isinstance(old, torch.nn.Parameter):
        old.requires_grad_(old.requires_grad and tensor.is_floating_point()).data = tensor
    else:
        setattr(w, name, tensor)


def _preprocess(plan: Plan, w: Any, earlier: Preparation | None) -> None:
    names = TENSORS[plan["weight_dtype"]]
    known = {*attributes_of(w), *names} - ({*earlier.added_tensors, *earlier.added_objects} if earlier else set())
    before, failure = marks_of(tensors_in(attributes_of(w), names)), None
    try:
        with torch.no_grad():
            plan["weight_preprocessor"](plan=plan, w=w)
    except BaseException as error:
        failure = f"{type(error).__name__}: {error}"
        raise
    finally:
        found = attributes_of(w)
        after = marks_of(tensors_in(found, names))
        converted = changes(before, after)
        if converted or failure is None:
            added = {name: value for name, value in found.items() if name not in known}
            tensors = tuple(tensors_in(added, added))
            objects = {name: value for name, value in added.items() if name not in tensors}
            record = Preparation(
                target_of(plan), layer_of(w), settings_of(found), after, converted, tensors, objects, failure
            )
            setattr(w, PREPARATION_ATTRIBUTE, record)
