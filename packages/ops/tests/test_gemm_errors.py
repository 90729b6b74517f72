"""Bad arguments to `mm` and `bmm` get an error that names the cause."""

import pytest
import torch

import tokenspeed_kernel as tk

A, B = torch.ones(4, 256, dtype=torch.bfloat16), torch.ones(384, 256, dtype=torch.bfloat16)
A8, B8, ONE = A.to(torch.float8_e4m3fn), B.to(torch.float8_e4m3fn), torch.ones(1)
SCALED = {"A": A8, "B": B8.T, "A_scales": ONE, "B_scales": ONE}
INT8 = {"A": A.char(), "B": B.char(), "A_scales": ONE, "B_scales": ONE}
BLOCKED = {"B": B8, "B_scales": torch.ones(3, 2), "block_size": [128, 128]}


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"A": [1.0]}, TypeError, "A must be a torch.Tensor, not list"),
        ({"B": None}, TypeError, "B must be a torch.Tensor"),
        ({"bias": 1.0}, TypeError, "bias must be a torch.Tensor"),
        ({"alpha": "2"}, TypeError, "alpha must be a torch.Tensor"),
        ({"B": B.to("meta")}, ValueError, "B is on meta but A is on cpu"),
        ({"B": B[None]}, ValueError, "use bmm"),
        ({"B": B.T}, ValueError, r"read as \[N, K\].*b_layout='KN'"),
        ({"B": B[:, :100]}, ValueError, "has K=256.*has K=100"),
        ({"b_layout": "kn"}, ValueError, "b_layout must be"),
        ({"B": B.half()}, ValueError, "convert one of them"),
        ({"A": A.double(), "B": B.double()}, ValueError, "not torch.float64"),
        ({"quant": "pf8"}, ValueError, "unknown quant 'pf8'"),
        ({"quant": "nvfp4"}, ValueError, "for nvfp4, B must be torch.uint8"),
        ({"scale_layout": "linear"}, ValueError, "scale_layout is for the one-byte scales"),
        ({"A_scales": ONE, "B_scales": ONE}, ValueError, "needs B in float8"),
        ({"B_scales": ONE, "quant": "none"}, ValueError, "takes no scales"),
        ({"A": A8, "B": B8}, ValueError, "need their scales"),
        ({"bias": torch.ones(4)}, ValueError, r"bias must have shape \[384\]"),
        ({"bias": torch.ones(384, dtype=torch.int32)}, ValueError, "bias must be"),
        ({"alpha": torch.ones(2)}, ValueError, "alpha must be a number or have one element"),
        ({"out": torch.empty(4, 100)}, ValueError, r"out must have shape \[4, 384\]"),
        ({"out": torch.empty(4, 384), "out_dtype": torch.float16}, ValueError, "drop out_dtype"),
        ({"out": torch.empty(384).expand(4, 384)}, ValueError, "share memory"),
        ({"out_dtype": torch.float8_e4m3fn}, ValueError, "the result must be"),
        ({"prepacked_scales": True}, ValueError, "prepacked"),
        ({"override": "triton_mn"}, tk.NoKernelFoundError, "Override 'triton_mn' not found"),
        ({"override": "torch_blas_mm"}, tk.NoKernelFoundError, "vendor mismatch"),
        (SCALED | {"B": B8}, ValueError, r"read as \[K, N\].*b_layout='NK'"),
        (SCALED | {"A_scales": None}, ValueError, "A_scales is required"),
        (SCALED | {"B_scales": None}, ValueError, "B_scales is required"),
        (SCALED | {"A": A}, ValueError, "has A_scales"),
        (SCALED | {"A": A.to(torch.float8_e5m2)}, ValueError, "an e4m3 type"),
        (SCALED | {"B_scales": ONE.double()}, ValueError, "B_scales must be float32, bfloat16 or float16"),
        (SCALED | {"B_scales": torch.ones(256)}, ValueError, r"B_scales must have shape \[384\]"),
        (SCALED | {"A_scales": torch.ones(1, 4)}, ValueError, r"A_scales must have shape \[4, 1\]"),
        (SCALED | {"quant": "fp8", "block_size": [128, 128]}, ValueError, "block_size needs"),
        (INT8 | {"A": A8}, ValueError, "quantize A to int8"),
        (INT8 | {"A_scales": None}, ValueError, "A_scales is required"),
        (INT8 | {"B_scales": None}, ValueError, "B_scales is required"),
        (INT8 | {"B_scales": torch.ones(384, 2)}, ValueError, r"B_scales must have shape \[384\]"),
        (INT8 | {"block_size": [1, 128]}, ValueError, "through prepare_weight"),
        (INT8 | {"B": B.int()}, ValueError, "through prepare_weight"),
        (BLOCKED | {"block_size": None}, ValueError, "requires block_size"),
        (BLOCKED | {"block_size": None, "quant": "mxfp8"}, ValueError, "requires block_size"),
        (BLOCKED | {"block_size": 128}, ValueError, "two positive integers"),
        (BLOCKED | {"B_scales": torch.ones(2, 3)}, ValueError, r"B_scales must have shape \[3, 2\]"),
        (BLOCKED | {"A": A8, "A_scales": torch.ones(2, 4)}, ValueError, r"A_scales must have shape \[4, 2\]"),
        (BLOCKED | {"block_size": [32, 64], "B_scales": torch.ones(12, 4)}, tk.NoKernelFoundError, "128, 128"),
    ],
)
def test_mm(arguments, error, message):
    tk.mm(A[:, :16], B[:16, :16])  # a remembered good call must not let a bad one through
    with pytest.raises(error, match=message):
        tk.mm(**{"A": A, "B": B} | arguments)


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [(A, B, "must be"), (A[None], B.expand(2, -1, -1), "must be"), (A[None], B.T[None], "pass B.mT")],
)
def test_bmm(a, b, message):
    with pytest.raises(ValueError, match=message):
        tk.bmm(a, b)
