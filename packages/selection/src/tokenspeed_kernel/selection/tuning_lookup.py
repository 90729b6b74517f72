"""Finding the measurements that bear on one choice."""

from __future__ import annotations

import math
import statistics
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import attrs

from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import KernelSpec
from tokenspeed_kernel.selection.fingerprint import (
    architecture_key,
    device_key,
    libraries_of,
    library_versions,
    source_digest,
    versions_agree,
)
from tokenspeed_kernel.selection.log import warn_once
from tokenspeed_kernel.selection.measurement import Measurement, Trial
from tokenspeed_kernel.selection.shape_class import ShapeClass, plain_options
from tokenspeed_kernel.selection.tuner import TuningRequest, autotune_frozen, offered_launches
from tokenspeed_kernel.selection.tuning_store import current_store, shipped
from tokenspeed_kernel.selection.verification_record import is_verified
from tokenspeed_kernel.signature import FormatSignature

SHIPPED = "the shipped defaults"
# The `ShapeClass.distance` up to which a measurement is a better guess than the ranking. It was fitted on Hopper's
# GEMMs, by choosing for each weight from the measurements of the others.
_REACH = 3.0


def _fastest_first(trials: Iterable[Trial]) -> tuple[Trial, ...]:
    return tuple(sorted(trials, key=lambda trial: trial.time_us))


@attrs.frozen(kw_only=True)
class Evidence:
    """The trials behind a decision, fastest first. `shape` is the class that they were run on, or None for several."""

    origin: str
    device: str
    measured_at: str
    shape: ShapeClass | None
    trials: tuple[Trial, ...] = attrs.field(converter=_fastest_first)

    def verdict(self, kernel: str) -> Trial | None:
        """A kernel's fastest trial. If its own launch failed, that one: it may fall back on it at any time."""
        trials = [trial for trial in self.trials if trial.kernel == kernel]
        return next((trial for trial in trials if trial.config is None and trial.status != "timed"), None) or next(
            iter(trials), None
        )

    def to_dict(self) -> dict[str, Any]:
        return attrs.asdict(self) | {"trials": [trial.to_dict() for trial in self.trials]}

    def __str__(self) -> str:
        what = "as the geometric mean of the tuned shapes" if self.shape is None else f"at {self.shape}"
        when = f", {self.measured_at[:10]}" if self.measured_at else ""
        return f"{what} on {self.device}{when}, from {self.origin}"


def record_measurement(request: TuningRequest, trials: Sequence[Trial], *, strict: bool = False) -> Measurement:
    """Add a tuner's trials of one shape class to the tuning file. If all were skipped, they stay in memory.

    A file that cannot be written gives a warning, or with `strict` a `TuningFileError`.
    """
    if request.shape is None:
        raise ValueError("A measurement needs the shape class that it was made on, but the request has none")
    measurement = Measurement(
        op=request.op,
        signature=str(request.format_signature),
        shape=request.shape,
        device=device_key(request.platform),
        libraries=dict(library_versions()),
        sources={name: source_digest(name) for name in dict.fromkeys(trial.kernel for trial in trials)},
        measured_at=datetime.now(UTC).isoformat(timespec="seconds"),
        timing=request.timing,
        trials=tuple(trials),
    )
    current_store().add(measurement, strict=strict)
    return measurement


def is_tuned(request: TuningRequest, *, same_timing: bool = False) -> bool:
    """Whether the tuning file, as it is now, has a current verdict on each candidate for this very shape class."""
    if not autotune_frozen():  # Serving must not change course when another process stores something.
        current_store().refresh()
    alike = (
        measurement
        for measurement in _complete(request, _own(request))
        if measurement.timing == request.timing or not same_timing
    )
    return any(trial.status == "timed" for measurement in alike for trial in measurement.trials)


