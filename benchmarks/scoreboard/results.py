"""A scoreboard run's results, its file, and two runs side by side. This needs neither torch nor a GPU."""

from __future__ import annotations

import copy
import json
import statistics
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import attrs
from attrs.validators import deep_iterable, deep_mapping, in_, instance_of, optional

from tokenspeed_kernel.benchmark.result import check_output
from tokenspeed_kernel.selection.files import load_record, read_json, without_home, write_atomically

SIDES = ("selected", "own")
BEHIND = 0.97  # Under this ratio, a row is slower by more than two timers of one kernel differ.
_MISS = ", under its target of "
FORMAT, FORMAT_VERSION = "tskernel-scoreboard", 2

Record = TypeVar("Record", "Launch", "Score", "Run")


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
    samples: int = attrs.field(validator=[instance_of(int), _positive])
    verified: bool = attrs.field(validator=_FLAG)
    other_shapes: bool = attrs.field(validator=_FLAG)
    mean_rows: list[str] = attrs.field(validator=_list_of(_TEXT))  # all that the mean needs, whether run or not
    finished: bool = attrs.field(default=False, validator=_FLAG)
    rows: list[Score] = attrs.field(factory=list, validator=_list_of(instance_of(Score)))
    card: str = attrs.field(default="", validator=_TEXT)  # tells two cards of one model apart, if it is known
    plain_install: bool = attrs.field(default=True, validator=_FLAG)  # "selected" had no vendor library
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


class ResultsFileError(ValueError):
    """The message names the file, and says what is wrong with it."""


def check_writable(path: Path) -> None:
    """Raises ValueError where a run would replace a file of another kind."""
    check_output(path, "a results file of the scoreboard", read_run)


def write_run(run: Run, path: Path) -> None:
    """Swaps in a whole new file, so that a run that is killed leaves its finished rows readable."""
    fields = attrs.asdict(run, value_serializer=lambda record, field, value: without_home(value))
    content = {"format": FORMAT, "format_version": FORMAT_VERSION, **fields}
    text = json.dumps(content, indent=2, allow_nan=False) + "\n"
    try:
        if run.finished or path.is_file() or not path.exists():  # A pipe or a terminal gets the whole run, once.
            write_atomically(text, path)
    except OSError as error:
        raise ResultsFileError(f"cannot write {path}: {error.strerror}") from None


def read_run(path: Path) -> Run:
    try:
        content = read_json(path, "JSON")
    except OSError as error:
        raise ResultsFileError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise ResultsFileError(str(error)) from None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ResultsFileError(f"{path} is not a results file of `benchmarks/scoreboard.py --json`")
    if (version := content.get("format_version")) == 1:
        content = _from_version_1(content)
    elif version != FORMAT_VERSION:
        raise ResultsFileError(f"{path} has format version {version!r}, and this script reads up to {FORMAT_VERSION}")
    try:
        return _record(Run, content)
    except ValueError as error:
        raise ResultsFileError(f"{path} is damaged: {error}") from None


def _from_version_1(content: dict[str, Any]) -> dict[str, Any]:
    """There "selected" could be a vendor's kernel, and a lost peer is among the problems of a void row."""
    rows = content.get("rows")
    if isinstance(rows, list):
        rows = [{"missing_peers": [], "failed_peers": {}} | row if isinstance(row, dict) else row for row in rows]
    return content | {"rows": rows, "card": "", "plain_install": False, "with_peers": True}


def _record(kind: type[Record], content: object) -> Record:
    """Every field must be there, since a default could turn a void row into a sound one. Unknown ones are ignored."""
    if isinstance(content, dict) and (missing := [name for name in attrs.fields_dict(kind) if name not in content]):
        raise ValueError(f"{missing[0]!r} is missing")
    rows, sweep = partial(_records, Score, "rows"), partial(_records, Launch, "sweep")
    return load_record(kind, content, ignore_unknown=True, rows=rows, sweep=sweep)


def _records(kind: type[Record], name: str, content: object) -> list[Record]:
    if not isinstance(content, list):
        raise ValueError(f"'{name}' must be an array")
    records = []
    for index, each in enumerate(content):
        try:
            records.append(_record(kind, each))
        except ValueError as error:
            raise ValueError(f"in {name}[{index}], {error}") from None
    return records


@attrs.frozen
class Change:
    """One row in both runs."""

    old: Score
    new: Score

    @property
    def speed(self) -> float:
        """The old time of the selected kernel over the new one."""
        return self.old.us["selected"] / self.new.us["selected"]


def _require_one_card(run: Run, other: Run) -> None:
    if run.device != other.device:
        raise ValueError(f"the runs are from different devices: {run.device} and {other.device}")
    if run.card and other.card and run.card != other.card:
        raise ValueError(f"the runs are from different devices: two cards of the model {run.device}")


def changes(old: Run, new: Run) -> list[Change]:
    """The rows in which our side has a time that counts in both. Raises ValueError if there is none."""
    _require_one_card(old, new)
    before = {s.row: s for s in old.rows if s.sound_time("selected")}
    if not (found := [Change(before[s.row], s) for s in new.rows if s.row in before and s.sound_time("selected")]):
        raise ValueError("no row has a time of ours in both runs")
    return found


def _with_best_peers(score: Score, other: Score | None) -> Score:
    score = copy.deepcopy(score)
    if other is None or "selected" in other.void:  # Its peers had no right answer to be checked against.
        return score
    for peer, us in other.peer_times().items():
        score.us[peer] = min(us, score.us.get(peer, us))
    failed, missing = other.failed_peers | score.failed_peers, dict.fromkeys(score.missing_peers + other.missing_peers)
    score.failed_peers = {peer: reason for peer, reason in failed.items() if peer not in score.us}
    score.missing_peers = [peer for peer in missing if peer not in score.us and peer not in failed]
    score.judge()
    return score


def with_best_peers(run: Run, other: Run) -> Run:
    """Our times in `run`, against each peer's better time of the two runs. Raises ValueError if they do not match."""
    _require_one_card(run, other)
    if not (run.plain_install and other.plain_install):
        raise ValueError("a file of format version 1 has other peers, some of which do only a part of the work")
    if not other.with_peers:
        raise ValueError("the run that should give the peers was made with --no-peers")
    others = {s.row: s for s in other.rows}
    return attrs.evolve(run, rows=[_with_best_peers(s, others.get(s.row)) for s in run.rows], with_peers=True)
