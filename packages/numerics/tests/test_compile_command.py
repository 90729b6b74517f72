"""`tskernel compile` on real compilers. `.ci/run` runs it on every kernel, and these show what it reports."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tokenspeed_kernel.cli import main
from tokenspeed_kernel.compiling import compile_kernels, is_compilable
from tokenspeed_kernel.compiling.pool import find_target
from tokenspeed_kernel.platform import OTHER_TARGETS, TARGETS, builtin_platform
from tokenspeed_kernel.registry import KernelRegistry, Shown, load_builtin_kernels

pytest.importorskip("triton")


@pytest.fixture
def plugin(planting, tmp_path, monkeypatch):
    shutil.copy(Path(__file__).with_name("faulty_plugin.py"), tmp_path)
    (metadata := tmp_path / "faulty-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: faulty\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[tokenspeed_kernel.plugins]\nfaulty = faulty_plugin:register\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)  # for a core dump


def test_each_fault_is_reported_and_the_other_kernels_go_on(plugin, capfd):
    names = ["sound", "e4m3fn", "e4m3fnuz", "tf32", "greedy", "renamed", "misshapen", "idle"]
    assert main(["compile", "--jobs", "1", "--json", "--target", "gfx942,gfx950,sm_89", "--quick", *names]) == 1
    builds = {(build["kernel"], build["target"]): build for build in json.loads(capfd.readouterr().out)}

    def failures(*key):
        return " ".join(builds[key]["errors"] + [text for each in builds[key]["launches"] for text in each["faults"]])

    for key in ("sound", "gfx942"), ("e4m3fn", "sm_89"), ("e4m3fn", "gfx950"), ("e4m3fnuz", "gfx942"):
        (launch,) = builds[key]["launches"]
        assert not failures(*key) and launch["matrix"] and launch["shared_memory"] and launch["registers"] > 16
    assert "silently upcast" in failures("e4m3fn", "gfx942")
    assert "silently upcast" in failures("e4m3fnuz", "gfx950")
    assert "TF32" in failures("tf32", "sm_89")
    assert "shared memory" in failures("greedy", "gfx942") and "65536" in failures("greedy", "gfx942")
    assert "no_such_function" in failures("renamed", "gfx942")
    assert "power of 2" in failures("misshapen", "sm_89")
    assert "launch anything" in failures("idle", "gfx950")


def test_a_compiler_that_aborts_takes_only_its_own_kernel_down(plugin, capfd):
    assert main(["compile", "aborting", "sound", "--target", "gfx942", "--jobs", "1"]) == 1
    text = " ".join(capfd.readouterr().out.split())
    assert "gfx942: 2 kernels, 1 failed; 1 distinct launch" in text
    assert (
        "FAILED aborting bf16 M=1 N=4096 K=4096: the compiler failed: its process ended with status -6: LLVM ERROR"
        in text
    )


UNBUILDABLE = """
import json, logging, torch, tokenspeed_kernel as tk
from faulty_plugin import KERNELS
from tokenspeed_kernel.compiling.driver import OfflineDriver
from tokenspeed_kernel.ops.gemm.formats import dense
from tokenspeed_kernel.platform import builtin_platform
from tokenspeed_kernel.registry import register_kernel

OfflineDriver(builtin_platform("gfx942")).install()
for priority, name in enumerate(["greedy", "misshapen", "renamed"], 17):
    register_kernel("gemm", "mm", name=name, solution="faulty", signatures=dense(torch.bfloat16), priority=priority)(
        KERNELS[name]
    )
register_kernel("gemm", "mm", name="next", solution="faulty", signatures=dense(torch.bfloat16), priority=16)(
    lambda A, B, *_, **__: print("next ran") or A @ B.T
)
x = torch.empty(64, 64, dtype=torch.bfloat16, device="meta")
try:
    tk.mm(x, x, override="misshapen")
except Exception as error:
    print(type(error).__name__)
tk.mm(x, x), tk.mm(x, x)
"""


def test_kernels_that_triton_cannot_build_drop_out_with_their_reasons(plugin):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run([sys.executable, "-c", UNBUILDABLE], env=env, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["CompilationError", "next ran", "next ran"], done.stderr
    warnings = [line for line in done.stderr.splitlines() if "is withdrawn" in line]
    reasons = {"renamed": "no_such_function", "misshapen": "power of 2", "greedy": "shared memory"}
    for line, (name, reason) in zip(warnings, reasons.items(), strict=True):
        assert line.startswith(name) and "it cannot be built" in line and reason in line


def kernel(name):
    load_builtin_kernels()
    return KernelRegistry.get().get_by_name(name)


def test_products_use_each_chips_own_matrix_instruction():
    instructions = {
        "sm_90": "wgmma",
        "sm_100": "tcgen05.mma.cta_group::1.kind::f8f6f4",
        "gfx942": "fp8_fp8",
        "gfx950": "f8f6f4",
    }
    shapes = [{"M": 4096, "N": 4096, "K": 4096}]
    builds = compile_kernels([kernel("triton_mm_fp8_blockscale")], instructions, shapes=shapes, processes=1)
    for build, (target, instruction) in zip(builds, instructions.items(), strict=True):
        assert (build.target, build.failures) == (target, [])
        assert all(instruction in "".join(launch.matrix) for launch in build.launches), build


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("H200", "sm_90"),
        ("sm86", "sm_86"),
        ("sm_103a", "sm_103"),
        ("sm_121f", "sm_121"),
        ("gfx90a:sramecc+:xnack-", "gfx90a"),
        ("gfx110x", "gfx1100"),
    ],
)
def test_a_target_has_several_spellings(name, target):
    assert find_target(name) == target


def test_every_chip_is_a_target_by_its_own_name_and_by_its_platforms():
    for target in *TARGETS, *OTHER_TARGETS:
        assert find_target(target) == target
        assert builtin_platform(find_target(builtin_platform(target).target)) is builtin_platform(target)


def test_a_chip_outside_all_is_compiled_for(capfd):
    """RDNA's waves have 32 lanes, and its platform alone would name it gfx120x."""
    assert main(["compile", "triton_mm", "--target", "gfx1201", "--shape", "M=64,N=64,K=64", "--quick", "--json"]) == 0
    (build,) = json.loads(capfd.readouterr().out)
    assert build["target"] == "gfx1201" and "wmma" in build["launches"][0]["matrix"][0]


