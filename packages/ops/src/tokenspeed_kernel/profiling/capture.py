"""Recording which shapes an engine really calls, in bounded memory, and the JSON file that holds them."""

from __future__ import annotations

import json
import os
import time
import warnings
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import attrs
from attrs.validators import ge, instance_of

from tokenspeed_kernel.profiling import outputs
from tokenspeed_kernel.profiling.switch import instrumentation
from tokenspeed_kernel.selection.files import load_records, plain, read_json

if TYPE_CHECKING:
    from tokenspeed_kernel.selection import ShapeClass
    from tokenspeed_kernel.signature import FormatSignature

MAX_DISTINCT_SHAPES = 100_000
# Room for calls beyond those, which are kept with their batch sizes rounded up.
MAX_SHAPE_CLASSES = 20_000

_TEXT = instance_of(str)
_Key = tuple[str, str, str, str, Any, str, "ShapeClass | None"]


class CallShape(dict[str, int]):
    """An op's `shape_params`, with what else tuning needs to make the same call again."""

    __slots__ = ("about",)

    def __init__(self, sizes: Mapping[str, int], signature: FormatSignature, shape_class: ShapeClass) -> None:
        super().__init__(sizes)
        self.about = signature.text, shape_class


@attrs.define(eq=False)
class _Tally:
    """Distinct calls in first-call order. Each key is (family, mode, kernel, dtype, params, signature, class)."""

    seen: dict[_Key, list[int]] = attrs.Factory(dict)  # [first time, count]
    dropped: int = 0

    def add(self, key: _Key) -> None:
        entry, room, shape_class = self.seen.get(key), MAX_DISTINCT_SHAPES, key[6]
        if entry is None and len(self.seen) >= room and shape_class is not None:
            key = (*key[:4], _freeze(shape_class.largest), key[5], shape_class)
            entry, room = self.seen.get(key), room + MAX_SHAPE_CLASSES
        if entry is not None:
            entry[1] += 1
        elif len(self.seen) < room:
            self.seen[key] = [time.time_ns(), 1]
        else:
            self.dropped += 1

    def shapes(self) -> list[CapturedShape]:
        with instrumentation.lock:
            return [
                CapturedShape(
                    str(family),
                    str(mode),
                    str(kernel),
                    dtype,
                    dict(json.loads(params) if isinstance(params, str) else params),
                    first,
                    count,
                    signature,
                    dict(shape_class.options) if shape_class else {},
                )
                for (family, mode, kernel, dtype, params, signature, shape_class), (first, count) in self.seen.items()
            ]

    def write(self, path: Path) -> None:
        write_shapes(self.shapes(), path)
        if self.dropped:
            warnings.warn(
                f"{path} holds the first {MAX_DISTINCT_SHAPES} distinct shapes; {self.dropped} calls with other "
                "shapes were left out. Capture a shorter run to see them.",
                stacklevel=2,
            )

    def write_unshared(self, wanted: Path, *, replace_earlier_run: bool) -> Path:
        path = outputs.claim(wanted, replace_earlier_run=replace_earlier_run, is_same_kind=may_hold_shapes)
        try:
            self.write(path)
        finally:
            outputs.settle(path)
        return path


class ShapeCapture:
    """The process's recorder. Every open capture sees the calls of every thread."""

    _instance: ClassVar[ShapeCapture | None] = None

    def __init__(self) -> None:
        self._enabled = False
        self._started = False  # By start_shape_capture() or `enabled`, rather than by a `with` block.
        self._main = _Tally()
        self._blocks: list[_Tally] = []

    @classmethod
    def get(cls) -> ShapeCapture:
        if (instance := cls._instance) is None:
            with instrumentation.lock:
                instance = cls._instance = cls._instance or cls()
        return instance

    @classmethod
    def reset(cls) -> None:
        """Switch capture off and discard what it holds."""
        with instrumentation.lock:
            cls._instance = None
            instrumentation.set("capture", False)

    @property
    def enabled(self) -> bool:
        return self._enabled

    @enabled.setter
    def enabled(self, on: bool) -> None:
        with instrumentation.lock:
            if not self._blocks:  # Inside a block, this only pauses and resumes.
                self._started = bool(on)
            self._switch(bool(on))

    def record(self, family: str, mode: str, kernel_name: str, dtype: object, shape_params: Mapping[str, Any]) -> None:
        """Count one call, unless capture is off."""
        if not self._enabled:
            return
        signature, shape_class = shape_params.about if isinstance(shape_params, CallShape) else ("", None)
        key = (family, mode, kernel_name, str(dtype), _freeze(shape_params), signature, shape_class)
        with instrumentation.lock:
            if self._started:
                self._main.add(key)
            for tally in self._blocks:
                tally.add(key)

    def dump(self, path: str | os.PathLike[str]) -> None:
        """Write the innermost capture so far to this very file, and go on recording. It replaces only a shapes file."""
        target = outputs.expand(path)
        if not may_hold_shapes(target):
            raise FileExistsError(f"{target} exists and is not a shapes file; give another path, or delete it")
        self._innermost().write(target)
        outputs.settle(target)

    def clear(self) -> None:
        """Forget the calls of the innermost capture."""
        with instrumentation.lock:
            tally = self._innermost()
            tally.seen, tally.dropped = {}, 0

    def _innermost(self) -> _Tally:
        with instrumentation.lock:
            return self._blocks[-1] if self._blocks else self._main

    def _switch(self, on: bool) -> None:
        self._enabled = on
        if self is ShapeCapture._instance:
            instrumentation.set("capture", on)


