import json
import os
import re
import subprocess
import sys
from typing import NamedTuple

import attrs
import pytest
import torch

import tokenspeed_kernel as tk
from tokenspeed_kernel.benchmark import cli as benchmark_cli
from tokenspeed_kernel.benchmark.result import import_results
from tokenspeed_kernel.cli import main
from tokenspeed_kernel.cli.command import COMMANDS
from tokenspeed_kernel.numerics import cli as numerics_cli
from tokenspeed_kernel.numerics.definition import get_definition
from tokenspeed_kernel.numerics.harness.classes import class_of
from tokenspeed_kernel.ops.gemm import formats
from tokenspeed_kernel.platform import (
    CapabilityRequirement,
    Platform,
    builtin_platform,
    builtin_platform_names,
    load_library,
    platform_for_device,
)
from tokenspeed_kernel.registry import KernelRegistry, register_kernel
from tokenspeed_kernel.selection import select_kernel

CASE = ["--format", "bf16", "--shape", "M=4,N=24,K=40"]
BF16 = formats.dense(torch.bfloat16)
OVERRIDE = "TOKENSPEED_KERNEL_OVERRIDE_GEMM_MM"


class Run(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def data(self):
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture
def tskernel(capfd, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    KernelRegistry.reset()
    yield lambda *arguments: Run(main(list(map(str, arguments))), *capfd.readouterr())
    KernelRegistry.reset()
    Platform.reset()


def right(A, B, A_scales, B_scales, out_dtype, *, alpha=None, block_size=None):
    return (A.float() @ B.float().T).to(out_dtype)


def wrong(**inputs):
    return right(**inputs) * 1.25


def plant(impl, name=None, op="gemm.mm", priority=19, **declared):
    name = name or impl.__name__
    register_kernel(*op.split("."), name=name, solution="planted", signatures={BF16}, priority=priority, **declared)(
        impl
    )


@pytest.mark.parametrize("name", builtin_platform_names())
def test_info_describes_each_platform(tskernel, name):
    data = tskernel("info", "--platform", name, "--json").data
    assert (data["platform"]["vendor"], data["simulated"]) == (builtin_platform(name).vendor, name != "cpu")
    assert 0 < data["kernels"]["eligible"] <= data["kernels"]["registered"]
    assert ("(simulated)" in tskernel("info", "--platform", name).out) == (name != "cpu")


def test_info_describes_this_machine(tskernel, device):
    assert platform_for_device(device).device_name in tskernel("info").out


def test_plugins_are_loaded_and_cannot_spoil_the_json(tmp_path):
    (tmp_path / "noisy.py").write_text("import os\ndef load():\n    print('hello')\n    os.write(1, b'from C')\n")
    metadata = tmp_path / "noisy-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: noisy\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[tokenspeed_kernel.plugins]\nnoisy = noisy:load\nlost = noisy:gone\n")
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    command = [sys.executable, "-m", "tokenspeed_kernel.cli", "info", "--json", "--platform", "cpu"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    data = json.loads(done.stdout)
    assert "noisy" in [plugin["name"] for plugin in data["plugins"]]
    assert [failure["name"] for failure in data["plugin_failures"]] == ["lost"]
    assert "hello" in done.stderr
    assert "from C" in done.stderr


def test_list_says_why_a_kernel_cannot_run(tskernel):
    plant(right, capability=CapabilityRequirement(vendors={"amd"}))
    assert tskernel("list", "right", "--platform", "mi300x", "--json").data[0]["eligible"]
    assert "right: vendor mismatch" in tskernel("list", "gemm.mm", "--platform", "h100").out
    assert {record["op"] for record in tskernel("list", "gemm", "--json").data} == {"gemm.mm", "gemm.bmm"}


@pytest.mark.parametrize("command", [["list"], ["explain", "gemm.mm"], ["info"]], ids=lambda command: command[0])
def test_output_fits_80_columns(tskernel, command):
    assert max(map(len, tskernel(*command, "--platform", "h100").out.splitlines())) <= 80


@pytest.mark.parametrize("command", ["list", "explain", "verify", "bench"])
def test_a_long_kernel_name_is_never_cut(tskernel, command):
    name = "a_kernel-with-a_very_long_name_" * 3
    plant(right, name)
    arguments = {"list": [name], "explain": ["gemm.mm"], "verify": [name, *CASE], "bench": ["gemm.mm", *CASE]}
    assert name in tskernel(command, *arguments[command]).out


@pytest.mark.parametrize("name", builtin_platform_names())
def test_explain_needs_only_an_op_and_agrees_with_selection(tskernel, name):
    run, op = tskernel("explain", "gemm.mm", "--platform", name, "--json"), get_definition("gemm", "mm")
    platform = platform_for_device("cpu") if name == "cpu" else builtin_platform(name)
    signatures = {op.format_name(op.formats(platform)[short]): op.formats(platform)[short] for short in op.headline}
    assert run.status == 0
    assert {(record["format"], formats.m_class(record["shape"]["M"])) for record in run.data} == {
        (short, size) for short in signatures for size in formats.M_CLASSES
    }
    for record in run.data:
        signature = signatures[record["format"]]
        traits = op.traits(signature, record["shape"])
        request = {"platform": platform, "traits": traits, "shape": class_of(op, signature, record["shape"])}
        assert record["selected"] == select_kernel("gemm", "mm", signature, **request).name


def test_explain_gives_reasons_for_each_size_class(tskernel, monkeypatch):
    plant(right, "tiny_only", traits={"m_class": {"tiny"}})
    text = tskernel("explain", "gemm.mm", "--platform", "b200", "--format", "bf16").out
    assert "-> tiny_only\n      priority 19, over" in text
    assert "not tiny_only: trait mismatch: m_class='large'" in text
    monkeypatch.setenv(OVERRIDE, "torch_mm")
    assert OVERRIDE in tskernel("explain", "gemm.mm", "--platform", "b200", "--format", "bf16").out


def test_explain_narrows_by_format_shape_objective_and_solution(tskernel):
    plant(right, "strongest")
    plant(right, "quickest", priority=18, tags={"latency"})

    def selected(*flags):
        (record,) = tskernel("explain", "gemm.mm", *CASE, *flags, "--json").data
        return record["selected"]

    assert selected() == "strongest"
    assert selected("--objective", "LATENCY") == "quickest"
    assert selected("--solution", "reference") == "torch_mm"
    assert "[SELECTED]" in tskernel("explain", "gemm.mm", *CASE, "--verbose").out
    assert tskernel("explain", "gemm.mm", "--format", BF16, "--json").data[0]["format"] == "bf16"
    assert tskernel("explain", "gemm.mm", "--format", "fp8-block", "--solution", "planted").status == 1


def test_an_op_without_a_definition_can_be_explained_but_not_passed(tskernel):
    plant(right, op="toy.op")
    assert "-> right" in tskernel("explain", "toy.op").out
    assert tskernel("verify", "toy.op").status == 1
    assert "no input generator" in tskernel("bench", "toy.op").err


@pytest.mark.parametrize("command", ["verify", "bench"])
def test_a_wrong_kernel_fails_the_command(tskernel, command):
    plant(right, priority=18)
    assert tskernel(command, "right", *CASE).status == 0
    plant(wrong)
    run = tskernel(command, "wrong", *CASE)
    assert run.status == 1
    assert "outside their" in run.out
    assert "failed" in run.err


@pytest.mark.parametrize("command", ["verify", "bench"])
def test_a_kernel_that_was_never_run_is_not_a_pass(tskernel, command):
    plant(right, traits={"k_align_128": {True}})
    run = tskernel(command, "right", *CASE)
    assert run.status == 1
    assert "nothing was checked" in run.err or "fits none" in run.err


@pytest.mark.parametrize("option", ["out=true", "bias=fp32", "enable_pdl=true"])
def test_an_option_that_a_kernel_does_not_declare_is_skipped_not_failed(tskernel, option):
    plant(right)
    (record,) = tskernel("verify", "right", "--shape", f"M=4,N=24,K=40,{option}", "--json").data
    assert record["status"] == "skipped"
    assert "features" in record["reason"]


def test_bench_says_at_once_why_a_named_kernel_cannot_run(tskernel):
    plant(right, "foreign", capability=CapabilityRequirement(vendors={"amd"}))
    run = tskernel("bench", "foreign", "--platform", "cpu", "--json")
    assert (run.status, run.data) == (1, [])
    assert "foreign cannot run here: vendor mismatch" in run.err


def test_bench_shows_a_slow_devices_rate_as_more_than_zero(tskernel, monkeypatch):
    monkeypatch.setattr("tokenspeed_kernel.benchmark.timing.WallTimer.sample", lambda self: 20.0)
    assert "0.00038" in tskernel("bench", "gemm.mm", *CASE, "--platform", "cpu").out


def test_verify_counts_the_kernels_of_other_devices_as_not_checked(tskernel):
    plant(right, "foreign", capability=CapabilityRequirement(vendors={"amd"}))
    run = tskernel("verify", "gemm.mm", *CASE, "--platform", "cpu")
    assert run.status == 0
    assert "that cannot run here" in run.out
    run = tskernel("verify", "foreign", "--platform", "cpu")
    assert run.status == 1
    assert "foreign was not checked: vendor mismatch" in run.out


def test_bench_gives_each_variant_of_an_op_its_own_table(tskernel):
    shapes = [{"M": m, "K": 8, "granularity": granularity} for granularity in ("tensor", "token") for m in (1, 2)]
    run = tskernel("bench", "quantization.fp8_with_scale", "--shapes", json.dumps(shapes), "--platform", "cpu")
    assert run.status == 0
    assert [line.split()[-1] for line in run.out.splitlines() if "K=8" in line] == [
        "granularity=tensor",
        "granularity=token",
    ]
    assert max(map(len, run.out.splitlines())) <= 80


def test_verify_reports_each_case_as_json(tskernel):
    plant(right)
    run = tskernel("verify", "right", "--shapes", '[{"M": 1, "N": 8, "K": 8}, {"M": 2, "N": 8, "K": 8}]', "--json")
    assert [(record["shape"]["M"], record["status"]) for record in run.data] == [(1, "passed"), (2, "passed")]


def test_bench_shows_the_selected_kernel_for_each_headline_format(tskernel, tmp_path):
    run = tskernel("bench", "--op", "gemm.mm", "--shape", "M=2 N=128 K=128", "--export", tmp_path / "r.json", "--json")
    results = import_results(tmp_path / "r.json")
    assert run.status == 0
    assert [result.to_dict() for result in results] == run.data
    assert len(results) == len(get_definition("gemm", "mm").headline)
    assert all(result.selected and result.numerics_passed and result.median_latency_us > 0 for result in results)
    assert "[0/" in run.err


def test_bench_honours_overrides(tskernel, monkeypatch):
    monkeypatch.setenv(OVERRIDE, "torch_mm")
    assert [record["kernel_name"] for record in tskernel("bench", "gemm.mm", *CASE, "--json").data] == ["torch_mm"]
    monkeypatch.setenv(OVERRIDE, "torch_mmm")
    run = tskernel("bench", "gemm.mm", *CASE)
    assert run.status == 1
    assert "Override 'torch_mmm' not found" in run.out


def test_bench_can_time_every_fitting_kernel(tskernel):
    plant(right)
    plant(right, "misfit", traits={"k_align_128": {True}})
    data = tskernel("bench", "gemm.mm", *CASE, "--all-kernels", "--platform", "cpu", "--json").data
    selected = {record["kernel_name"]: record["selected"] for record in data}
    assert (selected["right"], selected["torch_mm"], sum(selected.values())) == (True, False, 1)
    assert "misfit" not in selected


def plant_kernel_of_a_broken_library():
    Platform.override(attrs.evolve(platform_for_device("cpu"), runtime_features={"lib:absent_vendor_library"}))
    needs = CapabilityRequirement(required_features={"lib:absent_vendor_library"})
    plant(lambda **inputs: load_library("absent_vendor_library"), "vendor", capability=needs)


def test_verify_shows_a_library_that_fails_on_first_use(tskernel):
    plant_kernel_of_a_broken_library()
    run = tskernel("verify", "gemm.mm", *CASE)
    assert run.status == 1
    assert "ERROR vendor" in run.out


@pytest.mark.parametrize("flags", [[], ["--no-verify"]], ids=["checked", "unchecked"])
def test_bench_follows_selection_when_a_library_fails_on_first_use(tskernel, flags):
    plant_kernel_of_a_broken_library()
    plant(right, priority=18)
    run = tskernel("bench", "gemm.mm", *CASE, *flags, "--json")
    assert (run.status, [record["kernel_name"] for record in run.data]) == (0, ["right"])
    assert "'absent_vendor_library' failed to load" in run.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bench --op gemm.mmm", "Did you mean 'gemm.mm'"),
        ("explain rope", "Did you mean 'embedding.rope'"),
        ("explain rms_norm", "Did you mean 'rmsnorm'"),
        ("explain", "gemm.bmm, gemm.mm"),
        ("explain torch_mm", "its op, gemm.mm"),
        ("verify torch_mn", "Did you mean 'torch_mm'"),
        ("list zzz", "The ops are activation."),
        ("info --platform h1000", "h100"),
        ("bench --platform b200", "simulated b200 cannot"),
        ("verify --platform h100", "simulated h100 cannot"),
        ("explain gemm.mm --format fp8-blok", "Did you mean 'fp8-block'"),
        ("explain gemm.mm --solution tritn", "Did you mean 'triton'"),
        ("explain gemm.mm --shape 1x2x3", "M=1,N=4096,K=4096"),
        ("explain gemm.mm --shape M=1,M=2", "distinct"),
        ("bench gemm.mm --shapes M=1,N=8", "missing 'K'"),
        ("verify gemm.mm --shapes M=0,N=8,K=8", "positive integer"),
        ("verify gemm.mm --shape M=1,N=8,K=8,bias=true", "not a dtype"),
        ("verify gemm.mm --shape M=1,N=8,K=8,alpha=NaN", "'alpha' must be a finite number"),
        ("verify gemm.mm --shape M=1,N=8,K=8,out_dtype=fp8", "'out_dtype' must be one of"),
        ("verify gemm.mm --shape M=1,N=8,K=8,out=no", "'out' must be true or false"),
        ("bench quantization.fp8 --shape M=1,K=8,values=odd", "'values' must be one of"),
        ("bench quantization.fp8 --shape M=1,K=8,scale=big", "'scale' must be a finite number"),
        ("bench quantize.fp8_token --shape M=1", "missing 'K'"),
        ("bench gemm.mm --shapes {M:1}", "--shapes"),
        ("bench --shapes M=1,N=8,K=8", "needs one op"),
        ("bench gemm.mm --export .", "is a folder"),
    ],
)
def test_bad_input_gets_one_short_error(tskernel, arguments, message):
    run = tskernel(*arguments.split(), "--json")
    assert (run.status, run.out, run.err.count("\n")) == (2, "", 1)
    assert message in run.err


