"""The GEMM definition passes right kernels, however they round, and fails planted bugs at every K."""

import math

import pytest
import torch

from tokenspeed_kernel.numerics import layouts
from tokenspeed_kernel.numerics.check import Status, case_misfits, check_kernel, make_inputs
from tokenspeed_kernel.numerics.comparison import compare_outputs
from tokenspeed_kernel.numerics.definition import Case, get_definition
from tokenspeed_kernel.numerics.gemm import GemmInputGenerator, tolerance
from tokenspeed_kernel.numerics.reference.gemm import torch_mm
from tokenspeed_kernel.numerics.verify import verdict, verify_kernels
from tokenspeed_kernel.ops.gemm.formats import M_CLASSES, per_block
from tokenspeed_kernel.platform import builtin_platform
from tokenspeed_kernel.registry import KernelRegistry, KernelSpec, load_builtin_kernels
from tokenspeed_kernel.signature import ScaleFormat, format_signatures

MM = get_definition("gemm", "mm")
# The formats that take any K. The microscaled ones have a file of their own.
FORMATS = get_definition("gemm", "bmm").formats(builtin_platform("h100"))
FORMATS["fp8-block-fnuz"] = per_block(torch.float8_e4m3fnuz)
LENGTHS = [1, 2, 3, 33, 128, 129, 1000, 7168, 32767, 32768]
EVERYTHING = frozenset({"bias", "out", "pdl"})


@pytest.fixture
def register():
    load_builtin_kernels()

    def register(impl, format="bf16", mode="mm", **fields):
        fields = {"features": EVERYTHING, "format_signatures": {FORMATS[format]}} | fields
        spec = KernelSpec("under_test", "gemm", mode, solution="test", **fields)
        KernelRegistry.get()._unregister(spec.name)
        KernelRegistry.get().register(spec, impl)
        return spec

    yield register
    KernelRegistry.get()._unregister("under_test")


@pytest.fixture
def check(register):
    def check(impl, format, M, N, K, **options):
        return check_kernel(
            register(impl, format), FORMATS[format], Case({"M": M, "N": N, "K": K}, options), device="cpu"
        )

    return check


def right(out=None, enable_pdl=False, **call):
    result = torch_mm(**call)
    return result if out is None else out.copy_(result)


# Models of right kernels.


def truncate(values, bits, relative_to=None):
    """Toward zero, keeping `bits` significant bits of `relative_to`."""
    exponent = torch.frexp(values if relative_to is None else relative_to).exponent
    unit = torch.exp2((exponent - bits).double())
    return (values / unit).trunc() * unit


def tensor_core_sum(products, width, bits):
    """Each instruction aligns `width` products and the accumulator to the largest, and cuts them all off."""
    total = torch.zeros_like(products[..., :1])
    for step in products.split(width, dim=-1):
        terms = torch.cat([total, step], dim=-1)
        total = truncate(truncate(terms, bits, terms.abs().amax(-1, keepdim=True)).sum(-1, keepdim=True), bits)
    return total[..., 0]


def in_chunks(products, size):
    return torch.nn.functional.pad(products, (0, -products.shape[-1] % size)).unflatten(-1, (-1, size))


def modelled(chunk_sum):
    """A kernel from a function that sums each 128 stored products. The chunks are scaled and added in fp32."""

    def kernel(A, B, A_scales, B_scales, out_dtype, alpha, block_size):
        chunks = chunk_sum(in_chunks(A.double()[:, None] * B.double(), 128)).float()
        if block_size:
            chunks = chunks * A_scales[:, None] * B_scales.repeat_interleave(128, 0)[: len(B)]
        total = torch.from_numpy(chunks.numpy().cumsum(-1, dtype="float32")[..., -1])
        return (total if block_size or A_scales is None else total * A_scales[:, None] * B_scales).to(out_dtype)

    return kernel


def one_by_one(order):
    def kernel(A, B, out_dtype, **_):
        products = order(A.float()[:, None] * B.float())
        return torch.from_numpy(products.numpy().cumsum(-1, dtype="float32")[..., -1]).to(out_dtype)

    return kernel


