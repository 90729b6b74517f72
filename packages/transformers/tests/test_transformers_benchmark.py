"""`benchmarks/transformers_generate.py` runs, and judges figures by their targets."""

import json

import pytest
import torch

import transformers_generate as benchmark


def test_a_missed_target_fails_the_comparison(tmp_path, capsys):
    def compare(*rows):
        keys = "model", "figure", "mode", "value"
        lines = [json.dumps(dict(zip(keys, ("Qwen3-0.6B", *row), strict=True))) for row in rows]
        (tmp_path / "results").write_text("\n".join(lines))
        return benchmark.main(["compare", str(tmp_path / "results")]), capsys.readouterr().out

    assert compare(("token", "compiled", 3.8), ("token", "optimized", 1.2), ("start", "optimized", 9))[0] == 0
    status, text = compare(("token", "compiled", 3.8), ("token", "optimized", 1.3))
    assert status == 1 and "2.92 times compiled (3.8), target 3: MISSED" in text
    assert compare(("new_lengths", "optimized", 1))[0] == compare(("token", "optimized", 1.0))[0] == 1


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["plain", "optimized"])
def test_a_run_gives_every_figure(mode, monkeypatch, capsys):
    monkeypatch.setitem(benchmark.MODELS, "small", ("llama", (64, 96, 1, 2, 1), {"vocab_size": 96}))
    for name, size in {"PROMPT": 32, "FEW": 2, "MANY": 4, "BATCH": 2, "REQUESTS": 3, "CALLS": 3}.items():
        monkeypatch.setattr(benchmark, name, size)
    benchmark.run("small", mode, None, None, torch.device("cpu"))
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines() if '"figure"' in line]
    assert [row["figure"] for row in rows] == benchmark.FIGURES[mode]