def test_a_misspelt_command_gets_a_suggestion(tskernel, capfd):
    with pytest.raises(SystemExit, match="2"):
        tskernel("explian")
    assert "Did you mean 'explain'" in capfd.readouterr().err


def test_help_and_version_do_not_import_torch():
    code = """if True:
        import contextlib, sys
        from tokenspeed_kernel.cli.command import COMMANDS, main
        for arguments in ["--version"], ["--help"], *([name, "--help"] for name in COMMANDS), ["explian"], []:
            with contextlib.suppress(SystemExit):
                main(arguments)
        assert not {"torch", "triton"} & sys.modules.keys()
    """
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert re.match(r"tskernel \d+\.\d+", printed)
    assert all(f"usage: tskernel {name} " in printed for name in COMMANDS)


@pytest.mark.parametrize("command", ["explain", "explain --op", "verify", "bench", "tune"])
def test_a_command_takes_an_ops_python_name(tskernel, command, monkeypatch, tmp_path):
    monkeypatch.setenv("TOKENSPEED_KERNEL_TUNING_FILE", str(tmp_path / "tuning.json"))
    case = ["--format", "bf16", "--shape", "M=2,K=64", "--platform", "cpu"]
    run = tskernel(*command.split(), "rmsnorm", *case)
    assert run.status == 0 and "layernorm.rmsnorm" in run.out


