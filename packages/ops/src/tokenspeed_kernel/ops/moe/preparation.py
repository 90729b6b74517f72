"""`moe_process_weights`, and its record of a preprocessor's work, which stays on `w` through copies and moves."""

from __future__ import annotations

import uuid
import weakref
from typing import Any

import attrs
import torch

from tokenspeed_kernel.ops.core.plain import are_plain
from tokenspeed_kernel.ops.core.scalars import describe
from tokenspeed_kernel.ops.moe.attributes import (
    PREPARATION_ATTRIBUTE,
    SETTINGS,
    TENSORS,
    Attributes,
    attributes_of,
    check_all_read,
    check_holder,
    settings_of,
    tensors_in,
)
from tokenspeed_kernel.ops.moe.fingerprint import (
    IN_TRACE,
    Changes,
    Fingerprint,
    Watch,
    changes,
    count_all_writes,
    fingerprints_of,
    not_covered,
)
from tokenspeed_kernel.ops.moe.layer import LAYER_ATTRIBUTE, Layer, layer_of
from tokenspeed_kernel.ops.moe.plan import Plan, check_plan, kernel_on
from tokenspeed_kernel.ops.moe.weights import check_kernel, for_kernels, needs_of, read_layer
from tokenspeed_kernel.ops.tensors import check_tensors, is_capturing
from tokenspeed_kernel.platform import LibraryUnavailableError

_OP = "moe_process_weights"
_RELOAD = "load all of its tensors again in the checkpoint's layout, and call moe_process_weights"

_TARGET_KEYS = ("apply_kernel_name", "weight_dtype", "input_dtype", "internal_activation_dtype", "a2a_backend")

# A compiled graph can hold a string but not an object.
by_token: weakref.WeakValueDictionary[str, Preparation] = weakref.WeakValueDictionary()


@attrs.define(eq=False, slots=False, kw_only=True)
class Preparation:
    target: tuple[Any, ...]  # see `_target_of`
    layer: Layer
    settings: tuple[Any, ...]
    fingerprints: dict[str, Fingerprint]  # of the checkpoint's attributes, as the preprocessor left them
    converted: Changes  # what it did to them
    supplied: tuple[str, ...]  # the optional ones that it filled in
    allocated: tuple[str, ...]  # the tensors that it put into new memory
    outlines: dict[str, str]  # the dtype and shape of every tensor
    added_tensors: tuple[str, ...]
    added_objects: dict[str, Any]
    failure: str | None  # the error that stopped it half way
    token: str = attrs.field(init=False)
    watch: Watch | None = attrs.field(init=False)  # of the tensors that last matched `fingerprints`

    def __attrs_post_init__(self) -> None:
        self.token, self.watch = uuid.uuid4().hex, None
        by_token[self.token] = self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"watch": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"allocated": (), "fingerprints": state.pop("marks", None)} | state)  # for older pickles
        self.settings = (None,) * (len(SETTINGS) - len(self.settings)) + self.settings
        self.__attrs_post_init__()  # a copy has its own `added_objects`

    @property
    def tensor_names(self) -> tuple[str, ...]:
        return TENSORS[self.layer.weight_dtype]

    def check(self, op: str, plan: Plan, found: Attributes) -> None:
        """Raise unless the plan's kernel can use these weights. No tensor's values are read."""
        kernel = self.target[0]
        if self.failure is not None:
            raise ValueError(f"{op}: preparing w for {kernel} failed half way ({self.failure}); {_RELOAD}")
        for key, was, wanted in zip(_TARGET_KEYS, self.target, _target_of(plan), strict=True):
            if was != wanted:
                raise ValueError(
                    f"{op}: w was prepared for a plan whose {key} is {was!r}, but this call needs {wanted!r}. "
                    f"Use that plan, on a device that runs it, or {_RELOAD}"
                )
        for name, was, now in zip(SETTINGS, self.settings, settings_of(found), strict=True):
            if was != now:
                raise ValueError(
                    f"{op}: w was prepared for {kernel} with {name}={was!r}, which is now {now!r}; {_RELOAD}"
                )
        for name in *self.tensor_names, *self.added_tensors:
            was, now = self.outlines.get(name, "None"), describe(found.get(name))
            if was != now:
                raise ValueError(f"{op}: w.{name} was {was} when prepared for {kernel}, and is now {now}; {_RELOAD}")

    def start_watching(self, w: Any) -> None:
        tensors = tensors_in(attributes_of(w), self.fingerprints)
        if not are_plain(*tensors.values()):  # `moe_apply` refuses such tensors, but does not look at watched ones.
            self.watch = None
            return
        count_all_writes(w, tensors)
        self.watch = Watch(attributes_of(w), self.fingerprints)

    def check_contents(self, op: str, w: Any, found: Attributes) -> None:
        """For tensors that were touched: raise if they were loaded again, and not just moved or copied."""
        tensors = tensors_in(found, self.tensor_names)
        if any(map(is_capturing, tensors.values())):
            if IN_TRACE in found:  # torch's own graphs copy their inputs, after a run that was checked.
                return
            raise RuntimeError(
                f"{op}: w's tensors were written, moved or copied since they were prepared, and cannot be checked "
                "during graph capture; call moe_process_weights(plan, w) first"
            )
        if changed := changes(self.fingerprints, fingerprints_of(tensors)):
            raise ValueError(
                f"{op}: w.{next(iter(changed))} has changed since w was prepared for {self.target[0]}, which reads a "
                "layout of its own; call moe_process_weights(plan, w) after loading weights"
            )
        if IN_TRACE in found:
            self.watch = Watch(found, self.fingerprints)
        else:
            self.start_watching(w)


