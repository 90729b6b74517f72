import json
import math
import os

import attrs
import pytest
import torch

from tokenspeed_kernel.benchmark.config import BenchmarkConfig
from tokenspeed_kernel.benchmark.console import format_table
from tokenspeed_kernel.benchmark.report import format_report
from tokenspeed_kernel.benchmark.result import BenchmarkResult, export_results, import_results
from tokenspeed_kernel.benchmark.throughput import ThroughputCalculator, ceiling_share
from tokenspeed_kernel.numerics.definition import Cost
from tokenspeed_kernel.ops.gemm import formats
from tokenspeed_kernel.platform import builtin_platform
from tokenspeed_kernel.profiling import ProfilingConfig
from tokenspeed_kernel.report import write_report
from tokenspeed_kernel.selection import Trial
from tokenspeed_kernel.selection.files import without_home
from tokenspeed_kernel.selection.verification_record import Verification


def result(name="kernel", us=10.0, **fields):
    plain = BenchmarkResult(name, "gemm", "mm", "triton", "torch.bfloat16", "nvidia:9.0", {"M": 1}, us, us, us, us, us)
    return attrs.evolve(plain, **fields)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("warmup_iters", -1),
        ("bench_iters", 0),
        ("bench_iters", 1.5),
        ("bench_iters", True),
        ("verify", "no"),
        ("proton_profile", 1),
        ("percentiles", []),
        ("percentiles", [101]),
        ("percentiles", [math.nan]),
        ("percentiles", 50),
        ("max_seconds", 0),
        ("proton_config", "trace"),
        ("proton_config", ProfilingConfig(output="")),
        ("proton_config", ProfilingConfig(backend="nvprof")),
    ],
)
def test_a_bad_setting_is_refused_by_name(field, value):
    with pytest.raises(ValueError, match=f"^{field}"):
        BenchmarkConfig(**{field: value}).validate()


def test_results_survive_a_round_trip(tmp_path):
    results = [result(percentiles_us={"75": 11.0}, selected=True), result(us=math.inf, error="RuntimeError: no")]
    export_results(results, tmp_path / "new" / "results.json")
    assert import_results(tmp_path / "new" / "results.json") == results
    assert os.listdir(tmp_path / "new") == ["results.json"]


def test_the_export_is_strict_json(tmp_path):
    odd = result(us=math.inf, max_abs_diff=math.nan, shape_params={"block": (1, 2), "dtype": torch.float16})
    export_results([odd], tmp_path / "results.json")
    (record,) = json.loads((tmp_path / "results.json").read_text(), parse_constant=pytest.fail)
    assert record["max_abs_diff"] is record["median_latency_us"] is None
    assert record["shape_params"] == {"block": [1, 2], "dtype": "torch.float16"}
    assert list(record) == sorted(record)


