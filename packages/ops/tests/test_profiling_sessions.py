"""Proton sessions and scopes, against a stand-in that records its calls."""

import os
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from tokenspeed_kernel.profiling import (
    ProfilingConfig,
    ProfilingState,
    instrumentation,
    kernel_scope,
    profiling,
    shape_capture,
    start_profiling,
    stop_profiling,
)


class FakeProton:
    def __init__(self):
        self.calls = []

    def start(self, output, **options):
        self.calls.append(("start", Path(output).name, options))
        return 0  # Proton's first id, which is falsy.

    def finalize(self, session, output_format):
        self.calls.append(("finalize", session, output_format))

    @contextmanager
    def scope(self, name, metrics):
        self.calls.append(("enter", name, metrics))
        yield
        self.calls.append(("exit", name))

    def steps(self):
        return [call[0] for call in self.calls]


@pytest.fixture(autouse=True)
def proton(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "triton.profiler", fake := FakeProton())
    ProfilingState.reset()
    yield fake
    ProfilingState.reset()


def fail(*args, **kwargs):
    raise RuntimeError("no driver")


def test_idle_scopes_are_one_shared_object_and_stopping_is_harmless(proton):
    with kernel_scope("gemm", "mm", torch.float16, M=1):
        assert kernel_scope("a", "b", None) is kernel_scope("c", "d", None)
    assert stop_profiling() is None
    assert proton.calls == [] and not instrumentation.active


def test_proton_receives_the_configuration_and_the_scopes(proton):
    with profiling(ProfilingConfig("out/run-{pid}", "trace", "cupti", "pcsampling", None, "chrome_trace")) as session:
        assert session == 0 and instrumentation.active and ProfilingState.get().active
        with kernel_scope("gemm", "mm", torch.float16, kernel_name="fast", M=4), kernel_scope("f", "m", "int8"):
            pass
    assert proton.calls == [
        ("start", f"run-{os.getpid()}", {"data": "trace", "backend": "cupti", "mode": "pcsampling", "hook": None}),
        ("enter", "gemm.mm[fast]", {"M": 4, "dtype": "torch.float16"}),
        ("enter", "f.m", {"dtype": "int8"}),
        ("exit", "f.m"),
        ("exit", "gemm.mm[fast]"),
        ("finalize", 0, "chrome_trace"),
    ]
    assert not instrumentation.active and not ProfilingState.get().enabled
    assert os.listdir("out") == []


@pytest.mark.parametrize("state", ["eager", "capturing", "interpreted"])
@pytest.mark.parametrize("has_metric_kernels", [False, True])
def test_proton_gets_only_the_metrics_that_it_can_take(proton, monkeypatch, state, has_metric_kernels):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", str(int(state == "interpreted")))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: state == "capturing")
    if has_metric_kernels:
        proton.metric = object()
    with profiling(), kernel_scope("f", "m", "int8", M=4):
        pass
    numbers = {"M": 4, "dtype=int8": 1} if state == "eager" else {}
    assert proton.calls[1] == ("enter", "f.m", numbers if has_metric_kernels else {"M": 4, "dtype": "int8"})


def test_an_error_closes_the_scope_and_the_session(proton):
    with pytest.raises(KeyError), profiling(), kernel_scope("f", "m", None):
        raise KeyError
    assert proton.steps() == ["start", "enter", "exit", "finalize"]


def test_an_inner_block_leaves_the_outer_session_running(proton):
    with profiling() as outer:
        with pytest.warns(UserWarning, match="Already profiling"), profiling(ProfilingConfig("other")) as inner:
            assert inner == outer
        assert proton.steps() == ["start"]
    assert start_profiling() == start_profiling()
    with profiling():
        pass
    assert proton.steps() == ["start", "finalize", "start"]


def test_overlapping_blocks_end_with_the_last(proton):
    first, second = profiling(), profiling()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert ProfilingState.get().active
    second.__exit__(None, None, None)
    assert proton.steps() == ["start", "finalize"]


def test_a_block_does_not_stop_a_later_session():
    with profiling():
        stop_profiling()
        start_profiling()
    assert ProfilingState.get().active


def test_the_flag_stays_on_while_either_tool_is():
    with shape_capture():
        with profiling():
            pass
        assert instrumentation.active
        start_profiling()
    assert instrumentation.active


def test_a_failing_finalize_still_ends_the_session(proton):
    proton.finalize = fail
    start_profiling()
    with pytest.raises(RuntimeError, match="no driver"):
        stop_profiling()
    assert not ProfilingState.get().active and not instrumentation.active


def test_without_proton_there_is_a_warning(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton.profiler", None)
    with pytest.warns(UserWarning, match="Proton not installed"), profiling() as session:
        assert session is None and not instrumentation.active


def test_a_failed_start_is_an_error_only_with_a_gpu(proton, monkeypatch):
    proton.start = fail
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.warns(UserWarning, match="needs an NVIDIA or AMD GPU"):
        assert start_profiling() is None
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(RuntimeError, match=r"could not start.*no driver"):
        start_profiling()
    assert not instrumentation.active and not os.listdir()


def test_a_disabled_proton_is_reported(proton):
    proton.start = lambda *args, **kwargs: None
    with pytest.warns(UserWarning, match="TRITON_PROTON_DISABLE"):
        assert start_profiling() is None


def test_a_profile_from_another_process_is_kept(proton):
    Path("profile.hatchet").write_text("theirs")
    with pytest.warns(UserWarning, match="profile.1.hatchet"):
        start_profiling()
    assert proton.calls[0][1] == "profile.1"


@pytest.mark.parametrize(
    ("config", "error", "message"),
    [
        (ProfilingConfig(data="flat"), ValueError, "'tree' or 'trace'"),
        (ProfilingConfig(output_format="chrome_trace"), ValueError, "'tree' data is written as hatchet"),
        (ProfilingConfig(hook="launch"), ValueError, "'triton' or None"),
        (ProfilingConfig(output=""), ValueError, "empty"),
        ("run1", TypeError, "expected a ProfilingConfig"),
    ],
)
def test_a_bad_configuration_fails_before_the_work(proton, config, error, message):
    with pytest.raises(error, match=message):
        start_profiling(config)
    assert proton.calls == []
