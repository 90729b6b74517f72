"""The results of a scoreboard run, and what they add up to. This needs neither torch nor a GPU."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable
from typing import Any

import attrs
from attrs.validators import deep_iterable, deep_mapping, in_, instance_of, optional

SIDES = ("selected", "own")
CORE_ROWS = 50
CORE_TARGET, OTHER_SHAPES_TARGET = 1.2, 1.0


def _positive(_: object, attribute: attrs.Attribute[Any], value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 1e-9 < value < 1e15:
        raise ValueError(f"'{attribute.name}' must be a positive, finite number (got {value!r})")


_TEXT, _FLAG = instance_of(str), instance_of(bool)


def _list_of(member: Any) -> Any:
    return deep_iterable(member, instance_of(list))


def _dict_of(value: Any) -> Any:
    return deep_mapping(_TEXT, value, instance_of(dict))


@attrs.frozen
class Launch:
    """One of our own kernels with one launch configuration, or with None its own choice. It has a time or a reason."""

    kernel: str = attrs.field(validator=_TEXT)
    config: dict[str, Any] | None = attrs.field(validator=optional(instance_of(dict)))
    us: float | None = attrs.field(validator=optional(_positive))
    reason: str = attrs.field(default="", validator=_TEXT)


@attrs.define
class Score:
    row: str = attrs.field(validator=_TEXT)
    family: str = attrs.field(validator=_TEXT)  # the op's
    targets: dict[str, float] = attrs.field(factory=dict, validator=_dict_of(_positive))  # by side
    kernels: dict[str, str] = attrs.field(factory=dict, validator=_dict_of(_TEXT))  # by side
    us: dict[str, float] = attrs.field(factory=dict, validator=_dict_of(_positive))  # by side, and by peer
    own_us: dict[str, float] = attrs.field(factory=dict, validator=_dict_of(_positive))  # each rival for "own"
    best_peer: str | None = attrs.field(default=None, validator=optional(_TEXT))
    problems: list[str] = attrs.field(factory=list, validator=_list_of(_TEXT))
    void: list[str] = attrs.field(factory=list, validator=_list_of(in_(SIDES)))  # sides whose ratio proves nothing
    in_mean: bool = attrs.field(default=True, validator=_FLAG)
    counts_as: float | None = attrs.field(default=None, validator=optional(_positive))
    notes: list[str] = attrs.field(factory=list, validator=_list_of(_TEXT))  # figures that have no column
    sweep: list[Launch] = attrs.field(factory=list, validator=_list_of(instance_of(Launch)))

    def ratio(self, side: str) -> float | None:
        if self.best_peer is None or self.best_peer not in self.us or side not in self.us:
            return None
        return self.us[self.best_peer] / self.us[side]

    def sound_ratio(self, side: str) -> float | None:
        """None unless that side was right, and it and every peer were timed in a graph."""
        return None if side in self.void else self.ratio(side)

    def counted(self, side: str) -> float | None:
        """What the row gives to a mean."""
        ratio = self.sound_ratio(side)
        return self.counts_as if ratio is not None and side == "own" and self.counts_as is not None else ratio

    def falls_short(self, side: str) -> bool:
        return (ratio := self.sound_ratio(side)) is not None and ratio < self.targets.get(side, -math.inf)

    def fault(self, problem: str, *sides: str) -> None:
        """Note a problem that voids these sides."""
        self.problems.append(problem)
        self.void = [side for side in SIDES if side in (*self.void, *sides)]

    def judge(self, peers: Iterable[str]) -> None:
        """Find the fastest of the peers that were timed, and note each side that misses its target."""
        self.best_peer = min((peer for peer in peers if peer in self.us), key=self.us.__getitem__, default=None)
        for side in filter(self.falls_short, SIDES):
            self.problems.append(f"{side} reaches {self.ratio(side):.3f}, under its target of {self.targets[side]}")


@attrs.define
class Run:
    device: str = attrs.field(validator=_TEXT)
    versions: dict[str, str] = attrs.field(validator=_dict_of(_TEXT))
    command: str = attrs.field(validator=_TEXT)
    started: str = attrs.field(validator=_TEXT)
    samples: int | None = attrs.field(validator=optional([instance_of(int), _positive]))
    verified: bool = attrs.field(validator=_FLAG)
    other_shapes: bool = attrs.field(validator=_FLAG)
    mean_rows: list[str] = attrs.field(validator=_list_of(_TEXT))  # all that the mean needs, whether run or not
    finished: bool = attrs.field(default=False, validator=_FLAG)
    rows: list[Score] = attrs.field(factory=list, validator=_list_of(instance_of(Score)))

    def __attrs_post_init__(self) -> None:
        for names in self.mean_rows, [score.row for score in self.rows]:
            if repeated := sorted({name for name in names if names.count(name) > 1}):
                raise ValueError(f"the row {repeated[0]!r} is there twice")
        if not self.other_shapes and len(self.mean_rows) not in (0, CORE_ROWS):
            raise ValueError(f"'mean_rows' must name the {CORE_ROWS} core rows, and names {len(self.mean_rows)}")

    @property
    def target(self) -> float:
        """For the mean of our own kernels."""
        return OTHER_SHAPES_TARGET if self.other_shapes else CORE_TARGET

    def counted(self, side: str) -> list[float]:
        return [ratio for s in self.rows if s.row in self.mean_rows and (ratio := s.counted(side)) is not None]

    def mean(self, side: str) -> float | None:
        """None unless every one of `mean_rows` counts."""
        ratios = self.counted(side)
        return statistics.geometric_mean(ratios) if ratios and len(ratios) == len(self.mean_rows) else None
