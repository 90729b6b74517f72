"""The results of a scoreboard run, and what they add up to. This needs neither torch nor a GPU."""

from __future__ import annotations

import statistics
from typing import Any

import attrs
from attrs.validators import deep_iterable, deep_mapping, in_, instance_of, optional

SIDES = ("selected", "own")
BEHIND = 0.97  # Under this ratio, a row is slower by more than two timers of one kernel differ.
_MISS = ", under its target of "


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
    counts_as: float | None = attrs.field(default=None, validator=optional(_positive))  # only in files of version 1
    notes: list[str] = attrs.field(factory=list, validator=_list_of(_TEXT))  # figures that have no column
    sweep: list[Launch] = attrs.field(factory=list, validator=_list_of(instance_of(Launch)))
    missing_peers: list[str] = attrs.field(factory=list, validator=_list_of(_TEXT))  # not installed
    failed_peers: dict[str, str] = attrs.field(factory=dict, validator=_dict_of(_TEXT))  # each with its reason

    def peer_times(self) -> dict[str, float]:
        return {name: us for name, us in self.us.items() if name not in SIDES}

    def sound_time(self, side: str) -> float | None:
        """None unless that side was right, and timed in a graph."""
        return None if side in self.void else self.us.get(side)

    def ratio(self, side: str) -> float | None:
        if self.best_peer is None or self.best_peer not in self.us or side not in self.us:
            return None
        return self.us[self.best_peer] / self.us[side]

    def sound_ratio(self, side: str) -> float | None:
        return None if side in self.void else self.ratio(side)

    def counted(self, side: str) -> float | None:
        """What the row gives to a mean."""
        ratio = self.sound_ratio(side)
        return self.counts_as if ratio is not None and side == "own" and self.counts_as is not None else ratio

    def falls_short(self, side: str) -> bool:
        return (ratio := self.sound_ratio(side)) is not None and ratio < self.targets.get(side, BEHIND)

    def fault(self, problem: str, *sides: str) -> None:
        """Note a problem that voids these sides."""
        self.problems.append(problem)
        self.void = [side for side in SIDES if side in (*self.void, *sides)]

    def judge(self) -> None:
        """Find the fastest peer, and note each side that misses a target."""
        times = self.peer_times()
        self.best_peer = min(times, key=times.__getitem__, default=None)
        self.problems = [problem for problem in self.problems if _MISS not in problem]
        for side in filter(self.falls_short, self.targets):
            self.problems.append(f"{side} reaches {self.ratio(side):.3f}{_MISS}{self.targets[side]}")

    def complaints(self) -> list[str]:
        return [*self.problems, *(f"{peer} {reason}" for peer, reason in self.failed_peers.items())]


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
    card: str = attrs.field(default="", validator=_TEXT)  # tells two cards of one model apart, if it is known
    plain_install: bool = attrs.field(default=True, validator=_FLAG)  # whether "selected" had no vendor library
    with_peers: bool = attrs.field(default=True, validator=_FLAG)

    def __attrs_post_init__(self) -> None:
        for names in self.mean_rows, [score.row for score in self.rows]:
            if repeated := sorted({name for name in names if names.count(name) > 1}):
                raise ValueError(f"the row {repeated[0]!r} is there twice")

    def sides(self) -> list[str]:
        return ["selected", "own"] if any("own" in {*s.kernels, *s.us} for s in self.rows) else ["selected"]

    def in_mean(self) -> list[Score]:
        return [s for s in self.rows if s.row in self.mean_rows]

    def counted(self, side: str) -> list[float]:
        return [ratio for s in self.in_mean() if (ratio := s.counted(side)) is not None]

    def mean(self, side: str) -> float | None:
        """None unless every one of `mean_rows` counts."""
        ratios = self.counted(side)
        return statistics.geometric_mean(ratios) if ratios and len(ratios) == len(self.mean_rows) else None
