"""Reads a small hand-typed YAML file into nodes, which keep their line numbers and construct no objects."""

from __future__ import annotations

import codecs
import re
import stat
from pathlib import Path
from typing import Any

import yaml

MAX_BYTES = 1_000_000
MAX_DEPTH = 20
MAX_NODES = 5000

# What word processors, chat programs and input methods put in place of ASCII.
_LOOKALIKES = str.maketrans(
    dict.fromkeys("\u201c\u201d\u201e\u00ab\u00bb", '"')
    | dict.fromkeys("\u2018\u2019\u201a", "'")
    | dict.fromkeys("\u00a0\u2002\u2003\u2007\u2009\u202f\u3000", " ")
    | dict.fromkeys("\u2010\u2011\u2013\u2014\u2212", "-")
    | dict.fromkeys("\u00ad\u200b\u200c\u200d\u200e\u200f\u2060\ufeff\x1a", "")
    | {chr(code + 0xFEE0): chr(code) for code in range(ord("!"), ord("~") + 1)}  # Full-width forms.
    | {"\uff1a": ": "}
)
_CODE_FENCE = re.compile(r"^[ \t]*```\w*[ \t]*$", re.MULTILINE)


class UnreadableError(Exception):
    """The whole file is unusable."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


class LimitError(UnreadableError):
    """The file is too much work to read."""


def read_text(path: Path) -> str:
    """The file's text without what editors and copying add to it. Every line keeps its number."""
    text = _decode(_read(path)).replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    return _CODE_FENCE.sub("", text.translate(_LOOKALIKES))


def tab_widths(text: str) -> tuple[int, ...]:
    """YAML forbids indenting with tabs. Their width matters only beside lines that are indented with spaces."""
    return (4, 8, 2) if "\t" in text and "\n " in text else (4,)


def compose_documents(text: str) -> list[yaml.Node]:
    if len(text) > MAX_BYTES:
        raise LimitError("is larger than the limit of 1 MB once its tabs are expanded")
    try:
        return list(yaml.compose_all(text, Loader=_BoundedLoader))
    except yaml.MarkedYAMLError as error:
        # An unclosed quote or bracket is noticed far from where it opens.
        opened = error.context_mark if re.search("quoted|flow|simple key", error.context or "") else None
        mark = opened or error.problem_mark
        problem = ", ".join(part for part in (error.context, error.problem) if part)
        line = mark.line + 1 if mark else None
        raise UnreadableError(
            f"is not valid YAML ({problem}); check the indentation, colons and quotes", line
        ) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UnreadableError(f"holds the control character {error.character:#04x}; save it as text", line) from None
    except (ValueError, OverflowError) as error:  # PyYAML lets these out for an escape such as "\UFFFFFFFF".
        raise UnreadableError(f"is not valid YAML ({error})") from None


def _read(path: Path) -> bytes:
    try:
        mode = path.stat().st_mode
        if stat.S_ISDIR(mode):
            raise UnreadableError("is a directory; give the path of the file in it")
        if stat.S_ISFIFO(mode):
            raise UnreadableError("is a pipe, which could block and cannot be read twice; give a regular file")
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise UnreadableError("does not exist") from None
    except (OSError, ValueError) as error:
        raise UnreadableError(f"cannot be read ({getattr(error, 'strerror', None) or error})") from None
    if len(data) > MAX_BYTES:
        raise LimitError("is larger than the limit of 1 MB")
    return data


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif 0 in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    else:
        try:
            return data.decode("utf-8")
        except UnicodeDecodeError:
            # Names are ASCII, so a wrong guess at the legacy code page can only garble comments.
            return data.decode("cp1252", errors="replace")
    try:
        return data.decode(encoding)
    except UnicodeDecodeError:
        raise UnreadableError(f"is not valid {encoding.upper()} text; save it as UTF-8") from None


class _BoundedLoader(yaml.SafeLoader):
    """Stops as soon as the document, with its aliases expanded, is too deep or too large to be an overrides file."""

    def __init__(self, stream: str) -> None:
        super().__init__(stream)
        self._depth = 0
        self._deepest = 0
        self._count = 0
        self._extents: dict[yaml.Node, tuple[int, int]] = {}  # Nodes and levels of each finished node.

    def fetch_flow_collection_start(self, token_class: Any) -> None:
        # The scanner runs ahead of the composer, and is quadratic in the number of open brackets.
        self._check(self.flow_level, self.line + 1)
        super().fetch_flow_collection_start(token_class)

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            node = super().compose_node(parent, index)
            if node not in self._extents:
                raise UnreadableError(f"has an alias, *{event.anchor}, that refers to itself", line)
            nodes, levels = self._extents[node]
            self._count += nodes
            self._deepest = max(self._deepest, self._depth + levels)
            self._check(self._deepest, line)
            return node
        count_before, deepest_before = self._count, self._deepest
        self._count += 1
        self._deepest = self._depth = self._depth + 1
        self._check(self._depth, line)
        node = super().compose_node(parent, index)
        self._depth -= 1
        self._extents[node] = (self._count - count_before, self._deepest - self._depth)
        self._deepest = max(self._deepest, deepest_before)
        return node

    def _check(self, depth: int, line: int) -> None:
        if depth > MAX_DEPTH:
            raise LimitError(f"is nested more than {MAX_DEPTH} levels deep", line)
        if self._count > MAX_NODES:
            raise LimitError(f"holds more than {MAX_NODES} values once its aliases are expanded", line)
