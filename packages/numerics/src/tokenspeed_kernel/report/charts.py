"""The page's three kinds of chart.

matplotlib is given numbers and our own words only. Names from files go into the page's legends and into tooltips, where
they wrap, need no font of matplotlib's, and cannot be taken for mathtext.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import math
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING
from xml.etree import ElementTree

from tokenspeed_kernel.benchmark.report import figure, printable
from tokenspeed_kernel.report.breakdown import Breakdown
from tokenspeed_kernel.report.series import COLOURS, Roofline, Series, Sweep

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure

_CEILING = "#374151"
_MOST_BARS = 16
Tips = Mapping[str, Sequence[Sequence[str]]]
"""By an artist's `gid`, the lines of a tooltip for each of its markers or patches."""

_INK, _RULE = "#4b5563", "#c6ccd5"
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "tskernel",
    "text.parse_math": False,
    "text.color": _INK,
    "font.size": 9,
    "axes.labelcolor": _INK,
    "axes.edgecolor": _RULE,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e9ecf1",
    "xtick.labelcolor": _INK,
    "ytick.labelcolor": _INK,
    "xtick.bottom": False,
    "ytick.left": False,
}
_FONT = re.compile(r"font[\w-]*:[^;]*;? ?")
_settings_lock = threading.Lock()


def part_colour(rank: int) -> str:
    """The cheapest parts share the last colour, a grey."""
    return COLOURS[min(rank, len(COLOURS) - 1)]


class Charts:
    """Draws the charts of one page, each with ids of its own. Use it within `chart_style`."""

    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self._tips: dict[str, list[Sequence[str]]] = {}

    def roofline(self, roofline: Roofline) -> str:
        canvas, axes = _canvas(480, 310, left=64, bottom=42)
        xs = [point.x for series in roofline.series for point in series.points]
        ys = [point.y for series in roofline.series for point in series.points]
        slope, peaks = (roofline.bandwidth_gb_s or 0) / 1e3, list(roofline.peaks)
        ridges = [peak / slope for peak in peaks if slope]
        left, right = min(xs + [ridge / 100 for ridge in ridges]) / 2, 3 * max(xs + ridges)
        top = 3 * max(ys + (peaks or [slope * right / 2]))
        bottom = min(ys + peaks + ([2 * slope * left] if slope else [])) / 2
        _log_axes(axes, (left, right), (bottom, top))
        axes.set(xlabel="Arithmetic intensity (FLOP/byte)", ylabel="TFLOP/s")

        if slope:
            end = max(ridges, default=right)
            axes.plot([left, end], [slope * left, slope * end], color=_CEILING, linewidth=1.3)
            middle = math.sqrt(left * min(ridges, default=right))
            run, rise = axes.transData.transform((end, slope * end)) - axes.transData.transform((left, slope * left))
            axes.annotate(
                f"Memory {slope * 1e3:g} GB/s",
                (middle, slope * middle),
                xytext=(-4, 6),
                textcoords="offset points",
                ha="center",
                rotation=math.degrees(math.atan2(rise, run)),
                rotation_mode="anchor",
            )
        for peak, kind in roofline.peaks.items():
            axes.plot([peak / slope if slope else left, right], [peak, peak], color=_CEILING, linewidth=1.3)
            axes.plot([left, right], [peak, peak], color=_CEILING, linewidth=0.6, linestyle=":")
            # Names go over the slope, where no point can be. Only the highest is above its line, as they may be close.
            lift = 4 if peak == peaks[-1] else -10
            label = f"{kind} {peak:g} TFLOP/s".strip()
            axes.annotate(label, (left, peak), xytext=(4, lift), textcoords="offset points")
        for series in roofline.series:
            self._markers(axes, series, size=5 if len(xs) < 500 else 3.5)
        return self._finish(canvas, "Roofline: TFLOP/s against FLOPs per byte")

    def sweep(self, sweep: Sweep) -> str:
        canvas, axes = _canvas(270, 170, left=46, bottom=34)
        xs = sorted({point.x for series in sweep.series for point in series.points})
        ys = [point.y for series in sweep.series for point in series.points]
        margin = (xs[-1] / xs[0]) ** 0.05
        # At least a factor of two in time, so that noise does not look like a trend.
        room = max((max(ys) / min(ys)) ** 0.08, math.sqrt(2 * min(ys) / max(ys)))
        _log_axes(axes, (xs[0] / margin, xs[-1] * margin), (min(ys) / room, max(ys) * room), _spaced(xs))
        axes.set(xlabel=sweep.axis, ylabel="µs")
        for series in sweep.series:
            line = [point.x for point in series.points], [point.y for point in series.points]
            axes.plot(*line, color=series.colour, linewidth=1.3)
            self._markers(axes, series, size=4.5)
        return self._finish(canvas, f"Time against batch size: {sweep.op} {sweep.format} {sweep.geometry}")

    def breakdown(self, breakdown: Breakdown) -> str:
        """A bar of shares for each batch size, or for an even choice of them if there are many."""
        batches = breakdown.batches[:: math.ceil(len(breakdown.batches) / _MOST_BARS)]
        canvas, axes = _canvas(480, 34 + 26 * len(batches), left=76, bottom=24, right=78)
        parts = list(breakdown.times_us)
        named, rest = parts[: len(COLOURS) - 1], parts[len(COLOURS) - 1 :]
        segments = [(part, [part]) for part in named] + [(rest[0] if len(rest) == 1 else "other parts", rest)]
        for row, batch in enumerate(batches):
            total, start = breakdown.total_us(batch), 0.0
            for rank, (label, members) in enumerate(segments):
                if time := sum(breakdown.times_us[part].get(batch) or 0.0 for part in members):
                    share, gid = time / total, self._tipped([(label, f"{figure(time)} µs, {time / total:.0%}")])
                    axes.barh(row, share, 0.72, start, color=part_colour(rank), ec="white", lw=0.5, gid=gid)
                    start += share
            label = ("" if breakdown.is_complete(batch) else "> ") + _duration(total)
            axes.text(1.015, row, label, va="center")
        axes.set(xlim=(0, 1), ylim=(len(batches) - 0.5, -0.5))
        axes.set_xticks([0, 0.25, 0.5, 0.75, 1], ["0", "25%", "50%", "75%", "100%"])
        axes.set_yticks(range(len(batches)), [breakdown.batch_label(batch) for batch in batches])
        axes.spines[:].set_visible(False)
        return self._finish(canvas, f"Each part's share of {breakdown.subject}")

    def _markers(self, axes: Axes, series: Series, size: float) -> None:
        for hollow in (True, False):
            if points := [point for point in series.points if point.hollow == hollow]:
                axes.plot(
                    [point.x for point in points],
                    [point.y for point in points],
                    linestyle="none",
                    marker=series.marker,
                    markersize=size,
                    color=series.colour,
                    markerfacecolor="white" if hollow else series.colour,
                    zorder=3 if hollow else 4,
                    gid=self._tipped([point.tip for point in points]),
                )

    def _tipped(self, tips: list[Sequence[str]]) -> str:
        gid = f"tips{len(self._tips)}"
        self._tips[gid] = tips
        return gid

    def _finish(self, canvas: Figure, description: str) -> str:
        tips, self._tips = self._tips, {}
        return inline_svg(canvas, f"chart{next(self._numbers)}", description, tips)


