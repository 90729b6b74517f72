"""The scoreboard's report, and the scripts for host cost and the first token, with stand-ins for the GPU."""

import functools
import importlib
import json
import os
import types
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from tokenspeed_kernel.platform import builtin_platform


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module


@pytest.fixture
def saved(script, tmp_path):
    """Writes a run of the rows "near", "fast" and "doubtful", with these fields changed."""
    s = script("scoreboard.results")
    core = ["near", "doubtful"]

    def save(name, near=10.0, peer=9.69, **fields):
        make = functools.partial(s.Score, kernels={"selected": "ours"}, best_peer="peer")
        rows = [
            make("near", "gemm", us={"peer": peer, "selected": near}, sweep=[s.Launch("ours", {"warps": 4}, 9.5)]),
            make("fast", "gemm", us={"peer": 4.0, "selected": 1.0}, in_mean=False),
            make("doubtful", "moe", us={"peer": 4.0, "selected": 1.0}, void=["selected"], problems=["it is\nwrong"]),
        ]
        how = {"device": "A card", "card": "one", "samples": 36, "verified": True, "other_shapes": False} | fields
        run = s.Run(versions={"torch": "2"}, command="the command", started="", mean_rows=core, rows=rows, **how)
        s.write_run(run, path := tmp_path / name)
        assert s.read_run(path) == run
        return path

    return save


@pytest.fixture
def results(saved):
    return saved("run.json")


@pytest.fixture
def report(script, capsys):
    def lines(*arguments):
        script("scoreboard_report").main([*map(str, arguments)])
        return set(capsys.readouterr().out.splitlines())

    return lines


def test_a_results_file_becomes_tables_and_a_chart(report, results):
    assert {
        "A card, torch 2. Medians of 36 samples, from `the command`.",
        "**This run did not finish.**",
        "- No mean of the 2 core rows, selected: 1 not run, void or without a peer. The other 1 alone give 0.97.",
        "| near | peer | 9.7 | `ours` | 10.0 | **0.969** |",
        "| `ours` | warps=4 | 9.50 |",
        "### Mixture of experts",
        "| doubtful | peer | 4.0 | `ours` | 1.0 | 4.00 (void) |",
        "- doubtful: it is wrong",
    } <= report(results, "--chart", chart := results.with_suffix(".svg"))
    assert {"near", "fast *", "4.00", "doubtful", "void"} <= set(ElementTree.parse(chart).getroot().itertext())


def test_two_runs_on_one_card_are_compared_or_share_their_peers(report, saved, results, capsys):
    other = saved("other.json", near=40.0, peer=20.0)
    assert {
        "| GEMM | 2 | 0.500 | 1 | near | 0.250 |",
        "**Void or absent in a run, and so left out:** doubtful.",
    } <= report(other, "--compare", results)
    assert "| near | peer | 9.7 | `ours` | 40.0 | **0.24** |" in report(other, "--peers-from", results)
    for flag in "--compare", "--peers-from":
        with pytest.raises(SystemExit, match="2"):
            report(saved("elsewhere.json", card="another"), flag, results)
        assert "two cards of the model A card" in capsys.readouterr().err


def test_a_file_of_version_1_keeps_its_figures(report, tmp_path):
    row = {"row": "mm", "family": "gemm", "targets": {"selected": 0.97, "own": 1.1}, "best_peer": "cuBLAS"}
    row |= {"kernels": {"selected": "a", "own": "b"}, "us": {"selected": 2.0, "own": 4.0, "cuBLAS": 3.0}}
    row |= {"own_us": {"b": 4.0}, "problems": [], "void": [], "in_mean": True, "counts_as": 1.0, "sweep": []}
    run = {"format": "tskernel-scoreboard", "format_version": 1, "device": "H100", "versions": {}, "command": ""}
    run |= {"started": "", "samples": 36, "verified": True, "other_shapes": True, "mean_rows": ["mm"], "finished": True}
    (path := tmp_path / "old.json").write_text(json.dumps(run | {"rows": [row | {"notes": ["a note"]}]}))
    assert {
        "- Geometric mean of the 1 rows at other shapes, selected: 1.500",
        "- Geometric mean of the 1 rows at other shapes, own: 1.000",
        "| mm | cuBLAS | 3.0 | `a` | 2.0 | 1.50 | `b` | 4.0 | **0.75** | 1.1 |",
        "- mm: a note",
    } <= report(path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:99], "is not JSON"),
        (lambda text: "[]", "is not a results file"),
        (lambda text: text.replace('"format_version": 2', '"format_version": 3'), "has format version 3"),
        (lambda text: '{"device": "H100", "versions": {}, "rows": []}', "is not a results file"),
        (lambda text: text.replace("9.69", "NaN"), "in rows[0], 'us' must be a positive, finite number"),
        (lambda text: text.replace('"void"', '"other"'), "in rows[0], 'void' is missing"),
        (lambda text: text.replace('"A card"', "3"), "'device' must be"),
        (lambda text: text.replace('"fast"', '"near"'), "'near' is there twice"),
        (lambda text: json.dumps(json.loads(text) | {"rows": [1]}), "in rows[0], expected an object"),
        (lambda text: json.dumps(json.loads(text) | {"rows": []}), "holds no rows"),
    ],
)
def test_a_broken_or_foreign_file_is_refused(script, results, capsys, damage, message):
    results.write_text(damage(results.read_text()))
    with pytest.raises(SystemExit, match="2"):
        script("scoreboard_report").main([str(results)])
    assert message in (error := capsys.readouterr().err) and str(results) in error


