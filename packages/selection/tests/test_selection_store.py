"""The tuning file under other processes, kills and damage, and the digest that keeps it current."""

import importlib
import json
import os
import signal
import subprocess
import sys

import pytest

from tokenspeed_kernel.registry import KernelRegistry, KernelSpec
from tokenspeed_kernel.selection import (
    ShapeClass,
    Trial,
    TuningFile,
    TuningFileError,
    current_tuning_file,
    load_tuning_file,
    record_measurement,
    tuning_request,
)
from tokenspeed_kernel.selection.fingerprint import source_digest

# As the first release wrote it. Every later one must read it.
VERSION_1 = """{"version": 1, "measurements": [
 {"op": "gemm.mm", "signature": "x=dense[storage=torch.bfloat16]",
  "shape": {"batch": {"M": 16}, "sizes": {"N": 8}, "options": {"has_alpha": false}},
  "device": "NVIDIA H100 80GB HBM3 (nvidia 9.0, 132 SMs)", "libraries": {"torch": "2.11.0"},
  "sources": {"a": "0123456789abcdef"}, "measured_at": "2026-12-25T12:00:00+00:00", "timing": "device",
  "trials": [
    {"kernel": "a", "time_us": 2.5},
    {"kernel": "a", "config": {"tile": 64}, "status": "failed", "reason": "wrong"}]}
]}
"""
WRITER = """
import os, signal, sys
from pathlib import Path
from tokenspeed_kernel.selection import Measurement, ShapeClass, Trial, TuningFile
path, name, count = sys.argv[1:]
if name == "killed":
    os.fsync = lambda file: (os.ftruncate(file, 100), os.kill(os.getpid(), signal.SIGKILL))
file = TuningFile(Path(path))
print(flush=True), input()
for size in range(int(count)):
    about = dict(op="gemm.mm", signature="none", device="any", libraries={}, trials=(Trial(name, time_us=1.0),))
    file.add([Measurement(shape=ShapeClass(sizes={"N": size, "shared": 1}), **about)])
    file.add([Measurement(shape=ShapeClass(sizes={"N": size, name: 1}), **about)])
assert "torch" not in sys.modules
"""


def write_at_once(path, names, count):
    command = [sys.executable, "-c", WRITER, str(path)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen([*command, name, str(count)], **pipes) for name in names]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        os.write(writer.stdin.fileno(), b"\n")
    return [writer.communicate(timeout=120) and writer.returncode for writer in writers]


@pytest.fixture
def measure(add, why):
    add("first", 15)
    add("second")

    def record(**options):
        trials = [Trial("first", time_us=2.0), Trial("second", time_us=1.0)]
        record_measurement(tuning_request(why(shape=ShapeClass({"M": 4}))), trials, **options)
        KernelRegistry.get().clear_cache()
        return why(shape=ShapeClass({"M": 4})).selected

    return record


def test_eight_processes_at_once_lose_nothing(tuning_file):
    names = [f"kernel{index}" for index in range(8)]
    assert write_at_once(tuning_file, names, 5) == [0] * 8
    kernels = sorted(sorted(each.kernels) for each in TuningFile(tuning_file).read().values())
    assert kernels == sorted([names] * 5 + [[name] for name in names] * 5)


def test_a_kill_in_mid_write_leaves_the_old_file_whole_and_unlocked(tuning_file, measure):
    tuning_file.write_text(VERSION_1)
    assert write_at_once(tuning_file, ["killed"], 1) == [-signal.SIGKILL]
    assert tuning_file.read_text() == VERSION_1
    measure(strict=True)
    assert len(TuningFile(tuning_file).read()) == 2
    assert sorted(path.name for path in tuning_file.parent.iterdir()) == ["tuning.json", "tuning.json.lock"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_version_1_file_opens_whole_and_survives_a_write(tuning_file, measure, encoding):
    tuning_file.write_text(VERSION_1, encoding)
    measure()
    assert json.loads(tuning_file.read_text())["measurements"][0] == json.loads(VERSION_1)["measurements"][0]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (VERSION_1[:200], "damaged"),
        (VERSION_1.replace('"version": 1', '"version": 2'), "version 2, from a newer release"),
        (VERSION_1.replace("2.5", '"fast"'), "measurement 1, 'time_us' must be"),
        (VERSION_1.replace("2.5", "NaN"), "positive time_us"),
        (VERSION_1.replace('"M": 16', '"M": "16"'), "integers"),
        (VERSION_1.replace('"device":', '"note": "mine", "device":'), "'note' is not one of"),
        ("[]", "expected"),
        ('{"overrides": {}}', "expected"),
        ("[" * 100_000, "damaged"),
    ],
    ids=range(9),
)
def test_a_damaged_or_newer_file_gets_a_warning_and_is_never_overwritten(tuning_file, measure, warned, content, cause):
    tuning_file.write_text(content)
    assert measure() == "second"  # from memory
    assert cause in warned()[0] and str(tuning_file) in warned()[0]
    with pytest.raises(TuningFileError, match=cause):
        measure(strict=True)
    assert tuning_file.read_text() == content


def test_a_file_that_cannot_be_written_costs_only_a_warning(tmp_path, measure, warned):
    (tmp_path / "file").touch()
    load_tuning_file(tmp_path / "file" / "tuning.json")
    assert measure() == measure() == "second"
    assert ["cannot be written" in warning for warning in warned()] == [True]


def test_a_blank_file_a_link_and_a_mode_are_respected(tuning_file, tmp_path, measure):
    (real := tmp_path / "real.json").touch(0o640)
    tuning_file.symlink_to(real)
    measure(strict=True)
    assert tuning_file.is_symlink() and real.stat().st_mode & 0o777 == 0o640
    assert len(TuningFile(real).read()) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="the cache folder is elsewhere")
def test_the_default_file_is_in_the_cache_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("TOKENSPEED_KERNEL_TUNING_FILE", " ")
    assert current_tuning_file() == tmp_path / "tokenspeed-kernel" / "tuning.json"


def test_a_relative_path_does_not_follow_the_working_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOKENSPEED_KERNEL_TUNING_FILE", "mine.json")
    first = current_tuning_file()
    monkeypatch.chdir(tmp_path.parent)
    assert current_tuning_file() == first == tmp_path / "mine.json"


def test_a_digest_follows_every_file_that_a_kernel_imports_and_no_other(tmp_path, monkeypatch):
    files = {
        "__init__": "",
        "kernel": "def run():\n    from . import lazy\n    return lazy.TILE\n",
        "lazy": "from digested.sizes import TILE\n",
        "sizes": "TILE = 1\n",
        "unrelated": "",
    }
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "digested").mkdir()

    def digest(*, call=False, **changes):
        for name, text in (files | changes).items():
            (tmp_path / "digested" / f"{name}.py").write_text(text)
        importlib.invalidate_caches()
        KernelRegistry.reset()
        KernelRegistry.get().register(KernelSpec("k", "f", "m"), run := importlib.import_module("digested.kernel").run)
        assert not call or run()
        found = source_digest("k")
        for name in [name for name in sys.modules if name.startswith("digested")]:
            del sys.modules[name]
        return found

    assert digest() == digest(call=True) == digest(unrelated="x = 1") != digest(sizes="TILE = 22\n")
