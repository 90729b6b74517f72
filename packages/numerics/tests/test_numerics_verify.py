"""Definitions of outside ops, `verify_kernel`, and the command."""

import json
import os
import runpy
import subprocess
import sys

import pytest
import torch

from tokenspeed_kernel.numerics import cli, definition, inputs, moe
from tokenspeed_kernel.numerics.check import Status, check_kernel
from tokenspeed_kernel.numerics.definition import Case, get_definition, list_definitions
from tokenspeed_kernel.numerics.reference.gemm import torch_mm
from tokenspeed_kernel.numerics.tolerance import Tolerance, get_family_tolerance, set_family_tolerance
from tokenspeed_kernel.numerics.verify import (
    _verification_signature_and_reference,
    verdict,
    verify_kernel,
    verify_kernels,
)
from tokenspeed_kernel.ops.gemm.formats import dense, per_channel, per_tensor
from tokenspeed_kernel.platform import CapabilityRequirement
from tokenspeed_kernel.registry import KernelRegistry, KernelSpec, load_builtin_kernels
from tokenspeed_kernel.signature import format_signatures

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
SHAPE = {"M": 3, "N": 5, "K": 7}


@pytest.fixture(autouse=True)
def private_state(monkeypatch):
    list_definitions()
    monkeypatch.setattr(definition, "_definitions", dict(definition._definitions))
    monkeypatch.setattr(definition, "_family_tolerances", dict(definition._family_tolerances))
    KernelRegistry.reset()
    load_builtin_kernels()
    yield
    KernelRegistry.reset()


def register(name, impl, op="gemm.mm", **fields):
    signatures = {dense(BF16)} if op == "gemm.mm" else format_signatures("x", "dense", {BF16})
    spec = KernelSpec(name, *op.split("."), **{"solution": "test", "format_signatures": signatures} | fields)
    KernelRegistry.get().register(spec, impl)
    return spec


class Vectors(inputs.InputGenerator):
    def generate(self, size):
        return {"x": self.normal(size).to(self.dtype)}


def define_doubling(reference):
    set_family_tolerance("outside", lambda dtype, **_: Tolerance(0.0, 0.0))
    inputs.set_input_generator("outside", "double", Vectors)
    inputs.set_standard_shapes("outside", "double", [{"size": 4}, {"size": 9}])
    return register("twice", reference, "outside.double", solution="reference", priority=0)


def passes(name, **options):
    return [result.passed for result in verify_kernel(name, device="cpu", **options)]


def test_an_outside_op_is_defined_by_the_setters_and_verified():
    define_doubling(lambda x: (2 * x, x.argmax()))
    register("added", lambda x: (x + x, x.argmax()), "outside.double")
    register("wrong_index", lambda x: (x + x, x.argmin()), "outside.double")
    assert get_definition("outside", "double") in list_definitions()
    assert (passes("added"), passes("wrong_index")) == ([True, True], [False, False])


def test_an_in_place_op_is_compared_on_separate_copies():
    define_doubling(lambda x: x.mul_(2))
    register("in_place", lambda x: x.add_(x), "outside.double")
    register("sevens", lambda x: x.fill_(7), "outside.double")
    register("not_in_place", lambda x: x + x, "outside.double")
    assert [all(passes(name)) for name in ("in_place", "sevens", "not_in_place")] == [True, False, False]


def test_a_reference_is_checked_against_float64_or_plainly_not_at_all():
    (unchecked, _) = verify_kernels([define_doubling(lambda x: 2 * x)], device="cpu")
    assert unchecked.status is Status.SKIPPED and "is the reference" in unchecked.reason

    right = check_kernel(KernelRegistry.get().get_by_name("torch_mm"), dense(BF16), Case(SHAPE), device="cpu")
    spec = register("bad_reference", lambda **call: -torch_mm(**call), solution="reference")
    wrong = check_kernel(spec, dense(BF16), Case(SHAPE), device="cpu")
    assert (right.status, right.judge, wrong.status) == (Status.PASSED, "float64", Status.FAILED)
    assert 0 < right.error_share <= 1 < wrong.error_share


def test_the_setters_change_a_built_in_definition():
    inputs.set_standard_shapes("gemm", "mm", shapes := [dict(SHAPE)])
    shapes[0]["M"] = inputs.get_standard_shapes("gemm", "mm")[0]["M"] = 99
    assert get_definition("gemm", "mm").standard_shapes(None) == [SHAPE]
    assert inputs.get_benchmark_shapes("gemm", "mm")[0] == {"M": 1, "N": 4096, "K": 4096}

    register("zeros", lambda **call: torch_mm(**call) * 0)
    assert passes("zeros", shapes=[SHAPE]) == [False]
    assert passes("zeros", shapes=[SHAPE], tolerance=Tolerance(0.0, 1.0)) == [True]
    set_family_tolerance("gemm", loose := lambda dtype, **_: Tolerance(0.0, 1.0))
    assert get_family_tolerance("gemm") is loose
    assert passes("zeros", shapes=[SHAPE]) == [True]


