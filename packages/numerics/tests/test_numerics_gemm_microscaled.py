"""The GEMM definition in MXFP8, MXFP4 and NVFP4 passes right kernels and fails planted bugs."""

import pytest
import torch

from tokenspeed_kernel.numerics.check import Status, case_misfits, check_kernel, make_inputs
from tokenspeed_kernel.numerics.definition import Case, get_definition
from tokenspeed_kernel.numerics.gemm import tolerance
from tokenspeed_kernel.numerics.reference.gemm import torch_mm
from tokenspeed_kernel.ops.gemm.formats import MICROSCALED
from tokenspeed_kernel.ops.quantization.microscaling import dequantize, unswizzle
from tokenspeed_kernel.platform import builtin_platform
from tokenspeed_kernel.registry import KernelRegistry, KernelSpec, load_builtin_kernels

MM, CPU = get_definition("gemm", "mm"), builtin_platform("cpu")
FORMATS = {name: signature for name, signature in MM.formats(CPU).items() if name.endswith(MICROSCALED)}
BOTH = {"block_scale_layout": {"linear", "swizzled"}}


@pytest.fixture
def register():
    load_builtin_kernels()

    def register(impl, format, traits=BOTH, **fields):
        fields |= {"features": {"bias", "out", "pdl"}, "format_signatures": {FORMATS[format]}, "traits": traits}
        spec = KernelSpec("under_test", "gemm", "mm", solution="test", **fields)
        KernelRegistry.get()._unregister(spec.name)
        KernelRegistry.get().register(spec, impl)
        return spec

    yield register
    KernelRegistry.get()._unregister("under_test")


def right(A, B, A_scales, B_scales, block_size, swizzled=(False, False), out=None, enable_pdl=False, **call):
    groups = B.shape[1] * (2 if B.dtype == torch.uint8 else 1) // block_size[1]
    if swizzled[0] and A_scales is not None:
        assert A_scales.is_contiguous()
        A_scales = unswizzle(A_scales, len(A), groups)
    if swizzled[1]:
        assert B_scales.is_contiguous()
        B_scales = unswizzle(B_scales, len(B), groups)
    result = KernelRegistry.get().get_impl("torch_mm_by_row")(A, B, A_scales, B_scales, **call)
    return result if out is None else out.copy_(result)


def failures(spec, format, names=None):
    cases = [case for case in MM.cases(spec, FORMATS[format], CPU) if names is None or case.name in names]
    results = [check_kernel(spec, FORMATS[format], case, device="cpu") for case in cases]
    assert results
    return {result.case.name: result.status for result in results if result.status is not Status.PASSED}


@pytest.mark.parametrize("format", ["mxfp8", "bf16-mxfp4", "nvfp4"])
def test_a_kernel_that_reads_both_layouts_passes_every_case(register, format):
    assert failures(register(right, format, tags={"determinism"}), format) == {}


def test_a_kernel_with_swizzled_scales_and_k_first_is_judged_in_its_own_layout(register):
    traits = {"block_scale_layout": {"swizzled"}, "b_layout": {"KN"}}
    spec = register(
        lambda B, **call: right(B=B.T, **call, swizzled=(True, True)), "nvfp4", traits, tags={"determinism"}
    )
    assert failures(spec, "nvfp4") == {}


@pytest.mark.parametrize("format", FORMATS)
def test_bfloat16_operands_pass_with_the_bound_of_bfloat16(register, format):
    def decoded(call):
        a = call["A"] if call["A_scales"] is None else dequantize(call["A"], call["A_scales"]).bfloat16()
        return {"A": a, "B": dequantize(call["B"], call["B_scales"]).bfloat16(), "out_dtype": call["out_dtype"]}

    def kernel(**call):
        a, b, out_dtype = decoded(call).values()
        return (a.float() @ b.float().T).to(out_dtype)

    spec = register(kernel, format, {})
    assert failures(spec, format, ("extreme scales", "every code in A", "every code in B", "NaN row")) == {}
    call = make_inputs(spec, FORMATS[format], Case({"M": 3, "N": 8, "K": 2880, "out_dtype": "fp32"}), device="cpu")
    ours, dense = (tolerance(torch.bfloat16, inputs=inputs).atol for inputs in (call, decoded(call)))
    assert torch.allclose(ours, dense, rtol=1e-9, atol=0)


def edited(name, edit):
    """A right kernel, but for an edit of the bytes of one argument."""
    return lambda **call: right(**call | {name: edit(call[name].view(torch.uint8)).view(call[name].dtype)})


