"""The tuner on planted kernels. They report their own times, so that no test depends on a clock."""

import functools
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tokenspeed_kernel as tk
from tokenspeed_kernel.benchmark.measure import Workload
from tokenspeed_kernel.cli import main
from tokenspeed_kernel.numerics.definition import get_definition
from tokenspeed_kernel.numerics.harness.classes import explain_call
from tokenspeed_kernel.ops.gemm import formats
from tokenspeed_kernel.ops.tuning import freeze_autotuning, load_tuning_file, unfreeze_autotuning
from tokenspeed_kernel.platform import LibraryUnavailableError, builtin_platform, platform_for_device
from tokenspeed_kernel.profiling import shape_capture
from tokenspeed_kernel.registry import KernelRegistry, register_kernel
from tokenspeed_kernel.selection import SelectionPolicy, explain, kernel_objective, set_selection_policy
from tokenspeed_kernel.tuning import trials, tune, tuner

BF16, MM = formats.dense(torch.bfloat16), get_definition("gemm", "mm")
N, K = 24, 40


class Lab:
    def __init__(self, path):
        self.path, self.seen, self.timed, self.cost, self.ran = path, [], 0, None, None

    def plant(self, name, cost, priority=10, spoil=lambda result, config: result, configs=(), **declared):
        def impl(A, B, A_scales, B_scales, out_dtype, *, alpha=None, block_size=None, config=None):
            self.seen.append(A)
            self.cost, self.ran = config["cost"] if config else cost, (name, config)
            return spoil((A.float() @ B.float().T).to(out_dtype), config)

        declare = functools.partial(register_kernel, "gemm", "mm", name=name, solution="planted", signatures=BF16)
        declare(priority=priority, launch_configs=(lambda *_: configs) if configs else None, **declared)(impl)

    def median(self, timer, params):
        self.cost, self.timed = 99.0, self.timed + 1
        timer._calls[0]()
        return self.cost

    def mm(self, M=8, device="cpu"):
        A, B = (torch.randn(rows, K, device=device).bfloat16() for rows in (M, N))
        result = tk.mm(A, B)
        torch.testing.assert_close(result, (A.float() @ B.float().T).bfloat16())
        assert sum(each is A for each in self.seen) <= 1
        return self.ran

    def why(self, M=8):
        return explain_call(MM, BF16, {"M": M, "N": N, "K": K}, platform=platform_for_device("cpu"))


@pytest.fixture
def lab(planting, tmp_path, monkeypatch):
    for spec in KernelRegistry.get().list_kernels("gemm", "mm"):
        if spec.name != "torch_mm":
            KernelRegistry.get()._unregister(spec.name)
    lab = Lab(tmp_path / "tuning.json")
    monkeypatch.setenv("TOKENSPEED_KERNEL_TUNING_FILE", str(lab.path))
    monkeypatch.setattr(trials, "_median", lab.median)
    set_selection_policy(SelectionPolicy("autotune"))
    yield lab
    set_selection_policy(SelectionPolicy())
    unfreeze_autotuning()


def raising(error):
    def spoil(result, config):
        raise error

    return spoil


def test_the_fastest_right_launch_wins_and_the_rest_have_their_reasons(lab):
    lab.plant("wrong", 1.0, 19, spoil=lambda result, config: result * 1.25)
    lab.plant("raises", 1.0, 18, spoil=raising(RuntimeError("no such tile")))
    lab.plant("drops_odd_rows", 1.0, 17, spoil=lambda result, config: result * (len(result) % 2 == 0))
    lab.plant("slow", 9.0, 16)
    configs = [{"cost": 2.0, "bad": True}, {"cost": 3.0}, {"cost": 7.0}]
    lab.plant(
        "tiled", 10.0, configs=configs, spoil=lambda result, config: -result if "bad" in (config or {}) else result
    )
    assert lab.mm(6) == ("tiled", {"cost": 3.0})

    reasons = {trial.label: trial.reason for trial in lab.why().evidence.trials if trial.status == "failed"}
    assert list(reasons) == ["wrong", "raises", "drops_odd_rows", "tiled [cost=2.0 bad=True]"]
    assert "outside their bound" in reasons["wrong"] and "M=7" in reasons["drops_odd_rows"]
    assert reasons["raises"] == "it raised RuntimeError: no such tile"


