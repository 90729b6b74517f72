"""The scoreboard's rows, contest and command, on tiny shapes with a stand-in for the graph timer."""

import functools
import importlib
import json
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from zipfile import ZipFile

import attrs
import pytest
import torch

from tokenspeed_kernel.numerics.definition import get_definition
from tokenspeed_kernel.ops.gemm import formats
from tokenspeed_kernel.platform import Platform, builtin_platform, library_failures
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
def scoreboard(monkeypatch, tmp_path):
    """The package, with no peers fetched. Its jobs leave this process's libraries and threads as they are."""
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    monkeypatch.setenv("TOKENSPEED_KERNEL_PEERS_DIR", str(tmp_path))
    monkeypatch.setattr("scoreboard.runner.GraphTimer", Timer)
    monkeypatch.setattr("scoreboard.runner.hide_vendor_libraries", lambda: None)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    load_builtin_kernels()
    importlib.import_module("scoreboard.__main__")
    return importlib.import_module("scoreboard")


@pytest.fixture
def measure(scoreboard):
    def run(row, rivals=None, history=None, **options):
        row = scoreboard.shapes.parse_row(row) if isinstance(row, str) else row
        row = row if rivals is None else attrs.evolve(row, peers=rivals)
        options = scoreboard.contest.Options(**{"samples": 1, "verify": False, **options})
        return scoreboard.runner.measure(row, options, history or scoreboard.contest.History())

    return run


@pytest.fixture
def add_kernel(scoreboard):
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
def on_h100(scoreboard, monkeypatch):
    """A row's ratio is `on_h100[name]`, or else 6. With None it has no peer, and an exception there is raised."""
    ratios = {}

    def compete(row, contest):
        if isinstance(ratio := ratios.get(row.name, 6.0), BaseException):
            raise ratio
        contest.settle({"selected": 1.0, **({"peer": ratio} if ratio and contest.options.peers else {})}, {"peer": 0})

    monkeypatch.setattr(scoreboard.runner, "_compete", compete)
    monkeypatch.setattr(scoreboard.__main__, "current_platform", lambda: builtin_platform("h100"))
    monkeypatch.setattr(scoreboard.__main__, "installed_libraries", dict)
    return ratios


def test_every_rows_shape_is_a_case_of_its_op(scoreboard):
    shapes = "decode 1x900+3x70 q16 kv2 d64", "prefill 2x40", "mla h8 2x99", "moe fp8-block 3 e8 top2 256x128"
    files = (Path(__file__).parents[1] / "benchmarks").glob("*_shapes.txt")
    others = [row for file in files for row in scoreboard.shapes.read_rows(file)]
    for row in (
        *(scoreboard.suites.ROWS[name] for name in scoreboard.__main__.CORE),
        *map(scoreboard.shapes.parse_row, shapes),
        *others,
    ):
        assert get_definition(*row.op.split(".")).cost(row.signature, row.shape).bytes > 0 and row.peers


def test_selection_sees_no_vendor_library(scoreboard):
    try:
        scoreboard.kernels.hide_vendor_libraries()
        hidden = set(library_failures())
        assert {"flashinfer", "deep_gemm"} <= hidden and not {"triton", "gluon"} & hidden
    finally:
        Platform.reset()


def test_the_copies_of_a_one_token_layer_choose_different_experts(scoreboard):
    row = scoreboard.shapes.parse_row("moe bf16 1 e4 top2 128x128")
    first, second, third = (row.operands() for _ in range(3))
    assert first["layer"] is second["layer"] is not third["layer"]
    assert {int(i) for x in (first, second) for i in x["router_logits"].topk(2).indices[0]} == {0, 1, 2, 3}


def test_paged_keys_read_back_through_either_form_of_the_table(scoreboard):
    keys, paging = torch.randn(12, 1, 2), scoreboard.peers.paging
    (cache,), table = paging.paged([keys], [0, 9, 12], 4)
    offsets, pages, fill = paging.page_lists({"page_table": table, "cache_seqlens": torch.tensor([9, 3])}, 4)
    assert (offsets.tolist(), fill.tolist()) == ([0, 3, 4], [1, 3])
    assert torch.equal(cache[pages].flatten(0, 1)[[*range(9), 12, 13, 14]], keys)


def add_rmsnorm(x, keeps_sum):
    total = x["x"].float() + x["residual"].float()
    x["x"].copy_(torch.nn.functional.rms_norm(total, total.shape[1:], x["weight"].float(), x["eps"]))
    if keeps_sum:
        x["residual"].copy_(total)


