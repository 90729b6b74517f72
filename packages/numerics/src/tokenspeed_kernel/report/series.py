"""What a chart draws, and the styles that it shares with its legend."""

from __future__ import annotations

import attrs

COLOURS = (
    "#2f6db5",
    "#e8833a",
    "#2a9d6f",
    "#8a5fc2",
    "#d4568f",
    "#36b3cc",
    "#c9a814",
    "#8c5a3c",
    "#86b83f",
    "#27345c",
    "#f0a9a0",
    "#9aa3af",
)
# As matplotlib names a marker, and as the legend prints it.
_MARKERS = (("o", "●"), ("s", "■"), ("^", "▲"), ("D", "◆"), ("v", "▼"))


def plottable(value: float) -> bool:
    """Whether a logarithmic axis has room for it. NaN is not."""
    return 1e-12 <= value <= 1e15


@attrs.frozen
class Point:
    x: float
    y: float
    tip: tuple[str, ...]
    """The lines that show under the pointer."""
    hollow: bool = False


@attrs.frozen
class Series:
    """Colours and markers repeat at different periods, so the first 60 styles all differ."""

    label: str
    style: int
    points: list[Point]

    @property
    def colour(self) -> str:
        return COLOURS[self.style % len(COLOURS)]

    @property
    def marker(self) -> str:
        return _MARKERS[self.style % len(_MARKERS)][0]

    @property
    def glyph(self) -> str:
        return _MARKERS[self.style % len(_MARKERS)][1]
