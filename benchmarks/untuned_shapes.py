"""How much slower the selected kernel is than the best registered one, on shapes that nobody tuned on.

Every kernel and launch configuration that fits is checked and timed at each exact shape. Nothing is stored. Run it
after `tskernel tune --model benchmarks/models/Llama-3-8B.json`, or without a tuning file to judge the shipped defaults.
Exits with status 1 if a group's geometric mean is more than 5% behind.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from tokenspeed_kernel.benchmark.console import format_table, progress
from tokenspeed_kernel.benchmark.measure import Workload
from tokenspeed_kernel.numerics.definition import get_definition
from tokenspeed_kernel.numerics.harness.classes import explain_call
from tokenspeed_kernel.platform import PlatformInfo, current_platform
from tokenspeed_kernel.registry import load_builtin_kernels
from tokenspeed_kernel.selection import tuning_request
from tokenspeed_kernel.tuning.trials import run_trials
from tokenspeed_kernel.workloads import load_model, model_workloads

TARGET = 1.05
BATCHES, PREFILLS = (3, 12, 24, 48, 100, 200), (700, 3000)
# N and K of Qwen3-14B, Llama-3.2-3B and Qwen3-32B on four ranks. Neither the defaults nor Llama-3-8B have any of them.
WEIGHTS = (
    *((7168, 5120), (5120, 5120), (34816, 5120), (5120, 17408)),
    *((5120, 3072), (3072, 3072), (16384, 3072), (3072, 8192)),
    *((2560, 5120), (12800, 5120), (5120, 6400)),
)
ROWS = (1, 6, 14, 28, 56, 112, 220, 900)
FORMATS = ("bf16", "fp8-channel", "fp8-block")


def groups(platform: PlatformInfo) -> Iterator[tuple[str, list[Workload]]]:
    model = load_model(str(Path(__file__).parent / "models" / "Llama-3-8B.json"))
    calls = model_workloads(model, platform, batches=BATCHES, prefills=PREFILLS)
    distinct = list({workload.label: workload for workload in calls}.values())
    op = get_definition("gemm", "mm")
    yield "Llama-3-8B, other batch sizes: GEMMs", [each for each in distinct if each.definition is op]
    yield "Llama-3-8B, other batch sizes: other ops", [each for each in distinct if each.definition is not op]
    for turn, name in enumerate(FORMATS):
        # Each weight meets half of the row counts, and another half in the next format.
        shapes = [(M, N, K) for i, (N, K) in enumerate(WEIGHTS) for M in ROWS[(i + turn) % 2 :: 2]]
        signature = op.formats(platform)[name]
        yield f"Other models: {name}", [Workload(op, signature, dict(zip("MNK", s, strict=True))) for s in shapes]


def compare(workload: Workload, device: torch.device) -> dict[str, Any]:
    op, signature = workload.definition, workload.signature
    decision = explain_call(op, signature, workload.shape)
    request, chosen = tuning_request(decision), decision.candidates[0]
    assert request is not None
    trials = run_trials(request, op, [workload.shape], device)
    return {
        "op": op.name,
        "signature": str(signature),
        "shape": dict(workload.shape),
        "chosen": chosen.label,
        "chosen_us": next(t.time_us for t in trials if (t.kernel, t.config) == (chosen.name, chosen.config)),
        "ranked_us": next(t.time_us for t in trials if (t.kernel, t.config) == (request.candidates[0].name, None)),
        "best_kernel_us": min(trial.time_us for trial in trials if trial.config is None),
        "best_launch_us": min(trial.time_us for trial in trials),
        "trials": [trial.to_dict() for trial in trials],
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--group", default="", help="only the groups whose name has this in it")
    parser.add_argument("--export", type=Path, metavar="PATH", help="also write every trial as JSON")
    args = parser.parse_args()
    if args.export and args.export.is_file():
        parser.error(f"{args.export} exists; give another path, or delete it")
    platform = current_platform()
    if platform.is_cpu:
        parser.error("this needs a GPU")
    load_builtin_kernels()

    rows, results, missed = [], dict[str, list[dict[str, Any]]](), False
    for name, workloads in groups(platform):
        if args.group in name:
            found = results[name] = []
            with progress() as update:
                for done, workload in enumerate(workloads):
                    update(done, len(workloads), workload.label)
                    found.append(compare(workload, torch.device("cuda")))
            pairs = ("chosen_us", "best_kernel_us"), ("chosen_us", "best_launch_us"), ("ranked_us", "best_launch_us")
            ratios = [[each[ours] / each[best] for each in found] for ours, best in pairs]
            figures = [*map(statistics.geometric_mean, ratios), max(ratios[1])]
            rows.append([name, str(len(found)), *(f"{figure:.3f}" for figure in figures)])
            missed |= figures[1] > TARGET
            if args.export:
                args.export.write_text(json.dumps(results))
    headers = ["Shapes", "Count", "Over best kernel", "Over best launch", "Priorities alone", "Worst"]
    print(platform.device_name, format_table(headers, rows, right=headers[1:], width=120), sep="\n")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
