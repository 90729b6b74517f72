"""Bad calls of the norms, activations and Hadamard transform. Each error names the op, the argument and the cause."""

import math

import pytest
import torch

import tokenspeed_kernel as tk

X, W = torch.ones(3, 16), torch.ones(16)
EXPANDED = torch.ones(16).expand(3, 16)
GOOD = {
    "rmsnorm": {"x": X, "weight": W, "eps": 1e-6, "residual": X},
    "rmsnorm_quantize_fp8": {"x": X, "weight": W, "eps": 1e-6, "residual": X},
    "qk_rmsnorm": {"q": X, "k": X[:, :8], "q_weight": W[:8], "k_weight": W[:8], "eps": 1e-6},
    "silu_and_mul": {"x": X},
    "swiglu_oai": {"gate_up": X},
    "act_and_mul_quantize_fp8": {"x": X},
    "hadamard_transform": {"x": X},
}
INPUT = [
    ({"x": [1.0]}, TypeError, "x must be a torch.Tensor, not list"),
    ({"x": X.int()}, ValueError, "x must be bfloat16, float16 or float32"),
    ({"x": X[0, 0]}, ValueError, "x must have at least one axis"),
]
EPS = [
    ({"eps": -1e-6}, ValueError, "eps must not be negative"),
    ({"eps": math.nan}, ValueError, "eps must be a finite number"),
    ({"eps": X}, ValueError, "eps must be a finite number, got a torch.float32 tensor"),
    ({"eps": [1e-6]}, ValueError, "eps must be a finite number"),
]
NORM = [
    *INPUT,
    *EPS,
    ({"weight": None}, TypeError, "weight must be a torch.Tensor"),
    ({"weight": W[:8]}, ValueError, r"weight must have shape \[16\]"),
    ({"weight": W.double()}, ValueError, "weight must be bfloat16"),
    ({"weight": W.to("meta")}, ValueError, "weight is on meta but x is on cpu"),
    ({"residual": X[:1]}, ValueError, r"residual must have shape \[3, 16\]"),
    ({"residual": X.half()}, ValueError, "residual must be torch.float32"),
    ({"residual": None, "residual_out": X}, ValueError, "residual_out .* needs a residual"),
    ({"residual_out": X[:2]}, ValueError, "residual_out must have shape"),
    ({"residual_out": EXPANDED}, ValueError, "residual_out is an expanded view"),
]
QUANTIZING = [
    *(({"group_size": size}, ValueError, "group_size must be a power of two from 16") for size in (8, 48, 2048, [16])),
    ({"scale": 0.0}, ValueError, "scale must be positive and finite"),
    ({"scale": W}, ValueError, "scale must have one element"),
    ({"scale": "1"}, TypeError, "scale must be a torch.Tensor"),
    ({"scale": 1.0, "group_size": 16}, ValueError, "scale is one scale .* drop group_size"),
    ({"scale": 1.0, "scale_encoding": "ue8m0"}, ValueError, "a given scale is not encoded"),
    ({"scale_encoding": "e8m0"}, ValueError, "unknown scale_encoding 'e8m0'"),
    ({"dtype": torch.float8_e5m2}, ValueError, "dtype must be torch.float8_e4m3fn or"),
]
ODD = ({"x": X[:, :15]}, ValueError, "x's last axis .* must be even, got 15")
BAD = {
    "rmsnorm": [
        *NORM,
        ({"out": X.half()}, ValueError, "out must be torch.float32"),
        ({"out": X.T}, ValueError, "out must have shape"),
        ({"out": EXPANDED}, ValueError, "out is an expanded view"),
        ({"x": EXPANDED, "out": EXPANDED}, ValueError, "out is an expanded view"),
        ({"out": X, "residual_out": X[:]}, ValueError, "out and residual_out share memory"),
    ],
    "rmsnorm_quantize_fp8": [*NORM, *QUANTIZING],
    "qk_rmsnorm": [
        *EPS,
        ({"k": None}, TypeError, "k must be a torch.Tensor"),
        ({"k": X.half()}, ValueError, "k must be torch.float32, like q, got torch.float16"),
        ({"k_weight": W[:8].half()}, ValueError, "k_weight must be torch.float32, like q_weight, got"),
        ({"k_weight": W}, ValueError, r"k_weight must have shape \[8\], got \[16\]"),
        ({"q_weight": W[:0], "k_weight": W[:0]}, ValueError, r"q_weight and k_weight must both be \[head size\]"),
        ({"k": X[:2, :8]}, ValueError, "q has 3 tokens but k has 2"),
        *(
            ({"q": q}, ValueError, r"the weights have 8 channels, so q must")
            for q in (X[:, :12], X[:, :0], W, X[:, None])
        ),
    ],
    "silu_and_mul": [
        *INPUT,
        ODD,
        ({"out": X}, ValueError, r"out must have shape \[3, 8\]"),
        ({"out": X[:, :8].half()}, ValueError, "out must be torch.float32"),
        ({"out": EXPANDED[:, :8]}, ValueError, "out is an expanded view"),
        ({"out": True}, TypeError, "out must be a torch.Tensor"),
    ],
    "swiglu_oai": [
        ({"gate_up": X[:, :15]}, ValueError, "gate_up's last axis"),
        *(({"alpha": alpha}, ValueError, "alpha must be a finite number") for alpha in (None, math.inf, W[0])),
        *(({"limit": limit}, ValueError, "limit must be a positive number") for limit in (0, -1.0, math.nan, W[0])),
    ],
    "act_and_mul_quantize_fp8": [
        *INPUT,
        ODD,
        *QUANTIZING,
        ({"activation": "relu"}, ValueError, "unknown activation 'relu'; use one of"),
        ({"alpha": 1.702}, ValueError, "alpha is for activation='swiglu_oai'"),
        ({"activation": "gelu", "limit": 7.0}, ValueError, "limit is for the activations"),
        ({"limit": 0.0}, ValueError, "limit must be a positive number"),
    ],
    "hadamard_transform": [
        *INPUT,
        *(({"x": x}, ValueError, "the length .* must be a power of two") for x in (X[:, :12], X[:, :0], X[:0, :12])),
        ({"scale": math.inf}, ValueError, "scale must be a finite number"),
    ],
}


@pytest.mark.parametrize(("op", "change", "error", "message"), [(op, *bad) for op in BAD for bad in BAD[op]])
def test_a_bad_call_is_refused_even_after_a_good_one(op, change, error, message):
    call = getattr(tk, op)
    call(**GOOD[op], solution="reference")
    with pytest.raises(error, match=f"^{op}: {message}"):
        call(**GOOD[op] | change, solution="reference")


def test_an_expanded_output_is_refused_after_a_dense_one_of_its_shape():
    tk.rmsnorm(X, W, 1e-6, out=X.clone(), solution="reference")
    with pytest.raises(ValueError, match="out is an expanded view"):
        tk.rmsnorm(X, W, 1e-6, out=EXPANDED, solution="reference")


@pytest.mark.parametrize("op", GOOD)
def test_an_unknown_solution_is_no_reason_to_run_another(op):
    with pytest.raises(tk.NoKernelFoundError):
        getattr(tk, op)(**GOOD[op], solution="absent")
