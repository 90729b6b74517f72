"""The shipped measurements still describe the kernels that are registered."""

import functools

import pytest
import torch

from tokenspeed_kernel.numerics.check import case_misfits, launch_cases
from tokenspeed_kernel.ops.gemm import formats
from tokenspeed_kernel.ops.tuning import shape_class
from tokenspeed_kernel.platform import builtin_platform
from tokenspeed_kernel.providers.nvidia import MEASUREMENTS
from tokenspeed_kernel.registry import KernelRegistry, load_builtin_kernels
from tokenspeed_kernel.selection import TuningFile, explain
from tokenspeed_kernel.signature import parse_signature

H100 = builtin_platform("h100")


def test_every_default_names_a_kernel_and_a_launch_that_exist():
    load_builtin_kernels()
    measurements = [each for path in MEASUREMENTS for each in TuningFile(path).read().values()]
    assert measurements
    for each in measurements:
        signature, call = parse_signature(each.signature), {**each.shape.options, **each.shape.largest}
        for trial in each.trials:
            spec = KernelRegistry.get().get_by_name(trial.kernel)
            assert signature in spec.format_signatures
            assert trial.config is None or trial.config in spec.launch_configs(signature, call, H100)


def test_verification_has_a_case_for_each_launch_that_a_default_gives():
    load_builtin_kernels()
    cases = functools.cache(
        lambda name, signature: launch_cases(KernelRegistry.get().get_by_name(name), signature, H100)
    )
    for each in TuningFile(MEASUREMENTS[0]).read().values():
        best, signature = min(each.trials, key=lambda trial: trial.time_us), parse_signature(each.signature)
        if best.config is not None:
            (case,) = (case for case in cases(best.kernel, signature) if case.config == best.config)
            assert not case_misfits(KernelRegistry.get().get_by_name(best.kernel), signature, case, H100)


@pytest.mark.parametrize("M", [1, 3, 24, 100, 700, 5000])
@pytest.mark.parametrize("form", [formats.dense(torch.bfloat16), formats.per_block(torch.float8_e4m3fn)], ids=range(2))
def test_the_defaults_decide_on_hopper_alone_and_never_under_determinism(form, M):
    """A kernel that outranks those measured switches the defaults off: run scripts/measure_defaults.py again."""
    load_builtin_kernels()
    traits = formats.mm_traits(M, 5120, 5120, torch.bfloat16)
    request = {"traits": traits, "shape": shape_class("mm", {"M": M, "N": 5120, "K": 5120}, traits)}

    def decided_by(card, **options):
        return explain("gemm", "mm", form, platform=builtin_platform(card), **request, **options).decided_by

    assert [decided_by("h100"), decided_by("h200")] == ["measurement"] * 2
    assert [decided_by("a100" if "dense" in str(form) else "b200"), decided_by("h100", objective="determinism")] == [
        "ranking"
    ] * 2
