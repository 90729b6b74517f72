"""Turns an overrides file into entries: what has one meaning is accepted, and the rest is reported with its line."""

from __future__ import annotations

import re
import stat
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from tokenspeed_kernel.selection.log import warn
from tokenspeed_kernel.selection.policy import to_objective
from tokenspeed_kernel.signature import did_you_mean, near_names

MAX_BYTES = 1_000_000
MAX_DEPTH = 20
MAX_NODES = 5000


class UnreadableError(Exception):
    """The whole file is unusable."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


def _compose_documents(data: bytes) -> list[Node]:
    """Nodes keep their line numbers and construct no objects. PyYAML reads UTF-8, and UTF-16 with a byte order mark."""
    try:
        return list(yaml.compose_all(data, Loader=_BoundedLoader))
    except yaml.MarkedYAMLError as error:
        # An unclosed quote or bracket is noticed far from where it opens.
        opened = error.context_mark if re.search("quoted|flow|simple key", error.context or "") else None
        mark = opened or error.problem_mark
        problem = ", ".join(part for part in (error.context, error.problem) if part)
        message, line = f"is not valid YAML ({problem})", mark.line + 1 if mark else None
        # A key that a stray character has spoilt is noticed on the line after it.
        lines = list(enumerate(((mark and mark.buffer) or "").removeprefix("\ufeff").splitlines()[:line], 1))
        for number, text in reversed(lines[-2:]):
            if fix := _stray_advice(text):
                raise UnreadableError(f"{message}; {fix}", number) from None
        raise UnreadableError(f"{message}; check the indentation, colons and quotes", line) from None
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise UnreadableError(f"is not valid {error.encoding.upper()} text; save it as UTF-8", line) from None
    except (ValueError, OverflowError) as error:  # PyYAML lets these out for an escape such as "\UFFFFFFFF".
        raise UnreadableError(f"is not valid YAML ({error})") from None


def _first_stray(text: str) -> str | None:
    """A tab, or what a word processor or an input method puts in the place of ASCII. Accented letters pass."""
    foreign = (char for char in text if char == "\t" or not char.isascii())
    return next((char for char in foreign if not char.isalnum() or unicodedata.normalize("NFKC", char) != char), None)


def _stray_advice(line: str) -> str | None:
    """Such a character is hard to see, so it is named. A comment may hold any."""
    if (char := _first_stray(line.partition("#")[0])) is None:
        return None
    if char == "\t":
        return "replace the tabs with spaces"
    return f"replace U+{ord(char):04X} ({unicodedata.name(char, 'unnamed').lower()}) with plain ASCII"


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
        raise UnreadableError("is larger than the limit of 1 MB")
    return data


class _BoundedLoader(yaml.SafeLoader):
    """Stops as soon as the document, with its aliases expanded, is too deep or too large to be an overrides file."""

    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self._depth = 0
        self._deepest = 0
        self._count = 0
        self._extents: dict[yaml.Node, tuple[int, int]] = {}  # Nodes and levels of each finished node.

    def check_printable(self, data: str) -> None:
        if found := self.NON_PRINTABLE.search(data):
            line = data.count("\n", 0, found.start()) + 1
            raise UnreadableError(f"holds the control character {ord(found[0]):#04x}; save it as UTF-8 text", line)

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
            raise UnreadableError(f"is nested more than {MAX_DEPTH} levels deep", line)
        if self._count > MAX_NODES:
            raise UnreadableError(f"holds more than {MAX_NODES} values once its aliases are expanded", line)


_FIELDS = {"name": "name", "kernel": "name", "kernel_name": "name", "solution": "solution", "objective": "objective"}
_SECTION = ("overrides", "override")
_OPERATOR_KEYS = ("op", "operator", "family", "mode")
_EXAMPLE = "write 'family.mode: kernel_name', such as 'gemm.mm: triton'"


@attrs.frozen
class ConfigEntry:
    """What the file says about one operator. `location` is `file:line`."""

    name: str | None = None
    solution: str | None = None
    objective: str | None = None
    location: str = "the overrides file"


class _Pair(NamedTuple):
    key: str  # Trimmed, in lower case.
    key_node: Node
    value: Node


class ConfigParser:
    """Collects `entries`, keyed by lower-case (family, mode), and `problems`, each beginning with its location."""

    def __init__(self, source: str) -> None:
        self.entries: dict[tuple[str, str], ConfigEntry] = {}
        self.problems: list[str] = []
        self._source = source

    def add_documents(self, documents: Iterable[Node]) -> None:
        for document in documents:
            self._add_section(document, top_level=True)

    def _add_section(self, section: Node, *, top_level: bool) -> None:
        """A mapping of operators, or a list of such mappings or of entries that name their own operator."""
        if isinstance(section, SequenceNode):
            for item in section.value:
                self._add_section(item, top_level=top_level)
        elif isinstance(section, MappingNode):
            pairs = list(self._pairs(section))
            if any(pair.key in _OPERATOR_KEYS and isinstance(pair.value, ScalarNode) for pair in pairs):
                self._add_listed_entry(section, pairs)
                return
            has_section = top_level and any(pair.key in _SECTION and not _is_blank(pair.value) for pair in pairs)
            for pair in pairs:
                if not has_section or pair.key in _SECTION or "." in pair.key:
                    self._add_pair(pair, top_level=top_level)
                elif not _defines_anchor(pair):
                    self._report(pair.key_node, f"{_show(pair.key)} is outside 'overrides' and is ignored.")
        elif not _is_blank(section):
            self._report(section, f"{_show(section.value)} is ignored; {_EXAMPLE}, with a space after the colon.")

    def _add_pair(self, pair: _Pair, *, top_level: bool) -> None:
        key, key_node, value = pair
        if top_level and key in _SECTION:
            self._add_section(value, top_level=False)
        elif "." in key:
            self._add_entry(key, key_node, value)
        elif top_level and near_names(key, ["overrides"], cutoff=0.75):
            self._report(key_node, f"unknown key {_show(key)} is ignored. Did you mean 'overrides'?")
        elif key in _FIELDS:
            self._report(key_node, f"{_show(key)} belongs to no operator and is ignored; indent it under one.")
        elif modes := self._modes(value):
            for mode in modes:
                self._add_entry(f"{key}.{mode.key}", mode.key_node, mode.value)
        else:
            self._report(key_node, f"{_show(key)} is not an operator and is ignored; {_EXAMPLE}.")

    def _modes(self, node: Node) -> list[_Pair]:
        """The pairs under a family's name, as in `gemm: {mm: ...}`; none if they are not modes."""
        pairs = list(self._pairs(node))
        return [] if any(pair.key in _FIELDS or "." in pair.key for pair in pairs) else pairs

    def _add_listed_entry(self, node: Node, pairs: list[_Pair]) -> None:
        named = [pair for pair in pairs if pair.key in _OPERATOR_KEYS]
        parts = {pair.key: pair.value.value.strip().lower() for pair in named if isinstance(pair.value, ScalarNode)}
        if len(parts) != len(named) or set(parts) not in ({"op"}, {"operator"}, {"family", "mode"}):
            self._report(node, "this entry is ignored; name its operator once, as 'op: family.mode'.")
            return
        operator = parts.get("op") or parts.get("operator") or f"{parts.get('family', '')}.{parts.get('mode', '')}"
        fields = [(pair.key_node, pair.value) for pair in pairs if pair.key not in _OPERATOR_KEYS]
        self._add_entry(operator, node, MappingNode(node.tag, fields, node.start_mark, node.end_mark))

    def _add_entry(self, operator: str, where: Node, value: Node) -> None:
        family, _, mode = (part.strip() for part in operator.partition("."))
        if not family or not mode or _first_stray(operator):
            self._report(where, f"{_show(operator)} is not an operator and is ignored; {_EXAMPLE}.")
            return
        problems_before = len(self.problems)
        fields = self._fields(operator, value)
        if not fields:
            if len(self.problems) == problems_before:
                self._report(where, f"{_show(operator)} sets nothing; give it a name, a solution or an objective.")
            return
        if earlier := self.entries.get((family, mode)):
            self._report(where, f"{_show(operator)} is repeated; this entry replaces the one at {earlier.location}.")
        self.entries[family, mode] = ConfigEntry(**fields, location=self._location(where))

    def _fields(self, operator: str, node: Node) -> dict[str, str]:
        items = node.value if isinstance(node, SequenceNode) else [node]
        if len(items) == 1 and isinstance(items[0], ScalarNode):
            name = self._word(operator, items[0])
            return {"name": name} if name else {}
        if not all(isinstance(item, MappingNode) for item in items):
            self._report(node, f"{_show(operator)} takes one kernel or solution, not a list, and is ignored.")
            return {}
        fields: dict[str, str] = {}
        for key, key_node, value in (pair for item in items for pair in self._pairs(item)):
            field = _FIELDS.get(re.sub(r"[- ]", "_", key))
            if field is None:
                hint = " Indent it like the other operators." if "." in key else did_you_mean(key, _FIELDS)
                self._report(key_node, f"unknown key {_show(key)} is ignored; use name, solution or objective.{hint}")
            elif _is_blank(value):
                self._report(key_node, f"{_show(key)} has no value and is ignored; give it one, or remove it.")
            elif word := self._objective(value) if field == "objective" else self._word(key, value):
                if field in fields:
                    self._report(key_node, f"{field} is repeated; {_show(word)} replaces {_show(fields[field])}.")
                fields[field] = word
        return fields

    def _word(self, key: str, node: Node) -> str | None:
        if not isinstance(node, ScalarNode):
            self._report(node, f"{_show(key)} takes one value, not a list or a mapping, and is ignored.")
            return None
        if _is_blank(node):
            return None
        word: str = node.value.strip().rstrip(",;.").strip("`")
        if not 0 < len(word) <= 200 or re.search(r"[\s=]|^\w+:\w", word) or _first_stray(word):
            # Typically `solution:triton`, or a line that continues the one above because it is indented too far.
            self._report(
                node, f"{_show(word)} is not a name and is ignored; write 'key: value', with a one-word value."
            )
            return None
        return word

    def _objective(self, node: Node) -> str | None:
        word = self._word("objective", node)
        try:
            return to_objective(word).value if word else None
        except ValueError as error:
            self._report(node, f"{error} It is ignored.")
            return None

    def _pairs(self, node: Node) -> Iterator[_Pair]:
        """A mapping's pairs, repeats included, after those that `<<` merges in and it does not set itself."""
        if not isinstance(node, MappingNode):
            return
        own: list[_Pair] = []
        merged: dict[str, _Pair] = {}
        for key_node, value in node.value:
            if not isinstance(key_node, ScalarNode):
                self._report(key_node, f"a key that is a list or a mapping is ignored; {_EXAMPLE}.")
            elif key_node.tag == "tag:yaml.org,2002:merge":
                for source in value.value if isinstance(value, SequenceNode) else [value]:
                    merged = {pair.key: pair for pair in self._pairs(source)} | merged
            else:
                own.append(_Pair(key_node.value.strip().lower(), key_node, value))
        own_keys = {pair.key for pair in own}
        yield from (pair for pair in merged.values() if pair.key not in own_keys)
        yield from own

    def _location(self, node: Node) -> str:
        return f"{self._source}:{node.start_mark.line + 1}" if node.start_mark else self._source

    def _report(self, node: Node, message: str) -> None:
        fix = None
        if (mark := node.start_mark) and mark.buffer:
            near = mark.buffer[mark.pointer - min(mark.column, 200) : mark.pointer + 200]
            fix = _stray_advice(re.split(r"[\r\n]", near)[0])
        self.problems.append(f"{self._location(node)}: {message}{f' On this line, {fix}.' if fix else ''}")