@pytest.mark.parametrize("strategy", ["autotune", "heuristic"])
def test_a_later_reader_times_nothing(lab, strategy):
    lab.plant("slow", 9.0, 16)
    lab.plant("fast", 1.0)
    lab.mm(8)
    timed, lab.seen = lab.timed, []
    load_tuning_file()
    set_selection_policy(SelectionPolicy(strategy))
    assert [lab.mm(M) for M in (5, 8)] == [("fast", None)] * 2
    assert (lab.timed, len(lab.seen)) == (timed, 2)


def test_the_caller_s_modes_and_random_numbers_are_untouched(lab):
    lab.plant("fast", 1.0)
    A, B = torch.ones(4, K).bfloat16(), torch.ones(N, K).bfloat16()
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu", torch.float16), torch.device("meta"):
        tk.mm(A, B)
    assert torch.equal(state, torch.get_rng_state())
    assert {trial.status for trial in lab.why(4).evidence.trials} == {"timed"}


def test_determinism_is_not_traded_for_speed(lab):
    lab.plant("racy", 1.0, 19)
    lab.plant("exact", 9.0, 12, tags={"determinism"})
    lab.plant("quick_exact", 5.0, tags={"determinism"}, configs=[{"cost": 2.0}])
    assert lab.mm(64) == ("racy", None)
    with kernel_objective("determinism"):
        assert [lab.mm(M) for M in (1, 64, 300)] == [("quick_exact", None)] * 3


def test_a_request_without_a_shape_is_timed_on_the_benchmark_shapes(lab):
    lab.plant("slow", 9.0, 16)
    lab.plant("fast", 1.0)
    decision = explain("gemm", "mm", BF16, platform=platform_for_device("cpu"), traits={"m_class": "tiny"})
    assert (decision.selected, decision.decided_by) == ("fast", "measurement")


def test_what_cannot_be_timed_follows_the_ranking_and_is_not_stored(lab):
    lab.plant("slow", 9.0, 16)
    lab.plant("fast", 1.0)
    simulated = explain_call(MM, BF16, {"M": 8, "N": N, "K": K}, platform=builtin_platform("b200"))
    assert "B200 is simulated, so the ranking decided" in str(simulated)
    for name in "ab":
        register_kernel("toy", "op", name=name, solution="toy", signatures=BF16)(lambda: None)
    assert "toy.op has no definition" in str(explain("toy", "op", BF16, platform=platform_for_device("cpu")))
    lab.plant("greedy", 1.0, spoil=raising(torch.OutOfMemoryError()))
    assert lab.mm() == ("slow", None)
    assert "too little free memory" in str(lab.why())
    freeze_autotuning()
    timed = lab.timed
    assert (lab.mm(100), lab.timed, lab.path.exists()) == (("slow", None), timed, False)


def test_a_missing_library_is_not_held_against_its_kernel(lab):
    lab.plant("vendor", 1.0, 19, spoil=raising(LibraryUnavailableError("vendor", "no nvcc")))
    lab.plant("fast", 1.0)
    tune([Workload(MM, BF16, {"M": 8, "N": N, "K": K})], device="cpu")
    (measurement,) = json.loads(lab.path.read_text())["measurements"]
    assert measurement["trials"][0]["status"] == "skipped"
    assert lab.why().selected == "vendor"


def test_a_lone_kernel_of_an_objective_is_checked_too(lab):
    lab.plant("wrong", 1.0, 19, spoil=lambda result, config: -result, tags={"latency"})
    lab.plant("right", 5.0)
    with kernel_objective("latency"):
        assert lab.mm() == ("right", None)


def test_determinism_s_one_choice_is_checked_on_a_single_row(lab):
    lab.plant("wrong_alone", 1.0, 19, spoil=lambda result, config: result * (len(result) > 1), tags={"determinism"})
    lab.plant("right", 5.0, tags={"determinism"})
    with kernel_objective("determinism"):
        assert lab.mm(1) == ("right", None)


def test_a_plugin_is_checked_with_the_features_that_it_declares(lab):
    def drops_the_bias(A, B, A_scales, B_scales, out_dtype, **_):
        return (A.float() @ B.float().T).to(out_dtype)

    register_kernel("gemm", "mm", name="careless", solution="planted", signatures=BF16, features="bias")(drops_the_bias)
    assert "bias=bf16" in lab.why().candidates[1].set_aside


