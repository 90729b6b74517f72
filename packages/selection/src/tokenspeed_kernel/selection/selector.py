"""The ways to ask for a kernel: `Selector` and `select_kernel` with their fast paths, `explain`, and the warm-up."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs

from tokenspeed_kernel.platform import Platform, PlatformInfo, current_platform, platform_for_device
from tokenspeed_kernel.registry import MAY_HANG, KernelRegistry
from tokenspeed_kernel.selection.decision import Resolution, SelectedKernel, resolve
from tokenspeed_kernel.selection.errors import NoKernelFoundError
from tokenspeed_kernel.selection.explanation import Explanation, Rejection
from tokenspeed_kernel.selection.files import printable_lines
from tokenspeed_kernel.selection.first_use import FirstUseVerdict, for_graph, objection, verdict_on, withdraw
from tokenspeed_kernel.selection.log import logger, warn_once
from tokenspeed_kernel.selection.overrides import load_config_if_unread, unmatched_entry_notes
from tokenspeed_kernel.selection.policy import SelectionObjective
from tokenspeed_kernel.selection.request import Request, optional_name
from tokenspeed_kernel.selection.scope import Scope, current_scope
from tokenspeed_kernel.selection.shape_class import ShapeClass
from tokenspeed_kernel.selection.timed_choice import is_capturing
from tokenspeed_kernel.signature import FormatSignature

_MAX_SCOPES = 16
_MAX_SELECTORS = 4096


class Selector:
    """A request prepared once, for code that selects on every call.

    `get()` gives what `select_kernel` would give at that moment on `device`'s platform (by default the current
    platform). `prepare` is called before each answer that is not remembered, for instance to load kernels.
    With `kernel`, the name of one that was chosen beforehand, only its launch is left open and no override applies.
    """

    __slots__ = ("_answers", "_device", "_expected", "_platform", "_prepare", "_request", "_variable")

    def __init__(
        self,
        family: str,
        mode: str,
        format_signature: FormatSignature,
        *,
        device: Any = None,
        platform: PlatformInfo | None = None,
        features: Iterable[str] | None = None,
        objective: SelectionObjective | str = SelectionObjective.DEFAULT,
        traits: Mapping[str, Any] | None = None,
        solution: str | None = None,
        override: str | None = None,
        expected_kernel_name: str | None = None,
        prepare: Callable[[], object] | None = None,
        shape: ShapeClass | None = None,
        kernel: str | None = None,
    ) -> None:
        if device is not None and platform is not None:
            raise ValueError("Give a device or a platform, not both")
        self._request = Request(
            family, mode, format_signature, features, objective, traits, solution, override, shape, kernel, device
        )
        self._device = device
        self._platform = checked_platform(platform)
        self._expected = optional_name(expected_kernel_name)
        self._prepare = prepare
        name = self._request.override_variable
        self._variable = os.fsencode(name) if os.supports_bytes_environ else name
        # Per scope: the two generations and the variable's value that an answer holds for, and the answer.
        self._answers: dict[Scope, tuple[int, int, str | bytes | None, SelectedKernel]] = {}

    def get(self) -> SelectedKernel:
        """The kernel for this request now: the identical object for as long as nothing changes."""
        try:
            # os.environ.get costs several times this whole method, so look into the dict behind it.
            value = os.environ._data.get(self._variable)  # type: ignore[attr-defined]
        except AttributeError:
            value = os.environ.get(self._request.override_variable)
        answer = self._answers.get(current_scope())
        if answer is not None:
            generation, platform_generation, old_value, kernel = answer
            if (
                generation == KernelRegistry.generation
                and platform_generation == Platform.generation
                and old_value == value
            ):
                return kernel
        return self._refresh(value)

    def fall_back(self, name: str, reason: str) -> bool:
        """The kernel of this name could not be built for this request. Says whether `get()` now gives another.

        It stays if an override names it, or if no other fits.
        """
        decision = self._resolve(os.environ.get(self._request.override_variable)).explanation
        if decision.selected == name and decision.decided_by != "override" and len(decision.candidates) > 1:
            withdraw(decision, f"it cannot be built: {reason}")
            return True
        return decision.selected not in (name, None)

    def _resolve(self, value: str | bytes | None) -> Resolution:
        platform = self._platform or (current_platform() if self._device is None else platform_for_device(self._device))
        return resolve(self._request, platform, current_scope(), None if value is None else os.fsdecode(value))

    def _refresh(self, value: str | bytes | None) -> SelectedKernel:
        if self._prepare is not None:
            self._prepare()
        load_config_if_unread()
        generation, platform_generation, scope = KernelRegistry.generation, Platform.generation, current_scope()
        resolution = self._resolve(value)
        kernel, explanation, platform = resolution.kernel, resolution.explanation, resolution.explanation.platform
        if kernel is None:
            raise NoKernelFoundError(printable_lines(explanation.error or ""))
        # A kernel that was chosen beforehand was checked then.
        verdict = FirstUseVerdict() if self._request.kernel else verdict_on(explanation, self._device)
        if reason := objection(explanation, verdict, self._device):
            is_only_unchecked = not verdict.wrong and MAY_HANG not in kernel.spec.tags
            # A request without a shape may be a plan, and the weights of earlier plans are prepared for this kernel.
            withdraw(explanation, reason, every_call=bool(explanation.shape), is_unchecked=is_only_unchecked)
            return self._refresh(value)
        if verdict.unbuildable and self.fall_back(kernel.name, verdict.unbuildable):
            return self._refresh(value)
        if verdict.postponed and is_capturing():
            return for_graph(explanation, self._device)
        if kernel.spec.solution == "reference" and not (platform.is_cpu or self._request.kernel):
            _warn_of_reference(explanation)
        if self._expected not in (None, kernel.name):
            override = explanation.override
            cause = f" (override from {override.source})" if override else ""
            warn_once(
                f"{explanation.family}.{explanation.mode} selected {kernel.name!r}{cause} on {platform.device_name}, "
                f"but {self._expected!r} was expected. explain_selection() says why."
            )
        # A plain "cuda" means whichever device is current, which can change without notice.
        if str(self._device) != "cuda" and not (resolution.provisional or verdict.postponed):
            if len(self._answers) >= _MAX_SCOPES and scope not in self._answers:
                self._answers.clear()
            self._answers[scope] = (generation, platform_generation, value, kernel)
        return kernel

    def __repr__(self) -> str:
        return f"Selector({self._request.op}, {self._request.format_signature})"


def _warn_of_reference(decision: Explanation) -> None:
    """Once for each op and cause, unless it was asked for or measured to be fastest. The platform is one cause."""
    if decision.solution or decision.decided_by != "ranking":
        return

    def distance(rejection: Rejection) -> tuple[bool, bool, int]:
        kinds = [misfit.kind for misfit in rejection.misfits]
        return "portability" not in rejection.spec.tags, "signature" in kinds, len(kinds)

    op, platform = f"{decision.family}.{decision.mode}", decision.platform
    about: object = op
    if others := decision.candidates[1:]:
        why = others[0].set_aside or f"it ranks lower with the objective {decision.objective.value} or an oracle"
        cause = f"{others[0].name} fits, but {why}"
    elif decision.rejected:
        nearest = min(decision.rejected, key=distance)
        cause = f"No other kernel fits. The nearest is {textwrap.shorten(str(nearest), 300)}"
        if all(misfit.kind == "platform" for misfit in nearest.misfits):
            about, cause = nearest.misfits, f"{cause}. Other ops that need the same do so too"
        else:
            about = op, nearest.misfits
    else:
        cause = "It has no other kernel"
    warn_once(
        f"{op} runs its reference {decision.selected} on {platform.device_name}, which is very slow and may not be "
        f"capturable in a graph. {cause}. explain_selection() has the details.",
        key=("reference", platform.target, about),
    )


def checked_platform(platform: PlatformInfo | None) -> PlatformInfo | None:
    if platform is not None and not isinstance(platform, PlatformInfo):
        raise TypeError(
            "platform must be a PlatformInfo, such as builtin_platform('h100') or platform_for_device(device); "
            f"got {platform!r}"
        )
    return platform


# Keyed by the arguments as the caller spelt them, which is far cheaper than putting them in canonical form.
# Two spellings of one request get two selectors, and these share one answer through the registry's cache.
_selectors: dict[tuple[Any, ...], Selector] = {}


def select_kernel(
    family: str,
    mode: str,
    format_signature: FormatSignature,
    *,
    features: Iterable[str] | None = None,
    platform: PlatformInfo | None = None,
    objective: SelectionObjective | str = SelectionObjective.DEFAULT,
    traits: Mapping[str, Any] | None = None,
    solution: str | None = None,
    override: str | None = None,
    expected_kernel_name: str | None = None,
    shape: ShapeClass | None = None,
) -> SelectedKernel:
    """The best registered kernel that fits the request. A repeat call returns the identical object.

    Raises NoKernelFoundError, with what the nearest kernels need, when none fits or when an override names one that
    does not. A winner other than `expected_kernel_name` is logged once as a warning.
    """
    key: tuple[Any, ...] | None
    try:
        if features is not None and not isinstance(features, str):
            features = frozenset(features)
        where = None if platform is None else platform.fingerprint
        text = format_signature.text  # Hashing and comparing the signature itself would each be a Python call.
        key = (family, mode, text, features, where, objective, solution, override, expected_kernel_name, shape)
        if traits is not None:
            key = (key, *traits, *traits.values())
        selector = _selectors.get(key)
    except (AttributeError, TypeError):
        # Either a trait holds a list or a set, or an argument is wrong and Selector says which.
        key = selector = None
    if selector is None:
        selector = Selector(
            family,
            mode,
            format_signature,
            platform=platform,
            features=features,
            objective=objective,
            traits=traits,
            solution=solution,
            override=override,
            expected_kernel_name=expected_kernel_name,
            shape=shape,
        )
        if key is not None:
            if len(_selectors) >= _MAX_SELECTORS:
                _selectors.clear()
            _selectors[key] = selector
    return selector.get()


def explain(
    family: str,
    mode: str,
    format_signature: FormatSignature,
    *,
    features: Iterable[str] | None = None,
    platform: PlatformInfo | None = None,
    objective: SelectionObjective | str = SelectionObjective.DEFAULT,
    traits: Mapping[str, Any] | None = None,
    solution: str | None = None,
    override: str | None = None,
    shape: ShapeClass | None = None,
    kernel: str | None = None,
) -> Explanation:
    """The very decision that `select_kernel` acts on for these arguments. Does not raise when nothing fits."""
    request = Request(family, mode, format_signature, features, objective, traits, solution, override, shape, kernel)
    load_config_if_unread()
    platform = checked_platform(platform) or current_platform()
    explanation = resolve(request, platform, current_scope(), os.environ.get(request.override_variable)).explanation
    return attrs.evolve(explanation, notes=(*explanation.notes, *unmatched_entry_notes(family, mode)))


def explain_selection(
    family: str,
    mode: str,
    format_signature: FormatSignature,
    *,
    features: Iterable[str] | None = None,
    platform: PlatformInfo | None = None,
    objective: SelectionObjective | str = SelectionObjective.DEFAULT,
    traits: Mapping[str, Any] | None = None,
    solution: str | None = None,
    shape: ShapeClass | None = None,
) -> str:
    """`explain(...)` as text."""
    explanation = explain(
        family,
        mode,
        format_signature,
        features=features,
        platform=platform,
        objective=objective,
        traits=traits,
        solution=solution,
        shape=shape,
    )
    return str(explanation)


def warmup_selection(ops: Iterable[tuple[str, str, FormatSignature, Mapping[str, Any] | None]] | None = None) -> None:
    """Cache the selection for each (family, mode, signature, traits) on the current platform, skipping misses.

    Without `ops`, warms one signature per registered operator, among those that can run here.
    """
    if ops is None:
        for family, mode in KernelRegistry.get().list_operators():
            _warm_any_signature(family, mode)
        return
    for op in ops:
        if not isinstance(op, tuple | list) or len(op) != 4:
            raise ValueError(f"Each item of ops must be (family, mode, format_signature, traits or None); got {op!r}")
        _warm(*op)


def _warm_any_signature(family: str, mode: str) -> None:
    for spec in KernelRegistry.get().get_for_operator(family, mode, platform=current_platform()):
        for signature in sorted(spec.format_signatures, key=str):
            if _warm(family, mode, signature, None):
                return


def _warm(family: str, mode: str, signature: FormatSignature, traits: Mapping[str, Any] | None) -> bool:
    try:
        select_kernel(family, mode, signature, traits=traits)
    except NoKernelFoundError as error:
        logger.debug("Nothing to warm up: %s", error)
        return False
    return True
