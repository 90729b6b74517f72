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
def results(script, tmp_path):
    s = script("scoreboard_score")
    make = functools.partial(s.Score, targets={"own": 1.0}, kernels={"own": "ours"}, best_peer="peer")
    rows = [
        make("near", "gemm", us={"peer": 9.97, "own": 10.0}, sweep=[s.Launch("ours", {"warps": 4}, 9.5)]),
        make("fast", "gemm", us={"peer": 4.0, "own": 1.0}, in_mean=False),
        make("doubtful", "moe", us={"peer": 4.0, "own": 1.0}, void=["own"], problems=["a peer\nfailed"]),
    ]
    core = ["near", "doubtful", *map(str, range(48))]
    run = s.Run("A card", {"torch": "2"}, "the command", "today", 36, True, False, core, rows=rows)
    script("scoreboard_file").write_run(run, path := tmp_path / "run.json")
    assert script("scoreboard_file").read_run(path) == run
    return path


def test_a_results_file_becomes_tables_and_a_chart(script, results, capsys):
    script("scoreboard_report").main([str(results), "--chart", str(chart := results.with_suffix(".svg"))])
    lines = capsys.readouterr().out.splitlines()
    assert {
        "A card, torch 2. Medians of 36 samples, from `the command`.",
        "**This run did not finish.**",
        "- No mean of the 50 core rows, own: 49 not run or void. The other 1 alone give 1.00.",
        "| near | peer | 10.0 | - | - | - | `ours` | 10.0 | **0.997** | 1.0 |",
        "| `ours` | warps=4 | 9.50 |",
        "### 4-bit weights",
        "| doubtful | peer | 4.0 | - | - | - | `ours` | 1.0 | 4.00 (void) | 1.0 |",
        "- doubtful: a peer failed",
    } <= set(lines)
    assert {"near", "fast *", "4.00", "doubtful", "void"} <= set(ElementTree.parse(chart).getroot().itertext())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:99], "is not JSON"),
        (lambda text: "[]", "is not a results file"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "has format version 2"),
        (lambda text: text.replace("9.97", "NaN"), "in rows[0], 'us' must be a positive, finite number"),
        (lambda text: text.replace('"void"', '"other"'), "in rows[0], 'void' is missing"),
        (lambda text: text.replace('"A card"', "3"), "'device' must be"),
        (lambda text: text.replace('"fast"', '"near"'), "'near' is there twice"),
        (lambda text: json.dumps(json.loads(text) | {"mean_rows": ["near"]}), "must name the 50 core rows"),
        (lambda text: json.dumps(json.loads(text) | {"rows": [1]}), "in rows[0], it is not an object"),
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


def test_an_export_without_a_version_opens_with_its_figures(script, tmp_path, capsys):
    row = {"row": "mm bf16 1x64x64", "kernels": {"own": "triton_mm"}, "us": {"own": 2.0, "cuBLAS": 3.0}}
    row |= {"best_peer": "cuBLAS", "problems": [], "in_mean": True}
    rows = [row, row | {"row": "mm bf16 2x64x64", "problems": ["own is wrong"]}]
    (path := tmp_path / "old.json").write_text(json.dumps({"device": "H100", "versions": {}, "rows": rows}))
    script("scoreboard_report").main([str(path)])
    text = capsys.readouterr().out
    assert "| `triton_mm` | 2.0 | 1.50 |" in text and "1.50 (void)" in text and "Geometric" not in text


def test_a_pipe_gets_the_finished_run_once(script):
    files, (reader, writer) = script("scoreboard_file"), os.pipe()
    run = script("scoreboard_score").Run("H100", {}, "", "", 1, True, True, ["a row"])
    for finished in False, True:
        run.finished = finished
        files.write_run(run, Path(f"/dev/fd/{writer}"))
    os.close(writer)
    with open(reader) as pipe:
        assert json.load(pipe)["finished"]