def test_host_cost_leaves_out_the_gpu_and_refuses_a_call_that_waits_for_it(script, monkeypatch, capsys):
    host_cost, now = script("host_cost"), types.SimpleNamespace(host=0.0, gpu=0.0)

    def synchronize():
        now.host = max(now.host, now.gpu)

    def launch(*operands, host_us=10, waits=False, **named):
        now.host += host_us * 1e-6
        now.gpu = max(now.host, now.gpu) + 1e-3
        if waits:
            synchronize()

    class Event:
        def record(self):
            self.time = now.gpu

        def query(self):
            return now.host >= self.time

    def row(name, **how):
        return types.SimpleNamespace(
            name=name, operands=lambda: {"A": 0, "B": 0}, ours=functools.partial(launch, **how)
        )

    rows = [(row("cheap", host_us=12), 1.3), (row("dear", host_us=25), 2.0), (row("waiting", waits=True), 3.0)]
    monkeypatch.setattr(host_cost, "rows", lambda: rows)
    monkeypatch.setattr(host_cost, "choose", lambda row, _: types.SimpleNamespace(kernel=row))
    monkeypatch.setattr(host_cost, "current_platform", lambda: builtin_platform("h100"))
    monkeypatch.setattr(host_cost.timeit, "timeit", functools.partial(host_cost.timeit.timeit, timer=lambda: now.host))
    monkeypatch.setattr(torch.nn.functional, "linear", launch)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: setattr(now, "gpu", now.host + cycles / 2e9))
    assert host_cost.main(["--samples", "3"]) == 1
    printed = capsys.readouterr()
    assert [line.split()[2:] for line in printed.out.splitlines()[-2:]] == [
        ["12.0", "1.20", "1.3", "ok"],
        ["25.0", "2.50", "2.0", "MISS"],
    ]
    assert printed.err == "waiting was not timed: it waits for the GPU\n"


STAND_IN = """
import json, os, pathlib, sys, time
assert not os.path.exists(os.environ["TRITON_CACHE_DIR"])
assert not os.path.exists(os.environ["TOKENSPEED_KERNEL_TUNING_FILE"])
assert "TOKENSPEED_KERNEL_OVERRIDE_GEMM_MM" not in os.environ
{extra}
report = {{"about": "A card", "ends": {{"prefill": time.time() + {seconds}}}}}
pathlib.Path(sys.argv[1], "report.json").write_text(json.dumps(report))
"""


@pytest.mark.parametrize(
    ("seconds", "extra", "status", "message"),
    [
        (0, "", 0, "(target 60 s, met)"),
        (60, "", 1, "(target 60 s, missed)"),
        (0, "os.system('nvcc --version')", 1, "Something called nvcc"),
        (0, "sys.exit(5)", 1, "ended with status 5"),
    ],
)
def test_the_first_token_comes_from_a_cold_process(
    script, monkeypatch, capsys, tmp_path, seconds, extra, status, message
):
    (process := tmp_path / "process.py").write_text(STAND_IN.format(seconds=seconds, extra=extra))
    monkeypatch.setattr(script("first_token"), "PROCESS", process)
    monkeypatch.setenv("TRITON_CACHE_DIR", os.curdir)
    monkeypatch.setenv("TOKENSPEED_KERNEL_OVERRIDE_GEMM_MM", "torch")
    assert script("first_token").main([]) == status
    assert message in "".join(capsys.readouterr())


def test_a_pipe_gets_the_finished_run_once(script):
    files, (reader, writer) = script("scoreboard.results"), os.pipe()
    run = files.Run("H100", {}, "", "", 1, True, True, ["a row"])
    for finished in False, True:
        run.finished = finished
        files.write_run(run, Path(f"/dev/fd/{writer}"))
    os.close(writer)
    with open(reader) as pipe:
        assert json.load(pipe)["finished"]
