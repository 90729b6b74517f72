"""Where the time of a model's step, or of an engine's captured calls, goes."""

from __future__ import annotations

from collections.abc import Iterable

import attrs

from tokenspeed_kernel.benchmark.compare import call_key
from tokenspeed_kernel.benchmark.report import figure, grouped
from tokenspeed_kernel.benchmark.result import BenchmarkResult

LEFT_OUT = (
    "The sum is of the listed parts only, each timed alone. It leaves out communication between GPUs, the host's work, "
    "gaps and overlap between kernels, and whatever is not a tskernel op."
)


@attrs.frozen
class Breakdown:
    """The selected kernels' time, multiplied by their calls, for one model and phase or one capture on one device."""

    device: str
    source: str
    phase: str
    """Empty for a capture."""
    batches: list[int]
    """In rising order. A capture has the one batch 0."""
    times_us: dict[str, dict[int, float | None]]
    """By part, the costliest first, and then by batch. None where a call failed or has no time."""

    @property
    def subject(self) -> str:
        what = {"decode": "a decode step", "prefill": "a prefill", "": "the captured calls"}.get(self.phase, self.phase)
        return f"{what} of {self.source}" if self.source else what

    def total_us(self, batch: int) -> float:
        return sum(times.get(batch) or 0.0 for times in self.times_us.values())

    def is_complete(self, batch: int | None = None) -> bool:
        """Whether every call at this batch size, or at all of them, has a time. If not, the total is too low."""
        batches = self.batches if batch is None else [batch]
        return all(times.get(size, 0.0) is not None for times in self.times_us.values() for size in batches)

    def batch_label(self, batch: int) -> str:
        if not self.phase:
            return "all calls"
        return f"{batch} tokens" if self.phase == "prefill" else f"batch {batch}"

    def cell(self, part: str, batch: int) -> tuple[str, str]:
        """A part's time in microseconds and its share of the total, as text."""
        if batch not in self.times_us[part]:
            return "-", ""
        if (time := self.times_us[part][batch]) is None:
            return "FAILED", ""
        return figure(time), f"{time / self.total_us(batch):.0%}"

    def total(self, batch: int) -> str:
        return ("" if self.is_complete(batch) else "> ") + figure(self.total_us(batch))


def breakdowns(results: Iterable[BenchmarkResult]) -> list[Breakdown]:
    """One for each device, source and phase of one run, decode steps first. Results without `calls` are in none."""
    counted = (result for result in results if result.calls > 0 and result.selected is not False)
    groups = grouped(counted, lambda result: (result.device, result.source, result.phase))
    return sorted(map(_breakdown, groups), key=lambda found: found.phase != "decode")


def _breakdown(results: list[BenchmarkResult]) -> Breakdown:
    first = results[0]
    times: dict[str, dict[int, float | None]] = {}
    for repeats in grouped(results, lambda result: (result.part, result.batch, call_key(result))):
        result = max(repeats, key=lambda result: result.timestamp)
        by_batch, batch = times.setdefault(result.part or result.op, {}), result.batch if first.phase else 0
        so_far = by_batch.get(batch, 0.0)
        known = result.timed and so_far is not None
        by_batch[batch] = (so_far or 0.0) + result.median_latency_us * result.calls if known else None
    batches = sorted({batch for by_batch in times.values() for batch in by_batch})
    unsorted = Breakdown(first.device, first.source, first.phase, batches, times)
    totals = {batch: unsorted.total_us(batch) for batch in batches}

    def weight(part: str) -> float:
        """By shares, so that the largest batch does not decide the order alone."""
        return sum(time / totals[batch] for batch, time in times[part].items() if time)

    return attrs.evolve(unsorted, times_us={part: times[part] for part in sorted(times, key=weight, reverse=True)})
