"""From a matplotlib figure to an SVG element that can sit in a page beside others."""

from __future__ import annotations

import contextlib
import io
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING
from xml.etree import ElementTree

from tokenspeed_kernel.benchmark.report import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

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
