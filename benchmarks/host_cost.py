"""What one eager call costs the host, as a multiple of `F.linear` in the same run. Needs a GPU.

A sample is a short burst of calls that starts on an idle GPU, and its clock stops without waiting for the GPU. The
exit status is 1 if a call misses its target, fails, or turns out to wait for the GPU.
"""

from __future__ import annotations

import argparse
import sys
import timeit
from collections.abc import Mapping, Sequence
from functools import partial

import attrs
import torch

from op_calls import CALLS, host_cost, print_costs
from scoreboard.contest import time_side_by_side
from scoreboard.kernels import choose
from scoreboard.row import Call, Row
from scoreboard.suites.attention import decode_row
from scoreboard.suites.gemm import mm_row
from tokenspeed_kernel.benchmark.console import format_table
from tokenspeed_kernel.platform import current_platform
from tokenspeed_kernel.registry import load_builtin_kernels

BASELINE = "F.linear"
# The driver makes the host wait once about a thousand launches are pending, and a call makes a few at most.
CALLS_PER_BURST = 32
_HOLD_CYCLES = 10**9  # about half a second, far longer than a burst


def rows() -> list[tuple[Row, float]]:
    """Calls of a decode step, each with its target. The first one's operands also serve the baseline."""
    return [
        (mm_row("bf16", 16, 6144, 4096), 1.3),
        (mm_row("fp8-channel", 16, 6144, 4096), 2.0),
        (mm_row("fp8-block", 16, 4096, 7168), 2.0),
        (decode_row("16x4096", [4096] * 16), 3.0),
    ]


@attrs.define
class HostTimer:
    call: Call
    method: str = "host"

    def burst(self) -> float:
        """Microseconds per call. Each result is dropped at once, so the allocator never goes to the driver."""
        return timeit.timeit(self.call, number=CALLS_PER_BURST) / CALLS_PER_BURST * 1e6

    def sample(self) -> float:
        torch.cuda.synchronize()
        return self.burst()

    def waits_for_gpu(self) -> bool:
        """Holds the GPU up, and makes a burst. One that synchronises or fills the queue ends only after the hold."""
        released = torch.cuda.Event()
        torch.cuda.synchronize()
        torch.cuda._sleep(_HOLD_CYCLES)
        released.record()
        self.burst()
        return bool(released.query())


def measure(calls: Mapping[str, Call], samples: int) -> tuple[dict[str, float], dict[str, str]]:
    """Median microseconds per call, and for each call that has none, why."""
    timers, faults = {}, {}
    for name, call in calls.items():
        timer = HostTimer(call)
        try:
            timer.sample()  # compiles, and fills every cache
            if timer.waits_for_gpu():
                faults[name] = "it waits for the GPU"
            else:
                timers[name] = timer
        except Exception as error:  # one broken call must not cost the others
            faults[name] = f"{type(error).__name__}: {error}"
    return time_side_by_side(timers, samples), faults


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=200, help=f"bursts of {CALLS_PER_BURST} calls (default: 200)")
    parser.add_argument("--every-op", action="store_true", help="time each op instead, repeated and at a new length")
    args = parser.parse_args(argv)
    if args.samples < 1:
        parser.error("--samples must be at least 1")
    if (platform := current_platform()).is_cpu:
        parser.error("this needs a GPU; benchmarks/dispatch.py times the dispatch alone")
    load_builtin_kernels()
    if args.every_op:
        print_costs({name: host_cost(name, torch.device("cuda", 0), args.samples) for name in CALLS})
        return 0

    cases = rows()
    operands = [row.operands() for row, _ in cases]
    calls: dict[str, Call] = {BASELINE: partial(torch.nn.functional.linear, operands[0]["A"], operands[0]["B"])}
    calls |= {row.name: partial(row.ours, **x) for (row, _), x in zip(cases, operands, strict=True)}
    times, faults = measure(calls, args.samples)

    lines, missed = [], False
    if BASELINE in times:
        lines.append([BASELINE, "-", f"{times[BASELINE]:.1f}", "1.00", "-", "-"])
        for row, target in cases:
            if row.name in times:
                ratio = times[row.name] / times[BASELINE]
                figures = f"{times[row.name]:.1f}", f"{ratio:.2f}", str(target)
                lines.append([row.name, choose(row, None).kernel.name, *figures, "ok" if ratio <= target else "MISS"])
                missed |= ratio > target
    headers = ["Call", "Kernel", "us", "Ratio", "Target", "Result"]
    print(f"{platform.device_name}, torch {torch.__version__}, Python {sys.version.split()[0]}")
    print(format_table(headers, lines, right=headers[2:5], width=120))
    for name, fault in faults.items():
        print(f"{name} was not timed: {fault}", file=sys.stderr)
    return int(missed or bool(faults))


if __name__ == "__main__":
    sys.exit(main())
