"""The scoreboard's bookkeeping, on a CPU with a stand-in for the graph timer."""

import functools
import importlib
import types
from pathlib import Path

import attrs
import pytest
import torch

from tokenspeed_kernel.numerics.definition import get_definition
from tokenspeed_kernel.platform import builtin_platform
from tokenspeed_kernel.registry import load_builtin_kernels


class Timer:
    fallback_reason = None

    def __init__(self, calls):
        for call in calls:
            call()

    def sample(self):
        return 2.0


@pytest.fixture
def board(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    monkeypatch.setattr("scoreboard_measure.GraphTimer", Timer)
    load_builtin_kernels()
    return importlib.import_module("scoreboard")


def test_every_rows_shape_is_a_case_of_its_op(board):
    for row in board.ROWS:
        if isinstance(row, board.Row):
            assert get_definition(*row.op.split(".")).cost(row.signature, row.shape).bytes > 0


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
def test_a_row_that_works_in_place_compares_both_results(board, device, monkeypatch, keeps_sum):
    def normal(*shape):
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    monkeypatch.setattr("scoreboard_pointwise._normal", normal)
    peers = {"peer": lambda x: functools.partial(add_rmsnorm, x, keeps_sum)}
    one_token = functools.partial(board.scoreboard_pointwise.norm, 1)
    row = attrs.evolve(board.FAMILIES["pointwise"][0], operands=one_token, peers=peers)
    score = board.measure(row, samples=1, verify=False)
    assert score.ratio("own") == 1
    expected = [] if keeps_sum else ["selected differs from peer", "own differs from peer"]
    assert [problem.partition(" by ")[0] for problem in score.problems] == expected


def test_a_row_may_measure_itself_and_is_printed_as_it_finishes(board, monkeypatch, capsys):
    seen = types.SimpleNamespace()

    def slow(samples, verify):
        score = board.Score("slow", {"selected": "ours"}, {"selected": 4.0, "a": 3.0, "b": 2.0})
        score.judge("ab", selected_target=1.0)
        return score

    def broken(samples, verify):
        seen.printed, seen.arguments = capsys.readouterr().err, (samples, verify)
        raise RuntimeError("no luck")

    monkeypatch.setattr(board, "ROWS", [board.CustomRow("slow", slow), board.CustomRow("broken", broken)])
    monkeypatch.setattr(board, "current_platform", lambda: builtin_platform("h100"))
    assert board.main(["--samples", "3", "--no-verify"]) == 1
    assert "| slow | b | 2.0 | `ours` | 4.0 | 0.50 | - | - |; selected reaches 0.500" in seen.printed
    assert seen.arguments == (3, False) and "broken: RuntimeError: no luck" in capsys.readouterr().err
