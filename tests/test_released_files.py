"""The files in `released/` are as a release wrote them. Every later version opens them whole. Never edit them."""

import json
from pathlib import Path

import attrs
import pytest
import torch

import tokenspeed_kernel as tk
from scoreboard.report import markdown
from scoreboard.results import read_run
from tokenspeed_kernel.benchmark.result import import_results
from tokenspeed_kernel.platform import platform_for_device
from tokenspeed_kernel.profiling import read_shapes
from tokenspeed_kernel.registry import load_builtin_kernels
from tokenspeed_kernel.selection import (
    TuningFile,
    _get_config_override,
    clear_config_overrides,
    load_config_overrides,
    load_tuning_file,
)
from tokenspeed_kernel.selection.fingerprint import device_key
from tokenspeed_kernel.workloads import captured_workloads

RELEASED = Path(__file__).with_name("released")


def assert_whole(read, stored):
    """A later version may add fields."""
    read = json.loads(json.dumps(read))
    assert [{name: ours[name] for name in theirs} for ours, theirs in zip(read, stored, strict=True)] == stored


def stored(name):
    return json.loads((RELEASED / name).read_bytes())


def test_the_results_file():
    assert_whole([result.to_dict() for result in import_results(RELEASED / "results.json")], stored("results.json"))


def test_the_tuning_file():
    measurements = TuningFile(RELEASED / "tuning.json").read().values()
    assert_whole([each.to_dict() for each in measurements], stored("tuning.json")["measurements"])


def test_the_tuning_file_s_entries_are_reported_as_stale_and_kept(tmp_path, caplog):
    path, here = tmp_path / "tuning.json", device_key(platform_for_device("cpu"))
    path.write_text((RELEASED / "tuning.json").read_text().replace("CPU (AMD EPYC)", here))
    before = TuningFile(path).read()
    try:
        load_tuning_file(path)
        assert tk.mm(torch.ones(4, 64).bfloat16(), torch.ones(32, 64).bfloat16()).eq(64).all()
    finally:
        load_tuning_file()
    assert f"Measurements of gemm.mm in {path} are stale" in caplog.text
    assert TuningFile(path).read() == before


def test_the_shapes_file_and_every_call_in_it():
    records = stored("shapes.json")
    assert_whole([attrs.asdict(shape) for shape in read_shapes(RELEASED / "shapes.json")], records)
    load_builtin_kernels()
    workloads = captured_workloads([RELEASED / "shapes.json"], platform_for_device("cpu"))
    assert [(w.definition.mode, w.usage.calls) for w in workloads] == [(r["mode"], r["count"]) for r in records]


def test_the_overrides_file():
    load_builtin_kernels()
    try:
        load_config_overrides(RELEASED / "overrides.yaml", strict=True)
        bmm, mm = (_get_config_override("gemm", mode) for mode in ("bmm", "mm"))
    finally:
        clear_config_overrides()
    assert (bmm.name, mm.solution, mm.objective) == ("torch_bmm", "reference", "determinism")


def test_the_scoreboard_results():
    """The release's writer made this file of made-up times. There a row could count as another ratio than its own."""
    run, content = read_run(RELEASED / "scoreboard.json"), stored("scoreboard.json")
    assert_whole([attrs.asdict(row) for row in run.rows], content.pop("rows"))
    assert (content.pop("format"), content.pop("format_version")) == ("tskernel-scoreboard", 1)
    assert_whole([attrs.asdict(run)], [content])
    assert run.mean("own") == pytest.approx(2)
    assert "could also choose the kernels of the vendor libraries" in markdown(run, None)
