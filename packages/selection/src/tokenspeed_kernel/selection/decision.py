"""The one decision procedure behind selection, overrides, errors and explanations, and the cache of its answers."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import attrs

from tokenspeed_kernel.platform import Platform, PlatformInfo, library_failures
from tokenspeed_kernel.registry import KernelRegistry, KernelSpec, misfits
from tokenspeed_kernel.registry.fit import withdrawn
from tokenspeed_kernel.selection import errors
from tokenspeed_kernel.selection.explanation import Candidate, DecidedBy, Explanation, Rejection
from tokenspeed_kernel.selection.log import log_verbose, warn_once
from tokenspeed_kernel.selection.overrides import report_misspelt_operators
from tokenspeed_kernel.selection.policy import objective_tag
from tokenspeed_kernel.selection.ranking import _rank_by_objective
from tokenspeed_kernel.selection.request import Request, Settings, _make_cache_key, settings_for
from tokenspeed_kernel.selection.scope import Scope
from tokenspeed_kernel.selection.timed_choice import Findings, consult_measurements
from tokenspeed_kernel.selection.tuning_lookup import wrong_launches


@attrs.frozen(unsafe_hash=True)
class SelectedKernel:
    """The kernel that selection chose. Calling it calls `impl`, to which a tuned `config` is already bound."""

    name: str
    impl: Callable[..., Any] = attrs.field(hash=False, repr=False)
    spec: KernelSpec = attrs.field(
        default=attrs.Factory(lambda self: KernelSpec(self.name, "unknown", "unknown"), takes_self=True),
        hash=False,
        repr=False,
    )
    config: Mapping[str, Any] | None = attrs.field(default=None, hash=False, repr=False)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.impl(*args, **kwargs)


@attrs.frozen(eq=False)
class Resolution:
    explanation: Explanation
    kernel: SelectedKernel | None
    provisional: bool = False


_store_lock = threading.Lock()


def resolve(request: Request, platform: PlatformInfo, scope: Scope, variable_value: str | None) -> Resolution:
    """The cached decision, or a fresh one. Failures and provisional answers are returned but not cached."""
    while True:
        # Read before anything that the decision depends on, so that a change made meanwhile is noticed.
        generation, platform_generation = KernelRegistry.generation, Platform.generation
        registry = KernelRegistry.get()
        settings = settings_for(request, scope, variable_value)
        report_misspelt_operators()
        key = (
            *_make_cache_key(
                request.family,
                request.mode,
                request.format_signature,
                platform.fingerprint,
                settings.objective,
                request.features,
                request.traits,
                request.solution,
            ),
            settings,
            request.shape,
            request.kernel,
            frozenset(library_failures()),
        )
        cached: Resolution | None = registry.cache_get(key)
        if cached is not None:
            return cached

        explanation, provisional = decide(registry, request, platform, settings)
        if explanation.selected is None:
            return Resolution(explanation, None)
        spec, config = explanation.candidates[0].spec, explanation.candidates[0].config
        impl = registry.get_impl(spec.name)
        if impl is not None and registry.get_by_name(spec.name) is spec:
            break
        # Another thread replaced or removed the winner in the meantime.

    if config is not None:
        impl = functools.partial(impl, config=MappingProxyType(config))
    resolution = Resolution(explanation, SelectedKernel(spec.name, impl, spec, config), provisional)
    with _store_lock:
        # Threads that decided at once all leave with the first answer, though their tuner's timings may differ.
        first: Resolution | None = registry.cache_get(key)
        if first is not None:
            return first
        if platform_generation == Platform.generation and not provisional:
            registry.cache_put(key, resolution, generation=generation)
    log_verbose(
        f"Selected {spec.name} for {request.op} ({request.format_signature}) on "
        f"{platform.device_name}, by {explanation.decided_by}, with objective {settings.objective.value}"
    )
    return resolution


def decide(
    registry: KernelRegistry, request: Request, platform: PlatformInfo, settings: Settings
) -> tuple[Explanation, bool]:
    """Filter, rank and look at measurements. An override narrows the field, but its kernel must still fit.

    Also says whether the answer is provisional, because tuning had to wait.
    """
    specs = [
        spec for spec in registry.list_kernels(request.family, request.mode) if request.kernel in (None, spec.name)
    ]
    override = settings.override
    forced_name, solution = override_meaning(override.target, specs) if override else (None, request.solution)

    fitting, rejected = _filter(specs, request, platform, solution, forced_name)
    scored = _rank_by_objective(fitting, settings.objective, platform, request.traits)
    ranked = [Candidate(*pair, rank=rank) for rank, pair in enumerate(scored)]
    undecided = Explanation(
        family=request.family,
        mode=request.mode,
        format_signature=request.format_signature,
        platform=platform,
        features=request.features,
        traits=MappingProxyType(request.traits or {}),
        solution=solution,
        objective=settings.objective,
        objective_source=settings.objective_source,
        strategy=settings.strategy,
        override=override,
        candidates=tuple(ranked),
        rejected=tuple(rejected),
        shape=request.shape,
    )

    winner: Candidate | None = None
    decided_by: DecidedBy | None = None
    error, findings = None, Findings()
    notes: list[str] = []
    if override and forced_name is None and solution is None:
        error = errors.override_unknown(registry, request, override, fitting)
    elif forced_name:
        winner = next((candidate for candidate in ranked if candidate.name == forced_name), None)
        decided_by = "override" if winner else None
        if winner and (reason := _why_wrong(winner, undecided)):
            notes.append(f"{winner.name} runs because an override names it, though it was wrong when tuned: {reason}")
            warn_once(notes[-1])
    elif ranked:
        findings = consult_measurements(registry, undecided, request.device, planned=bool(request.kernel))
        wrong = {each.name: reason for each in ranked if (reason := _why_wrong(each, undecided))}
        ranked = [
            attrs.evolve(each, set_aside=wrong[each.name]) if each.name in wrong else findings.annotate(each)
            for each in ranked
        ]
        notes = [f"{each.name} is set aside: {each.set_aside}" for each in ranked if each.set_aside]
        if len(wrong) == len(ranked):
            error = errors.all_wrong(request, platform, wrong)
        else:
            _warn_of(wrong, undecided)
            winner, decided_by, notes = _best([each for each in ranked if each.name not in wrong], findings, notes)

    if winner:
        if not request.kernel:
            notes += _determinism_notes(winner, ranked, request, platform, settings)
        ranked = [winner, *(candidate for candidate in ranked if candidate is not winner)]
    elif override and not error:
        named = [each for each in rejected if each.name == forced_name or each.spec.solution == solution]
        error = errors.override_misfits(request, platform, override, named, _filter(specs, request, platform, None)[0])
    elif not error:
        error = errors.nothing_fits(registry, request, platform, rejected)
    if override and request.solution:
        notes.append(f"The override replaces the requested solution {request.solution!r}.")

    explanation = attrs.evolve(
        undecided,
        candidates=tuple(ranked),
        selected=winner.name if winner else None,
        decided_by=decided_by,
        notes=tuple(notes),
        error=error,
        evidence=findings.evidence,
    )
    return explanation, findings.provisional


def override_meaning(target: str, specs: Sequence[KernelSpec]) -> tuple[str | None, str | None]:
    """(kernel name, None) or (None, solution), or neither. Case is ignored where that leaves one reading."""
    names, solutions = {spec.name for spec in specs}, {spec.solution for spec in specs}
    for spell in (str, str.lower):
        if len(found := [name for name in names if spell(name) == spell(target)]) == 1:
            return found[0], None
        if len(found := [solution for solution in solutions if spell(solution) == spell(target)]) == 1:
            return None, found[0]
    return None, None


def _filter(
    specs: Sequence[KernelSpec],
    request: Request,
    platform: PlatformInfo,
    solution: str | None,
    forced: str | None = None,
) -> tuple[list[KernelSpec], list[Rejection]]:
    fitting, rejected = [], []
    for spec in specs:
        reasons = misfits(
            spec,
            platform=platform,
            format_signature=request.format_signature,
            features=request.features,
            solution=solution,
            traits=request.traits,
        )
        if not reasons:
            reasons = withdrawn(spec, platform, request.format_signature, request.traits or {}, solution or "")
        if spec.name == forced:  # Naming a withdrawn kernel is the way to run it, for instance to debug it.
            reasons = [reason for reason in reasons if reason.kind != "withdrawn"]
        if reasons:
            rejected.append(Rejection(spec, tuple(reasons)))
        else:
            fitting.append(spec)
    return fitting, rejected


def _why_wrong(candidate: Candidate, decision: Explanation) -> str | None:
    """A kernel whose own launch gave wrong values is out for the format, whatever the shape and the policy."""
    trials = wrong_launches(candidate.spec, decision.format_signature, decision.platform)
    return next((trial.reason or "it failed" for trial in trials if trial.config is None), None)


def _warn_of(wrong: Mapping[str, str], decision: Explanation) -> None:
    platform, signature = decision.platform, decision.format_signature
    for name, reason in wrong.items():
        warn_once(
            f"{name} is not used on {platform.device_name} for {signature} until its code changes, "
            f"as it was wrong when tuned: {reason}",
            key=("wrong", name, platform.target, signature),
        )


def _best(ranked: list[Candidate], findings: Findings, notes: list[str]) -> tuple[Candidate, DecidedBy, list[str]]:
    """The fastest candidate or, without times, the best-ranked one that is not known to raise."""
    notes = list(notes)
    decided_by: DecidedBy
    if timed := [each for each in ranked if each.time_us is not None]:
        winner = min(timed, key=lambda each: (each.time_us, each.rank))
        decided_by = "measurement" if findings.evidence else "tuner"
    else:
        standing = [each for each in ranked if not each.set_aside] or ranked
        winner, decided_by = standing[0], "ranking"
        notes += _tie_notes(standing)
    if winner.set_aside:
        warn_once(f"{winner.name} runs for want of another kernel, though it failed when tuned: {winner.set_aside}")
    if findings.why_untuned:
        fallback = "the ranking" if decided_by == "ranking" else "an earlier measurement"
        notes.insert(0, f"The strategy is autotune, but {findings.why_untuned}, so {fallback} decided.")
    return winner, decided_by, notes


def _tie_notes(ranked: list[Candidate]) -> list[str]:
    best, *rest = ranked
    tied = ", ".join(candidate.name for candidate in rest if candidate.score == best.score)
    return [f"{best.name} ties with {tied}, and wins by registration order."] if tied else []


def _determinism_notes(
    winner: Candidate, ranked: list[Candidate], request: Request, platform: PlatformInfo, settings: Settings
) -> list[str]:
    """Determinism is a promise rather than a preference, so a winner without the tag is also warned about."""
    if objective_tag(settings.objective) != "determinism" or winner.score.objective:
        return []
    tagged = ", ".join(candidate.name for candidate in ranked if candidate.score.objective)
    override = settings.override
    if tagged and all(candidate.set_aside for candidate in ranked if candidate.score.objective):
        cause = f"tuning set {tagged} aside"
    elif tagged and not (override and override.target.lower() == winner.name.lower()):
        cause = f"the {request.family} oracle scores it above {tagged}"
    elif override:
        cause = f"the override {override.target!r} (from {override.source}) allows no kernel that has it"
    else:
        within = f" of solution {request.solution!r}" if request.solution else ""
        cause = f"no kernel{within} that fits on {platform.device_name} has it"
    note = (
        f"The objective is {settings.objective.value}, but {request.op} runs {winner.name}, "
        f"which lacks the determinism tag: {cause}."
    )
    warn_once(note)
    return [note]
