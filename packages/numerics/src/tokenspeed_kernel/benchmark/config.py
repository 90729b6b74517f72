"""The settings of a benchmark run, and the choices for a model's workloads. `--help` reads them, so no torch here."""

from __future__ import annotations

import numbers

import attrs

from tokenspeed_kernel.profiling import ProfilingConfig

__all__ = ["PROTON_CHOICES", "BenchmarkConfig"]

PROTON_CHOICES: dict[str, tuple[str | None, ...]] = {
    "data": ("tree", "trace"),
    "backend": (None, "cupti", "roctracer"),
    "mode": (None, "pcsampling", "periodic_flushing"),
    "hook": (None, "triton"),
    "output_format": ("", "hatchet", "hatchet_msgpack", "chrome_trace"),
}
# `sample` compiles for each mix of numbers and tensors among its settings, and not for their values or for None.
SAMPLING_FORMS = ("numbers", "tensors")
CONTEXT, PAGE_SIZE = 2048, 64


@attrs.define
class BenchmarkConfig:
    """How each case is checked and timed.

    An iteration is one sample: a replay of the case's CUDA graph on a GPU, one call on a CPU. With `max_seconds`, a
    case stops sampling once it has used that long, after at least one sample.
    """

    warmup_iters: int = 10
    bench_iters: int = 100
    verify: bool = True
    percentiles: list[float] = attrs.Factory(lambda: [50.0, 90.0, 99.0])
    use_cuda_events: bool = True
    seed: int = 42
    proton_profile: bool = False
    proton_config: ProfilingConfig | None = None
    max_seconds: float | None = None

    def validate(self) -> None:
        """Raises a ValueError that starts with the name of the first field that is wrong."""
        for name, least in ("warmup_iters", 0), ("bench_iters", 1), ("seed", 0):
            value = getattr(self, name)
            _require(_is(value, numbers.Integral) and value >= least, name, f"an integer of at least {least}", value)
        for name in "verify", "use_cuda_events", "proton_profile":
            _require(isinstance(getattr(self, name), bool), name, "True or False", getattr(self, name))

        listed = isinstance(self.percentiles, list | tuple) and len(self.percentiles) > 0
        in_range = listed and all(_is(value, numbers.Real) and 0 <= value <= 100 for value in self.percentiles)
        _require(in_range, "percentiles", "a non-empty list of numbers from 0 to 100", self.percentiles)
        if self.max_seconds is not None:
            positive = _is(self.max_seconds, numbers.Real) and self.max_seconds > 0
            _require(positive, "max_seconds", "a positive number or None", self.max_seconds)

        proton = self.proton_config
        if proton is None:
            return
        _require(isinstance(proton, ProfilingConfig), "proton_config", "a ProfilingConfig or None", proton)
        _require(bool(proton.output), "proton_config.output", "a non-empty path", proton.output)
        for name, choices in PROTON_CHOICES.items():
            value = getattr(proton, name)
            _require(value in choices, f"proton_config.{name}", f"one of {', '.join(map(repr, choices))}", value)


def _is(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _require(condition: bool, name: str, wanted: str, value: object) -> None:
    if not condition:
        raise ValueError(f"{name} must be {wanted}, got {value!r}")
