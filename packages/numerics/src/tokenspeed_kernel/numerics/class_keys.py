"""Each family's `keys_for`: the shape keys that make a call request the traits that a shape class has as options.

A class from an older shape capture has no options, so none is taken for granted.
"""

from itertools import cycle, islice
from typing import Any

from tokenspeed_kernel.numerics.definition import Params, dtype_name
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.signature import DType

Keys = dict[str, Any]

# The lengths of a paged batch are known only on the device. Real ones are uneven, which some kernels take badly, so
# these stand in for them.
_CONTEXTS = (2000, 700, 4100, 300, 1200, 8000, 500, 1500)
_TYPICAL_CONTEXT = 2048
_FULL_LENGTH_REQUESTS, _CPU_SHARE = 256, 1 / 16


def _copied(call: Params, *names: str, **renamed: str) -> Keys:
    """Under their own names, or as `key="option"`. A dtype gets its short name."""
    found = {key: call[name] for key, name in (dict(zip(names, names, strict=True)) | renamed).items() if name in call}
    return {key: dtype_name(DType(v).resolve()) if str(v).startswith("torch.") else v for key, v in found.items()}


def _switched(call: Params, **keys: Keys) -> Keys:
    """The keys of each option that is on."""
    return {key: value for name, entries in keys.items() if call.get(name) for key, value in entries.items()}


def _group(call: Params) -> Keys:
    name, _, size = str(call.get("granularity")).rpartition("_")
    return {"group_size": int(size)} if name == "token_group" else {}


def _fused_fp8(call: Params) -> Keys:
    static = {"scale": 7 / 1024} if call.get("granularity") == "static" else {}
    return _copied(call, "scale_encoding", "dtype") | _group(call) | static


def gemm(call: Params, platform: PlatformInfo) -> Keys:
    return _copied(call, "out_dtype") | _switched(call, has_alpha={"alpha": 0.75})


def activation(call: Params, platform: PlatformInfo) -> Keys:
    return _copied(call, "activation") | _fused_fp8(call)


def layernorm(call: Params, platform: PlatformInfo) -> Keys:
    weights = {} if call.get("same_weight_dtype", True) else {"weight_dtype": "fp32"}
    return _switched(call, gemma={"gemma": True}, has_residual={"residual": True}) | weights | _fused_fp8(call)


def quantization(call: Params, platform: PlatformInfo) -> Keys:
    group = _group(call)
    keys = _copied(call, "granularity", "scale_encoding", "dtype") if "granularity" in call else {}
    keys |= group | {"granularity": "token_group"} if group else {}
    keys |= _copied(call, "scale_size", "scale_layout")
    return keys | _switched(call, has_scale={"scale": 7 / 256}, has_global_scale={"global_scale": 7 / 256})


def kvcache(call: Params, platform: PlatformInfo) -> Keys:
    conversion = str(call.get("conversion", "none"))
    return {"cache_dtype": "same" if conversion == "none" else conversion.replace("_", "-")}


def embedding(call: Params, platform: PlatformInfo) -> Keys:
    keys = _copied(call, "rotary_dim", "table_dtype", "is_neox", "quantize_dtype")
    switches = {
        "has_q_out": {"q_out": True},
        "has_k_out": {"k_out": True},
        "has_scale_q_tensor": {"tensor_scales": True},
    }
    return keys | _switched(call, has_fused_kv=kvcache(call, platform), **switches)


def moe(call: Params, platform: PlatformInfo) -> Keys:
    keys = _copied(call, "weight_dtype", "internal_activation_dtype", "activation")
    return keys | _switched(call, supports_bias={"bias": "fp32"})


def attention(call: Params, platform: PlatformInfo) -> Keys:
    """A `context` in the call is the typical length of its requests, where the caller knows it."""
    keys = _copied(call, "is_causal", "qk_nope_head_dim") | _switched(
        call,
        support_logit_cap={"logit_cap": 30.0},
        support_sinks={"sinks": "fp32"},
        support_scales={"k_scale": 0.75},
        return_lse={"return_lse": True},
    )
    if "is_causal" in keys:
        keys["is_causal"] = bool(keys["is_causal"])
    if "page_size" not in call:
        return keys
    batch, q_len = call["batch"], call.get("q_len", 1)
    usual = _TYPICAL_CONTEXT * (_CPU_SHARE if platform.is_cpu else 1)
    share = min(call.get("context") or usual, usual * _FULL_LENGTH_REQUESTS / batch) / _TYPICAL_CONTEXT
    if "kv_len" in call:  # only a bound
        return keys | {"kv_len": min(call["kv_len"], q_len - 1 + max(int(_TYPICAL_CONTEXT * share), 1))}
    return keys | {"kv_lens": [q_len + int(context * share) for context in islice(cycle(_CONTEXTS), batch)]}