def without_last(values):
    return torch.cat([values[:, :-1], torch.zeros_like(values[:, -1:])], dim=1)


BUGS = {
    "3% high": lambda **call: right(**call | {"alpha": torch.tensor([1.03])}),
    "last of K dropped": edited("B", without_last),
    "last block dropped": edited("B_scales", without_last),
    "scales of the next block": edited("B_scales", lambda scales: scales.roll(1, 1)),
    "scales of the next row": edited("B_scales", lambda scales: scales.roll(1, 0)),
    "halves of a byte swapped": edited("B", lambda values: values << 4 | values >> 4),
}


@pytest.mark.parametrize("format", FORMATS)
def test_planted_bugs_fail_at_every_k(register, format):
    for K in 64, 2880, 32768:
        case = Case({"M": 2, "N": 6, "K": K})
        for name, kernel in {"none": right, **BUGS}.items():
            status = check_kernel(register(kernel, format, {}), FORMATS[format], case, device="cpu").status
            assert status is (Status.PASSED if name == "none" else Status.FAILED), (name, K)


@pytest.mark.parametrize(
    ("format", "hazard", "kernel"),
    [
        ("mxfp8", "every code in A", edited("A", lambda x: x * (x != 1))),
        ("mxfp8", "every code in B", edited("B", lambda x: x * (x != 129))),
        ("mxfp4", "extreme scales", edited("A_scales", lambda x: x.clamp(20, 255))),
        ("bf16-mxfp4", "extreme scales", edited("B_scales", lambda x: x.where(x > 0, 127))),
        ("fp16-mxfp4", "extreme scales", edited("B_scales", lambda x: x.clamp(103, 255))),
        ("bf16-nvfp4", "extreme scales", edited("B_scales", lambda x: x * (x > 7))),
        ("bf16-mxfp4", "NaN row", edited("B_scales", lambda x: x.clamp(0, 200))),
        ("nvfp4", "NaN row", edited("A_scales", lambda x: x.clamp(0, 126))),
        ("mxfp4", "swizzled A", lambda swizzled, A_scales, **c: right(**c, A_scales=A_scales[:133, :5])),
        ("nvfp4", "swizzled B", lambda swizzled, B_scales, **c: right(**c, B_scales=B_scales[:144, :9])),
    ],
)
def test_the_default_cases_find_a_hazard(register, format, hazard, kernel):
    assert failures(register(kernel, format), format, (hazard,)) == {hazard: Status.FAILED}


@pytest.mark.parametrize("format", ["mxfp8", "mxfp4", "nvfp4"])
def test_every_element_code_reaches_the_output_alone(register, format):
    spec = register(right, format, {})
    for name, other in "AB", "BA":
        (case,) = (case for case in MM.cases(spec, FORMATS[format], CPU) if case.name == f"every code in {name}")
        call = make_inputs(spec, FORMATS[format], case, device="cpu")
        picked = call[name].view(torch.uint8)[:, : len(call[other]) // (1 if format == "mxfp8" else 2)]
        parts = [picked] if format == "mxfp8" else [picked & 15, picked >> 4]
        assert {len(part.unique()) for part in parts} == {254 if format == "mxfp8" else 16}


def test_a_gpu_meets_the_memory_hazards_in_whole_blocks(register):
    spec = register(right, "nvfp4", tags={"determinism"})
    cases = MM.cases(spec, FORMATS["nvfp4"], builtin_platform("h100"))
    assert not any(case_misfits(spec, FORMATS["nvfp4"], case) or case.shape["K"] % 16 for case in cases)
    assert {48, 2880} <= {case.shape["K"] for case in cases}
    assert {"past 2^31 in B_scales axis 0", "CUDA graph", "batch invariance"} <= {case.name for case in cases}
    ragged = check_kernel(spec, FORMATS["nvfp4"], Case({"M": 1, "N": 1, "K": 24}), device="cpu")
    assert (ragged.status, ragged.reason) == (Status.SKIPPED, "nvfp4 needs K to be a multiple of 16")


@pytest.mark.parametrize("format", FORMATS)
def test_cost_counts_the_bytes_of_the_generated_operands(register, format):
    shape = {"M": 3, "N": 130, "K": 96}
    call = make_inputs(register(right, format, {}), FORMATS[format], Case(shape), device="cpu")
    operands = {name: call[name].nbytes for name in ("A", "B", "A_scales", "B_scales") if call[name] is not None}
    assert MM.cost(FORMATS[format], shape).operand_bytes == operands | {"out": torch_mm(**call).nbytes}