def _canvas(width: int, height: int, *, left: int, bottom: int, right: int = 12) -> tuple[Figure, Axes]:
    """Sizes are in points. Margins are fixed, because a layout engine would double the time of each chart."""
    from matplotlib.figure import Figure

    canvas = Figure(figsize=(width / 72, height / 72), dpi=72)
    axes = canvas.add_axes((left / width, bottom / height, 1 - (left + right) / width, 1 - (bottom + 8) / height))
    axes.xaxis.set_label_coords(0.5, -(bottom - 13) / (height - bottom - 8))
    axes.yaxis.set_label_coords(-(left - 11) / (width - left - right), 0.5)
    return canvas, axes


def _log_axes(axes: Axes, x: tuple[float, float], y: tuple[float, float], x_ticks: Sequence[float] = ()) -> None:
    axes.set(xscale="log", yscale="log", xlim=x, ylim=y)
    axes.minorticks_off()
    _ticks(axes.xaxis, x_ticks or _round_numbers(*x))
    _ticks(axes.yaxis, _round_numbers(*y))
    axes.grid(True)


def _ticks(axis: Axis, values: Sequence[float]) -> None:
    axis.set_ticks(values, [f"{value / 1e6:.3g}M" if value >= 1e6 else f"{value:g}" for value in values])


def _round_numbers(low: float, high: float) -> list[float]:
    """At most eight, as fine as will fit."""
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for steps in ((1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8), (1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,)):
        values = [value for power in powers for step in steps if low <= (value := step * 10.0**power) <= high]
        if len(values) <= 6:
            break
    return values[:: math.ceil(len(values) / 8) or 1]


def _spaced(sizes: Sequence[float]) -> list[float]:
    """The measured sizes, without those whose labels would touch a larger one's."""
    gap, kept = (sizes[-1] / sizes[0]) ** (1 / 7.5), [sizes[-1]]
    for size in reversed(sizes[:-1]):
        if kept[-1] / size >= gap:
            kept.append(size)
    return kept[::-1]


def _duration(us: float) -> str:
    scale, unit = (1e6, "s") if us >= 1e6 else (1e3, "ms") if us >= 1e3 else (1, "µs")
    return f"{figure(us / scale)} {unit}"


@contextlib.contextmanager
def chart_style() -> Iterator[None]:
    """Sets aside the user's matplotlib settings, which belong to the whole process, and puts them back."""
    import matplotlib.style

    with _settings_lock, matplotlib.style.context(["default", _STYLE]):
        yield


def inline_svg(figure: Figure, prefix: str, description: str, tips: Tips) -> str:
    """Every id starts with `prefix`. Sizes and fonts are left to the page's style sheet."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", transparent=True)
    root = ElementTree.fromstring(buffer.getvalue())
    for element in root.iter():  # HTML knows SVG's elements without their namespaces.
        element.tag = element.tag.rpartition("}")[2]
        element.attrib = {name.rpartition("}")[2]: value for name, value in element.attrib.items()}
    for element in list(root.iter()):
        element[:] = [child for child in element if child.tag not in ("metadata", "style")]
        element.tail = None
        if element.tag == "text":
            element.set("style", _FONT.sub("", element.get("style", "")))
        else:
            element.text = None
        if "d" in element.attrib:
            element.set("d", " ".join(element.attrib["d"].split()))
    for element in list(root.iter()):
        _rename(element, prefix, tips)
    root.attrib = {"viewBox": root.attrib["viewBox"], "role": "img", "aria-label": printable(description)}
    return ElementTree.tostring(root, encoding="unicode")


def _rename(element: ElementTree.Element, prefix: str, tips: Tips) -> None:
    name = element.attrib.pop("id", "")
    if name in tips:
        for mark, lines in zip(list(element.iter("use")) or [element], tips[name], strict=True):
            ElementTree.SubElement(mark, "title").text = "\n".join(map(printable, lines))
    if name and element.tag != "g":  # Nothing refers to a group.
        element.set("id", f"{prefix}-{name}")
    for reference in ("href", "clip-path"):
        if reference in element.attrib:
            element.set(reference, element.attrib[reference].replace("#", f"#{prefix}-"))
