"""Comparison with an earlier run, and `tskernel bench` on a model's calls. No test depends on a real time."""

import json
import math
from pathlib import Path
from types import SimpleNamespace

import attrs
import pytest

from tokenspeed_kernel.benchmark.compare import compare_results, confirm_slowdowns, updated_baseline
from tokenspeed_kernel.benchmark.result import BenchmarkResult, export_results, import_results
from tokenspeed_kernel.cli import main
from tokenspeed_kernel.registry import KernelRegistry, load_builtin_kernels

CASE = "gemm.mm --format bf16 --shape M=1,N=8,K=8"


def result(us=100.0, kernel="a", spread=0.0, M=1, **fields):
    times = us, us + spread, 9 * us, us - spread, 9 * us
    plain = BenchmarkResult(kernel, "gemm", "mm", "triton", "torch.bfloat16", "nvidia:9.0", {"M": M, "K": 8}, *times)
    usual = {"signature": "bf16", "device_name": "H100", "timing": "cuda_graph", "selected": True}
    return attrs.evolve(plain, **usual | fields)


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        (result(), result(105), "same"),
        (result(), result(106), "slower"),
        (result(), result(90), "faster"),
        (result(spread=12), result(110), "noisy"),
        (result(), result(110, spread=12), "noisy"),
        (result(spread=12), result(130, spread=12), "slower"),
        (result(p90_latency_us=None), result(130), "slower"),
        (result(), result(50, numerics_passed=False), "broken"),
        (result(), result(math.inf, kernel="", error="no kernel", timing=""), "broken"),
        (result(error="raised"), result(900), "fixed"),
        (result(error="raised"), result(error="raised"), "incomparable"),
        (result(0), result(), "incomparable"),
        (result(timing="wall_clock"), result(900), "incomparable"),
        (result(timing="", selected=None), result(200), "slower"),
        (result(), result(200, shape_params={"K": 8, "M": 1}), "slower"),
    ],
)
def test_verdicts(old, new, verdict):
    comparison = compare_results([old], [new])
    assert [change.verdict for change in comparison.changes] == [verdict]
    assert bool(comparison.regressions) == (verdict in ("slower", "broken"))
    assert comparison.only_old == comparison.only_new == []


@pytest.mark.parametrize("field", [{"M": 2}, {"signature": "fp8"}, {"device_name": "H200"}, {"op_mode": "bmm"}])
def test_other_cases_are_not_paired(field):
    comparison = compare_results([result()], [result(**field)])
    assert attrs.astuple(comparison, recurse=False) == ([], [result()], [result(**field)])


def test_the_selected_kernel_meets_the_formerly_selected_and_others_their_namesakes():
    old = [result(100, "a"), result(200, "b", selected=False), result(1, "gone", selected=False)]
    comparison = compare_results(old, [result(200, "b"), result(100, "a", selected=False)])
    pairs = [(change.old.kernel_name, change.new.kernel_name, change.verdict) for change in comparison.changes]
    assert pairs == [("a", "b", "slower"), ("a", "a", "same")]
    assert comparison.only_old == [old[2]]


def test_an_old_dtype_that_fits_two_formats_is_not_guessed():
    new = [result(signature="fp8-block"), result(900, signature="fp8-channel")]
    assert compare_results([result(signature="", selected=None)], new).changes == []


@pytest.mark.parametrize("threshold", [-0.1, math.nan, math.inf])
def test_a_bad_threshold_is_refused(threshold):
    with pytest.raises(ValueError, match="threshold"):
        compare_results([], [], threshold=threshold)


@pytest.mark.parametrize(
    ("tries", "kept"),
    [
        ([result(200), result(101)], 1),
        ([result(200), result(150), result(300)], 1),
        ([result(200, spread=150), result(190), result(195)], 1),
        ([result(200), result(300, numerics_passed=False)], 1),
        ([result(numerics_passed=False)], 0),
    ],
    ids=["blip", "real", "hidden by noise", "fails later", "fails at once"],
)
def test_only_what_looks_slower_is_measured_again(tries, kept):
    steady, later = result(M=2), list(tries[1:])

    def again(suspects):
        assert [suspect.shape_params["M"] for suspect in suspects] == [1]
        return [later.pop(0), result(1, M=2)]

    assert confirm_slowdowns([result(), steady], [tries[0], steady], again) == [tries[kept], steady]
    assert not later


def test_an_updated_baseline_keeps_what_was_not_measured_again():
    others = [result(M=2), result(device_name="H200"), result(kernel="c", selected=False), result(source="llama")]
    assert updated_baseline([result(), *others], [result(90, "b")]) == [*others, result(90, "b")]


@pytest.fixture(scope="module")
def builtin_kernels():
    KernelRegistry.reset()
    load_builtin_kernels()
    yield
    KernelRegistry.reset()