@pytest.mark.parametrize("keeps_sum", [True, False])
def test_a_row_that_works_in_place_compares_both_results(measure, keeps_sum):
    score = measure("add-rmsnorm 1x4096", {"peer": lambda x: functools.partial(add_rmsnorm, x, keeps_sum)})
    assert score.counted("selected") == (1 if keeps_sum else None)
    assert keeps_sum or score.failed_peers["peer"].startswith("disagrees with ours by")


def test_our_own_is_the_fastest_right_choice_of_a_solution(measure, add_kernel):
    add_kernel("skipped", 0.5, priority=Priority.PORTABLE)
    add_kernel("fast", 1.0)
    score = measure("mm bf16 2x16x32", own=True, skip={"skipped"})
    assert (score.kernels["own"], score.counted("own")) == ("fast", 2) and len(score.own_us) == 2


def test_a_wrong_kernel_of_ours_voids_the_row(measure, add_kernel):
    add_kernel("wrong", 0.25, off=9, priority=Priority.PLUGIN)
    score = measure("mm bf16 2x16x32", verify=True)
    assert score.void == ["selected"] and score.counted("selected") is None
    assert score.kernels["selected"] == "wrong" and score.problems[0].startswith("selected failed: ")


def test_a_peer_that_fails_costs_only_itself(scoreboard, measure):
    peers = {
        "raises": lambda x: 1 / 0,
        "absent": lambda x: scoreboard.peers.loader.ops("_C"),
        "wrong": lambda x: lambda: x["logits"].argmin(1),
        "fatal": lambda x: pytest.fail("it had another turn"),
        "torch": scoreboard.suites.sampling.torch_argmax,
    }
    score = measure("argmax 1x64", peers, scoreboard.contest.History(fatal={"fatal": "it hung"}))
    assert (score.best_peer, score.counted("selected"), score.missing_peers) == ("torch", 1, ["absent"])
    assert list(score.failed_peers) == ["raises", "wrong", "fatal"] and not score.problems


def test_a_sweep_times_only_the_launches_that_are_right(scoreboard, measure, add_kernel):
    add_kernel("swept", 1.0)
    others = {spec.name for spec in KernelRegistry.get().list_kernels() if spec.name != "swept"}
    score = measure("mm bf16 2x16x32", sweep=True, skip=others)
    timed = {json.dumps(launch.config): launch.us is not None for launch in score.sweep}
    assert timed == {"null": True, '{"off": 0}': True, '{"off": 9}': False}
    assert scoreboard.report.sweep_table(score).splitlines()[-1].startswith("| `swept` | off=9 | failed: wrong on ")
    assert score.problems == ["1 of 3 launches in the sweep have no time"] and not score.void


def test_a_step_of_our_own_selects_no_vendor_kernel(scoreboard, add_kernel):
    own, row = scoreboard.kernels, scoreboard.shapes.parse_row("mm bf16 2x16x32")
    add_kernel("vendors", 1.0, solution="vendor", priority=Priority.PLUGIN)
    with own.own_first():
        assert own.choose(row, None).kernel.spec.solution in own.OWN_SOLUTIONS
    assert own.choose(row, None).kernel.name == "vendors"


def test_one_command_gives_the_means_of_the_core_rows(scoreboard, on_h100, capsys):
    on_h100["argmax 1x151936"] = 6 / 2**6
    assert scoreboard.__main__.main(["--core", "--in-process"]) == 0
    assert {
        f"- Geometric mean of the 141 core rows, selected: {6 / 2 ** (6 / 141):.3f}",
        "| GEMM | 69 | 6.000 | 0 | mm bf16 1x6144x4096 | 6.000 |",
        "| Sampling | 6 | 3.000 | 1 | argmax 1x151936 | 0.094 |",
    } <= set(capsys.readouterr().out.splitlines())


@pytest.mark.parametrize(
    ("arguments", "flaw", "status", "missing"),
    [(["--family", "gemm"], 6, 0, 72), (["--core"], RuntimeError("no luck"), 1, 1), (["--core"], None, 1, 1)],
)
def test_anything_less_gives_no_mean(scoreboard, on_h100, capsys, arguments, flaw, status, missing):
    on_h100["decode skewed"] = flaw
    assert scoreboard.__main__.main([*arguments, "--in-process"]) == status
    printed = capsys.readouterr().out
    assert "- Geometric mean" not in printed and f"No mean of the 141 core rows, selected: {missing} not run" in printed
    assert ("decode skewed: RuntimeError: no luck" in printed) == isinstance(flaw, Exception)


