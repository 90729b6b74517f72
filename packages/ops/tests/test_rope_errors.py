"""Bad calls of the rotary embeddings and the KV store name the op, the argument and the cause."""

import pytest
import torch

import tokenspeed_kernel as tk

FP8 = torch.float8_e4m3fn


def zeros(*shape, dtype=torch.float32, device="cpu"):
    return torch.zeros(shape, dtype=dtype, device=device)


def at(count=3, dtype=torch.int64):
    return zeros(count, dtype=dtype)


def fp8_caches(*names):
    return {name: zeros(5, 2, 8, dtype=FP8) for name in names}


def store(**changes):
    call = {"k_src": zeros(3, 2, 8), "v_src": zeros(3, 16), "k_dst": zeros(5, 2, 8), "v_dst": zeros(5, 16), "loc": at()}
    tk.store_kv_cache(**call | changes, solution="reference")


def rope(**changes):
    call = {"positions": at(), "q": zeros(3, 32), "k": zeros(3, 16), "head_size": 8, "cos_sin_cache": zeros(4, 8)}
    tk.apply_rope(**call | changes, solution="reference")


def fused(**changes):
    call = {"value": zeros(3, 16), "k_buffer": zeros(5, 16), "v_buffer": zeros(5, 16), "cache_loc": at()}
    rope(fused_set_kv_buffer_arg=tk.FusedSetKVBufferArg(**call | {"k_scale": None, "v_scale": None} | changes))


def latent(**changes):
    call = {"q_rope": zeros(3, 2, 8), "k_rope": zeros(3, 8), "q_nope": zeros(3, 2, 5), "k_nope": zeros(3, 5)}
    tk.apply_rope_mla(**call | {"positions": at(), "cos_sin_cache": zeros(4, 8)} | changes, solution="reference")


