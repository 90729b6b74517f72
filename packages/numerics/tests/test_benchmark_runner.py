import itertools
import json

import attrs
import pytest
import torch

from tokenspeed_kernel.benchmark import cli, measure
from tokenspeed_kernel.benchmark.config import BenchmarkConfig
from tokenspeed_kernel.benchmark.measure import Workload
from tokenspeed_kernel.benchmark.report import format_report
from tokenspeed_kernel.benchmark.runner import BenchmarkRunner
from tokenspeed_kernel.benchmark.timing import WallTimer
from tokenspeed_kernel.numerics import definition
from tokenspeed_kernel.numerics.definition import get_definition
from tokenspeed_kernel.ops.gemm import formats
from tokenspeed_kernel.platform import CapabilityRequirement, Platform, builtin_platform
from tokenspeed_kernel.registry import KernelRegistry, load_builtin_kernels, register_kernel
from tokenspeed_kernel.selection import kernel_override

SHAPE = {"M": 4, "N": 24, "K": 40}
BF16 = formats.dense(torch.bfloat16)
QUICK = ["--warmup-iters", "0", "--bench-iters", "1", "--shapes", json.dumps(SHAPE)]


@pytest.fixture(autouse=True)
def _references_only():
    KernelRegistry.reset()
    load_builtin_kernels()
    registry = KernelRegistry.get()
    for spec in registry.list_kernels():
        if spec.solution != "reference":
            registry._unregister(spec.name)
    yield
    KernelRegistry.reset()
    Platform.reset()


def right(A, B, A_scales, B_scales, out_dtype, *, alpha=None, block_size=None):
    return (A.float() @ B.float().T).to(out_dtype)


def wrong(**inputs):
    return right(**inputs) * 1.25


def broken(**inputs):
    raise KeyError("no such tile")


def plant(impl, name=None, signatures=(BF16,), **declared):
    register_kernel("gemm", "mm", name=name or impl.__name__, solution="planted", signatures=signatures, **declared)(
        impl
    )


def runner(device=None, **settings):
    return BenchmarkRunner(BenchmarkConfig(**{"warmup_iters": 0, "bench_iters": 2} | settings), device=device)


def test_a_kernel_is_checked_and_timed_on_the_device(device):
    plant(right)
    (result,) = runner().benchmark_kernel("right", shapes=[SHAPE])
    assert (result.numerics_passed, result.error, result.num_iters, result.format_name) == (True, None, 2, "bf16")
    assert result.timing == ("cuda_graph" if device.type == "cuda" else "wall_clock")
    assert result.min_latency_us <= result.median_latency_us <= result.p99_latency_us <= result.max_latency_us
    assert result.tflops == pytest.approx(2 * 4 * 24 * 40 / result.median_latency_us / 1e6)


def test_the_wall_clock_can_be_asked_for_on_any_device():
    plant(right)
    assert runner(use_cuda_events=False).benchmark_kernel("right", shapes=[SHAPE])[0].timing == "wall_clock"


@pytest.mark.parametrize("verify", [True, False])
def test_one_kernel_raising_does_not_lose_the_others(verify):
    plant(broken)
    plant(right)
    results = {r.kernel_name: r for r in runner(verify=verify).benchmark_op("gemm", "mm", shapes=[SHAPE])}
    assert "no such tile" in results["broken"].error
    assert [name for name, result in results.items() if result.failed] == ["broken"]
    assert list(results)[:3] == ["broken", "right", "torch_mm"]
    assert results["torch_mm"].numerics_passed is None


def test_running_everything_reports_a_kernel_that_raises():
    plant(broken, signatures=[formats.dense(torch.float16)])
    registry = KernelRegistry.get()
    for spec in registry.list_kernels():
        if spec.solution == "reference":
            registry._unregister(spec.name)
    results = runner("cpu").benchmark_all(dtype=torch.float16)
    assert results
    assert all("no such tile" in result.error for result in results)


def test_each_signature_of_one_dtype_gets_its_own_run():
    fp8 = torch.float8_e4m3fn
    reference = KernelRegistry.get().get_impl("torch_mm_fp8_scaled_mnk")
    plant(lambda **inputs: reference(**inputs), "scaled", [formats.per_tensor(fp8), formats.per_channel(fp8)])
    results = runner("cpu").benchmark_kernel("scaled", shapes=[SHAPE], dtype=fp8, dtype_role="a")
    assert {r.format_name: r.numerics_passed for r in results} == {"fp8-tensor": True, "fp8-channel": True}


