"""Shape capture and its file."""

import json
import os
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from tokenspeed_kernel.profiling import (
    CapturedShape,
    ShapeCapture,
    capture,
    instrumentation,
    read_shapes,
    shape_capture,
    start_shape_capture,
    stop_shape_capture,
)

RECORD = {"family": "f", "mode": "m", "kernel_name": "k", "dtype": "d", "shape_params": {"M": 1}, "timestamp_ns": 5}


@pytest.fixture(autouse=True)
def _fresh_capture(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ShapeCapture.reset()
    yield
    ShapeCapture.reset()


def call(M=1, **more):
    ShapeCapture.get().record("gemm", "mm", "kernel", torch.bfloat16, {"M": M, **more})


def counts(path="shapes.json"):
    return [(shape.shape_params["M"], shape.count) for shape in read_shapes(path)]


def test_the_file_is_an_array_of_counted_records_in_first_call_order():
    with shape_capture("deep/er/shapes.json"):
        for M in (8, 1, 8, 8):
            call(M, K=64)
    first, second = json.loads(Path("deep/er/shapes.json").read_text())
    assert list(first) == sorted(first)
    assert 0 < first.pop("timestamp_ns") <= second["timestamp_ns"]
    assert first == {
        "count": 3,
        "dtype": "torch.bfloat16",
        "family": "gemm",
        "kernel_name": "kernel",
        "mode": "mm",
        "shape_params": {"K": 64, "M": 8},
    }
    assert (second["shape_params"]["M"], second["count"]) == (1, 1)


def test_nothing_is_recorded_or_written_while_off():
    call(1)
    assert stop_shape_capture() is None and not os.listdir()
    start_shape_capture()
    assert instrumentation.active
    call(2)
    assert counts(stop_shape_capture()) == [(2, 1)]
    assert not instrumentation.active and not ShapeCapture.get().enabled
    start_shape_capture()
    assert counts(stop_shape_capture()) == []


def test_enabled_dump_and_clear():
    recorder = ShapeCapture.get()
    recorder.enabled = True
    assert instrumentation.active
    call(1)
    recorder.clear()
    call(2)
    recorder.enabled = False
    assert not instrumentation.active
    call(3)
    recorder.dump("shapes.json")
    assert counts() == [(2, 1)]


def test_pausing_inside_a_block_does_not_outlive_it():
    with shape_capture():
        ShapeCapture.get().enabled = False
        call(1)
        ShapeCapture.get().enabled = True
        call(2)
    assert counts() == [(2, 1)] and not instrumentation.active


def test_an_inner_capture_leaves_the_outer_ones_running():
    start_shape_capture()
    with shape_capture("outer.json"):
        call(1)
        with pytest.raises(KeyError), shape_capture("inner.json"):
            call(2)
            raise KeyError
        call(3)
    call(4)
    stop_shape_capture()
    assert counts("inner.json") == [(2, 1)]
    assert counts("outer.json") == [(1, 1), (2, 1), (3, 1)]
    assert counts() == [(1, 1), (2, 1), (3, 1), (4, 1)]


def test_repeated_calls_take_no_more_memory():
    with shape_capture():
        tracemalloc.start()
        for step in range(20_000):
            call(step % 4)
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert held < 100_000
    assert counts() == [(M, 5000) for M in range(4)]


def test_distinct_shapes_are_capped_and_the_loss_is_reported(monkeypatch):
    monkeypatch.setattr(capture, "MAX_DISTINCT_SHAPES", 2)
    with pytest.warns(UserWarning, match="3 calls with other shapes were left out"), shape_capture():
        for M in (1, 2, 3, 4, 3, 1):
            call(M)
    assert counts() == [(1, 2), (2, 1)]


def test_threads_lose_no_calls():
    with shape_capture(), ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: [call() for _ in range(2000)], range(4)))
    assert counts() == [(1, 8000)]


def test_any_parameter_value_is_copied_into_plain_json():
    block = [128, 128]
    with shape_capture():
        call(np.int64(3), block=block, size=torch.Size([2]), out=torch.float16, cap=float("inf"), bias=None, on=True)
        block.clear()
    expected = {
        "M": 3,
        "block": [128, 128],
        "size": [2],
        "out": "torch.float16",
        "cap": "inf",
        "bias": None,
        "on": True,
    }
    assert read_shapes("shapes.json")[0].shape_params == expected


def test_placeholders_are_filled(monkeypatch):
    monkeypatch.setenv("RANK", "3")
    with shape_capture("{rank}-{pid}-{other}.json"):
        call()
    assert os.listdir() == [f"3-{os.getpid()}-{{other}}.json"]


def test_the_process_groups_rank_beats_the_environments(monkeypatch):
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setattr(sys.modules["torch.distributed"], "is_initialized", lambda: True)
    monkeypatch.setattr(sys.modules["torch.distributed"], "get_rank", lambda: 5)
    start_shape_capture()
    assert stop_shape_capture("{rank}.json").name == "5.json"


def test_a_file_from_an_earlier_run_is_replaced_but_a_concurrent_one_is_kept():
    for name in ("old.json", "new.json"):
        Path(name).write_text(theirs := json.dumps([RECORD]))
    os.utime("old.json", (1, 1))
    with shape_capture("old.json"), pytest.warns(UserWarning, match="new.1.json"), shape_capture("new.json"):
        call()
    assert counts("old.json") == counts("new.1.json") == [(1, 1)]
    assert Path("new.json").read_text() == theirs


def test_another_kind_of_file_is_never_replaced():
    Path("notes.json").write_text(notes := '[{"shape_params": {}}]')
    os.utime("notes.json", (1, 1))
    with pytest.warns(UserWarning, match="another kind of file"), shape_capture("notes.json"):
        call()
        with pytest.raises(FileExistsError, match="not a shapes file"):
            ShapeCapture.get().dump("notes.json")
    assert (Path("notes.json").read_text(), counts("notes.1.json")) == (notes, [(1, 1)])


def test_a_bad_path_loses_nothing():
    Path("file").touch()
    with pytest.raises(OSError), shape_capture("file/shapes.json"):
        pytest.fail("the block ran")
    start_shape_capture()
    call()
    with pytest.raises(OSError):
        stop_shape_capture("file/shapes.json")
    assert counts(stop_shape_capture()) == [(1, 1)]


def test_the_reader_accepts_files_without_counts_and_with_later_fields():
    Path("shapes.json").write_text(json.dumps([{**RECORD, "later": 1}]))
    assert read_shapes("shapes.json") == [CapturedShape("f", "m", "k", "d", {"M": 1}, 5, 1)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a shapes file"),
        ("{}", "expected a JSON array"),
        ("[1]", "record 1: expected an object"),
        (json.dumps([RECORD, {"family": "f"}]), "record 2: 'mode' is missing"),
        (json.dumps([{**RECORD, "shape_params": [1]}]), "'shape_params' must be <class 'dict'>"),
        (json.dumps([{**RECORD, "count": 0}]), "'count' must be >= 1"),
    ],
)
def test_the_reader_says_what_is_wrong_and_where(text, message):
    Path("bad.json").write_text(text)
    with pytest.raises(ValueError, match=f"bad.json.*{message}"):
        read_shapes("bad.json")