@pytest.mark.parametrize(
    ("lookup", "message"),
    [
        (lambda: get_definition("gemm", "mmm"), "Did you mean 'gemm.mm'"),
        (lambda: get_family_tolerance("nothing"), "No tolerance function registered"),
        (lambda: inputs.get_input_generator("no", "op", BF16, {}), "No input generator registered"),
        (lambda: inputs.get_benchmark_shapes("no", "op"), "No standard shapes registered"),
    ],
)
def test_an_unknown_op_is_a_key_error(lookup, message):
    with pytest.raises(KeyError, match=message):
        lookup()


def test_definitions_load_only_when_asked_for():
    code = (
        "import runpy, sys, torch, tokenspeed_kernel.numerics.cli as cli, tokenspeed_kernel.numerics.definition as d;"
        "loaded = lambda name: 'tokenspeed_kernel.numerics.' + name in sys.modules;"
        "assert not loaded('gemm'); d.get_definition('gemm', 'mm'); assert loaded('gemm') and not loaded('moe');"
        "assert not torch.cuda.is_initialized();"
        "sys.argv = ['numerics', '--shapes', '{']; runpy.run_module('tokenspeed_kernel.numerics', run_name='__main__')"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 2, done.stderr
    assert "--shapes must be" in done.stderr and "Traceback" not in done.stderr


def test_given_shapes_are_judged_by_the_registered_reference_and_none_are_added():
    def ignores_alpha(A, B, A_scales, B_scales, out_dtype, *, alpha, block_size):
        return (A @ B).to(out_dtype)

    fields = {"traits": {"b_layout": {"KN"}}, "format_signatures": {dense(torch.float32)}}
    reference = register("own_reference", ignores_alpha, solution="reference", priority=0, **fields)
    spec = register("own", ignores_alpha, **fields)
    found = _verification_signature_and_reference(KernelRegistry.get(), spec, torch.float32, "a")
    assert found == (dense(torch.float32), reference)
    assert passes("own", shapes=[SHAPE], dtype=torch.float32, dtype_role="a") == [True]


def test_the_default_cases_vary_the_options():
    register("deaf", lambda alpha, **call: torch_mm(**call))
    assert passes("deaf", shapes=[SHAPE]) == [True]
    assert not all(passes("deaf"))


def test_every_signature_of_a_dtype_is_tried():
    def tensor_only(**call):
        if call["B_scales"].numel() > 1:
            raise RuntimeError("no channel path")
        return torch_mm(**call)

    spec = register("tensor_only", tensor_only, format_signatures={per_tensor(FP8), per_channel(FP8)})
    seen = []
    results = verify_kernels([spec], shapes=[SHAPE], device="cpu", progress=lambda *step: seen.append(step))
    assert {result.format: result.status for result in results} == {"fp8-channel": "error", "fp8-tensor": "passed"}
    assert seen == [(1, 2, results[0]), (2, 2, results[1])]
    assert verdict(results) == ["tensor_only fp8-channel M=3 N=5 K=7: error: RuntimeError: no channel path"]
    with pytest.raises(RuntimeError, match="no channel path"):
        passes("tensor_only", shapes=[SHAPE], dtype=FP8)


def test_a_signature_without_a_reference_is_reported():
    odd = per_tensor(torch.float8_e5m2)
    spec = register("partly", torch_mm, format_signatures={odd})
    (result,) = verify_kernels([spec], shapes=[SHAPE], device="cpu")
    assert result.status is Status.SKIPPED and "No compatible reference" in result.reason
    with pytest.raises(ValueError, match="No compatible reference kernel found"):
        passes("partly", dtype=torch.float8_e5m2)


def test_a_run_that_checked_nothing_is_not_a_pass(capsys):
    spec = register("aligned", torch_mm, traits={"k_align_128": {True}})
    assert verdict(verify_kernels([spec], shapes=[SHAPE], device="cpu"))[0].startswith("nothing was checked")
    assert verdict([])
    with pytest.warns(UserWarning, match="Nothing was checked"):
        assert passes("aligned", shapes=[SHAPE], verbose=True) == []
    assert "[SKIP]" in capsys.readouterr().out
    assert cli.main(["aligned", "--shapes", json.dumps(SHAPE)]) == 1
    assert "nothing was checked" in capsys.readouterr().out


def test_a_kernel_for_another_platform_is_never_called():
    calls = []
    spec = register("elsewhere", lambda **call: calls.append(1), capability=CapabilityRequirement(vendors={"amd"}))
    (result,) = verify_kernels([spec], device="cpu")
    assert result.status is Status.SKIPPED and "vendor mismatch" in result.reason
    with pytest.raises(ValueError, match="not compatible with platform"):
        passes("elsewhere")
    assert calls == []


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("nobody", {}, ValueError, "is not registered"),
        ("words", {"dtype": torch.float16}, ValueError, "does not support storage dtype"),
        ("words", {"dtype_role": "A"}, ValueError, "does not support storage dtype"),
        ("words", {"tolerance": 0.1}, TypeError, "tolerance override must be"),
        ("words", {"shapes": SHAPE}, TypeError, "shapes must be a list of dicts"),
        ("words", {}, TypeError, "expects tensor outputs"),
    ],
)
def test_verify_kernel_names_what_is_wrong(name, options, error, message):
    register("words", lambda **call: "done")
    with pytest.raises(error, match=message):
        passes(name, **options)