def test_requested_percentiles_are_interpolated_and_reported(monkeypatch):
    samples = iter([100.0, 10.0, 40.0, 20.0, 30.0])
    monkeypatch.setattr(WallTimer, "sample", lambda self: next(samples))
    plant(right)
    (result,) = runner("cpu", warmup_iters=1, bench_iters=4, percentiles=[75]).benchmark_kernel("right", shapes=[SHAPE])
    assert (result.median_latency_us, result.max_latency_us, result.percentiles_us) == (25.0, 40.0, {"75": 32.5})
    assert "p75 (us)" in format_report([result])


def test_sampling_stops_when_its_time_is_used(monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr(measure, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    plant(right)
    assert runner("cpu", bench_iters=100, max_seconds=0.5).benchmark_kernel("right", shapes=[SHAPE])[0].num_iters == 1


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("rihgt", {}, "is not registered. Did you mean 'right'"),
        ("right", {"dtype": torch.float16}, "does not support storage dtype"),
        ("right", {"dtype_role": "A"}, "in role A .it has a: "),
        ("right", {"shapes": [{"M": 1, "N": 8}]}, "missing 'K'"),
        ("right", {"shapes": [SHAPE | {"M": -1}]}, "positive integer"),
        ("foreign", {}, "not compatible with platform.*vendor mismatch"),
    ],
)
def test_a_bad_request_names_the_cause(name, arguments, message):
    plant(right)
    plant(right, "foreign", capability=CapabilityRequirement(vendors={"amd"}))
    with pytest.raises(ValueError, match=message):
        runner("cpu").benchmark_kernel(name, **arguments)


def test_given_shapes_need_no_registered_ones(monkeypatch):
    bare = attrs.evolve(get_definition("gemm", "mm"), standard_shapes=lambda _: [], timing_shapes=lambda _: [])
    monkeypatch.setitem(definition._definitions, ("gemm", "mm"), bare)
    plant(right)
    assert [result.numerics_passed for result in runner("cpu").benchmark_kernel("right", shapes=[SHAPE])] == [True]
    with pytest.raises(ValueError, match="No standard shapes registered"):
        runner("cpu").benchmark_kernel("right")
    with pytest.raises(TypeError, match="shapes must be a list of dicts"):
        runner("cpu").benchmark_kernel("right", shapes=SHAPE)


def test_a_simulated_card_cannot_be_timed(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    Platform.override(builtin_platform("b200"))
    with pytest.raises(RuntimeError, match="requires CUDA"):
        runner()


def test_the_selected_kernel_follows_overrides_and_references_are_checked():
    plant(right, priority=19)
    workloads = [Workload(get_definition("gemm", "mm"), BF16, SHAPE)]
    assert [r.kernel_name for r in runner().benchmark_selected(workloads)] == ["right"]
    with kernel_override("gemm", "mm", "torch_mm"):
        (result,) = runner().benchmark_selected(workloads)
    assert (result.kernel_name, result.selected, result.numerics_passed) == ("torch_mm", True, True)


@pytest.mark.parametrize(("impl", "status", "mark"), [(right, 0, "ok"), (wrong, 1, "WRONG"), (broken, 1, "ERROR")])
def test_the_module_command_exits_non_zero_on_a_bad_kernel(impl, status, mark, capsys):
    plant(impl)
    assert cli.main([impl.__name__, *QUICK]) == status
    assert mark in capsys.readouterr().out


def test_the_module_command_exits_non_zero_when_every_case_is_skipped(capsys):
    plant(right, traits={"k_align_128": {True}})
    assert cli.main(["right", *QUICK]) == 1
    assert "k_align_128" in capsys.readouterr().err
    assert cli.main(["--op", "gemm.mm", "--dtype-role", "A", *QUICK]) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (QUICK, "--shapes needs a kernel name or --op"),
        (["--op", "gemm.mmm"], "Did you mean 'gemm.mm'"),
        (["--op", "gemm"], "--op"),
        (["--op", "gemm.mm", "--shapes", "{"], "--shapes"),
        (["--op", "gemm.mm", "--export", "."], "is a folder"),
    ],
)
def test_the_module_command_refuses_bad_flags(arguments, message):
    with pytest.raises(ValueError, match=message):
        cli.main(arguments)
