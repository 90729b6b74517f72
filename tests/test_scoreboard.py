"""The scoreboard's rows, contest and command, on tiny shapes with a stand-in for the graph timer."""

import functools
import importlib
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import attrs
import pytest
import torch

from tokenspeed_kernel.numerics.definition import get_definition
from tokenspeed_kernel.ops.gemm import formats
from tokenspeed_kernel.platform import builtin_platform
from tokenspeed_kernel.registry import KernelRegistry, Priority, load_builtin_kernels, register_kernel


class Timer:
    """A call takes 2 us, unless a kernel says otherwise."""

    fallback_reason, next_us = None, 2.0

    def __init__(self, calls):
        Timer.next_us = 2.0
        for call in calls:
            call()
        self.us = Timer.next_us

    def sample(self):
        return self.us


@pytest.fixture
def board(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    monkeypatch.setattr("scoreboard_measure.GraphTimer", Timer)
    load_builtin_kernels()
    return importlib.import_module("scoreboard")


@pytest.fixture
def add_kernel(board):
    """Registers a dense product, by default below the portable ones. A launch with `off` is wrong."""
    names = []

    def add(name, us, off=0, solution="gluon", priority=Priority.PORTABLE - 1):
        def product(A, B, A_scales, B_scales, out_dtype, *, alpha, block_size, config=None):
            Timer.next_us = us
            return (A.float() @ B.float().T + (config or {}).get("off", off)).to(out_dtype)

        names.append(name)
        register_kernel(
            *("gemm", "mm"),
            name=name,
            solution=solution,
            signatures={formats.dense(torch.bfloat16)},
            priority=priority,
            launch_configs=lambda *_: [{"off": 0}, {"off": 9}],
        )(product)

    yield add
    for name in names:
        KernelRegistry.get()._unregister(name)


@pytest.fixture
def on_h100(board, monkeypatch):
    """Every library is installed, and a row's ratio is `on_h100[name]`, or else 6. An exception there is raised."""
    ratios = {}

    def contest(row, score, *_):
        if isinstance(ratio := ratios.get(row.name, 6.0), BaseException):
            raise ratio
        score.us = {"selected": 1.0, "own": 1.0, "peer": ratio}
        score.judge(["peer"])

    monkeypatch.setattr("scoreboard_measure._contest", contest)
    monkeypatch.setattr(board, "current_platform", lambda: builtin_platform("h100"))
    monkeypatch.setattr(board, "installed_libraries", lambda: {"flashinfer": "1", "deep_gemm": "2"})
    return ratios


def test_every_rows_shape_is_a_case_of_its_op(board):
    shapes = "decode 1x900+3x70 q16 kv2 d64", "prefill 2x40", "mla h8 2x99", "moe fp8-block 3 e8 top2 256x128"
    for row in *board.ROWS, *map(board.parse_row, shapes):
        if isinstance(row, board.Row):
            assert get_definition(*row.op.split(".")).cost(row.signature, row.shape).bytes > 0


def test_the_core_rows_and_their_targets(board):
    assert len({row.name for row in board.CORE}) == 50
    assert not [row for row in board.CORE if any(word in row.name for word in ("fp4", "extend", "decode fp8"))]
    for row in board.CORE:
        assert row.selected_target == {"moe": None, "top-k-top-p": 3.0, "argmax": 1.3}.get(row.name.split()[0], 0.97)
        is_cublas = row.name.startswith(("mm bf16 128x", "mm bf16 4096x"))
        assert (row.own_target is None, row.counts_as) == (is_cublas, 1.0 if is_cublas else None)


def test_rows_whose_peers_are_missing_are_left_out(board, capsys):
    rows = board.FAMILIES["sampling"]
    assert board.with_peers(rows, {"flashinfer"}) == rows and not capsys.readouterr().err
    assert [row.op for row in board.with_peers(rows, {"deep_gemm"})] == ["sampling.argmax"] * 2
    assert "2 rows, whose peers need the `flashinfer` extra" in capsys.readouterr().err
    assert board.with_peers(rows[:1], ()) == rows[:1]


def add_rmsnorm(x, keeps_sum):
    total = x["x"].float() + x["residual"].float()
    x["x"].copy_(torch.nn.functional.rms_norm(total, total.shape[1:], x["weight"].float(), x["eps"]))
    if keeps_sum:
        x["residual"].copy_(total)


@pytest.mark.parametrize("keeps_sum", [True, False])
def test_a_row_that_works_in_place_compares_both_results(board, keeps_sum):
    peers = {"peer": lambda x: functools.partial(add_rmsnorm, x, keeps_sum)}
    score = board.measure(attrs.evolve(board.parse_row("add-rmsnorm 1x4096"), peers=peers), samples=1, verify=False)
    assert score.ratio("selected") == 1
    assert [score.counted(side) for side in board.SIDES] == [1 if keeps_sum else None] * 2
    differing = [problem.split()[0] for problem in score.problems if "differs from peer" in problem]
    assert differing == ([] if keeps_sum else ["selected", "triton_rmsnorm"])


def test_the_fastest_right_kernel_is_our_own_whatever_its_rank(board, add_kernel):
    for kernel in ("slow", 3.0), ("wrong", 0.25, 9), ("skipped", 0.5), ("fast", 1.0):
        add_kernel(*kernel)
    score = board.measure(board.parse_row("mm bf16 2x16x32"), samples=1, skip=["skipped"])
    assert (score.kernels["own"], score.counted("own"), score.counted("selected")) == ("fast", 2, 1)
    assert score.own_us["slow"] == 3 and any("_mm" in name for name in score.own_us)
    assert [problem.partition(":")[0] for problem in score.problems] == ["wrong failed"]


def test_a_peer_that_fails_voids_the_row(board):
    row = board.parse_row("argmax 1x64")
    score = board.measure(attrs.evolve(row, peers={**row.peers, "other": lambda x: 1 / 0}), samples=1, verify=False)
    assert score.ratio("own") == 1 and score.counted("own") is score.counted("selected") is None
    assert score.problems == ["other failed: ZeroDivisionError: division by zero"]


def test_a_sweep_times_only_the_launches_that_are_right(board, add_kernel):
    add_kernel("swept", 1.0)
    others = [spec.name for spec in KernelRegistry.get().list_kernels() if spec.name != "swept"]
    score = board.measure(board.parse_row("mm bf16 2x16x32"), 1, verify=False, with_sweep=True, skip=others)
    timed = {json.dumps(launch.config): launch.us is not None for launch in score.sweep}
    assert timed == {"null": True, '{"off": 0}': True, '{"off": 9}': False}
    assert board.sweep_table(score).splitlines()[-1].startswith("| `swept` | off=9 | failed: wrong on ")
    assert score.problems == ["1 of 3 launches in the sweep have no time"] and not score.void


def test_a_step_of_our_own_selects_no_vendor_kernel(board, add_kernel):
    own, row = importlib.import_module("scoreboard_own"), board.parse_row("mm bf16 2x16x32")
    add_kernel("vendors", 1.0, solution="vendor", priority=Priority.PLUGIN)
    with own.own_first():
        assert own.choose(row, None).kernel.spec.solution in own.OWN_SOLUTIONS
    assert own.choose(row, None).kernel.name == "vendors"


def test_one_command_gives_the_mean_of_the_core_rows(board, on_h100, capsys, tmp_path):
    assert board.main(["--core", "--in-process", "--json", str(tmp_path / "new" / "run.json")]) == 0
    # Four rows count as 1.0.
    assert f"Geometric mean of the 50 core rows, own: {6 ** (46 / 50):.3f} (target 1.2, met)" in capsys.readouterr().out
    saved = json.loads((tmp_path / "new" / "run.json").read_text())
    assert (saved["format_version"], saved["finished"], len(saved["rows"])) == (1, True, 50)
    assert saved["command"] == "python benchmarks/scoreboard.py --core --in-process --json run.json"


@pytest.mark.parametrize(
    ("arguments", "flaw", "status", "missing"),
    [(["--family", "gemm"], None, 0, 26), (["--core"], "raises", 1, 1), (["--core"], "library", 1, 14)],
)
def test_anything_less_gives_no_mean(board, on_h100, monkeypatch, capsys, arguments, flaw, status, missing):
    if flaw == "raises":
        on_h100["decode skewed"] = RuntimeError("no luck")
    elif flaw == "library":
        monkeypatch.setattr(board, "installed_libraries", lambda: {"flashinfer": "1"})
    assert board.main([*arguments, "--in-process"]) == status
    printed = capsys.readouterr().out
    assert "Geometric mean" not in printed and f"No mean of the 50 core rows, own: {missing} not run" in printed
    assert ("decode skewed: RuntimeError: no luck" in printed) == (flaw == "raises")


def test_an_interrupted_run_keeps_its_finished_rows(board, on_h100, capsys, tmp_path):
    on_h100 |= {"argmax 1x151936": 1.25, "argmax 64x151936": KeyboardInterrupt()}
    with pytest.raises(KeyboardInterrupt):
        board.main(["argmax", "--in-process", "--export", str(tmp_path / "run.json")])
    misses = "selected reaches 1.250, under its target of 1.3; own reaches 1.250, under its target of 1.5"
    assert f"| **1.25** | 1.5 |; {misses}" in capsys.readouterr().err
    saved = json.loads((tmp_path / "run.json").read_text())
    assert not saved["finished"] and [row["row"] for row in saved["rows"]] == ["argmax 1x151936"]


def test_other_shapes_have_a_mean_of_their_own(board, on_h100, capsys, tmp_path):
    (file := tmp_path / "shapes.txt").write_text("# a model\n\nmm  bf16 64x128x128  # cuBLAS's\nsilu-mul 3x64\n")
    on_h100 |= {"silu-mul 3x64": 0.25, "argmax 1x99": 0.5}
    assert board.main(["--in-process", "--shapes-file", str(file), "--shape", "argmax 1x99"]) == 1
    printed = capsys.readouterr()
    assert printed.err.endswith("\nGeometric mean of the 3 rows at other shapes, own: 0.500 (target 1.0, missed)\n")
    assert "core rows" not in printed.out and "under its target" not in printed.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--shape", "conv 1x2"], "must start with one of mm, decode"),
        (["--shape", "mm bf16 0x8x8"], "expected `mm bf16|fp8-channel|fp8-block MxNxK`"),
        (["--shape", "mm fp8-block 1x128x100"], "multiples of 128"),
        (["--shape", "decode 1x200000"], "at most 131072 tokens"),
        (["--shape", "prefill 1x8 q6 kv4 d64"], "a multiple of the KV heads"),
        (["--shape", "moe bf16 1 e4 top8 128x128"], "top-k cannot exceed"),
        (["--shape", "argmax 1x8", "--shape", "argmax  1x8"], "is there twice"),
        (["--shape", "argmax 1x8", "--core"], "take no filter"),
        (["--shapes-file", __file__], "line 1: bad shape"),
        (["--shapes-file", os.devnull], "holds no shapes"),
        (["--core", "--family", "step"], "no step row is a core row"),
        (["--skip", "torch_blas_mm"], "no own kernel has that name"),
        (["--timeout", "nan"], "--timeout must be"),
        (["--json", str(Path(__file__).parent)], "not a regular file"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(board, on_h100, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        board.main(arguments)
    assert message in capsys.readouterr().err


def test_a_row_may_measure_itself(board):
    def step(score, samples, verify):
        score.us = {"selected": 4.0, "a": 3.0, "b": 2.0}
        score.notes.append(f"{samples} {verify}")
        score.judge("ab")

    score = board.measure(board.CustomRow("step", step, selected_target=1.0), 3, verify=False)
    assert (score.best_peer, score.notes, score.in_mean) == ("b", ["3 False"], False)
    assert score.problems == ["selected reaches 0.500, under its target of 1.0"]


def test_a_worker_that_dies_or_hangs_is_replaced(board, monkeypatch):
    # A job from the standard library, and no main module, so that each process starts at once.
    monkeypatch.setattr("multiprocessing.spawn.get_preparation_data", lambda name: {"sys_path": sys.path})
    worker = board.Worker(eval, timeout=60)
    try:
        first = worker("__import__('os').getpid()")
        assert worker("__import__('os').getpid()") == first != os.getpid()
        with pytest.raises(board.WorkerLost, match="ended with status 7"):
            worker("__import__('os')._exit(7)")
        assert worker("1 + 1") == 2
        worker._timeout = 0.05
        with pytest.raises(board.WorkerLost, match=r"stopped after 0\.05 s"):
            worker("__import__('time').sleep(60)")
    finally:
        worker.close()


def test_a_lost_worker_costs_one_row(board, on_h100, monkeypatch, capsys):
    def call(worker, name):
        if name == "argmax 1x151936":
            raise board.WorkerLost("it was stopped after 9 s")
        return worker._job(name)

    monkeypatch.setattr(board.Worker, "__call__", call)
    assert board.main(["argmax"]) == 1
    printed = capsys.readouterr().out
    assert "argmax 1x151936: it was stopped after 9 s" in printed and "| argmax 64x151936 | peer | 6.0 |" in printed


def test_no_contender_always_follows_the_same_one(board):
    """A card at its power limit slows whatever runs after the hungriest kernel."""
    order = []

    def timer(name):
        def sample():
            order.append(name)
            return 2.0 if order[-2:-1] == ["hungry"] else 1.0

        return SimpleNamespace(sample=sample)

    timers = {name: timer(name) for name in ("hungry", "next", "third", "fourth")}
    times = importlib.import_module("scoreboard_measure").time_side_by_side(timers, 36)
    assert times == dict.fromkeys(timers, 1.0)
    assert all(set(order[start : start + 4]) == set(timers) for start in range(0, 4 * 36, 4))
