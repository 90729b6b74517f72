"""Declaring the Triton attention kernels. Vendor packages declare them again for other FP8 types."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial

from tokenspeed_kernel.ops.attention.triton import kernels, launch
from tokenspeed_kernel.ops.evidence import portable_evidence
from tokenspeed_kernel.platform import CapabilityRequirement
from tokenspeed_kernel.registry import Priority, register_kernel
from tokenspeed_kernel.signature import FormatSignature

_HEAD_SIZES = frozenset(range(1, 257))
_MHA = {"head_dim": _HEAD_SIZES}
_MLA_PREFILL = {"qk_head_dim": _HEAD_SIZES, "v_head_dim": _HEAD_SIZES}
_MLA_DECODE = {"kv_lora_rank": frozenset(range(1, 513)), "qk_rope_head_dim": frozenset(range(129))}

# For each op: its kernel, the sizes that it takes, and the name and launcher of its faster, batch-dependent form.
_OPS: dict[str, tuple[Callable[..., kernels.Result], dict[str, frozenset[int]], tuple[str, kernels.Run] | None]] = {
    "mha_prefill": (kernels.mha_prefill, _MHA, None),
    "mha_extend_with_kvcache": (kernels.mha_extend, _MHA, ("splitkv", launch.split_keys)),
    "mha_decode_with_kvcache": (kernels.mha_decode, _MHA, ("balanced", launch.balanced)),
    "mla_prefill": (kernels.mla_prefill, _MLA_PREFILL, ("splitkv", launch.split_keys)),
    "mla_decode_with_kvcache": (kernels.mla_decode, _MLA_DECODE, ("balanced", launch.balanced)),
}


def register_attention(
    signatures: Callable[[str], Collection[FormatSignature]], capability: CapabilityRequirement, suffix: str = ""
) -> None:
    """Every op but the merge, for the signatures that `signatures(mode)` gives."""
    for mode, (kernel, traits, faster) in _OPS.items():
        name = f"triton_{mode.removesuffix('_with_kvcache')}"
        register = partial(
            register_kernel,
            "attention",
            mode,
            solution="triton",
            features={"out"} if mode.startswith("mla") else set(),
            capability=capability,
            evidence=portable_evidence(capability),
            signatures=signatures(mode),
            traits=traits,
        )
        tags = {"determinism", "portability"}
        register(name=name + suffix, priority=Priority.PORTABLE, tags=tags)(partial(kernel, launch.invariant))
        if faster is not None:
            label, run = faster
            register(
                name=f"{name}_{label}{suffix}",
                priority=Priority.PORTABLE + 2,
                tags={"latency", "portability"},
                launch_configs=launch.balanced_configs if run is launch.balanced else None,
            )(partial(kernel, run))