@pytest.fixture
def bench(builtin_kernels, tmp_path, monkeypatch, capfd):
    """Runs the command. Its measurements take the given times in turn, and the last one from then on."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr("tokenspeed_kernel.cli.command.load_builtin_kernels", lambda: None)

    def run(arguments, *times, **fields):
        timed = []

        def measure(self, spec, workload, **options):
            us = times[min(len(timed), len(times) - 1)]
            timed.append(workload)
            blank = workload.blank_result(spec, self._platform)
            return attrs.evolve(blank, median_latency_us=us, **{"numerics_passed": True, "timing": "fake"} | fields)

        monkeypatch.setattr("tokenspeed_kernel.benchmark.runner.BenchmarkRunner._measure", measure)
        status = main(["bench", "--platform", "cpu", *arguments.split()])
        out, err = capfd.readouterr()
        return SimpleNamespace(status=status, out=out, err=err, timed=timed)

    return run


@pytest.mark.parametrize(
    ("flags", "times", "status", "measurements"),
    [("", [103], 0, 1), ("", [200, 100], 0, 2), ("", [120], 1, 3), ("--threshold 25%", [120], 0, 1)],
)
def test_the_command_fails_on_a_slowdown_that_lasts(bench, flags, times, status, measurements):
    bench(f"{CASE} --export old.json", 100)
    run = bench(f"{CASE} --compare old.json {flags}", *times)
    assert (run.status, len(run.timed)) == (status, measurements)
    assert ("+20.0%" in run.out) == ("SLOWER" in run.out) == ("1 regression" in run.err) == bool(status)


def test_without_a_target_the_old_files_cases_run_and_the_json_is_a_results_file(bench):
    first = bench(f"{CASE} --shape M=2,N=8,K=8 --all-kernels --export old.json", 100)
    old = import_results("old.json")
    export_results([*old, attrs.evolve(old[0], op_mode="gone\x1b\ud800")], "old.json")
    run = bench("--compare old.json --json", 50)
    assert (run.status, run.timed) == (0, first.timed)
    assert {record["comparison"]["verdict"] for record in json.loads(run.out)} == {"faster"}
    assert r"Only in the old run:  gemm.gone\x1b\ud800" in run.err.replace("\n", "")
    Path("new.json").write_text(run.out)
    assert [new.kernel_name for new in import_results("new.json")] == [before.kernel_name for before in old]


def test_a_result_without_its_format_is_not_run_again(bench):
    bench(f"{CASE} --export old.json", 100)
    export_results([attrs.evolve(import_results("old.json")[0], signature="")], "old.json")
    run = bench("--compare old.json", 200)
    assert run.status == 1 and "its format is not recorded" in run.err


@pytest.mark.parametrize(
    ("target", "fields", "message"),
    [
        ("", {"device_name": "H100"}, "is from H100"),
        (CASE, {"device_name": "H100"}, "is from H100"),
        (CASE, {"timing": "cuda_graph"}, "timed by cuda_graph"),
        (CASE.replace("M=1", "M=3"), {}, "no case of old.json"),
    ],
)
def test_comparing_nothing_is_a_failure(bench, target, fields, message):
    bench(f"{CASE} --export old.json", 100, **fields)
    run = bench(f"{target} --compare old.json", 100)
    assert run.status == 1
    assert "nothing could be compared" in run.err
    assert message in run.err


def test_the_baseline_is_updated_only_by_a_run_that_passes(bench):
    bench(f"{CASE} --shape M=2,N=8,K=8 --export old.json", 100)
    before, update = Path("old.json").read_bytes(), f"{CASE} --compare old.json --export ./old.json"
    assert "old.json is unchanged" in bench(update, 200).err
    assert "BROKEN" in bench(update, 50, numerics_passed=False).out
    assert Path("old.json").read_bytes() == before
    assert bench(update, 50).status == 0
    assert {new.shape_params["M"]: new.median_latency_us for new in import_results("old.json")} == {1: 50, 2: 100}


@pytest.fixture
def model(bench):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 3, "vocab_size": 64}
    config = {"model_type": "llama", "num_attention_heads": 2, "torch_dtype": "bfloat16", **sizes}
    Path("tiny.json").write_text(json.dumps(config))
    return "--model tiny.json --batch 2 --prefill none"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--compare absent.json", "absent.json"),
        ("--compare tiny.json", "Expected a list"),
        ("--compare empty.json", "holds no results"),
        ("--threshold 5", "needs --compare"),
        ("--compare empty.json --threshold nan", "must be a percentage"),
        ("--compare empty.json --threshold 0.05", "write 5% or 0.05%"),
        ("--model tiny.json --shape M=1", "--shape cannot be used with --model"),
        ("--shapes-file empty.json --format bf16", "--format cannot be used with --shapes-file"),
        ("moe --model tiny.json", "makes no call that moe could take"),
        ("--model tiny.json --export tiny.json", "would replace"),
    ],
)
def test_bad_input_is_refused_before_anything_is_timed(bench, model, arguments, message):
    export_results([], "empty.json")
    run = bench(arguments, 1)
    assert (run.status, run.timed) == (2, [])
    assert message in run.err


def test_a_models_identical_calls_are_timed_once_and_counted_in_each_place(bench, model):
    run = bench(f"layernorm {model} --export old.json", 10, launch_config={"num_warps": 4})
    results = import_results("old.json")
    assert (run.status, len(run.timed), len(results)) == (0, 2, 4)
    assert sum(found.calls for found in results) == 7
    assert run.out.split("Sum")[1].split()[0] == "70.0"
    assert "[1] tuned: num_warps=4" in run.out
    again = bench("--compare old.json", 10)
    assert "2 cases compared" in again.out
    assert again.out.split("Sum")[1].split()[0] == "70.0"


def test_a_kernel_keeps_the_models_calls_that_it_takes(bench, model):
    run = bench(f"torch_argmax {model} --json", 10)
    assert run.status == 0
    assert {(record["op_mode"], record["batch"]) for record in json.loads(run.out)} == {("argmax", 2)}


def test_a_captures_calls_are_added_up(bench):
    call = {"family": "gemm", "mode": "mm", "dtype": "torch.bfloat16", "shape_params": {"M": 1, "N": 8, "K": 8}}
    records = [call | {"kernel_name": name, "count": 5, "timestamp_ns": 1} for name in ("torch_mm", "triton_mm")]
    Path("shapes.json").write_text(json.dumps(records))
    run = bench("--shapes-file shapes.json", 3)
    assert (run.status, len(run.timed)) == (0, 1)
    assert run.out.split("Sum")[1].split()[0] == "30.0"
