"""What tuning found for one shape class, as records and as JSON."""

from __future__ import annotations

import json
import math
from collections.abc import Hashable, Mapping
from functools import cached_property
from typing import Any, Literal

import attrs
from attrs.validators import deep_iterable, deep_mapping, in_, instance_of, optional

from tokenspeed_kernel.selection.files import load_record, without_home
from tokenspeed_kernel.selection.shape_class import ShapeClass

_TEXT = instance_of(str)
_TEXTS = deep_mapping(_TEXT, _TEXT, instance_of(dict))


@attrs.frozen
class Trial:
    """One kernel with one launch configuration. None stands for the launch that the kernel picks by itself.

    "failed" means wrong or raising, and "skipped" that nothing is known. Both come with a `reason`. That of a kernel
    that raised begins with "it raised".
    """

    kernel: str = attrs.field(validator=_TEXT)
    config: Mapping[str, Any] | None = attrs.field(default=None, validator=optional(instance_of(dict)))
    status: Literal["timed", "failed", "skipped"] = attrs.field(
        default="timed", validator=in_(("timed", "failed", "skipped"))
    )
    time_us: float = attrs.field(default=math.inf, validator=instance_of((int, float)))
    reason: str = attrs.field(default="", validator=_TEXT, converter=without_home)

    def __attrs_post_init__(self) -> None:
        if (self.status == "timed") != (0 < self.time_us < math.inf):
            raise ValueError(f"a trial has a positive time_us if, and only if, it was timed; {self.kernel} has not")

    @property
    def was_wrong(self) -> bool:
        """An exception speaks of one call, and is noticed if it comes again. Wrong values are neither."""
        return self.status == "failed" and not self.reason.startswith("it raised")

    @property
    def label(self) -> str:
        return launch_label(self.kernel, self.config)

    def to_dict(self) -> dict[str, Any]:
        return attrs.asdict(self, filter=lambda field, value: value != field.default)


def launch_label(kernel: str, config: Mapping[str, Any] | None) -> str:
    return f"{kernel} [{' '.join(f'{name}={value}' for name, value in config.items())}]" if config else kernel


@attrs.frozen(kw_only=True)
class Measurement:
    """`sources` has a digest of each kernel's code, and `libraries` the versions that were installed."""

    op: str = attrs.field(validator=_TEXT)
    signature: str = attrs.field(validator=_TEXT)
    shape: ShapeClass = attrs.field(validator=instance_of(ShapeClass))
    device: str = attrs.field(validator=_TEXT)
    libraries: Mapping[str, str] = attrs.field(validator=_TEXTS)
    sources: Mapping[str, str] = attrs.field(factory=dict, validator=_TEXTS)
    measured_at: str = attrs.field(default="", validator=_TEXT)
    timing: str = attrs.field(default="device", validator=in_(("device", "wall_clock")))
    trials: tuple[Trial, ...] = attrs.field(validator=deep_iterable(instance_of(Trial), instance_of(tuple)))

    @cached_property
    def key(self) -> Hashable:
        """A store holds one measurement for each."""
        return self.op, self.signature, self.shape, self.device, frozenset(self.libraries.items())

    @cached_property
    def kernels(self) -> set[str]:
        return {trial.kernel for trial in self.trials}

    def outdated(self, digests: Mapping[str, str]) -> set[str]:
        """Those of its kernels that are among `digests`, and whose code has changed."""
        return {name for name in self.kernels & digests.keys() if self.sources.get(name) != digests[name]}

    def over(self, older: Measurement | None) -> Measurement:
        """This one, with what an older one knows of other kernels, and of wrong launches that did not run again."""
        if older is None:
            return self
        rerun = {trial.label for trial in self.trials if trial.status == "timed" or trial.was_wrong}
        changed = older.outdated(self.sources)
        wrong = {t.label: t for t in older.trials if t.was_wrong and t.label not in rerun and t.kernel not in changed}
        others = [t for t in older.trials if t.kernel not in self.kernels and older.timing == self.timing]
        trials = (*(trial for trial in (*self.trials, *others) if trial.label not in wrong), *wrong.values())
        sources = {trial.kernel: older.sources[trial.kernel] for trial in trials if trial.kernel in older.sources}
        return attrs.evolve(self, trials=trials, sources=sources | dict(self.sources))

    def to_dict(self) -> dict[str, Any]:
        return attrs.asdict(self) | {"trials": [trial.to_dict() for trial in self.trials]}

    @cached_property
    def json(self) -> str:
        """A line for what was measured, one for where, and one for each trial."""
        fields = self.to_dict()
        trials = ",\n".join(f"    {json.dumps(trial)}" for trial in fields.pop("trials"))
        what = json.dumps({name: fields.pop(name) for name in ("op", "signature", "shape")})[1:-1]
        return f' {{{what},\n  {json.dumps(fields)[1:-1]},\n  "trials": [\n{trials}]}}'

    @classmethod
    def from_dict(cls, data: Any) -> Measurement:
        """Raises a ValueError that says what is wrong."""
        return load_record(cls, data, shape=lambda shape: load_record(ShapeClass, shape), trials=_load_trials)


def _load_trials(trials: Any) -> tuple[Trial, ...]:
    if not isinstance(trials, list):
        raise ValueError("'trials' must be an array")
    return tuple(load_record(Trial, trial) for trial in trials)