def _is_blank(node: Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null" or (isinstance(node, ScalarNode) and not node.value.strip())


def _defines_anchor(pair: _Pair) -> bool:
    """Whether a key exists to hold an anchor, as in `defaults: &fast {...}`."""
    mark = pair.value.start_mark
    return bool(
        mark and mark.buffer and mark.index > pair.key_node.start_mark.index and mark.buffer[mark.pointer] == "&"
    )


def _show(text: str) -> str:
    return repr(text if len(text) <= 60 else f"{text[:57]}...")


def parse_file(path: Path) -> tuple[dict[tuple[str, str], ConfigEntry], list[str]]:
    """The file's entries and problems."""
    parser = ConfigParser(str(path))
    try:
        parser.add_documents(_compose_documents(_read(path)))
    except UnreadableError as error:
        return {}, [
            f"{path}{f':{error.line}' if error.line else ''}: the overrides file is ignored because it {error}."
        ]
    return parser.entries, list(dict.fromkeys(parser.problems))


def _parse_overrides(raw: object) -> dict[tuple[str, str], ConfigEntry]:
    """The entries of an `overrides` mapping that is already in memory."""
    if not isinstance(raw, dict):
        return {}
    parser = ConfigParser("overrides")
    parser.add_documents([yaml.representer.SafeRepresenter(sort_keys=False).represent_data({"overrides": raw})])
    for problem in parser.problems:
        warn(problem)
    return parser.entries
