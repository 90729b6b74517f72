"""The wrappers of FlashInfer's norms, activations and rotary embeddings against their ops' definitions.

These run on the stand-in. On a GPU with FlashInfer, the test of every registered kernel runs the real thing.
"""

import pytest

from tokenspeed_kernel.numerics.check import Status, case_misfits, check_kernel
from tokenspeed_kernel.numerics.definition import get_definition
from tokenspeed_kernel.platform import builtin_platform
from tokenspeed_kernel.registry import KernelRegistry

KERNELS = [
    "rmsnorm",
    "add_rmsnorm",
    "qk_rmsnorm",
    "rmsnorm_quantize_fp8",
    "add_rmsnorm_quantize_fp8",
    "silu_and_mul",
    "gelu_and_mul",
    "rope",
    "rope_mla",
]


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_wrapper_meets_its_definition(pointwise, device, kernel):
    spec = KernelRegistry.get().get_by_name(f"flashinfer_{kernel}")
    for signature in spec.format_signatures:
        cases = get_definition(spec.family, spec.mode).cases(spec, signature, builtin_platform("cpu"))
        fitting = [case for case in cases if not case_misfits(spec, signature, case)]
        results = [check_kernel(spec, signature, case, device=device) for case in fitting]
        problems = [f"{result.case.label}: {result.reason}" for result in results if result.status is not Status.PASSED]
        assert len(results) >= 3 and not problems, "\n".join(problems)
