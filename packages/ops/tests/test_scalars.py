"""Every op refuses a number that float32 cannot hold, and a flag that is no bool."""

import inspect
import math
from functools import partial

import numpy as np
import pytest
import torch

import tokenspeed_kernel as tk
from tokenspeed_kernel.ops.core.scalars import flag, float32
from tokenspeed_kernel.ops.gemm import fp8_utils

X, W, ONE = torch.ones(1, 32), torch.ones(32), torch.ones(1)
Q, CACHE, LSE = X[None], X[None, None], ONE[None]
OFFSETS, TABLE, LENGTHS = (torch.tensor(values, dtype=torch.int32) for values in ([0, 1], [[0]], [1]))
REFERENCE = {"override": "reference"}

CALLS = [
    partial(tk.mm, X, X, **REFERENCE),
    partial(tk.bmm, Q, Q, **REFERENCE),
    partial(tk.mha_plan, torch.bfloat16, 64),
    partial(tk.mha_prefill, Q, Q, Q, OFFSETS, [0, 1], 1, **REFERENCE),
    partial(
        tk.mha_extend_with_kvcache, Q, OFFSETS, None, CACHE, CACHE, TABLE, LENGTHS, 1, 1, is_causal=True, **REFERENCE
    ),
    partial(tk.mha_decode_with_kvcache, Q, CACHE, CACHE, TABLE, LENGTHS, 1, 1, **REFERENCE),
    partial(tk.mla_prefill, Q, Q, Q, OFFSETS, OFFSETS, 1, 1, softmax_scale=1.0, **REFERENCE),
    partial(tk.mla_decode_with_kvcache, CACHE, CACHE, TABLE, LENGTHS, 1, 8, 24, 8, softmax_scale=1.0, **REFERENCE),
    partial(tk.attn_merge_state, Q.clone(), LSE.clone(), Q, LSE, **REFERENCE),
    partial(tk.rmsnorm, X, W, eps=1e-6, **REFERENCE),
    partial(tk.qk_rmsnorm, X, X, W, W, eps=1e-6, **REFERENCE),
    partial(tk.rmsnorm_quantize_fp8, X, W, eps=1e-6, **REFERENCE),
    partial(tk.act_and_mul_quantize_fp8, X, "swiglu_oai", **REFERENCE),
    *(partial(op, X, **REFERENCE) for op in (tk.silu_and_mul, tk.swiglu_oai, tk.hadamard_transform, tk.argmax)),
    *(partial(op, X, **REFERENCE) for op in (tk.quantize_fp8, tk.quantize_fp8_with_scale, tk.quantize_mxfp4)),
    partial(tk.quantize_nvfp4, X, scale=1.0, **REFERENCE),
    partial(tk.apply_rope, TABLE, X.clone(), X.clone(), 32, X, **REFERENCE),
    partial(tk.apply_rope_mla, TABLE, Q, Q, Q, Q, X, **REFERENCE),
    partial(tk.store_kv_cache, X, X, *torch.ones(2, 1, 32).to(torch.float8_e4m3fn), TABLE, **REFERENCE),
    partial(tk.moe_plan, "unquant"),
    partial(tk.moe_softmax_topk, X, 2, **REFERENCE),
    partial(tk.moe_sigmoid_bias_topk, X, None, 2, **REFERENCE),
    partial(fp8_utils.static_quant_fp8, X[:0], ONE),
    partial(fp8_utils.per_token_group_quant_fp8, X[:0], 32),
]
EVERY_CALL = pytest.mark.parametrize("call", CALLS, ids=lambda call: call.func.__name__)


def parameters(call, *annotations):
    """Read from the signature, so that a new argument is tested unasked."""
    found = inspect.signature(call.func).parameters.items()
    return [name for name, parameter in found if set(annotations) & set(parameter.annotation.split(" | "))]


@EVERY_CALL
def test_numbers_must_be_finite_in_float32(call):
    for name in parameters(call, "float", "Scale"):
        call(**{name: 1.0})  # whose plan must not let the others through
        for value in 1e39, -1e39, 10**400, np.float64(1e39), math.nan:
            with pytest.raises(ValueError, match=name):
                call(**{name: value})


@EVERY_CALL
def test_flags_must_be_bools(call):
    call()
    for name in parameters(call, "bool"):
        for value in "false", 2, torch.tensor(True):
            with pytest.raises(TypeError, match=f"{name} must be True or False"):
                call(**{name: value})


@pytest.mark.parametrize(
    ("op", "name"),
    [
        (tk.mha_decode_with_kvcache, "logit_cap"),
        (tk.attn_merge_state, "lse_scale_log2"),
        (tk.quantize_fp8, "scale"),
        (tk.quantize_mxfp4, "global_scale"),
        (tk.quantize_nvfp4, "scale"),
        (tk.rmsnorm_quantize_fp8, "scale"),
    ],
)
def test_a_divisor_must_not_round_to_zero(op, name):
    call = next(call for call in CALLS if call.func is op)
    with pytest.raises(ValueError, match=f"{name} underflows float32"):
        call(**{name: 1e-46})


@pytest.mark.parametrize(
    ("settings", "options", "error"),
    [
        ({"swiglu_arg": {"alpha": 1e39}}, {}, ValueError),
        ({"swiglu_arg": {"limit": 1e39}}, {}, ValueError),
        ({"swiglu_beta": 1e39}, {}, ValueError),
        ({"routing_config": {"routed_scaling_factor": 1e39}}, {}, ValueError),
        ({"routing_config": {"normalize_topk_weights": "false"}}, {}, TypeError),
        *(({}, {name: "false"}, TypeError) for name in ("do_finalize", "enable_pdl", "low_latency")),
    ],
)
def test_an_expert_layer(make_experts, make_tokens, settings, options, error):
    w = make_experts(**settings)
    x, logits = make_tokens(w)
    with pytest.raises(error, match=r"overflows float32|must be True or False"):
        tk.moe_apply(tk.moe_plan("unquant", torch.float32, solution="reference"), x, w, logits, **options)


def test_numpys_scalars_and_the_ends_of_the_range_pass():
    assert [flag("op", "x", value) for value in (0, 1, np.False_, np.int64(1))] == [False, True, False, True]
    for value in np.float16(2), np.int8(-3), -torch.finfo(torch.float32).max, 1e-46:
        assert float32("op", "x", value) == value
    for value in None, [], np.ones(2):
        with pytest.raises(TypeError, match="must be True or False"):
            flag("op", "x", value)


@pytest.mark.parametrize(("op", "options"), [(tk.mm, {"alpha": math.nan}), (tk.rmsnorm, {"gemma": "false"})])
def test_a_compiled_call_is_refused_too(op, options):
    call = next(call for call in CALLS if call.func is op)
    with pytest.raises((TypeError, ValueError), match="must be"):
        torch.compile(lambda: call(**options), backend="eager")()
