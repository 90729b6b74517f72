"""The scoreboard's results file."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, TypeVar

import attrs

from scoreboard.results import SIDES, Launch, Run, Score
from tokenspeed_kernel.benchmark.result import check_output
from tokenspeed_kernel.selection.files import read_json, without_home, write_atomically

FORMAT, FORMAT_VERSION = "tskernel-scoreboard", 2

Record = TypeVar("Record", Launch, Score, Run)


class ResultsFileError(ValueError):
    """The message names the file, and says what is wrong with it."""


def check_writable(path: Path) -> None:
    """Raises ValueError where a run would replace a file of another kind."""
    check_output(path, "a results file of the scoreboard", read_run)


def write_run(run: Run, path: Path) -> None:
    """Swaps in a whole new file, so that a run that is killed leaves its finished rows readable."""
    fields = attrs.asdict(run, value_serializer=lambda record, field, value: without_home(value))
    content = {"format": FORMAT, "format_version": FORMAT_VERSION, **fields}
    text = json.dumps(content, indent=2, allow_nan=False) + "\n"
    try:
        if run.finished or path.is_file() or not path.exists():  # A pipe or a terminal gets the whole run, once.
            write_atomically(text, path)
    except OSError as error:
        raise ResultsFileError(f"cannot write {path}: {error.strerror}") from None


def read_run(path: Path) -> Run:
    try:
        content = read_json(path, "JSON")
    except OSError as error:
        raise ResultsFileError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise ResultsFileError(str(error)) from None
    if isinstance(content, dict) and set(content) == {"device", "versions", "rows"}:
        content = _from_unversioned(content)
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ResultsFileError(f"{path} is not a results file of `benchmarks/scoreboard.py --json`")
    if (version := content.get("format_version")) == 1:
        content = _from_version_1(content)
    elif version != FORMAT_VERSION:
        raise ResultsFileError(f"{path} has format version {version!r}, and this script reads up to {FORMAT_VERSION}")
    try:
        return _record(Run, content)
    except ValueError as error:
        raise ResultsFileError(f"{path} is damaged: {error}") from None


def _from_version_1(content: dict[str, Any]) -> dict[str, Any]:
    """There "selected" could be a vendor's kernel, and a lost peer is among the problems of a void row."""
    rows = content.get("rows")
    if isinstance(rows, list):
        rows = [{"missing_peers": [], "failed_peers": {}} | row if isinstance(row, dict) else row for row in rows]
    return content | {"rows": rows, "card": "", "plain_install": False, "with_peers": True}


def _from_unversioned(content: dict[str, Any]) -> dict[str, Any]:
    """Such a file does not say how it was made, or which rows a mean needs. It gets no mean."""

    def completed(row: Any) -> Any:
        if not isinstance(row, dict):
            return row
        problems = row.get("problems")
        faulty = isinstance(problems, list) and any("under its target" not in str(each) for each in problems)
        return attrs.asdict(Score("", "Rows", void=list(SIDES) if faulty else [])) | row

    rows = list(map(completed, content["rows"])) if isinstance(content["rows"], list) else content["rows"]
    how = {"command": "python benchmarks/scoreboard.py", "started": "", "samples": None, "verified": False}
    run = {**content, **how, "other_shapes": False, "mean_rows": [], "finished": True, "rows": rows}
    return {"format": FORMAT, "format_version": 1, **run}


def _record(kind: type[Record], content: object) -> Record:
    """Every field must be there, since a default could turn a void row into a sound one. Unknown ones are ignored."""
    if not isinstance(content, dict):
        raise ValueError("it is not an object")
    names = list(attrs.fields_dict(kind))
    if missing := [name for name in names if name not in content]:
        raise ValueError(f"'{missing[0]}' is missing")
    fields: dict[str, Any] = {name: content[name] for name in names}
    if kind is Run:
        fields["rows"] = _records(Score, fields["rows"], "rows")
    elif kind is Score:
        fields["sweep"] = _records(Launch, fields["sweep"], "sweep")
    try:
        return kind(**fields)
    except (TypeError, ValueError) as error:
        raise ValueError(error.args[0]) from None  # attrs adds its own objects as further arguments


def _records(kind: type[Record], content: object, name: str) -> list[Record]:
    if not isinstance(content, list):
        raise ValueError(f"'{name}' must be an array")
    records = []
    for index, each in enumerate(content):
        try:
            records.append(_record(kind, each))
        except ValueError as error:
            raise ValueError(f"in {name}[{index}], {error}") from None
    return records