def find_evidence(request: TuningRequest) -> Evidence | None:
    """The nearest measurement that knows the best-ranked candidate. The user's comes before a shipped one."""
    own, origin, exact = _own(request), current_store().origin, request.serves_every_batch
    _report_stale(request, own)
    if request.shape is None:
        return _overall(request, _complete(request, own), origin)
    offers = [(measurement, origin) for measurement in own]
    if not exact:
        here = request.format_signature, request.platform
        offers += [(measurement, SHIPPED) for measurement in _shipped(request.op, *here)]
    distances = [request.shape.distance(measurement.shape) for measurement, _ in offers]
    for distance, position in sorted(zip(distances, range(len(offers)), strict=True)):
        if distance > (0 if exact else _REACH):
            break
        measurement, origin = offers[position]
        evidence = Evidence(
            origin=origin,
            device=measurement.device,
            measured_at=measurement.measured_at,
            shape=measurement.shape,
            trials=_applicable(request, measurement, origin),
        )
        if (verdict := evidence.verdict(request.candidates[0].name)) and verdict.status != "skipped":
            return evidence
    return None


def known_failures(request: TuningRequest) -> dict[str, str]:
    """What candidates raised on this model's sizes, at any batch. A verdict stands for as long as that kernel's code.

    One that was right on the request's very class is forgiven its other failures, unless it must serve every batch.
    """
    names, failures, passed = {spec.name for spec in request.candidates}, dict[str, str](), set[str]()
    for measurement in _from_here(request):
        shape = measurement.shape
        for trial in measurement.trials:
            if trial.config is not None or trial.kernel not in names or trial.was_wrong:
                continue
            if trial.status == "timed" and shape == request.shape and _is_current(measurement, trial.kernel):
                passed.add(trial.kernel)
            elif trial.status == "failed" and _is_current(measurement, trial.kernel):
                at_our_batch = attrs.evolve(shape, batch=request.shape.batch) if request.shape else shape
                if _matches(request, at_our_batch):
                    failures.setdefault(trial.kernel, trial.reason or "it failed")
    return {name: reason for name, reason in failures.items() if request.serves_every_batch or name not in passed}


def wrong_launches(spec: KernelSpec, signature: FormatSignature, platform: PlatformInfo) -> list[Trial]:
    """The kernel's trials that gave wrong values in this format, on any shape and any card of this architecture.

    One stands until the kernel's code or libraries change, or its launch passes on that very class and card.
    """
    found = current_store().index.get((f"{spec.family}.{spec.mode}", str(signature)), ())
    if not any(trial.kernel == spec.name and trial.was_wrong for each in found for trial in each.trials):
        return []
    digest, installed = source_digest(spec.name), library_versions()
    chip = device_key(platform) if platform.is_cpu else f"{architecture_key(platform)},"
    own_versions = {name: installed[name] for name in (libraries_of(spec) or {"torch"}) & installed.keys()}
    latest: dict[Hashable, Trial] = {}
    for each in sorted(found, key=lambda each: each.measured_at):
        same_libraries = all(each.libraries.get(name, version) == version for name, version in own_versions.items())
        if chip in each.device and each.sources.get(spec.name) == digest and same_libraries:
            judged = (t for t in each.trials if t.kernel == spec.name and (t.status == "timed" or t.was_wrong))
            latest |= {(each.shape, each.device, trial.label): trial for trial in judged}
    return [trial for trial in latest.values() if trial.was_wrong]


def _is_current(measurement: Measurement, kernel: str) -> bool:
    return measurement.sources.get(kernel) == source_digest(kernel)


def _on_this_device(request: TuningRequest) -> list[Measurement]:
    """The store's measurements of this op and format on this device, stale or not."""
    device = device_key(request.platform)
    stored = current_store().index.get((request.op, str(request.format_signature)), ())
    return [measurement for measurement in stored if measurement.device == device]


def _from_here(request: TuningRequest) -> list[Measurement]:
    """Those that were made with these libraries."""
    return [measurement for measurement in _on_this_device(request) if versions_agree(measurement.libraries)]


def _own(request: TuningRequest) -> list[Measurement]:
    """Those that are stale for no candidate, newest first."""
    found = _from_here(request)
    digests = {spec.name: source_digest(spec.name) for spec in request.candidates} if found else {}
    current = (measurement for measurement in found if not measurement.outdated(digests))
    return sorted(current, key=lambda measurement: measurement.measured_at, reverse=True)


def _report_stale(request: TuningRequest, own: Sequence[Measurement]) -> None:
    """Warn if this call was tuned on this device, but not since the code changed."""
    store = current_store()
    was_tuned = any(_matches(request, each.shape) for each in _on_this_device(request))
    if was_tuned and not any(_matches(request, each.shape) for each in own):
        warn_once(
            f"Measurements of {request.op} in {store.origin} are stale, because a kernel or a library has changed. "
            "They are kept, but their calls run untuned until `tskernel tune` measures them again.",
            key=("stale", store.origin, request.op),
        )