def test_a_plugin_s_other_faults_cost_only_that_plugin(lab):
    lab.plant("exits", 1.0, 19, spoil=raising(SystemExit(3)))
    lab.plant("odd_configs", 5.0, configs=[{"cost": 1.0, "dtype": torch.half}])
    lab.plant("tuples", 9.0, configs=[{"cost": 7.0, "tile": (16, 16)}])
    assert lab.mm() == ("odd_configs", None)
    load_tuning_file()
    assert lab.why().candidates[2].config == {"cost": 7.0, "tile": [16, 16]}


def test_a_kernel_that_waits_for_an_op_in_another_thread_does_not_deadlock(lab, monkeypatch):
    def delegate(result, config):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(tk.rmsnorm, torch.ones(len(result), 8), torch.ones(8), 1e-6).result(timeout=60)
        return result

    monkeypatch.setattr(tuner, "_PATIENCE_SECONDS", 0.01)
    lab.plant("threaded", 1.0, spoil=delegate)
    assert lab.why().selected == "threaded"
    assert [each["op"] for each in json.loads(lab.path.read_text())["measurements"]] == ["gemm.mm"]


@pytest.mark.gpu
def test_a_new_shape_in_a_graph_is_not_timed_and_replays_right(lab):
    lab.plant("slow", 9.0, 16)
    lab.plant("fast", 1.0)
    A, B, graph = torch.zeros(8, K).cuda().bfloat16(), torch.randn(N, K).cuda().bfloat16(), torch.cuda.CUDAGraph()
    A.float() @ B.float().T  # cuBLAS starts outside the capture
    with torch.cuda.graph(graph):
        result = tk.mm(A, B)
    assert (lab.ran, lab.timed, lab.path.exists()) == (("slow", None), 0, False)
    assert lab.mm(8, "cuda") == ("fast", None)
    A.normal_()
    graph.replay()
    torch.testing.assert_close(result, (A.float() @ B.float().T).bfloat16())


@pytest.fixture
def tskernel(lab, capfd):
    set_selection_policy(SelectionPolicy())
    lab.plant("slow", 9.0, 16)
    lab.plant("fast", 3.0, configs=[{"cost": 1.0}])
    return lambda *arguments: (main([*map(str, arguments), "--platform", "cpu"]), *capfd.readouterr())


def sizes(*rows):
    return ["gemm.mm", "--format", "bf16", *(f"--shape=M={M},N={N},K={K}" for M in rows)]


def test_tune_goes_on_after_ctrl_c_and_explain_and_bench_follow_it(lab, tskernel):
    def interrupt(result, config):
        if len(result) == 32 and not lab.path.with_name("again").exists():
            lab.path.with_name("again").touch()
            raise KeyboardInterrupt
        return result

    lab.plant("interrupted", 50.0, spoil=interrupt)
    status, _, err = tskernel("tune", *sizes(3, 4, 32))
    assert status == 130 and "Run the same command to go on" in err
    status, out, _ = tskernel("tune", *sizes(3, 4, 32), "--json")
    assert [(each["status"], each["gain"]) for each in json.loads(out)] == [("kept", 9.0), ("measured", 9.0)]
    assert "0 measured" in tskernel("tune", *sizes(3, 32))[1]
    assert "2 measured" in tskernel("tune", *sizes(3, 32), "--force", "--verbose")[1]

    explained = " ".join(tskernel("explain", *sizes(20))[1].split())
    assert "-> fast the fastest when measured at M=17..32" in explained
    assert "1.00 us fast [cost=1.0] 9.00 us slow" in explained
    (result,) = json.loads(tskernel("bench", *sizes(20), "--json")[1])
    assert (result["kernel_name"], result["launch_config"], lab.ran[1]) == ("fast", {"cost": 1.0}, {"cost": 1.0})


def test_tune_takes_a_capture_and_serving_then_uses_its_choices(lab, tskernel, tmp_path):
    with shape_capture(path := tmp_path / "shapes.json"):
        assert lab.mm(5) == ("slow", None)
    assert tskernel("tune", "--shapes-file", path)[0] == 0
    assert lab.mm(7) == ("fast", {"cost": 1.0})


def test_tune_refuses_before_it_times_anything(lab, tskernel):
    assert "say what to tune for" in tskernel("tune")[2]
    assert "tune its op, gemm.mm" in tskernel("tune", "fast")[2]
    lab.path.write_text(newer := '{"version": 99}')
    status, _, err = tskernel("tune", *sizes(4))
    assert (status, lab.timed, lab.path.read_text()) == (2, 0, newer) and "newer release" in err