def test_our_side_runs_alone(measure):
    score = measure("argmax 1x64", {"peer": lambda x: pytest.fail("it had a turn")}, peers=False)
    assert score.us == {"selected": 2.0} and not score.complaints()


def test_an_interrupted_run_keeps_its_finished_rows(scoreboard, on_h100, capsys, tmp_path):
    on_h100 |= {"argmax 1x151936": 0.9, "argmax 64x151936": KeyboardInterrupt()}
    with pytest.raises(KeyboardInterrupt):
        scoreboard.__main__.main(["argmax", "--in-process", "--export", str(path := tmp_path / "new" / "run.json")])
    assert "| 1.0 | **0.90** |" in capsys.readouterr().err
    saved = json.loads(path.read_text())
    assert not saved["finished"] and [row["row"] for row in saved["rows"]] == ["argmax 1x151936"]
    assert saved["command"] == "python benchmarks/scoreboard.py argmax --in-process --export run.json"


def test_a_run_replaces_an_earlier_run_and_no_other_file(scoreboard, on_h100, capsys, tmp_path):
    on_h100 |= {"argmax 1x151936": 0.9}
    arguments = ["argmax 1x151936", "--in-process", "--json", str(path := tmp_path / "run.json")]
    assert [scoreboard.__main__.main(arguments) for _ in range(2)] == [0, 0]
    path.write_text(tuning := '{"format_version": 1, "entries": []}')
    with pytest.raises(SystemExit, match="2"):
        scoreboard.__main__.main(arguments)
    assert "is not a results file of the scoreboard" in capsys.readouterr().err and path.read_text() == tuning


def test_a_results_file_stays_private_and_names_no_home_folder(scoreboard, on_h100, tmp_path):
    on_h100 |= {"argmax 1x151936": 0.9}
    scoreboard.__main__.main(["argmax 1x151936", "--in-process", "--json", str(path := tmp_path / "run.json")])
    path.chmod(0o600)
    run, fault = scoreboard.results.read_run(path), f"no {Path.home()}/kernel.so"
    run.rows[0].fault(fault)
    run.rows[0].failed_peers["peer"] = fault
    scoreboard.results.write_run(run, path)
    assert path.read_text().count("no ~/kernel.so") == 2 and path.stat().st_mode & 0o777 == 0o600