def start_shape_capture() -> None:
    """Record calls until ``stop_shape_capture()``. Starting twice is the same as starting once."""
    with instrumentation.lock:
        capture = ShapeCapture.get()
        capture._started = True
        capture._switch(True)


def stop_shape_capture(output_path: str | os.PathLike[str] = "shapes.json") -> Path | None:
    """Write the capture, switch it off and clear it. Returns the file, or None if capture was off."""
    return finish_capture(output_path, replace_earlier_run=True)


def finish_capture(output_path: str | os.PathLike[str], *, replace_earlier_run: bool) -> Path | None:
    with instrumentation.lock:
        capture = ShapeCapture.get()
        if not capture._started:
            return None
        # Written first, so that after a bad path the caller can try another.
        path = capture._main.write_unshared(outputs.expand(output_path), replace_earlier_run=replace_earlier_run)
        capture._started, capture._main = False, _Tally()
        capture._switch(bool(capture._blocks))
        return path


@contextmanager
def shape_capture(output_path: str | os.PathLike[str] = "shapes.json") -> Iterator[None]:
    """Write the calls made during the block to their own file. Enclosing captures see them too, and go on."""
    outputs.expand(output_path).parent.mkdir(parents=True, exist_ok=True)  # Fail before the work, not after.
    capture, tally = ShapeCapture.get(), _Tally()
    with instrumentation.lock:
        capture._blocks.append(tally)
        capture._switch(True)
    try:
        yield
    finally:
        with instrumentation.lock:
            capture._blocks.remove(tally)
            capture._switch(capture._started or bool(capture._blocks))
        tally.write_unshared(outputs.expand(output_path), replace_earlier_run=True)


def _freeze(params: Mapping[str, Any]) -> Hashable:
    """A key that ignores order and keeps none of the caller's objects alive."""
    for value in params.values():
        if type(value) is not int:
            return json.dumps(plain(params, str), sort_keys=True)
    return tuple(sorted(params.items()))


def _forget_parents_calls() -> None:
    if (capture := ShapeCapture._instance) is not None:
        for tally in (capture._main, *capture._blocks):
            tally.seen, tally.dropped = {}, 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_calls)


@attrs.frozen
class CapturedShape:
    """A call that was made ``count`` times, first at ``timestamp_ns`` since the Unix epoch.

    ``signature`` and ``options`` tell apart the calls that have the same sizes. A capture may lack them.
    """

    family: str = attrs.field(validator=_TEXT)
    mode: str = attrs.field(validator=_TEXT)
    kernel_name: str = attrs.field(validator=_TEXT)
    dtype: str = attrs.field(validator=_TEXT)
    shape_params: dict[str, Any] = attrs.field(validator=instance_of(dict))
    timestamp_ns: int = attrs.field(validator=instance_of(int))
    count: int = attrs.field(default=1, validator=[instance_of(int), ge(1)])
    signature: str = attrs.field(default="", validator=_TEXT)
    options: dict[str, Any] = attrs.field(factory=dict, validator=instance_of(dict))


def _is_written(field: attrs.Attribute[Any], value: object) -> bool:
    return bool(value) or field.name not in ("signature", "options")


def may_hold_shapes(path: Path) -> bool:
    """Whether writing shapes there loses no other kind of file. The start tells, also of one that is half written."""
    if not path.is_file():
        return True
    with path.open("rb") as file:
        head = file.read(1 << 16).strip()
    return head in (b"", b"[]") or (head.startswith(b"[") and b'"shape_params"' in head and b'"timestamp_ns"' in head)


def write_shapes(shapes: Iterable[CapturedShape], path: Path) -> None:
    records = (attrs.asdict(shape, recurse=False, filter=_is_written) for shape in shapes)
    lines = ",\n".join(json.dumps(record, sort_keys=True) for record in records)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"[\n{lines}\n]\n" if lines else "[]\n", encoding="utf-8")


def read_shapes(path: str | os.PathLike[str]) -> list[CapturedShape]:
    """The records of a shapes file, in its order. Unknown fields are ignored, and a missing ``count`` is 1."""
    records = read_json(path, "a shapes file, which is a JSON array of records")
    if not isinstance(records, list):
        raise ValueError(f"{path} is not a shapes file: expected a JSON array, found {type(records).__name__}")
    return load_records(CapturedShape, records, f"{path}, record")