def test_a_failed_export_leaves_the_old_file_whole(tmp_path, monkeypatch):
    path = tmp_path / "results.json"
    export_results([result("old")], path)

    def disk_full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        export_results([result("new")], path)
    assert import_results(path) == [result("old")]
    assert os.listdir(tmp_path) == ["results.json"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_of_older_and_newer_releases_are_read(tmp_path, encoding):
    oldest = {field.name: result().to_dict()[field.name] for field in attrs.fields(BenchmarkResult)[:12]}
    (tmp_path / "results.json").write_text(json.dumps([oldest, oldest | {"joules": 3}]), encoding=encoding)
    assert import_results(tmp_path / "results.json") == [result(), result()]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{}", "Expected a list"),
        ("[{", "not a JSON results file.*line 1"),
        ("[3]", "result 1: expected an object"),
        ('[{"kernel_name": "k"}]', "result 1: 'op_family' is missing"),
        (json.dumps([result().to_dict() | {"median_latency_us": "fast"}]), "result 1: 'median_latency_us' must be"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(tmp_path, text, message):
    (tmp_path / "results.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        import_results(tmp_path / "results.json")


def test_a_wrong_kernel_is_marked_and_never_listed_first():
    wrong = result("cheat", 1.0, numerics_passed=False, note="3 values are outside their bound")
    report = format_report([wrong, result("slow", 30.0), result("fast", 20.0, numerics_passed=True)])
    rows = [line.split() for line in report.splitlines() if line.startswith(("cheat", "slow", "fast"))]
    assert [(row[0], row[-1]) for row in rows] == [("fast", "ok"), ("slow", "-"), ("cheat", "WRONG")]
    assert "cheat: 3 values are outside their bound" in report


@pytest.mark.parametrize(
    "other",
    [{"op_mode": "bmm"}, {"dtype": "torch.float16"}, {"platform_arch": "amd:9.4"}, {"format_name": "fp8-block"}],
)
def test_each_op_format_and_platform_has_its_own_heading(other):
    assert format_report([result(), result("second", **other), result("third")]).count("Op: ") == 2


def test_shapes_may_hold_lists_and_none():
    shapes = [{"lengths": [1, 2], "window": None}, {"window": None, "lengths": (1, 2)}, {"lengths": [1], "window": 4}]
    assert format_report([result(shape_params=shape) for shape in shapes]).count("Shape: ") == 2


def test_report_edge_cases():
    assert format_report([]) == "No benchmark results."
    with pytest.raises(ValueError, match="Unsupported group_by"):
        format_report([result()], group_by="kernel")


@pytest.mark.parametrize("width", [20, 80, 200])
def test_a_table_never_cuts_a_name(width, monkeypatch):
    monkeypatch.setenv("TERM", "dumb")
    name = "[bold]" + "very_long_" * 9
    table = format_table(["Kernel", "Formats"], [[name, "fp8-block " * 5]], prose=["Formats"], width=width)
    assert name in table
    assert table.count("fp8-block") == 5
    assert max(map(len, table.splitlines())) <= max(width, len(f"{name} fp8-block"))


@pytest.mark.parametrize(
    ("signature", "moved"),
    [
        (formats.dense(torch.float32), 4 * (512 + 512 * 512 + 512)),
        (formats.per_channel(torch.float8_e4m3fn), 512 + 512 * 512 + 2 * 512 + 4 * (1 + 512)),
        (formats.per_block(torch.float8_e4m3fn), 512 + 512 * 512 + 2 * 512 + 4 * (4 + 16)),
    ],
    ids=["fp32", "fp8-channel", "fp8-block"],
)
def test_bandwidth_counts_each_operand_and_scale_at_its_own_size(signature, moved):
    shape, dtype = {"M": 1, "N": 512, "K": 512}, signature.storage_dtype_for("a")
    rates = ThroughputCalculator.compute("gemm", "mm", shape, 1.0, dtype=dtype, signature=signature)
    assert rates == pytest.approx((2 * 512 * 512 / 1e6, moved / 1e3))


@pytest.mark.parametrize(
    ("op", "shape", "us"),
    [
        ("gemm.mm", {"M": 8, "N": 8}, 1),
        ("gemm.mm", {"M": -1, "N": 8, "K": 8}, 1),
        ("gemm.mm", {"M": 8, "N": 8, "K": 8}, 0),
        ("gemm.mm", {"M": 8, "N": 8, "K": 8}, math.nan),
        ("attention.decode", {"batch": 0, "seq_len": 4, "heads": 2, "head_dim": 8}, 1),
        ("toy.op", {"M": 8, "N": 8, "K": 8}, 1),
    ],
)
def test_there_is_no_throughput_without_a_model_sizes_and_a_latency(op, shape, us):
    assert ThroughputCalculator.compute(*op.split("."), shape, us, dtype=torch.float16) == (None, None)


def test_the_real_attention_modes_have_a_throughput():
    shape = {"batch": 2, "seq_len": 3, "num_q_heads": 4, "num_kv_heads": 1, "head_dim": 8}

    def work(mode):
        tflops, gb_s = ThroughputCalculator.compute("attention", mode, shape, 1.0, dtype=torch.float16)
        return round(tflops * 1e6), round(gb_s * 1e3)

    assert work("mha_decode_with_kvcache") == work("decode") == (2 * 4 * 3 * 4 * 8, 2 * (4 + 4 + 3 + 3) * 8 * 2)
    assert work("mha_prefill") == (2 * 4 * (1 + 2 + 3) * 4 * 8, 2 * 3 * (4 + 4 + 1 + 1) * 8 * 2)


def test_the_ceiling_is_whichever_of_bandwidth_and_math_is_nearer():
    h100 = builtin_platform("h100")
    bytes_per_us, flops_per_us = h100.memory_bandwidth * 1e3, h100.peak_tflops("bf16") * 1e6
    assert ceiling_share(Cost(flops_per_us, {"x": 5 * bytes_per_us}, "bf16"), 10, h100) == pytest.approx(0.5)
    assert ceiling_share(Cost(8 * flops_per_us, {"x": 5 * bytes_per_us}, "bf16"), 10, h100) == pytest.approx(0.8)
    assert ceiling_share(Cost(1, {"x": 1}, "bf16"), 10, builtin_platform("cpu")) is None


@pytest.mark.parametrize("write", [export_results, write_report])
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_replaced_file_keeps_its_permissions(tmp_path, write, mode):
    write([result()], path := tmp_path / "file")
    (tmp_path / "plain").touch()
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode
    path.chmod(mode)
    write([result("other")], path)
    assert path.stat().st_mode & 0o777 == mode and "other" in path.read_text()


def test_no_stored_text_names_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/alice")
    text = "nvcc -I/home/alice/include failed in /home/alice"
    failed = result(source="/home/alice/model", calls=1)
    failed.error = failed.note = text
    export_results([failed], tmp_path / "results.json")
    write_report({"/home/alice/results.json": [failed], "other": [result()]}, tmp_path / "page.html")
    trial = Trial("kernel", status="failed", reason=text)
    entry = Verification(kernel="kernel", source="", chip="", versions={}, outcome="failed", reason=text)
    for stored in *(path.read_text() for path in tmp_path.glob("*.*")), json.dumps(trial.to_dict()), entry.json:
        assert "alice" not in stored and "nvcc -I~/include failed in ~" in stored


@pytest.mark.parametrize(
    ("home", "text", "shown"),
    [
        ("/home/al/", "'/home/al/a', /home/alice/b, /home/al.b, /home/al.", "'~/a', /home/alice/b, /home/al.b, ~."),
        ("/", "https://host/a", "https://host/a"),
    ],
)
def test_only_the_home_folder_is_shortened(monkeypatch, home, text, shown):
    monkeypatch.setenv("HOME", home)
    assert without_home(text) == shown