def test_a_chip_that_this_triton_lacks_is_refused_once(tmp_path, monkeypatch, capfd):
    ptxas = tmp_path / "ptxas"
    ptxas.write_text(
        '#!/bin/sh\n[ "$1" = --version ] && echo "release 13.0" || { echo "no such chip" >&2; exit 255; }\n'
    )
    ptxas.chmod(0o755)
    monkeypatch.setenv("TRITON_PTXAS_BLACKWELL_PATH", str(ptxas))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    assert main(["compile", "--target", "sm_121"]) == 2
    message = " ".join(capfd.readouterr().err.split())
    assert "cannot build for sm_121" in message and "no such chip" in message


def test_float32_experts_are_exact_on_blackwell():
    """`--quick` leaves float32 out. Triton 3.6 rounds this kernel's operands to TF32 if its tiles are larger."""
    (build,) = compile_kernels([kernel("triton_fp8_moe_apply_invariant")], ["sm_100"], processes=1)
    assert any(launch.call.startswith("fp32") for launch in build.launches) and build.failures == []


def test_one_amd_chips_conversions_do_not_reach_anothers_code(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernels = map(kernel, ["triton_quantize_fp8", "triton_quantize_fp8_with_scale_fnuz"])
    builds = compile_kernels(kernels, ["gfx950", "gfx942"], effort="quick", processes=1)
    assert [build.failures for build in builds] == [[]] * 3


def test_keys_and_values_of_different_lengths_are_not_miscompiled():
    """ptxas 12.8 gets this call wrong if the tiles of its keys and values have rows of different lengths."""
    shape = {"batch": 1, "q_len": 99, "kv_len": 99, "num_q_heads": 8, "num_kv_heads": 8}
    shape |= {"qk_head_dim": 64, "v_head_dim": 32, "logit_cap": 8.0}
    (build,) = compile_kernels([kernel("triton_mla_prefill_fp8")], ["sm_90"], shapes=[shape])
    assert not build.failures and "wgmma" in build.launches[0].matrix[0]


def test_a_register_that_is_read_before_it_is_set_is_found():
    from tokenspeed_kernel.compiling.inspection import unset_registers

    sass = "/*0010*/  ULDC.64 UR4, c[0x0][0x208] ;\n/*0020*/  @P0 UIADD3 UR6, UR5, UR9, URZ ;"
    assert unset_registers(sass) == ["UR9"]


@pytest.mark.parametrize("target", TARGETS)
def test_the_kernels_that_claim_to_compile_are_those_that_the_command_compiles(target):
    load_builtin_kernels()
    for spec in KernelRegistry.get().list_kernels():
        if KernelRegistry.get().is_builtin(spec.name):
            assert (Shown.COMPILED in spec.evidence.get(target, ())) == is_compilable(spec, builtin_platform(target))


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--target", "sm_75"], 2, "unknown target 'sm_75': choose from sm_80"),
        (["--target", "sm_70"], 2, "need sm_80 or newer"),
        (["--target", "cpu"], 2, "unknown target"),
        (["--target", "sm_90", "--platform", "b200"], 2, "not both"),
        (["triton_mn"], 2, "triton_mm"),
        (["--jobs", "0"], 2, "at least 1"),
        (["--shape", "M=1"], 2, "needs one op or kernel"),
        (["triton_mm", "--shape", "M=1"], 2, "missing 'N'"),
        (["torch_mm"], 1, "nothing was compiled"),
    ],
)
def test_bad_input_is_named(arguments, status, message, capfd):
    assert main(["compile", *arguments]) == status
    assert message in capfd.readouterr().err


@pytest.mark.parametrize(("pending", "found"), [(0, []), (1, ["R9"]), (2, ["R4", "R9"])])
def test_a_write_to_the_operand_of_a_wgmma_in_flight_is_found(pending, found):
    from tokenspeed_kernel.compiling.inspection import overwritten_operands

    loop = [
        "PRMT R4, R2, 0x5410, RZ",
        "PRMT R9, R2, 0x7632, RZ",
        "HGMMA.64x128x16.F32.BF16 R24, R4, gdesc[UR4], R24, gsb0",
        "HGMMA.64x128x16.F32.BF16 R24, R8, gdesc[UR8], R24, gsb0",
        f"WARPGROUP.DEPBAR.LE gsb0, {pending:#x}",
        "@P0 BRA 0x0",
    ]
    assert overwritten_operands("\n".join(f"/*{16 * n:04x}*/ {line} ;" for n, line in enumerate(loop))) == found
