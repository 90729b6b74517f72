"""One set of tuned choices for all the ranks of a group."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import attrs

from tokenspeed_kernel.registry import KernelRegistry, load_builtin_kernels
from tokenspeed_kernel.selection.fingerprint import library_versions, source_digest, versions_agree
from tokenspeed_kernel.selection.log import logger
from tokenspeed_kernel.selection.measurement import Measurement
from tokenspeed_kernel.selection.tuner import freeze_autotuning
from tokenspeed_kernel.selection.tuning_store import current_store


def agree_on_tuning(group: Any = None) -> None:
    """Give each rank of a `torch.distributed` group (default: the world) the same measurements, and freeze tuning.

    Every rank must call it, once its warm-up is over and before it captures graphs. This is the only collective that
    tuning ever makes, so ranks may tune different shapes, or none, beforehand. Without a group it only freezes.
    """
    import torch.distributed as dist

    freeze_autotuning()
    if not (dist.is_available() and dist.is_initialized()):
        return
    if dist.get_rank(group) < 0:
        raise ValueError("agree_on_tuning: this process is not a member of the group")
    try:
        load_builtin_kernels()
        offer = _current_measurements()
    except Exception as error:  # The others are waiting, so this rank must take part whatever happens.
        logger.warning("This rank offers no measurements to the others: %s", error)
        offer = []
    offers: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(offers, (dict(library_versions()), [each.to_dict() for each in offer]), group=group)

    if any(versions != offers[0][0] for versions, _ in offers):
        logger.warning("The ranks have different libraries, so their choices can differ: %s", [v for v, _ in offers])
    current_store().settle(_merged(Measurement.from_dict(record) for _, records in offers for record in records))
    KernelRegistry.get().clear_cache()


def _current_measurements() -> list[Measurement]:
    store, registry = current_store(), KernelRegistry.get()
    store.refresh()
    found = [each for same_op in store.index.values() for each in same_op if versions_agree(each.libraries)]
    names = {name for each in found for name in each.kernels if registry.get_by_name(name)}
    digests = {name: source_digest(name) for name in names}
    current = (_still_true(each, each.outdated(digests)) for each in found)
    return [each for each in current if each.trials]


def _still_true(measurement: Measurement, outdated: set[str]) -> Measurement:
    """One changed kernel makes all the times stale, but not the failures of the others."""
    if not outdated:
        return measurement
    failed = tuple(trial for trial in measurement.trials if trial.status == "failed" and trial.kernel not in outdated)
    sources = {trial.kernel: measurement.sources.get(trial.kernel, "") for trial in failed}
    return attrs.evolve(measurement, trials=failed, sources=sources)


def _merged(measurements: Iterable[Measurement]) -> list[Measurement]:
    classes: dict[Hashable, list[Measurement]] = {}
    for each in measurements:
        classes.setdefault((each.op, each.signature, each.shape, each.device), []).append(each)
    return [_one_of(rivals) for rivals in classes.values()]


def _one_of(rivals: Sequence[Measurement]) -> Measurement:
    """The lowest rank's among those that cover the most kernels. What failed on any rank is set aside on all."""
    chosen = max(rivals, key=lambda each: len(each.kernels))
    trials, sources = {trial.label: trial for trial in chosen.trials}, dict(chosen.sources)
    for each in rivals:
        trials |= {trial.label: trial for trial in each.trials if trial.status == "failed"}
        sources = {**each.sources, **sources}
    return attrs.evolve(chosen, trials=tuple(trials.values()), sources=sources)
