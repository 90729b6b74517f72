"""`mm` in MXFP8, MXFP4 and NVFP4: the forms that its operands may take, and what reaches a kernel."""

import pytest
import torch

import tokenspeed_kernel as tk
from tokenspeed_kernel.ops.gemm.formats import MICROSCALED, microscaled
from tokenspeed_kernel.ops.quantization.microscaling import FORMATS, dequantize, pack_e2m1, swizzle, tile
from tokenspeed_kernel.registry import KernelRegistry, KernelSpec, load_builtin_kernels

M, N, K = 6, 20, 96
REFERENCE = {"override": "torch_mm_microscaled"}


def operand(name, rows, K=K, device="cpu"):
    """Stored values and linear scales, so coarse that float32 sums their products exactly."""
    generator, stored = torch.Generator().manual_seed(rows), FORMATS[name]
    values = torch.randint(-4, 5, (rows, K), generator=generator).float()
    exponents = torch.randint(-2, 3, (rows, K // stored.block), generator=generator)
    scales = exponents + 127 if stored.scale_dtype == torch.uint8 else torch.exp2(exponents)
    values = pack_e2m1(values) if stored.per_byte == 2 else values.to(stored.dtype)
    return values.to(device), scales.to(stored.scale_dtype).to(device)


def call(name, M=M, N=N, K=K, device="cpu"):
    """The arguments as the table in `mm`'s docstring has them, and the product."""
    (A, A_scales), (B, B_scales) = operand(name, M, K, device), operand(name, N, K, device)
    product = (dequantize(A, A_scales).double() @ dequantize(B, B_scales).double().T).float()
    if name == "nvfp4":
        scales = {"A_scales": swizzle(A_scales), "B_scales": swizzle(B_scales).T}
        return {"A": A, "B": B.T, **scales, "alpha": torch.ones(1, device=device)}, product
    return {"A": A, "B": B, "A_scales": A_scales, "B_scales": B_scales}, product


@pytest.mark.parametrize("name", MICROSCALED)
def test_the_format_is_named_or_inferred(name, device):
    arguments, product = call(name, device=device)
    assert torch.equal(tk.mm(**arguments, quant=name), product.bfloat16())
    for options in {}, {"block_size": [1, FORMATS[name].block]}:
        assert torch.equal(tk.mm(**arguments, **options, **REFERENCE, out_dtype=torch.float32), product)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", MICROSCALED)
def test_a_16_bit_a_is_not_quantized(name, dtype, device):
    arguments, _ = call(name, device=device)
    A = (torch.arange(2 * 3 * K, device=device).reshape(2, 3, K) % 127).to(dtype)
    product = A.double() @ dequantize(*operand(name, N, device=device)).double().T
    result = tk.mm(**arguments | {"A": A, "A_scales": None, "alpha": 0.25}, **REFERENCE)
    assert torch.equal(result, (product / 4).to(dtype))


@pytest.mark.parametrize("scale_layout", ["linear", "swizzled"])
@pytest.mark.parametrize("b_layout", ["NK", "KN"])
@pytest.mark.parametrize("name", MICROSCALED)
def test_stated_layouts_replace_the_defaults(name, b_layout, scale_layout):
    # At these sizes the shapes fit every layout.
    size = 128 * FORMATS[name].per_byte
    (A, A_scales), (B, B_scales), (_, product) = (
        operand(name, 256, size),
        operand(name, 128, size),
        call(name, 256, 128, size),
    )
    if scale_layout == "swizzled":
        A_scales, B_scales = swizzle(A_scales), swizzle(B_scales)
    if b_layout == "KN":
        B, B_scales = B.T.contiguous(), B_scales.T.contiguous()
    options = {"b_layout": b_layout, "scale_layout": scale_layout, "alpha": 1, "out_dtype": torch.float32}
    assert torch.equal(tk.mm(A, B, A_scales=A_scales, B_scales=B_scales, **options, **REFERENCE), product)


@pytest.mark.parametrize("sizes", [(M, 128, 128), (128, N, 128)], ids=["B", "A"])
@pytest.mark.parametrize("name", MICROSCALED)
def test_scales_that_fit_both_layouts_are_refused(name, sizes):
    arguments, product = call(name, *sizes)
    with pytest.raises(ValueError, match="could be linear or swizzled; pass scale_layout="):
        tk.mm(**arguments)
    layout = "swizzled" if name == "nvfp4" else "linear"
    assert torch.equal(tk.mm(**arguments, scale_layout=layout, **REFERENCE), product.bfloat16())


@pytest.mark.parametrize("name", MICROSCALED)
def test_other_scales_show_their_layout_by_their_shape(name):
    (A, a), (B, b), (_, product) = operand(name, M), operand(name, N), call(name)
    for A_scales, B_scales in (a, b), (swizzle(a), b), (a, swizzle(b)):
        result = tk.mm(A, B, A_scales=A_scales, B_scales=B_scales, b_layout="NK", alpha=1, **REFERENCE)
        assert torch.equal(result, product.bfloat16())


def test_square_scales_show_that_they_lie_as_b_does():
    (B, scales), x = operand("nvfp4", K // 16), torch.ones(M, K).bfloat16()
    expected, options = (x.float() @ dequantize(B, scales).T).bfloat16(), {"alpha": 1, **REFERENCE}
    assert torch.equal(tk.mm(x, B.T, B_scales=scales.T, **options), expected)
    assert torch.equal(tk.mm(x, B.T, B_scales=scales.T.contiguous(), b_layout="KN", **options), expected)
    with pytest.raises(ValueError, match=r"pass B_scales\.T"):
        tk.mm(x, B.T, B_scales=scales, **options)


@pytest.mark.parametrize("tiling", ["128x4", "8x4"])
def test_tiled_scales_name_their_own_layout(tiling):
    arguments, product = call("mxfp4", M=133)
    for name in "A_scales", "B_scales":
        tiled = arguments | {name: tile(arguments[name], tiling)}
        assert torch.equal(tk.mm(**tiled, **REFERENCE), product.bfloat16())


def test_torchs_narrow_dtypes_and_nvfp4_scales_as_bytes():
    arguments, product = call("mxfp4")
    views = {
        name: x.view(torch.float8_e8m0fnu if "scales" in name else torch.float4_e2m1fn_x2)
        for name, x in arguments.items()
    }
    assert torch.equal(tk.mm(**views, **REFERENCE), product.bfloat16())
    views["A"] = views["A"].view(3, 2, -1)[:, :1].expand(3, 2, -1)
    views["A_scales"] = views["A_scales"].view(3, 2, -1)[:, :1].expand(3, 2, -1)
    assert torch.equal(tk.mm(**views, **REFERENCE)[:, 1], product.bfloat16()[::2])
    arguments, product = call("nvfp4")
    as_bytes = {name: x.view(torch.uint8) if x.itemsize == 1 else x for name, x in arguments.items()}
    assert torch.equal(tk.mm(**as_bytes, quant="nvfp4", **REFERENCE), product.bfloat16())


@pytest.mark.parametrize("name", MICROSCALED)
def test_leading_axes_bias_and_out(name):
    arguments, product = call(name)
    bias, out = torch.arange(N).float(), torch.empty(2, 3, 2 * N)[..., :N]
    result = tk.mm(
        **arguments | {"A": arguments["A"].view(2, 3, -1), "alpha": torch.tensor(2.0)}, bias=bias, out=out, **REFERENCE
    )
    assert result is out and torch.equal(out.reshape(M, N), 2 * product + bias)


@pytest.mark.parametrize("sizes", [(0, N, K), (M, 0, K), (M, N, 0)])
@pytest.mark.parametrize("name", MICROSCALED)
def test_empty_problems(name, sizes):
    arguments, product = call(name, *sizes)
    assert torch.equal(tk.mm(**arguments), product.bfloat16())


@pytest.mark.parametrize("given", ["linear", "swizzled"])
@pytest.mark.parametrize("declared", [(), ("linear",), ("swizzled",), ("linear", "swizzled")])
def test_a_kernel_gets_the_scale_layout_that_it_declares(declared, given):
    received = {}

    def kernel(A, B, A_scales, B_scales, out_dtype, **options):
        received.update(options, B=B, scales=(A_scales, B_scales))
        return A.new_zeros((M, N), dtype=out_dtype)

    load_builtin_kernels()
    traits = {"block_scale_layout": set(declared)} if declared else {}
    signatures = {microscaled("nvfp4")}
    KernelRegistry.get().register(
        KernelSpec("spy", "gemm", "mm", solution="test", format_signatures=signatures, traits=traits), kernel
    )
    (A, A_scales), (B, B_scales) = operand("nvfp4", M), operand("nvfp4", N)
    scales = {"linear": (A_scales, B_scales), "swizzled": (swizzle(A_scales), swizzle(B_scales))}
    try:
        tk.mm(
            A, B.T, A_scales=scales[given][0], B_scales=scales[given][1].T, alpha=1, scale_layout=given, override="spy"
        )
    finally:
        KernelRegistry.get()._unregister("spy")
    layout = given if given in declared else (*declared, "linear")[0]
    for got, wanted in zip(received["scales"], scales[layout], strict=True):
        assert torch.equal(got.float(), wanted.float())
        assert (got.data_ptr() == wanted.data_ptr()) == (layout == given)
    assert received["B"].is_set_to(B) and received["block_size"] == [1, 16]
    assert received.get("swizzled") == ((given == "swizzled",) * 2 if len(declared) == 2 else None)


def test_torch_compile(device):
    def products(mx, nv):
        return tk.mm(**mx, **REFERENCE), tk.mm(
            **nv | {"alpha": 0.5}, quant="nvfp4", scale_layout="swizzled", **REFERENCE
        )

    compiled = torch.compile(products, fullgraph=True, backend="aot_eager")
    for rows in 1, 17, 130:
        (mx, first), (nv, second) = call("mxfp4", rows, device=device), call("nvfp4", rows, device=device)
        results = compiled(mx, nv)
        assert torch.equal(results[0], first.bfloat16()) and torch.equal(results[1], (second / 2).bfloat16())


MX8, MX4, NV4 = (call(name)[0] for name in MICROSCALED)
SHORT = {name: swizzle(x) if "scales" in name else x for name, x in call("mxfp4", K=64)[0].items()}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (MX4 | {"B_scales": None, "quant": "mxfp4"}, "requires B_scales"),
        (MX4 | {"A_scales": None}, "A_scales is required"),
        (MX4 | {"A": torch.ones(M, K).half()}, "has A_scales"),
        (MX4 | {"A": torch.ones(M, K), "A_scales": None}, "A must be .*float16, got torch.float32"),
        (MX4 | {"A": MX8["A"]}, "A must be torch.uint8"),
        (MX4 | {"B_scales": MX4["B_scales"].float()}, "B_scales must be torch.uint8"),
        (MX8 | {"A_scales": MX8["A_scales"].float()}, "A_scales must be torch.uint8"),
        (MX8 | {"block_size": [1, 128]}, "other blocks of one row need float32 scales"),
        (MX4 | {"block_size": 32}, r"block_size must be \[1, 32\]"),
        (MX4 | {"A": MX4["A"][:, :24], "B": MX4["B"][:, :24]}, "multiple of 32, got K=48"),
        (MX4 | {"A": torch.ones(M, K // 2).half(), "A_scales": None}, "has K=48.*has K=96"),
        (MX4 | {"scale_layout": "128x4"}, "scale_layout must be"),
        (MX4 | {"A_scales": swizzle(MX4["A_scales"]), "scale_layout": "linear"}, "pass scale_layout='swizzled'"),
        (MX4 | {"B_scales": MX4["B_scales"].repeat(1, 2)}, "pass quant='nvfp4'"),
        (MX4 | {"A_scales": tile(MX4["A_scales"].repeat(2, 1), "8x4")}, r"A_scales must have shape \[6, 3\]"),
        (SHORT | {"scale_layout": "swizzled"}, "fit both mxfp4 and nvfp4"),
        (SHORT, "fit both mxfp4 and nvfp4"),
        (NV4 | {"alpha": None}, "NVFP4 needs its global scales; pass alpha"),
        (NV4 | {"B": NV4["B"].T}, r"read as \[K, N\].*b_layout='NK'"),
        (NV4 | {"B_scales": NV4["B_scales"].T}, "pass B_scales.mT"),
        (NV4 | {"A_scales": operand("nvfp4", M)[1], "scale_layout": "swizzled"}, "pass scale_layout='linear'"),
    ],
)
def test_errors(arguments, message):
    with pytest.raises(ValueError, match=message):
        tk.mm(**arguments)


@pytest.mark.parametrize("arguments", [MX8, MX4, NV4])
def test_bmm_refuses_these_formats(arguments):
    with pytest.raises(ValueError, match="no batched form"):
        tk.bmm(**{name: x[None] for name, x in arguments.items()})
