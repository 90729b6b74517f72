"""Ask why selection gives the answer it does."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from tokenspeed_kernel.platform import PlatformInfo, current_platform
from tokenspeed_kernel.selection._config import load_config_if_unread, unmatched_entry_notes
from tokenspeed_kernel.selection._explanation import Explanation
from tokenspeed_kernel.selection._policy import SelectionObjective
from tokenspeed_kernel.selection._request import Request
from tokenspeed_kernel.selection._resolve import resolve
from tokenspeed_kernel.selection._scope import current_scope
from tokenspeed_kernel.selection._selector import checked_platform
from tokenspeed_kernel.selection._shape import ShapeClass
from tokenspeed_kernel.signature import FormatSignature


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
    return str(
        explain(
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
    )