OPS = {store: "store_kv_cache", rope: "apply_rope", fused: "apply_rope", latent: "apply_rope_mla"}
INTO_FP8 = fp8_caches("k_dst", "v_dst")
VALUE_ERRORS = [
    (store, {"k_src": zeros()}, r"k_src must be \[tokens, heads, channels\]"),
    (store, {"k_src": zeros(3, 0, 8)}, "k_src .* at least one head"),
    (store, {"v_src": zeros(4, 16)}, "v_src has 4 tokens but k_src has 3"),
    (store, {"v_src": zeros(3, 15)}, "v_src must hold 2 heads"),
    (store, {"v_src": zeros(3, 16).half()}, "v_src must be torch.float32, like k_src, got torch.float16"),
    (store, {"k_src": zeros(3, 16).double(), "v_src": zeros(3, 16).double()}, "k_src must be bfloat16"),
    (store, {"k_dst": zeros(5, 4, 4)}, r"k_dst must be \[slots, 2, 8\]"),
    (store, {"k_dst": zeros(1, 1, 5, 2, 8)}, r"k_dst must be \[slots, 2, 8\]"),
    (store, {"k_dst": zeros(6, 2, 8)}, "k_dst and v_dst must have the same slots"),
    (store, {"k_dst": zeros(1, 2, 8).expand(5, 2, 8)}, "k_dst is an expanded view"),
    (store, fp8_caches("v_dst"), "v_dst must be torch.float32, like k_dst, got torch.float8_e4m3fn"),
    (store, {"k_dst": zeros(5, 16).half(), "v_dst": zeros(5, 16).half()}, "a cache has the dtype of its source"),
    (store, INTO_FP8 | dict.fromkeys(("k_src", "v_src"), zeros(3, 16).to(torch.float8_e4m3fnuz)), "fnuz but k_dst"),
    (store, {"loc": at(dtype=torch.int16)}, "loc must be int32 or int64"),
    (store, {"loc": at(2)}, "loc must have an entry for each of the 3 tokens"),
    (store, {"v_dst": zeros(5, 16, device="meta")}, "v_dst is on meta"),
    (store, {"v_scale": 1.0}, "v_scale applies only to a conversion into an FP8 cache"),
    (store, INTO_FP8 | {"k_scale": zeros(3)}, r"k_scale must have one element, or shape \[2\] for the 2 heads"),
    (store, INTO_FP8 | {"k_scale": zeros(1, device="meta")}, "k_scale is on meta"),
    *((store, INTO_FP8 | {"k_scale": bad}, "k_scale must be .* positive") for bad in (0, -1.0, 1e-50, 1e39, True, "1")),
    (store, INTO_FP8 | {"v_scale": float("nan")}, "v_scale must be .* positive"),
    *((rope, {"head_size": bad}, "head_size must be an integer of 1 or more") for bad in (0, 8.0, True)),
    (rope, {"q": zeros(3, 33)}, r"q must be \[tokens, heads, 8\] .* as head_size is 8"),
    (rope, {"k": zeros(3, 1, 16)}, r"k must be \[tokens, heads, 8\]"),
    (rope, {"k": zeros(2, 16)}, "k has 2 tokens but q has 3"),
    (rope, {"k": zeros(3, 16).half()}, "k must be torch.float32, like q, got torch.float16"),
    (rope, {"k": zeros(1, 16).expand(3, 16)}, "k is an expanded view"),
    (rope, {"positions": zeros(3)}, "positions must be int32 or int64"),
    (rope, {"positions": at(4)}, "positions must have an entry for each of the 3 tokens"),
    (rope, {"cos_sin_cache": zeros(4, 10)}, "10 rotary channels, more than head_size=8"),
    *((rope, {"cos_sin_cache": zeros(*shape)}, "cos_sin_cache must be") for shape in ((4, 7), (0, 8), (4, 2, 4))),
    (rope, {"cos_sin_cache": zeros(4, 8).double()}, "cos_sin_cache must be bfloat16"),
    (rope, {"q_rope_out": zeros(3, 16)}, "q_rope_out must have the 4 heads of q"),
    (rope, {"k_rope_out": zeros(3, 16).half()}, "k_rope_out must be torch.float32, got torch.float16"),
    (fused, {"value": zeros(3, 4, 4)}, "value must hold 2 heads"),
    (fused, {"k_buffer": zeros(5, 1, 16)}, r"k_buffer must be \[slots, 2, 8\]"),
    (fused, {"cache_loc": at(1)}, "cache_loc must have an entry"),
    (fused, {"k_scale": 2.0}, "k_scale applies only"),
    (fused, fp8_caches("k_buffer", "v_buffer") | {"v_scale": -1}, "v_scale must be .* positive"),
    (fused, fp8_caches("k_buffer", "v_buffer") | {"v_scale": zeros(2)}, "v_scale must have one element, got"),
    (fused, {name: zeros(5, 16, dtype=torch.float8_e5m2) for name in ("k_buffer", "v_buffer")}, "store_kv_cache also"),
    (latent, {"quantize_dtype": torch.float8_e5m2}, "quantize_dtype must be"),
    (latent, {"q_rope": zeros(3, 8)}, r"q_rope must be \[tokens, heads, channels\]"),
    (latent, {"cos_sin_cache": zeros(4, 4)}, r"q_rope must have shape \[3, 2, 4\]"),
    (latent, {"q_nope": zeros(3, 1, 5)}, r"q_nope must have shape \[3, 2, 5\]"),
    (latent, {"k_nope": zeros(3, 6)}, r"k_nope must have shape \[3, 5\]"),
    (latent, {"quant_scale_kv": 0.0}, "quant_scale_kv must be .* positive"),
    (latent, {"q_nope_out": zeros(3, 2, 5)}, "q_nope_out must be torch.float8_e4m3fn, got torch.float32"),
    (latent, {"q_nope_out": zeros(3, 2, 4, dtype=FP8)}, r"q_nope_out must have shape \[3, 2, 5\]"),
    (latent, {"k_rope_out": zeros(1, 8, dtype=FP8).expand(3, 8)}, "k_rope_out is an expanded view"),
]
TYPE_ERRORS = [
    (store, {"loc": [0, 1, 2]}, "loc must be a torch.Tensor, not list"),
    (rope, {"k": None}, "k must be a torch.Tensor, not NoneType"),
    (rope, {"fused_set_kv_buffer_arg": zeros(3, 32)}, "must be a FusedSetKVBufferArg or None, not Tensor"),
    *(
        (fused, {name: None}, f"{name} must be a torch.Tensor")
        for name in ("value", "k_buffer", "v_buffer", "cache_loc")
    ),
    (latent, {"k_nope": None}, "k_nope must be a torch.Tensor"),
    (latent, {"k_nope_out": 1}, "k_nope_out must be a torch.Tensor"),
]


@pytest.mark.parametrize(
    ("error", "call", "changes", "message"),
    [(ValueError, *row) for row in VALUE_ERRORS] + [(TypeError, *row) for row in TYPE_ERRORS],
)
def test_a_bad_call_is_refused_after_a_good_one_was_planned(error, call, changes, message):
    call()
    with pytest.raises(error, match=f"^{OPS[call]}: .*{message}"):
        call(**changes)
