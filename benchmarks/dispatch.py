"""What dispatch costs, as a multiple of a 1x1 CPU `torch.mm`. Exits with status 1 if a row misses its target.

Every round times every row, and each row keeps its fastest round, so a busy machine slows all rows alike.
"""

from __future__ import annotations

import argparse
import math
import sys
import time
import timeit
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from rich.console import Console
from rich.table import Table

from op_calls import CALLS, host_cost, print_costs
from tokenspeed_kernel import mm
from tokenspeed_kernel.ops.gemm import formats
from tokenspeed_kernel.registry import KernelRegistry, Priority, load_builtin_kernels, register_kernel
from tokenspeed_kernel.selection import Selector, clear_config_overrides, select_kernel

CALLS_PER_ROUND = 1000
M, N, K = 16, 128, 128


@attrs.frozen
class Row:
    """A statement to time. Statements rather than lambdas, whose own call would flatter every ratio."""

    label: str
    statement: str
    target: float | None = None


BASELINE = Row("torch.mm, 1x1 on the CPU", "torch_mm(one, one)")
ROWS = (
    BASELINE,
    Row("Selector.get", "selector.get()"),
    Row("select_kernel, no traits", "select_kernel('gemm', 'mm', signature)", target=1.0),
    Row("select_kernel, with mm's traits", "select_kernel('gemm', 'mm', signature, traits=traits)", target=1.0),
    Row("mm around an empty kernel", "mm(A, B)", target=2.5),
    Row(
        "mm around an empty kernel, FP8 with scales and bias",
        "mm(A8, B8, A_scales=A_scales, B_scales=B_scales, bias=bias, out_dtype=bfloat16)",
    ),
)


def prepare() -> dict[str, Any]:
    """Register the empty kernel beside the built-in ones, and return the names that the statements use."""
    clear_config_overrides()
    load_builtin_kernels()
    signature = formats.dense(torch.bfloat16)
    result = torch.zeros(M, N, dtype=torch.bfloat16)

    @register_kernel(
        "gemm",
        "mm",
        name="empty_mm",
        solution="empty",
        features={"bias"},
        signatures={signature, formats.per_channel(torch.float8_e4m3fn)},
        priority=Priority.PLUGIN + 3,
    )
    def empty_mm(
        A: Any, B: Any, A_scales: Any, B_scales: Any, out_dtype: Any, *, alpha: Any, block_size: Any, bias: Any = None
    ) -> torch.Tensor:
        return result

    traits = dict(formats.mm_traits(M, N, K, torch.bfloat16))
    names = {
        "torch_mm": torch.mm,
        "one": torch.ones(1, 1),
        "select_kernel": select_kernel,
        "selector": Selector("gemm", "mm", signature, device="cpu", traits=traits),
        "signature": signature,
        "traits": traits,
        "mm": mm,
        "A": torch.ones(M, K, dtype=torch.bfloat16),
        "B": torch.ones(N, K, dtype=torch.bfloat16),
        "A8": torch.ones(M, K).to(torch.float8_e4m3fn),
        "B8": torch.ones(N, K).to(torch.float8_e4m3fn).T,
        "A_scales": torch.ones(M),
        "B_scales": torch.ones(N),
        "bias": torch.ones(N, dtype=torch.bfloat16),
        "bfloat16": torch.bfloat16,
    }
    for row in ROWS[1:]:
        answer = eval(row.statement, names)
        if answer is not result and getattr(answer, "impl", None) is not empty_mm:
            raise SystemExit(f"{row.statement} did not reach the empty kernel. Is an override variable set?")
    return names


def measure(names: dict[str, Any], rounds: int) -> dict[Row, float]:
    """Microseconds per call."""
    timers = {row: timeit.Timer(row.statement, globals=names) for row in ROWS}
    best = dict.fromkeys(ROWS, math.inf)
    for _ in range(rounds):
        for row, timer in timers.items():
            best[row] = min(best[row], timer.timeit(CALLS_PER_ROUND) / CALLS_PER_ROUND * 1e6)
    return best


def every_op(bursts: int) -> dict[str, tuple[float, float]]:
    """`host_cost` on a CPU, less the time inside the reference kernels."""
    load_builtin_kernels()
    registry, inside = KernelRegistry.get(), 0.0

    def timed(kernel: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **keywords: Any) -> Any:
            nonlocal inside
            start = time.perf_counter()
            result = kernel(*args, **keywords)
            inside += time.perf_counter() - start
            return result

        return run

    for spec in registry.list_kernels():
        if spec.solution == "reference" and (kernel := registry.get_impl(spec.name)):
            registry.register(attrs.evolve(spec, name=f"timed_{spec.name}", priority=Priority.PLUGIN), timed(kernel))
    cpu = torch.device("cpu")
    return {name: host_cost(name, cpu, bursts, lambda: time.perf_counter() - inside) for name in CALLS}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200, help=f"rounds of {CALLS_PER_ROUND} calls (default: 200)")
    parser.add_argument("--every-op", action="store_true", help="time each op instead, repeated and at a new length")
    args = parser.parse_args(argv)
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.every_op:
        print_costs(every_op(args.rounds))
        return 0

    names = prepare()
    times = measure(names, args.rounds)
    table = Table("Call", "us", "Ratio", "Target", "Result", caption=f"mm requests {len(names['traits'])} traits")
    missed = False
    for row, micros in times.items():
        ratio = micros / times[BASELINE]
        verdict = ["-", "-"] if row.target is None else [f"{row.target:.1f}", "ok" if ratio <= row.target else "MISS"]
        missed |= "MISS" in verdict
        table.add_row(row.label, f"{micros:.2f}", f"{ratio:.2f}", *verdict)
    Console().print(table)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