def _shipped(op: str, signature: FormatSignature, platform: PlatformInfo) -> list[Measurement]:
    """They come with the kernels' code, and are the best guess for any card of their architecture."""
    if platform.is_cpu:
        return []
    architecture = f"{architecture_key(platform)},"
    return [m for m in shipped().get((op, str(signature)), ()) if architecture in m.device]


def shipped_launches(
    spec: KernelSpec, signature: FormatSignature, platform: PlatformInfo
) -> list[tuple[ShapeClass, dict[str, Any]]]:
    """Each launch configuration that the shipped defaults may give a kernel, with the smallest class that takes it."""
    found: dict[str, tuple[ShapeClass, dict[str, Any]]] = {}
    measurements = _shipped(f"{spec.family}.{spec.mode}", signature, platform)
    for each in sorted(measurements, key=lambda each: math.prod(each.shape.largest.values())):
        trials = [trial for trial in each.trials if trial.kernel == spec.name and trial.status == "timed"]
        best = min((trial.time_us for trial in trials), default=0)
        offered = offered_launches(spec, signature, each.shape, platform) if len(trials) > 1 else []
        for config in (trial.config for trial in trials if trial.time_us == best):
            if config is not None and config in offered:
                found.setdefault(repr(sorted(config.items())), (each.shape, dict(config)))
    return list(found.values())


def _complete(request: TuningRequest, measurements: Sequence[Measurement]) -> list[Measurement]:
    """Those of the request's class that cover every candidate."""
    names = {spec.name for spec in request.candidates}
    return [each for each in measurements if _matches(request, each.shape) and each.kernels >= names]


def _matches(request: TuningRequest, shape: ShapeClass) -> bool:
    """A request without a class matches any whose options agree with its traits."""
    if request.shape is not None:
        return shape == request.shape
    traits = plain_options(request.traits)
    return all(traits.get(name, value) == value for name, value in shape.options.items())


def _applicable(request: TuningRequest, measurement: Measurement, origin: str) -> Iterator[Trial]:
    """A launch configuration counts only if the kernel offers it here, on a like card and with the same compiler.

    A shipped one counts with any compiler if it has been checked, or will be before its first use, as no plan's is.
    """
    like_card = measurement.device.endswith(device_key(request.platform).rpartition(",")[2])
    for spec in request.candidates:
        trials = [trial for trial in measurement.trials if trial.kernel == spec.name]
        trusted = like_card and len(trials) > 1
        if trusted and not _same_versions(spec, measurement.libraries):
            here = request.platform, request.format_signature
            trusted = origin == SHIPPED and (not request.planned or is_verified(spec, *here))
        offered = request.launch_configs(spec) if trusted else []
        wrong = [t.config for t in wrong_launches(spec, request.format_signature, request.platform)] if offered else []
        for trial in trials:
            if trial.config is None or (
                trial.config in offered and (trial.status != "timed" or trial.config not in wrong)
            ):
                yield trial


def _same_versions(spec: KernelSpec, measured: Mapping[str, str]) -> bool:
    installed = library_versions()
    return all(installed.get(name, measured.get(name)) == measured.get(name) for name in libraries_of(spec))


def _overall(request: TuningRequest, measurements: Sequence[Measurement], origin: str) -> Evidence | None:
    """For a choice that must serve every shape, such as a fused MoE's plan."""
    trials = []
    for spec in request.candidates:
        own = [t for m in measurements for t in m.trials if t.kernel == spec.name and t.config is None]
        if untimed := [trial for trial in own if trial.time_us == math.inf]:
            trials.append(min(untimed, key=lambda trial: trial.status != "failed"))
        elif own:
            trials.append(Trial(spec.name, time_us=statistics.geometric_mean(trial.time_us for trial in own)))
    if not trials or (trials[0].kernel, trials[0].status) == (request.candidates[0].name, "skipped"):
        return None
    newest = measurements[0]
    return Evidence(origin=origin, device=newest.device, measured_at=newest.measured_at, shape=None, trials=trials)