def _target_of(plan: Plan) -> tuple[Any, ...]:
    """What a preprocessor's result may depend on."""
    return tuple(None if plan[key] == "none" else plan[key] for key in _TARGET_KEYS)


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
    held = (*names, *(earlier.added_tensors if earlier else ()))
    device = next(iter([tensor.device for tensor in tensors_in(found, held).values()]), torch.device("cpu"))
    leftovers: list[str] = []
    if earlier is not None:
        fingerprints = fingerprints_of(tensors_in(found, earlier.tensor_names))
        if not _is_reloaded(earlier, fingerprints, found):
            earlier.check(_OP, {**plan, **kernel_on(_OP, plan, device, needs_of(earlier.layer, found))[1]}, found)
            earlier.start_watching(w)
            return
        leftovers = [name for name in earlier.supplied if fingerprints.get(name) == earlier.fingerprints[name]]

    loaded = found | dict.fromkeys(leftovers)
    layer = read_layer(_OP, plan, loaded)
    needs = needs_of(layer, loaded)
    kernel, changed = kernel_on(_OP, plan, device, needs)
    actual = {**plan, **changed} if changed else plan
    homes, found = {} if earlier is None else _homes(earlier, actual, found), loaded
    check_kernel(_OP, actual, kernel.spec, layer, found)
    check_all_read(_OP, w, layer.weight_dtype, routes=False)
    check_tensors(_OP, {f"w.{name}": tensor for name, tensor in tensors_in(found, names).items()}, {})
    if earlier is None:
        _check_unprepared(tensors_in(found, names))
    has_preprocessor = actual["weight_preprocessor"] is not None
    # Codes keep their dtype where they can, since a loader's copy_ into uint8 would convert their values.
    for name, tensor in for_kernels(actual, found, as_bytes=has_preprocessor).items():
        _replace(w, name, tensor)
    for name in leftovers:
        setattr(w, name, None)
    del found, loaded  # so that a preprocessor can free the old tensors as it goes
    setattr(w, LAYER_ATTRIBUTE, layer)
    vars(w).pop(PREPARATION_ATTRIBUTE, None)
    if has_preprocessor:
        try:
            _preprocess(actual, w, earlier, homes)
        except LibraryUnavailableError:
            # The failure has taken that library's kernels out of the running.
            if PREPARATION_ATTRIBUTE in vars(w) or kernel_on(_OP, plan, device, needs)[0].name == kernel.name:
                raise
            moe_process_weights(plan, w)


def _is_reloaded(earlier: Preparation, fingerprints: dict[str, Fingerprint], found: Attributes) -> bool:
    """Whether all that the preprocessor converted has been overwritten. A mixture of layouts is refused."""
    since = changes(earlier.fingerprints, fingerprints)
    if not since:
        return not earlier.converted and earlier.settings != settings_of(found)
    stale = [name for name in not_covered(earlier.converted, since) if name not in earlier.supplied]
    # A cast changes every byte but not their order.
    stale += [
        name
        for name, experts in earlier.converted.items()
        if experts is not None and name in fingerprints and fingerprints[name].dtype != earlier.fingerprints[name].dtype
    ]
    if stale and earlier.failure is None:
        raise ValueError(
            f"{_OP}: w.{next(iter(since))} has changed since w was prepared for {earlier.target[0]}, but some or all "
            f"of w.{stale[0]} is still in that kernel's layout; {_RELOAD}"
        )
    return not stale


