"""The protocol by which a higher layer lends its measurements to the AUTOTUNE strategy."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Protocol

import attrs

from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import KernelRegistry, KernelSpec
from tokenspeed_kernel.selection._log import warn_once
from tokenspeed_kernel.selection._policy import AutotuneParams, SelectionObjective
from tokenspeed_kernel.selection._scope import while_tuning
from tokenspeed_kernel.signature import FormatSignature


@attrs.frozen(kw_only=True, eq=False)
class TuningRequest:
    """One choice to make. `candidates` fit the request and respect the objective; the best-ranked comes first."""

    family: str
    mode: str
    format_signature: FormatSignature
    platform: PlatformInfo
    features: frozenset[str]
    traits: Mapping[str, Any]
    objective: SelectionObjective
    candidates: tuple[KernelSpec, ...]
    params: AutotuneParams


class Tuner(Protocol):
    def measure(self, request: TuningRequest) -> Mapping[str, float] | None:
        """Microseconds per call by kernel name, or None when nothing can be timed. The fastest kernel wins.

        Leave out a candidate that is wrong or raises. The platform may be a simulated one. The same request can
        come again, from any thread, after the selection cache has dropped it: remember what was measured.
        """


_tuner: Tuner | None = None


def set_tuner(tuner: Tuner | None) -> Tuner | None:
    """Install the process's tuner (None removes it), drop every cached selection and return the previous tuner."""
    global _tuner
    if tuner is not None and (isinstance(tuner, type) or not callable(getattr(tuner, "measure", None))):
        raise TypeError(f"tuner must be an object with a measure(request) method, or None; got {tuner!r}")
    previous, _tuner = _tuner, tuner
    KernelRegistry.get().clear_cache()
    return previous


def consult_tuner(request: TuningRequest) -> tuple[dict[str, float], str | None]:
    """The candidates' usable times in ranking order and, if there are none, why."""
    tuner = _tuner
    if tuner is None:
        return {}, "no tuner is installed"
    try:
        with while_tuning():
            measured = tuner.measure(request) or {}
        times = {spec.name: float(measured[spec.name]) for spec in request.candidates if spec.name in measured}
    except Exception as error:
        reason = f"the tuner failed with {type(error).__name__}: {error}"
        operator = f"{request.family}.{request.mode}"
        warn_once(f"{operator} falls back to the ranking: {reason}", key=("tuner", operator, type(error).__name__))
        return {}, reason
    times = {name: time for name, time in times.items() if 0 <= time < math.inf}
    return times, None if times else "the tuner could time no candidate"
