import functools
import statistics
import subprocess
import sys

import pytest
import torch

from tokenspeed_kernel.benchmark import timing
from tokenspeed_kernel.benchmark.timing import GraphTimer, WallTimer, cold_calls, cold_copies
from tokenspeed_kernel.platform import builtin_platform, builtin_platform_names, platform_for_device

GPUS = [name for name in builtin_platform_names() if name != "cpu"]
SIZES = [0, 1, 10**3, 10**6, 5 * 10**6, 5 * 10**7, 10**9, 10**11]


@pytest.mark.parametrize("name", GPUS)
@pytest.mark.parametrize("moved", SIZES)
def test_a_copy_repeats_only_after_several_l2s_of_other_traffic(name, moved):
    platform = builtin_platform(name)
    calls = cold_calls(lambda: functools.partial(int), moved, platform)
    copies = len(set(map(id, calls)))
    assert copies == cold_copies(moved, platform)
    assert calls == calls[:copies] * (len(calls) // copies)
    assert len(calls) == copies or copies * moved >= 4 * platform.l2_cache_size


@pytest.mark.parametrize("name", GPUS)
@pytest.mark.parametrize("moved", SIZES)
def test_the_rotation_is_bounded_in_count_and_memory(name, moved):
    platform = builtin_platform(name)
    calls = cold_calls(lambda: functools.partial(int), moved, platform)
    assert 1 <= len(calls) <= 64
    assert len(calls) == 1 or len(calls) * moved <= platform.total_memory / 8


def test_a_cpu_needs_one_copy():
    assert cold_calls(lambda: int, 10**9, builtin_platform("cpu")) == [int]


def test_the_wall_timer_gives_microseconds_per_call(monkeypatch):
    calls = []
    monkeypatch.setattr(timing.time, "perf_counter_ns", lambda: 3000 * len(calls))
    assert WallTimer([lambda: calls.append(1)] * 4).sample() == 3.0


def test_timers_refuse_what_they_cannot_time():
    with pytest.raises(ValueError, match="at least one call"):
        WallTimer([])
    with pytest.raises(RuntimeError, match="requires CUDA"):
        GraphTimer([int], "cpu")


@pytest.mark.gpu
def test_a_sample_replays_every_call_without_calling_python(device):
    counter, outputs = torch.zeros(1, device=device), []

    def call():
        output = counter.add_(1) * 2
        outputs.append(output.data_ptr())
        return output

    timer = GraphTimer([call] * 3, device)
    before = counter.item()
    assert timer.sample() > 0
    assert (timer.method, timer.fallback_reason) == ("cuda_graph", None)
    assert counter.item() == before + 3
    assert len(outputs) == 6  # Warm-up and capture.
    assert len(set(outputs[3:])) == 3


UNCAPTURABLE = """
import pytest, torch
from tokenspeed_kernel.benchmark.timing import GraphTimer

x = torch.ones(1, device="cuda")
for synchronize in torch.Tensor.item, lambda _: torch.cuda.synchronize():
    with pytest.warns(RuntimeWarning, match="capture failed"):
        timer = GraphTimer([lambda: synchronize(x + 1)])
    assert timer.method == "cuda_events" and timer.fallback_reason and timer.sample() > 0
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.randn(8, device="cuda").isfinite().all()
    assert GraphTimer([lambda: x + 1]).method == "cuda_graph"
"""


@pytest.mark.gpu
def test_a_call_that_cannot_be_captured_is_timed_with_events_and_harms_nothing():
    # In a process of its own: were the recovery faulty, every later test would fail too.
    done = subprocess.run([sys.executable, "-c", UNCAPTURABLE], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [256, 1024, 8192])
def test_operands_that_fit_in_l2_never_beat_the_cards_bandwidth(device, rows):
    platform = platform_for_device(device)
    if platform.memory_bandwidth is None:
        pytest.skip("this card's bandwidth is unknown")
    moved = 2 * rows * 4096 * 2
    calls = cold_calls(lambda: torch.randn(rows, 4096, device=device, dtype=torch.bfloat16).neg, moved, platform)
    timer = GraphTimer(calls, device)
    assert moved / statistics.median(timer.sample() for _ in range(9)) / 1e3 <= platform.memory_bandwidth