def _check_unprepared(tensors: dict[str, torch.Tensor]) -> None:
    """Tied layers share tensors but not the record, and would convert them twice."""
    for other in list(by_token.values()):
        for name in other.converted.keys() & other.fingerprints.keys() & tensors.keys():
            is_shared = other.watch and other.watch.covers(tensors[name])
            if is_shared and fingerprints_of({name: tensors[name]})[name] == other.fingerprints[name]:
                raise ValueError(
                    f"{_OP}: w.{name} belongs to another layer, which has prepared it for {other.target[0]}; "
                    "pass that layer as w, or give this one tensors of its own"
                )


def _homes(earlier: Preparation, plan: Plan, found: Attributes) -> dict[str, torch.UntypedStorage]:
    """After a reload in place: the memory that the earlier preparation allocated, which a captured graph reads."""
    is_alike = (earlier.target, earlier.settings) == (_target_of(plan), settings_of(found))
    if not (is_alike and earlier.watch and earlier.watch.is_in_place(found)):
        return {}
    return {name: x.untyped_storage() for name, x in tensors_in(found, earlier.allocated).items()}


def _move_home(found: Attributes, homes: dict[str, torch.UntypedStorage]) -> None:
    for name, x in tensors_in(found, homes).items():
        home, storage = homes[name], x.untyped_storage()
        if home is not storage and (home.nbytes(), home.device) == (storage.nbytes(), storage.device):
            home.copy_(storage)
            x.data = x.new_empty(0).set_(home, x.storage_offset(), x.shape, x.stride())


def _replace(w: Any, name: str, tensor: torch.Tensor) -> None:
    """A parameter stays the same object, with whatever a loader has attached to it."""
    old = getattr(w, name)
    if isinstance(old, torch.nn.Parameter):
        old.requires_grad_(old.requires_grad and tensor.is_floating_point()).data = tensor
    else:
        setattr(w, name, tensor)


def _preprocess(plan: Plan, w: Any, earlier: Preparation | None, homes: dict[str, torch.UntypedStorage]) -> None:
    """Run the preprocessor and record what it did, even if it fails, unless it fails before changing a tensor."""
    names = TENSORS[plan["weight_dtype"]]
    not_own = (*names, *((*earlier.added_tensors, *earlier.added_objects) if earlier else ()))
    own = {name: value for name, value in attributes_of(w).items() if name not in not_own}
    before, failure = fingerprints_of(tensors_in(attributes_of(w), names)), None
    loaded = weakref.WeakSet(x.untyped_storage() for x in tensors_in(attributes_of(w), (*names, *own)).values())
    try:
        with torch.no_grad():
            plan["weight_preprocessor"](plan=plan, w=w)
            _move_home(attributes_of(w), homes)
    except BaseException as error:
        failure = f"{type(error).__name__}: {error}"
        raise
    finally:
        found = attributes_of(w)
        after = fingerprints_of(tensors_in(found, names))
        if (converted := changes(before, after)) or failure is None:
            added = [name for name in found if name not in names and not (name in own and own[name] is found[name])]
            tensors = tensors_in(found, added)
            preparation = Preparation(
                target=_target_of(plan),
                layer=layer_of(w),
                settings=settings_of(found),
                fingerprints=after,
                converted=converted,
                supplied=tuple(name for name in after if name not in before),
                allocated=tuple(
                    name for name in (*after, *tensors) if name in homes or found[name].untyped_storage() not in loaded
                ),
                outlines={name: describe(found[name]) for name in (*after, *tensors)},
                added_tensors=tuple(tensors),
                added_objects={name: found[name] for name in added if name not in tensors},
                failure=failure,
            )
            if earlier and homes and failure is None:  # A shallow copy of w has that record, and the same memory.
                earlier.__setstate__(vars(preparation))
                preparation = earlier
            setattr(w, PREPARATION_ATTRIBUTE, preparation)
            preparation.start_watching(w)