def test_so_do_compile_and_the_module_commands(tskernel, monkeypatch, capfd):
    compiled = []
    monkeypatch.setattr(
        "tokenspeed_kernel.cli.compile.compile_kernels", lambda specs, *_, **__: compiled.extend(specs) or []
    )
    tskernel("compile", "rmsnorm", "--target", "sm_90")
    assert {spec.mode for spec in compiled} == {"rmsnorm"}
    case = ["--op", "rmsnorm", "--dtype", "bf16", "--shapes", "M=2,K=64"]
    for module, flags in (numerics_cli, []), (benchmark_cli, ["--warmup-iters", "0", "--bench-iters", "1"]):
        assert module.main([*case, *flags]) == 0
        assert "layernorm.rmsnorm" in capfd.readouterr().out


# They plan for an op or prepare its arguments, and have no kernels.
NO_OPS = {
    "FusedSetKVBufferArg",
    "NoKernelFoundError",
    "mha_plan",
    "moe_plan",
    "moe_process_weights",
    "nvfp4_global_scale",
    "prepare_experts",
    "prepare_weight",
    "QuantizedWeight",
}


def test_every_public_ops_python_name_finds_its_own_op(tskernel):
    found = {}
    for name in set(tk.__all__) - NO_OPS:
        run = tskernel("list", name, "--json")
        assert run.status == 0, run.err
        (found[name],) = {record["op"] for record in run.data}
    assert len(set(found.values())) == len(found)
    assert (found["mm"], found["apply_rope"], found["moe_apply"]) == ("gemm.mm", "embedding.rope", "moe.apply")
    assert found["quantize_fp8_with_scale"] == "quantization.fp8_with_scale"
