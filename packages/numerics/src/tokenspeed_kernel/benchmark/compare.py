"""Which cases got slower than in an earlier run, by more than noise."""

from __future__ import annotations

import enum
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import attrs

from tokenspeed_kernel.benchmark.report import by_key, grouped, shape_key
from tokenspeed_kernel.benchmark.result import BenchmarkResult

__all__ = [
    "DEFAULT_THRESHOLD",
    "Change",
    "Comparison",
    "Verdict",
    "compare_results",
    "confirm_slowdowns",
    "updated_baseline",
]

DEFAULT_THRESHOLD = 0.05
_RETRIES = 2


class Verdict(enum.StrEnum):
    BROKEN = "broken"
    SLOWER = "slower"
    FASTER = "faster"
    FIXED = "fixed"
    NOISY = "noisy"
    """Beyond the threshold, but within the spread of the samples."""
    SAME = "same"
    INCOMPARABLE = "incomparable"


@attrs.frozen
class Change:
    """One case in two runs."""

    old: BenchmarkResult
    new: BenchmarkResult
    threshold: float = DEFAULT_THRESHOLD

    @property
    def obstacle(self) -> str | None:
        """Why the two times say nothing about each other, if so."""
        old, new = self.old, self.new
        if old.failed or new.failed:
            return f"failed in {'both runs' if old.failed and new.failed else 'one run'}"
        if not (old.timed and new.timed):
            return f"the {'new' if old.timed else 'old'} run has no valid time"
        if old.timing and new.timing and old.timing != new.timing:
            return f"timed by {old.timing} then, and by {new.timing} now"
        return None

    @property
    def slowdown(self) -> float | None:
        """0.1 is a median 10% longer than the old one, and -0.5 is half of it."""
        return None if self.obstacle else self.new.median_latency_us / self.old.median_latency_us - 1

    @property
    def noise(self) -> float | None:
        """The spreads of both runs' samples together, as a share of the old median."""
        return None if self.obstacle else (_spread(self.old) + _spread(self.new)) / self.old.median_latency_us

    @property
    def verdict(self) -> Verdict:
        if self.old.failed != self.new.failed:
            return Verdict.BROKEN if self.new.failed else Verdict.FIXED
        slowdown, noise = self.slowdown, self.noise
        if slowdown is None or noise is None:
            return Verdict.INCOMPARABLE
        if abs(slowdown) <= self.threshold or math.isclose(abs(slowdown), self.threshold):
            return Verdict.SAME
        if abs(slowdown) <= noise:
            return Verdict.NOISY
        return Verdict.SLOWER if slowdown > 0 else Verdict.FASTER

    @property
    def looks_slower(self) -> bool:
        """Beyond the threshold, whatever the noise: a disturbed run can hide a regression as well as fake one."""
        return self.verdict in (Verdict.SLOWER, Verdict.NOISY) and (self.slowdown or 0) > 0

    @property
    def is_regression(self) -> bool:
        return self.verdict in (Verdict.BROKEN, Verdict.SLOWER)


def _spread(result: BenchmarkResult) -> float:
    """Half the range of the fastest nine tenths of the samples. The rest are interruptions, which move no median."""
    width = result.p90_latency_us - result.min_latency_us
    return width / 2 if 0 < width < math.inf else 0.0


@attrs.frozen
class Comparison:
    changes: list[Change]
    only_old: list[BenchmarkResult]
    only_new: list[BenchmarkResult]

    @property
    def regressions(self) -> list[Change]:
        return [change for change in self.changes if change.is_regression]

    @property
    def compared(self) -> list[Change]:
        return [change for change in self.changes if change.verdict is not Verdict.INCOMPARABLE]


def compare_results(
    old: Iterable[BenchmarkResult], new: Iterable[BenchmarkResult], *, threshold: float = DEFAULT_THRESHOLD
) -> Comparison:
    """Pairs results of one op, format, shape and device: the selected kernel with the selected, and others by name.

    `threshold` is a share of the old time. Of results that repeat a measurement, the latest stands for all.
    """
    if not 0 <= threshold < math.inf:
        raise ValueError(f"threshold must be a share of the old time such as 0.05, got {threshold!r}")
    before = _distinct(old)
    cases = _by_case(before)
    changes, only_new = [], []
    for result in _distinct(new):
        candidates = cases[_case(result)]
        selected = [other for other in candidates if other.selected and result.selected]
        if matches := selected or [other for other in candidates if other.kernel_name == result.kernel_name]:
            changes.append(Change(max(matches, key=lambda other: other.timestamp), result, threshold))
        else:
            only_new.append(result)
    paired = {id(change.old) for change in changes}
    renewed = _by_case(change.new for change in changes)
    only_old = [
        result
        for result in before
        if id(result) not in paired and not any(_succeeds(other, result) for other in renewed[_case(result)])
    ]
    return Comparison(changes, only_old, only_new)


def confirm_slowdowns(
    old: Sequence[BenchmarkResult],
    new: Sequence[BenchmarkResult],
    measure_again: Callable[[list[BenchmarkResult]], Iterable[BenchmarkResult]],
    *,
    threshold: float = DEFAULT_THRESHOLD,
) -> list[BenchmarkResult]:
    """`new`, after each result that looks slower has had up to two more tries, of which the fastest is kept.

    A failure gets no second try, and one from a later try is kept: a kernel that is sometimes wrong is wrong.
    """
    results = list(new)
    for _ in range(_RETRIES):
        changes = compare_results(old, results, threshold=threshold).changes
        if not (slower := [change.new for change in changes if change.looks_slower]):
            break
        tries = {(call_key(result), result.kernel_name): result for result in measure_again(slower)}
        suspects = {(call_key(result), result.kernel_name) for result in slower}
        for index, result in enumerate(results):
            key = call_key(result), result.kernel_name
            again = tries.get(key) if key in suspects else None
            if again and (again.failed or again.median_latency_us < result.median_latency_us):
                results[index] = again
    return results


def updated_baseline(old: Iterable[BenchmarkResult], new: Sequence[BenchmarkResult]) -> list[BenchmarkResult]:
    """`new`, after the results of `old` that it did not measure again."""
    after = _by_case(new)
    kept = [
        result
        for result in old
        if not any(_succeeds(other, result) and _usage(other) == _usage(result) for other in after[_case(result)])
    ]
    return [*kept, *new]


def call_key(result: BenchmarkResult) -> tuple[str, str, str]:
    """Equal for the results of identical calls, whichever kernel took them and wherever a model makes them."""
    return result.op, result.signature or result.dtype, shape_key(result)


def _case(result: BenchmarkResult) -> tuple[str, ...]:
    return result.device, *call_key(result)


def _by_case(results: Iterable[BenchmarkResult]) -> defaultdict[tuple[str, ...], list[BenchmarkResult]]:
    return defaultdict(list, by_key(results, _case))


def _succeeds(new: BenchmarkResult, old: BenchmarkResult) -> bool:
    return new.kernel_name == old.kernel_name or bool(new.selected and old.selected)


def _usage(result: BenchmarkResult) -> tuple[str, str, str, int]:
    return result.source, result.part, result.phase, result.batch


def _distinct(results: Iterable[BenchmarkResult]) -> list[BenchmarkResult]:
    repeats = grouped(results, lambda result: (_case(result), result.kernel_name, result.selected))
    return [max(group, key=lambda result: result.timestamp) for group in repeats]
