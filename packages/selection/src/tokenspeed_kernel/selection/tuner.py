"""The protocol by which a higher layer lends its measurements to the AUTOTUNE strategy."""

from __future__ import annotations

import importlib
import json
import math
from collections.abc import Mapping
from typing import Any, Protocol

import attrs

from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import KernelRegistry, KernelSpec, provided
from tokenspeed_kernel.selection.log import warn_once
from tokenspeed_kernel.selection.policy import AutotuneParams, SelectionObjective, objective_tag
from tokenspeed_kernel.selection.scope import without_tuning
from tokenspeed_kernel.selection.shape_class import ShapeClass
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
    shape: ShapeClass | None = None
    device: Any = None
    """Where the call's tensors are, if the request came from an op."""
    planned: bool = False
    """The kernel was chosen beforehand, and only its launch is open."""

    @property
    def op(self) -> str:
        return f"{self.family}.{self.mode}"

    @property
    def timing(self) -> str:
        """Either "device", which leaves out the cost of launching, or "wall_clock"."""
        return "device" if self.params.use_cuda_events and not self.platform.is_cpu else "wall_clock"

    @property
    def serves_every_batch(self) -> bool:
        """Under `determinism`, whose promise of the same bits in any batch allows only one choice."""
        return objective_tag(self.objective) == "determinism"

    def launch_configs(self, spec: KernelSpec) -> list[dict[str, Any]]:
        """Those that a kernel offers for this class. None under `determinism`, as they reorder the accumulation."""
        if self.shape is None or self.serves_every_batch:
            return []
        return offered_launches(spec, self.format_signature, self.shape, self.platform)


def offered_launches(
    spec: KernelSpec, signature: FormatSignature, shape: ShapeClass, platform: PlatformInfo
) -> list[dict[str, Any]]:
    """Each as it comes back from the tuning file."""
    if spec.launch_configs is None:
        return []
    try:
        offered = spec.launch_configs(signature, {**shape.options, **shape.largest}, platform)
        return [json.loads(json.dumps(dict(config), allow_nan=False)) for config in offered]
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        message = f"{spec.name} keeps its own launch, as its launch_configs failed with {reason}"
        warn_once(message, key=("configs", spec.name))
        return []


class CannotTune(Exception):
    """Raised by a tuner to say why it times nothing. The explanation gives the reason, and there is no warning."""

    def __init__(self, reason: str, *, for_now: bool = False) -> None:
        """With `for_now`, the next such call asks again."""
        super().__init__(reason)
        self.for_now = for_now


class Tuner(Protocol):
    def measure(self, request: TuningRequest) -> Mapping[str, float] | None:
        """Microseconds per call by kernel name, or None when nothing can be timed. The fastest kernel wins.

        Leave out a candidate that is wrong or raises. The platform may be a simulated one. The same request can
        come again, from any thread, after the selection cache has dropped it: remember what was measured.
        To have it stored, pass it to `record_measurement` and return None.
        """


class _ProvidedTuner:
    """The tuner that an installed package names in its provider file. It is imported when first needed."""

    def measure(self, request: TuningRequest) -> Mapping[str, float] | None:
        for module in provided("TUNERS"):
            tuner: Tuner = importlib.import_module(module).TUNER
            return tuner.measure(request)
        raise CannotTune("no tuner is installed (tskernel-numerics has one)")


_tuner: Tuner | None = _ProvidedTuner()
_frozen = False


def freeze_autotuning() -> None:
    """Time nothing more in this process. What has been measured stays in use."""
    global _frozen
    _frozen = True


def unfreeze_autotuning() -> None:
    """Allow tuning again, also for the shapes that were first seen while it was frozen."""
    global _frozen
    if _frozen:
        _frozen = False
        KernelRegistry.get().clear_cache()


def autotune_frozen() -> bool:
    return _frozen


def set_tuner(tuner: Tuner | None) -> Tuner | None:
    """Install the process's tuner (None removes it), drop every cached selection and return the previous tuner."""
    global _tuner
    if tuner is not None and (isinstance(tuner, type) or not callable(getattr(tuner, "measure", None))):
        raise TypeError(f"tuner must be an object with a measure(request) method, or None; got {tuner!r}")
    previous, _tuner = _tuner, tuner
    KernelRegistry.get().clear_cache()
    return previous


def consult_tuner(request: TuningRequest) -> tuple[dict[str, float], str | None, bool]:
    """The candidates' usable times in ranking order and, if there are none, why, and whether to ask again."""
    tuner = _tuner
    if tuner is None:
        return {}, "no tuner is installed", False
    try:
        with without_tuning():
            measured = tuner.measure(request) or {}
        times = {spec.name: float(measured[spec.name]) for spec in request.candidates if spec.name in measured}
    except CannotTune as reason:
        return {}, str(reason), reason.for_now
    except Exception as error:
        failure = f"the tuner failed with {type(error).__name__}: {error}"
        warn_once(f"{request.op} falls back to the ranking: {failure}", key=("tuner", request.op, type(error).__name__))
        return {}, failure, False
    times = {name: time for name, time in times.items() if 0 <= time < math.inf}
    return times, None if times else "the tuner could time no candidate", False
