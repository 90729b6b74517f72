"""Measure the defaults that a vendor package ships for this GPU's architecture.

    python scripts/measure_defaults.py packages/kernels-nvidia/src/tokenspeed_kernel/providers/hopper.json

It tunes into the tuning file, so it can be interrupted, and then writes the part that selection needs. Install the
vendor libraries first. After a change to a kernel of these ops, run it again with `--op` and that op.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from pathlib import Path

import attrs

from tokenspeed_kernel.benchmark.console import progress
from tokenspeed_kernel.benchmark.measure import Workload
from tokenspeed_kernel.numerics.definition import get_definition
from tokenspeed_kernel.platform import PlatformInfo, current_platform, library_failures
from tokenspeed_kernel.selection import Measurement, TuningFile, current_tuning_file
from tokenspeed_kernel.tuning import tune
from tokenspeed_kernel.workloads import load_model, model_workloads

MODELS = Path(__file__).parents[1] / "benchmarks" / "models"
ROWS = (1, 8, 16, 32, 64, 128, 256, 512, 1024, 4096)
FORMATS = ("bf16", "fp8-channel", "fp8-block")
WEIGHTS = (
    *((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)),  # Llama-3-8B
    *((1280, 8192), (8192, 1024), (7168, 8192), (8192, 3584)),  # Llama-3-70B on eight ranks
    *((5120, 2048), (2048, 4096)),  # Qwen3-30B-A3B
    *((2112, 7168), (3072, 1536), (7168, 2048), (512, 7168), (7168, 256)),  # DeepSeek-V3 on eight ranks
    *((1024, 1024), (16384, 2048)),
)
# Routers and heads are not quantized.
PLAIN_WEIGHTS = ((128, 2048), (256, 7168), (128256, 4096))
# Attention over a cache is left out, since its lengths are unknown. So are the ops whose only rival would need a build.
MODEL_OPS = ("moe.apply", "attention.mha_prefill")
LEAST_GAIN = 1.03
"""What a launch configuration must gain to be worth a compile of its own."""


def workloads(platform: PlatformInfo) -> Iterator[Workload]:
    op = get_definition("gemm", "mm")
    for name in FORMATS:
        for N, K in WEIGHTS + (PLAIN_WEIGHTS if name == "bf16" else ()):
            for M in ROWS if N < 100_000 else [M for M in ROWS if M <= 256]:
                yield Workload(op, op.formats(platform)[name], {"M": M, "N": N, "K": K})
    for name, tp in ("Llama-3-8B", 1), ("Qwen3-30B-A3B", 1), ("DeepSeek-V3", 8):
        model = load_model(str(MODELS / f"{name}.json"), tp=tp)
        calls = model_workloads(model, platform, batches=(4, 8, 16, 32, 64, 128), prefills=(128, 256, 512, 1024, 2048))
        yield from (call for call in calls if call.definition.name in MODEL_OPS)


def essence(measurement: Measurement) -> Measurement:
    """Each kernel's own launch, and its best configuration if that is clearly better and comes near the fastest."""
    timed = sorted((trial for trial in measurement.trials if trial.status == "timed"), key=lambda trial: trial.time_us)
    own = {trial.kernel: trial for trial in timed if trial.config is None}
    best = {trial.kernel: trial for trial in reversed(timed)}
    # The runner-up matters where a vendor library is not installed.
    tuned = [
        t for t in best.values() if t.time_us * LEAST_GAIN <= own[t.kernel].time_us and t.time_us < 2 * timed[0].time_us
    ]
    return attrs.evolve(
        measurement, sources={}, measured_at=measurement.measured_at[:10], trials=(*own.values(), *tuned)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--op", choices=("gemm.mm", *MODEL_OPS), help="measure this op alone, and keep the others")
    args = parser.parse_args()
    kept = [m for m in TuningFile(args.output).read().values() if m.op != args.op] if args.op else []
    chosen = (each for each in workloads(current_platform()) if args.op in (None, each.definition.name))
    with progress() as update:
        outcomes = tune(chosen, on_progress=update)
    if failures := library_failures():
        raise SystemExit(f"The defaults would lack the kernels of these libraries: {failures}")
    for outcome in outcomes:
        if faults := outcome.reason or "; ".join(
            f"{t.label}: {t.reason}" for t in outcome.trials if t.status == "failed"
        ):
            raise SystemExit(f"{outcome.workload.label}: {faults}")
    wanted = {
        (
            each.workload.definition.name,
            str(each.workload.signature),
            evidence.shape,
            evidence.device,
            evidence.measured_at,
        )
        for each in outcomes
        if (evidence := each.decision.evidence)
    }
    stored = TuningFile(current_tuning_file()).read().values()
    measured = [essence(m) for m in stored if (m.op, m.signature, m.shape, m.device, m.measured_at) in wanted]
    args.output.write_text(TuningFile.text([*kept, *measured]))


if __name__ == "__main__":
    main()