@pytest.mark.parametrize("kernel", ["torch_mm", "torch_quantize_fp8", "torch_quantize_fp8_with_scale"])
def test_a_callers_tolerance_does_not_fail_the_cases_that_expect_nan(kernel):
    assert all(result.passed for result in verify_kernel(kernel, tolerance=Tolerance(0.05, 0.05), device="cpu"))


def test_a_callers_tolerance_still_fails_a_lost_nan():
    register("hides", lambda **call: torch_mm(**call).nan_to_num())
    results = verify_kernel("hides", tolerance=Tolerance(0.05, 0.05), device="cpu")
    assert sum(not result.passed for result in results) == 1


def test_a_shape_may_have_an_option_called_dtype():
    assert passes("torch_quantize_fp8_with_scale", shapes=[{"M": 2, "K": 9, "dtype": "fp8-fnuz"}]) == [True]


def test_the_command_verifies_a_plugins_kernel(monkeypatch):
    monkeypatch.setattr(cli, "discover_plugins", lambda: register("from_a_plugin", torch_mm))
    assert cli.main(["from_a_plugin", "--shapes", json.dumps(SHAPE)]) == 0


def test_a_closed_pipe_ends_the_command_quietly(monkeypatch):
    read_end, write_end = os.pipe()
    os.close(read_end)
    with open(write_end, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        patch.setattr(sys, "argv", ["numerics", "torch_mm", "--shapes", json.dumps(SHAPE)])
        with pytest.raises(SystemExit, match="1"):
            runpy.run_module("tokenspeed_kernel.numerics", run_name="__main__")


def test_a_record_is_valid_json_even_for_nan():
    spec = register("nans", lambda **call: torch_mm(**call) * torch.nan)
    record = check_kernel(spec, dense(BF16), Case(SHAPE), device="cpu").to_dict()
    assert json.loads(json.dumps(record, allow_nan=False)) == record
    assert (record["status"], record["error_share"], record["num_mismatches"]) == ("failed", None, 15)


def test_the_command_reports_each_case_and_its_status(capsys):
    shapes = ["--shapes", json.dumps([SHAPE, SHAPE])]
    assert cli.main(["torch_mm", "--dtype", "bf16", *shapes]) == 0
    assert "[PASS] gemm.mm:torch.bfloat16:torch_mm[1]" in capsys.readouterr().out
    register("zeros", lambda **call: torch_mm(**call) * 0)
    register("raises", lambda **call: 1 / 0)
    for name, text in (("zeros", "Worst mismatches"), ("raises", "[ERROR]")):
        assert cli.main([name, "--dtype-role", "a", *shapes]) == 1
        assert text in capsys.readouterr().out


@pytest.mark.parametrize(
    ("argv", "advice"),
    [
        (["--op", "gemm.mmm"], "Did you mean 'gemm.mm'"),
        (["torch_m"], "Did you mean 'torch_mm'"),
        (["--op", "gemm.mm", "--dtype-role", "A"], "Did you mean 'a'"),
        (["torch_mm", "--dtype", "fp8"], "nothing was checked"),
    ],
)
def test_the_command_fails_with_advice_when_nothing_matches(argv, advice, capsys):
    assert cli.main(argv) == 1
    assert advice in capsys.readouterr().err


@pytest.mark.parametrize(
    "argv", [["--op", "gemm"], ["--shapes", "{"], ["--shapes", "[1]"], ["--shapes", "[]"], ["--shapes", "{}"]]
)
def test_a_malformed_flag_is_named(argv):
    with pytest.raises(ValueError, match=argv[0]):
        cli.main(argv)


def test_moe_alignment_is_compared_without_the_order_inside_a_block():
    assert moe.compute_align_block_size_buffer_dims(8, 2, 4) == (5, 20)
    ids, experts, count = torch.tensor([3, 1, 4, 0]), torch.tensor([0, 1]), torch.tensor([4])
    assert moe.canonicalize_align_block_size(ids, experts, count, 2).tolist() == [4, 0, 1, 1, 3, 0, 4]

    generator = inputs.get_input_generator("moe", "align_block_size", torch.int32, {}, device="cpu")
    chosen = generator.generate(**inputs.get_standard_shapes("moe", "align_block_size")[2])["topk_ids"]
    assert chosen.dtype == torch.int32
    assert all(len(set(row)) == 8 and max(row) < 64 for row in chosen.tolist())
