"""The part of a decision that goes by times: whom to compare, and what the store or the tuner says of them."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from types import MappingProxyType

import attrs

from tokenspeed_kernel.registry import KernelRegistry
from tokenspeed_kernel.selection.explanation import Candidate, Explanation
from tokenspeed_kernel.selection.policy import SelectionStrategy, active_policy, get_selection_policy, objective_tag
from tokenspeed_kernel.selection.tuner import TuningRequest, autotune_frozen, consult_tuner
from tokenspeed_kernel.selection.tuning_lookup import Evidence, find_evidence, is_tuned, known_failures

# Determinism includes the same bits in any batch, so one choice, timed at this size, serves them all.
_INVARIANT_BATCH = 64


@attrs.frozen
class Findings:
    """Either `evidence` or, from a tuner that stores nothing, bare `times`."""

    evidence: Evidence | None = None
    times: Mapping[str, float] = attrs.field(factory=dict)
    failures: Mapping[str, str] = attrs.field(factory=dict)
    why_untuned: str | None = None
    provisional: bool = False
    """The same request may yet be tuned, so this answer is not to be remembered."""

    def annotate(self, candidate: Candidate) -> Candidate:
        if candidate.name in self.failures:
            return attrs.evolve(candidate, set_aside=self.failures[candidate.name])
        verdict = self.evidence.verdict(candidate.name) if self.evidence else None
        if verdict is None or verdict.status == "skipped":
            return attrs.evolve(candidate, time_us=self.times.get(candidate.name))
        if verdict.status == "failed":
            return attrs.evolve(candidate, set_aside=verdict.reason or "it failed")
        return attrs.evolve(candidate, time_us=verdict.time_us, config=verdict.config)


def tuning_request(decision: Explanation) -> TuningRequest | None:
    """What a tuner would be asked about this decision. None if nothing fits, or no kernel serves `determinism`."""
    ranked = sorted(decision.candidates, key=lambda candidate: candidate.rank)
    return _request(decision, _contenders(decision, ranked))


def _is_deterministic(decision: Explanation) -> bool:
    return objective_tag(decision.objective) == "determinism"


def _contenders(decision: Explanation, ranked: Sequence[Candidate]) -> Sequence[Candidate]:
    """Those that serve the objective. Without a deterministic one, timing would add one more thing that varies."""
    # An untried kernel could hang the device, so it is timed only where the ranking would run it anyway.
    ranked = [*ranked[:1], *(candidate for candidate in ranked[1:] if "untried" not in candidate.spec.tags)]
    tagged = [candidate for candidate in ranked if candidate.score.objective]
    return tagged if tagged or _is_deterministic(decision) else ranked


def _request(decision: Explanation, contenders: Sequence[Candidate]) -> TuningRequest | None:
    if not contenders:
        return None
    shape = decision.shape
    if shape is not None and _is_deterministic(decision):
        shape = attrs.evolve(shape, batch=dict.fromkeys(shape.batch, _INVARIANT_BATCH))
    return TuningRequest(
        family=decision.family,
        mode=decision.mode,
        format_signature=decision.format_signature,
        platform=decision.platform,
        features=decision.features,
        traits=MappingProxyType(dict(decision.traits)),
        objective=decision.objective,
        candidates=tuple(candidate.spec for candidate in contenders),
        params=get_selection_policy().autotune_params,
        shape=shape,
    )


def consult_measurements(registry: KernelRegistry, decision: Explanation, device: object, *, planned: bool) -> Findings:
    """`decision` has its candidates in ranking order, and no winner yet."""
    autotune, ranked = decision.strategy is SelectionStrategy.AUTOTUNE, decision.candidates
    if not autotune:
        # An oracle is the user's own word, which only a call for tuning outranks.
        ranked = tuple(candidate for candidate in ranked if candidate.score.oracle == ranked[0].score.oracle)
    request = _request(decision, _contenders(decision, ranked))
    if request is None:
        return Findings(why_untuned="no candidate is deterministic" if autotune else None)
    request = attrs.evolve(request, device=device, planned=planned)
    if not request.serves_every_batch:
        return _findings(request, autotune)

    # The first answer stands for every batch size, even if it was given during graph capture, untimed.
    names = tuple(spec.name for spec in request.candidates)
    key = (request.family, request.mode, request.format_signature, request.platform.fingerprint, request.shape, names)
    findings: Findings | None = registry.cache_get(key)
    if findings is None:
        fresh = attrs.evolve(_findings(request, autotune), provisional=False)
        registry.cache_put(key, findings := registry.cache_get(key) or fresh)
    return findings


def _findings(request: TuningRequest, autotune: bool) -> Findings:
    why_untuned, provisional = None, False
    if autotune and not is_tuned(request):
        if autotune_frozen():
            why_untuned = "tuning is frozen"
        elif is_capturing():
            why_untuned, provisional = "a graph is being captured", True
        else:
            times, why_untuned, provisional = consult_tuner(request)
            if times:
                return Findings(times=times)
            if is_tuned(request):
                why_untuned = None
    if not (autotune or active_policy().use_measurements):
        return Findings()
    return Findings(find_evidence(request), {}, known_failures(request), why_untuned, provisional)


def is_capturing() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and torch.cuda.is_initialized() and bool(torch.cuda.is_current_stream_capturing())