def test_other_shapes_have_a_mean_of_their_own(scoreboard, on_h100, capsys, tmp_path):
    (file := tmp_path / "shapes.txt").write_text("# a model\n\nmm  bf16 64x128x128  # cuBLAS's\nsilu-mul 3x64\n")
    on_h100 |= {"mm bf16 64x128x128": 1, "silu-mul 3x64": 0.25, "argmax 1x99": 0.5}
    assert scoreboard.__main__.main(["--in-process", "--shapes-file", str(file), "--shape", "argmax 1x99"]) == 0
    printed = capsys.readouterr().out
    assert "Geometric mean of the 3 rows at other shapes, selected: 0.500" in printed and "core rows" not in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--shape", "conv 1x2"], "must start with one of mm, decode"),
        (["--shape", "mm bf16 0x8x8"], "expected `mm bf16|fp8-channel|fp8-block|int8|int4|mxfp4|nvfp4 MxNxK`"),
        (["--shape", "mm fp8-block 1x128x100"], "multiples of 128"),
        (["--shape", "decode 1x200000"], "at most 131072 tokens"),
        (["--shape", "prefill 1x8 q6 kv4 d64"], "a multiple of the KV heads"),
        (["--shape", "extend page16 1x8 on 131070"], "at most 131072 tokens"),
        (["--shape", "extend page48 1x8 on 0"], "the page size must divide"),
        (["--shape", "moe bf16 1 e4 top8 128x128"], "top-k cannot exceed"),
        (["--shape", "argmax 1x8", "--shape", "argmax  1x8"], "is there twice"),
        (["--shape", "argmax 1x8", "--core"], "take no filter"),
        (["--shapes-file", __file__], "line 1: bad shape"),
        (["--shapes-file", os.devnull], "holds no shapes"),
        (["--core", "--family", "step"], "no step row is a core row"),
        (["--skip", "torch_blas_mm"], "no own kernel has that name"),
        (["--jobs", "2", "--in-process"], "needs worker processes"),
        (["--peers-dir", __file__], "is no folder"),
        (["--timeout", "nan"], "--timeout must be"),
        (["--json", str(Path(__file__).parent)], "it is a folder"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(scoreboard, on_h100, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        scoreboard.__main__.main(arguments)
    assert message in capsys.readouterr().err


def test_a_row_may_measure_itself(scoreboard, measure):
    def step(contest):
        contest.settle({"selected": 4.0, "a": 3.0, "b": 2.0}, dict.fromkeys("ab"))

    score = measure(scoreboard.row.CustomRow("step", step, target=1.0))
    assert (score.best_peer, score.in_mean) == ("b", False)
    assert score.problems == ["selected reaches 0.500, under its target of 1.0"]


def test_a_worker_that_dies_or_hangs_is_replaced(scoreboard, monkeypatch):
    # Jobs from the standard library, and no main module, so that each process starts at once.
    monkeypatch.setattr("multiprocessing.spawn.get_preparation_data", lambda name: {"sys_path": sys.path})
    worker = scoreboard.worker.Worker(timeout=60)
    try:
        assert worker(os.getpid) == worker(os.getpid) != os.getpid()
        crash = "import os, scoreboard.worker as w; w.announce('a peer'); os._exit(7)"
        with pytest.raises(scoreboard.worker.WorkerLost, match="ended with status 7") as lost:
            worker(functools.partial(exec, crash))
        assert lost.value.culprit == "a peer" and worker(int) == 0
        worker._timeout = 0.05
        with pytest.raises(scoreboard.worker.WorkerLost, match=r"stopped after 0\.05 s"):
            worker(functools.partial(time.sleep, 60))
    finally:
        worker.close()


def test_a_lost_worker_costs_its_culprit_or_else_one_row(scoreboard, on_h100, monkeypatch, capsys):
    jobs = []

    def call(worker, job):
        function, name, _, history = job.args
        jobs.append(function.__name__)
        lost = scoreboard.worker.WorkerLost("it was stopped after 9 s")
        lost.culprit = "" if name == "argmax 1x151936" else "a peer"
        if not history.fatal:
            raise lost
        return {"build": dict, "verify": set, "measure": job}[function.__name__]()

    monkeypatch.setattr(scoreboard.worker.Worker, "__call__", call)
    assert scoreboard.__main__.main(["argmax", "--jobs", "2"]) == 1
    printed = capsys.readouterr().out
    assert "argmax 1x151936: it was stopped after 9 s" in printed and "| argmax 64x151936 | peer | 6.0 |" in printed
    assert sorted(jobs[:-2]) == ["build"] * 3 + ["verify"] and jobs[-2:] == ["measure"] * 2


def test_an_excerpt_takes_what_a_function_needs_and_nothing_of_vllm(scoreboard, tmp_path):
    source = "import math\nfrom vllm import two\nBASE = 3\nOTHER = two.absent\ndef f(): return math.pow(BASE, two)\n"
    (path := tmp_path / "layer.py").write_text(source)
    assert scoreboard.peers.loader.excerpt(path, ["f"], {"two": 2}).f() == 9
    with pytest.raises(ImportError, match="does not define g"):
        scoreboard.peers.loader.excerpt(path, ["g"], {})


def test_the_loader_finds_what_is_fetched(scoreboard, tmp_path, capsys):
    fetch, wheels, loader = (
        importlib.import_module("fetch_peers").main,
        scoreboard.peers.wheels,
        scoreboard.peers.loader,
    )
    with pytest.raises(SystemExit, match="2"):
        fetch(["--wheels", str(tmp_path)])
    assert "holds no vllm-" in capsys.readouterr().err and not loader.versions()
    for name, members in wheels.CONTENTS.items():
        with ZipFile(tmp_path / f"{name.replace('-', '_')}-{wheels.VERSIONS[name]}-py3.whl", "w") as wheel:
            for member in members:
                wheel.writestr(f"{member}__init__.py" if member.endswith("/") else member, "")
    fetch(["--wheels", str(tmp_path)])
    assert all(map(loader.file, [*wheels.LIBRARIES.values(), *wheels.SOURCES.values(), "site/humming/__init__.py"]))
    assert loader.versions()["vllm"] == wheels.VERSIONS["vllm"]


def test_no_contender_always_follows_the_same_one(scoreboard):
    """A card at its power limit slows whatever runs after the hungriest kernel."""
    order = []

    def timer(name):
        def sample():
            order.append(name)
            return 2.0 if order[-2:-1] == ["hungry"] else 1.0

        return SimpleNamespace(sample=sample)

    timers = {name: timer(name) for name in ("hungry", "next", "third", "fourth")}
    times = scoreboard.contest.time_side_by_side(timers, 36)
    assert times == dict.fromkeys(timers, 1.0)
    assert all(set(order[start : start + 4]) == set(timers) for start in range(0, 4 * 36, 4))