ORDERS = {
    "forward": lambda products: products,
    "backward": lambda products: products.flip(-1),
    "shuffled": lambda p: p[..., torch.randperm(p.shape[-1], generator=torch.Generator().manual_seed(0))],
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("format", ["bf16", "fp16", "fp32"])
def test_fp32_accumulation_passes_in_any_order(check, format, order):
    for K in LENGTHS:
        result = check(one_by_one(ORDERS[order]), format, 3, 8, K, out_dtype=torch.float32)
        assert result.error_share < 0.25, K


@pytest.mark.parametrize("K", [1, 5, 129, 4099, 32768])
def test_a_truncating_fp32_accumulator_passes_with_margin(check, K):
    def kernel(A, B, out_dtype, **_):
        return tensor_core_sum(A.double()[:, None] * B.double(), 16, 24).to(out_dtype)

    assert check(kernel, "fp16", 3, 8, K, out_dtype=torch.float32).error_share < 0.5


@pytest.mark.parametrize(("bits", "share"), [(14, 0.25), (13, 0.5)])
@pytest.mark.parametrize("format", ["fp8-channel", "fp8-block"])
def test_hoppers_short_fp8_accumulator_passes_with_margin(check, format, bits, share):
    kernel = modelled(lambda chunks: tensor_core_sum(chunks, 32, bits))
    for K in LENGTHS[:-1]:
        M, N = (16, 64) if K <= 129 else (2, 8)
        assert check(kernel, format, M, N, K, out_dtype=torch.float32).error_share < share, K


def test_a_short_fp8_accumulator_that_is_never_promoted_fails(check):
    def kernel(A, B, A_scales, B_scales, out_dtype, **_):
        return (tensor_core_sum(A.double()[:, None] * B.double(), 32, 14) * A_scales * B_scales).to(out_dtype)

    assert check(kernel, "fp8-tensor", 2, 8, 4096).status is Status.FAILED


@pytest.mark.parametrize("splits", [2, 7, 32])
@pytest.mark.parametrize("format", ["bf16", "fp16"])
def test_splits_stored_in_the_output_dtype_pass(check, format, splits):
    def kernel(A, B, out_dtype, **_):
        parts = [
            (a.float() @ b.float().T).to(out_dtype) for a, b in zip(A.chunk(splits, 1), B.chunk(splits, 1), strict=True)
        ]
        return torch.stack(parts).float().sum(0).to(out_dtype)

    assert check(kernel, format, 64, 256, 1024).status is Status.PASSED


@pytest.mark.parametrize("format", FORMATS)
def test_alpha_and_bias_may_follow_the_rounding_of_the_product(check, format):
    def kernel(bias, alpha, **call):
        return torch_mm(**call).mul_(alpha).add_(bias.to(call["out_dtype"]))

    for K in (1, 100, 5000):
        assert check(kernel, format, 33, 65, K, alpha=-0.7, bias=torch.float32).status is Status.PASSED, K


def test_subnormal_fp16_outputs_pass_unless_they_are_flushed(check):
    def flushing(**call):
        result = right(**call)
        return result * (result.abs() >= torch.finfo(torch.float16).smallest_normal)

    assert check(right, "fp16", 9, 17, 64, alpha=3e-6).status is Status.PASSED
    assert check(flushing, "fp16", 9, 17, 64, alpha=3e-6).status is Status.FAILED


def test_an_exact_fp32_product_passes_and_tf32_does_not(check):
    def exact(A, B, out_dtype, **_):
        return (A.double() @ B.double().T).to(out_dtype)

    def tf32(A, B, **call):
        return exact(truncate(A.double(), 11), truncate(B.double(), 11), **call)

    assert check(exact, "fp32", 16, 16, 256).status is Status.PASSED
    assert check(tf32, "fp32", 16, 16, 256).status is Status.FAILED


# Planted bugs.


def without(tensor, index):
    copy = tensor.clone()
    copy.view(torch.uint8 if copy.element_size() == 1 else copy.dtype)[index] = 0
    return copy


def unwritten_row(**call):
    answer = right(**call)
    stale = answer.clone()
    del stale  # The allocator may now hand the right answer back.
    result = torch.empty_like(answer)
    result[:-1] = answer[:-1]
    return result


def overwritten_input(**call):
    answer = right(**call)
    call["B"].view(torch.uint8)[-1, -1] ^= 1
    return answer


BUGS = {
    "all zeros": lambda **call: torch.zeros_like(right(**call)),
    "3% high": lambda **call: right(**call | {"alpha": torch.tensor([1.03])}),
    "3% low": lambda **call: right(**call | {"alpha": torch.tensor([0.97])}),
    "last of K dropped": lambda A, **call: right(A=without(A, (..., -1)), **call),
    "last of N dropped": lambda **call: without(right(**call), (..., -1)),
    "unwritten row": unwritten_row,
    "overwritten input": overwritten_input,
    "wrong dtype": lambda **call: right(**call).double(),
}


@pytest.mark.parametrize("format", FORMATS)
def test_planted_bugs_fail_at_every_k(check, format):
    for K, (M, N) in [*((K, (1, 1)) for K in LENGTHS), *((K, (2, 6)) for K in (2, 129, 32768))]:
        assert check(right, format, M, N, K).status is Status.PASSED, (M, N, K)
        for name, bug in BUGS.items():
            assert check(bug, format, M, N, K).status is Status.FAILED, (name, M, N, K)


@pytest.mark.parametrize("ignored", ["alpha", "bias"])
@pytest.mark.parametrize("format", FORMATS)
def test_an_ignored_option_fails_at_every_k(check, format, ignored):
    for K in LENGTHS:
        result = check(lambda **call: right(**call | {ignored: None}), format, 1, 1, K, alpha=-0.7, bias="fp32")
        assert result.status is Status.FAILED, K


@pytest.mark.parametrize("name", ["A_scales", "B_scales"])
@pytest.mark.parametrize(("format", "axis"), [("fp8-channel", 0), ("fp8-block", 0), ("fp8-block", 1)])
def test_scales_that_are_one_place_off_fail_at_every_k(check, format, axis, name):
    def kernel(**call):
        return right(**call | {name: call[name].roll(1, axis)})

    # The least sizes at which the axis has two scales.
    N = 129 if (format, axis, name) == ("fp8-block", 0, "B_scales") else 2
    for K in (129, 1000, 32767) if axis else (1, 2, 129, 1000, 32767):
        assert check(kernel, format, 2, N, K).status is Status.FAILED, K


def test_one_operands_tensor_scale_used_for_both_fails_at_every_k(check):
    for K in LENGTHS:
        result = check(lambda **call: right(**call | {"B_scales": call["A_scales"]}), "fp8-tensor", 1, 1, K)
        assert result.status is Status.FAILED, K


@pytest.mark.parametrize("format", FORMATS)
def test_a_dropped_first_element_or_middle_tile_fails(check, format):
    for K in (200, 32768):
        for dropped in (0, slice(K // 2, K // 2 + 64)):
            result = check(lambda A, at=dropped, **call: right(A=without(A, (..., at)), **call), format, 4, 16, K)
            assert result.status is Status.FAILED, (K, dropped)


def test_an_unwritten_row_of_out_fails(check):
    def kernel(out, **call):
        out[1:] = right(**call)[1:]
        return out

    assert check(kernel, "bf16", 3, 8, 64, out=True).comparison.num_mismatches == 8


# Hazards: each kernel below is right on plain inputs, and the definition's own cases must find its fault.


def dense_rows(tensor):
    return tensor.as_strided(tensor.shape, torch.empty(tensor.shape).stride()) if 0 not in tensor.stride() else tensor


def writes_past_out(out=None, **call):
    if out is not None and not out.is_contiguous():
        out.as_strided((1,), (1,), out.storage_offset() + out.shape[-1]).zero_()
    return right(out=out, **call)


def aligns_down(A, **call):
    return right(A=A.as_strided(A.shape, A.stride(), A.storage_offset() // 8 * 8), **call)


def spreads_nan(**call):
    result = right(**call)
    return result + 0 * result.sum(0)


def drops_ragged_k(A, **call):
    return right(A=without(A, (..., slice(A.shape[-1] // 16 * 16, None))), **call)


def misreads_bias(bias=None, **call):
    return right(bias=None if bias is None else bias.view(call["out_dtype"])[..., : call["B"].shape[0]], **call)


HAZARDS = {
    "strided": lambda A, **call: right(A=dense_rows(A) if A.stride(-1) == 2 else A, **call),
    "transposed": lambda B, **call: right(B=dense_rows(B) if B.stride(0) == 1 else B, **call),
    "padded rows": lambda A_scales, **call: right(A_scales=dense_rows(A_scales), **call),
    "stride 0 in A": lambda A, **call: right(A=A.as_strided(A.shape, (A.stride(0) or 1, A.stride(1))), **call),
    "misaligned": aligns_down,
    "odd row stride": writes_past_out,
    "NaN row": spreads_nan,
    "every option": drops_ragged_k,
    "bias=fp16": misreads_bias,
    "out_dtype=fp32": lambda out_dtype, **call: right(out_dtype=torch.bfloat16, **call).to(out_dtype),
    "out": lambda **call: right(**call).clone(),
    "pdl": lambda enable_pdl=False, **call: right(**call) * 2 if enable_pdl else right(**call),
}


@pytest.mark.parametrize("hazard", HAZARDS)
def test_the_default_cases_find_a_hazard(register, hazard):
    format = "bf16" if hazard == "out_dtype=fp32" else "fp8-block"
    spec = register(HAZARDS[hazard], format)
    cases = [case for case in MM.cases(spec, FORMATS[format], builtin_platform("cpu")) if case.name == hazard]
    assert check_kernel(spec, FORMATS[format], Case({"M": 16, "N": 16, "K": 64}), device="cpu").status is Status.PASSED
    assert {check_kernel(spec, FORMATS[format], case, device="cpu").status for case in cases} == {Status.FAILED}


@pytest.mark.parametrize("mode", ["mm", "bmm"])
def test_a_determinism_tag_is_held_to_bit_equal_rows(register, mode):
    def ordered(backward_from):
        def kernel(A, B, out_dtype, **_):
            products = A.float()[..., None, :] * B.float()[..., None, :, :]
            products = products.flip(-1) if A.shape[-2] >= backward_from else products
            return torch.from_numpy(products.numpy().cumsum(-1, dtype="float32")[..., -1]).to(out_dtype)

        return kernel

    for backward_from, status in ((math.inf, Status.PASSED), (2, Status.FAILED), (65, Status.FAILED)):
        spec = register(ordered(backward_from), mode=mode, tags={"determinism"})
        cases = get_definition("gemm", mode).cases(spec, FORMATS["bf16"], builtin_platform("cpu"))
        (case,) = (case for case in cases if case.name == "batch invariance")
        assert check_kernel(spec, FORMATS["bf16"], case, device="cpu").status is status


@pytest.mark.parametrize("m_class", M_CLASSES)
@pytest.mark.parametrize("platform", ["cpu", "h100"])
def test_a_narrow_kernel_still_meets_every_option_and_hazard(register, platform, m_class):
    def names(**traits):
        spec = register(right, "fp8-block", traits=traits, tags={"determinism"})
        cases = MM.hazards(spec, FORMATS["fp8-block"], builtin_platform(platform))
        assert not any(case_misfits(spec, FORMATS["fp8-block"], case) for case in cases)
        return {case.name for case in cases}

    narrow = names(m_class={m_class}, n_align_64={True}, k_align_128={True}, out_dtype={torch.float16})
    too_tall = set() if m_class == "large" else {"more rows than a grid axis"}
    assert narrow == names() - {"out_dtype=bf16", "out_dtype=fp32"} - too_tall
    assert ({"side stream", "CUDA graph", "past 2^31 in out axis 0"} <= narrow) == (platform == "h100")


@pytest.mark.parametrize("traits", [{"b_layout": {"KN"}}, {"a_layout": {"KM"}}])
@pytest.mark.parametrize("format", ["bf16", "fp8-channel", "fp8-block"])
def test_a_kernel_with_k_first_is_judged_in_its_own_layout(register, format, traits):
    name = next(iter(traits))[0].upper()
    spec = register(lambda **call: right(**call | {name: call[name].T}), format, traits=traits)
    assert verdict(verify_kernels([spec], device="cpu")) == []
    # On square operands, ignoring the declared layout is the only mistake that does not crash.
    spec = register(right, format, traits=traits)
    assert verdict(verify_kernels([spec], shapes=[{"M": 32, "N": 32, "K": 32}], device="cpu"))


def test_a_bmm_kernel_gets_only_the_strides_it_declares(register):
    def kernel(**call):
        assert call["A"].stride(-1) == call["B"].stride(-2) == 1 or call["B"].shape[-2] == 1
        return right(**call)

    spec = register(kernel, mode="bmm", traits={"a_inner_stride_one": {True}, "b_n_stride_one": {True}})
    assert verdict(verify_kernels([spec], device="cpu")) == []


@pytest.mark.parametrize("axis", [0, 1])
def test_far_layout_overflows_an_offset_but_not_a_stride(axis):
    placed = layouts.far(axis)(torch.empty(9, 400, device="meta"))
    assert placed.shape == (9, 400)
    assert placed.stride(axis) < 2**31 <= placed.stride(axis) * (placed.shape[axis] - 1)
    assert placed.storage_offset() >= 2**31


@pytest.mark.gpu
def test_a_launch_on_the_wrong_stream_or_a_read_on_the_host_is_found(register, device):
    def wrong_stream(**call):
        with torch.cuda.stream(torch.cuda.default_stream()):
            return right(**call)

    def reads_on_the_host(**call):
        if torch.cuda.is_current_stream_capturing():
            right(**call)
            raise RuntimeError("cannot be captured")
        return right(**call)

    for impl, name in ((wrong_stream, "side stream"), (reads_on_the_host, "CUDA graph")):
        spec = register(impl)
        case = next(case for case in MM.cases(spec, FORMATS["bf16"], builtin_platform("h100")) if case.name == name)
        assert check_kernel(spec, FORMATS["bf16"], case, device=device).status in (Status.FAILED, Status.ERROR), name


# The rest of the definition.


@pytest.mark.parametrize(
    ("format", "a_scales", "b_scales"),
    [("fp8-tensor", (1,), (1,)), ("fp8-channel", (3,), (130,)), ("fp8-block", (3, 3), (2, 3))],
)
def test_cost_counts_the_bytes_of_the_generated_operands(register, format, a_scales, b_scales):
    shape = {"M": 3, "N": 130, "K": 257}
    inputs = make_inputs(register(right, format), FORMATS[format], Case(shape), device="cpu")
    cost = MM.cost(FORMATS[format], shape)
    assert (inputs["A_scales"].shape, inputs["B_scales"].shape) == (a_scales, b_scales)
    operands = {name: inputs[name].nbytes for name in ("A", "B", "A_scales", "B_scales")}
    assert cost.operand_bytes == operands | {"out": right(**inputs).nbytes}
    assert (cost.flops, cost.math) == (2 * 3 * 130 * 257, "fp8")


def test_a_kernel_that_prefers_column_major_scales_gets_them(register):
    spec = register(right, "fp8-block", features={"column_major_scales"})
    inputs = make_inputs(spec, FORMATS["fp8-block"], Case({"M": 5, "N": 8, "K": 512}), device="cpu")
    assert inputs["A_scales"].stride() == (1, 8)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ({"M": 1, "N": 1}, "missing 'K'"),
        ({"M": -1, "N": 1, "K": 1}, "'M' must be"),
        ({"M": 1, "N": 1, "k": 1}, "unknown"),
    ],
)
def test_a_bad_shape_is_named(shape, message):
    with pytest.raises(ValueError, match=message):
        MM.traits(FORMATS["bf16"], shape)


def test_a_dynamic_block_cannot_be_generated():
    scale = ScaleFormat(torch.float32, "block", dynamic_block_shape=True)
    (signature,) = format_signatures(("a", "b"), "mxfp8", {torch.float8_e4m3fn}, scale=scale)
    with pytest.raises(ValueError, match="requires concrete block_shape"):
        GemmInputGenerator("gemm", "mm", torch.float8_e4m3fn, {}, format_signature=signature).generate(M=1, N=1, K=1)


def test_the_flat_tolerance_does_not_grow_until_zeros_pass():
    flat = tolerance(torch.float8_e4m3fn, K=28672)
    assert not compare_outputs(torch.zeros(1), torch.ones(1), tolerance=flat).passed
    assert tolerance(torch.float32, K=512, acc_dtype=torch.float16).atol == pytest.approx(1.6e-4)
    with pytest.raises(ValueError, match="requires K"):
        tolerance(torch.float16)
    with pytest.raises(KeyError):
        tolerance(torch.int32, K=1)
