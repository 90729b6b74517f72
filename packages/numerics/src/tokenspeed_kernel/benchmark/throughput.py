"""From a latency to TFLOP/s, GB/s and the share of the card's ceiling."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tokenspeed_kernel.numerics.definition import Cost, find_definition, sizes

if TYPE_CHECKING:
    import torch

    from tokenspeed_kernel.platform import PlatformInfo
    from tokenspeed_kernel.signature import FormatSignature

__all__ = ["ThroughputCalculator", "ceiling_share"]

# Each size of an attention shape, under every name it goes by.
_ATTENTION_KEYS = (
    ("batch", "batch_size"),
    ("seq_len", "max_seq_len", "context_len"),
    ("num_q_heads", "heads", "num_heads"),
    ("num_kv_heads", "num_q_heads", "heads", "num_heads"),
    ("head_dim",),
)


class ThroughputCalculator:
    """Rates in powers of ten, from the least work that a call needs."""

    @staticmethod
    def compute(
        op_family: str,
        op_mode: str,
        shape_params: Mapping[str, Any],
        latency_us: float,
        *,
        dtype: torch.dtype,
        signature: FormatSignature | None = None,
    ) -> tuple[float | None, float | None]:
        """(TFLOP/s, GB/s), or (None, None) for an unknown op, a missing or non-positive size, or no latency.

        With `signature`, the op's definition counts each operand and scale at its own size. Without it, every operand
        is taken to be of `dtype`.
        """
        cost = call_cost(op_family, op_mode, shape_params, dtype, signature)
        if cost is None or not latency_us > 0:
            return None, None
        return cost.flops / latency_us / 1e6, cost.bytes / latency_us / 1e3

    @staticmethod
    def gemm_mm_flops(M: int, N: int, K: int) -> int:
        return 2 * M * N * K

    @staticmethod
    def gemm_mm_bytes(M: int, N: int, K: int, dtype: torch.dtype) -> int:
        return (M * K + K * N + M * N) * dtype.itemsize

    @staticmethod
    def attn_flops(batch: int, seq_len: int, num_q_heads: int, num_kv_heads: int, head_dim: int) -> int:
        """One decode step: a query per request, against `seq_len` keys and values."""
        return 4 * batch * num_q_heads * seq_len * head_dim

    @staticmethod
    def attn_bytes(
        batch: int, seq_len: int, num_q_heads: int, num_kv_heads: int, head_dim: int, dtype: torch.dtype
    ) -> int:
        """One decode step: the queries, the output, and the cached keys and values."""
        return 2 * batch * head_dim * (num_q_heads + seq_len * num_kv_heads) * dtype.itemsize


def call_cost(
    family: str, mode: str, shape: Mapping[str, Any], dtype: torch.dtype, signature: FormatSignature | None
) -> Cost | None:
    definition = find_definition(family, mode)
    if signature is not None and definition is not None:
        with contextlib.suppress(ValueError):  # The models below know other names for some sizes.
            if cost := definition.cost(signature, shape):
                return cost
    try:
        if (family, mode) == ("gemm", "mm"):
            m, n, k = sizes(shape, "M", "N", "K")
            moved = ThroughputCalculator.gemm_mm_bytes(m, n, k, dtype)
            return Cost(ThroughputCalculator.gemm_mm_flops(m, n, k), {"all": moved})
        if family in ("attention", "attn"):
            return _attention_cost(mode, shape, dtype)
    except ValueError:  # A size is missing or not positive.
        pass
    return None


def _attention_cost(mode: str, shape: Mapping[str, Any], dtype: torch.dtype) -> Cost | None:
    keys = (next((name for name in names if shape.get(name) is not None), names[0]) for names in _ATTENTION_KEYS)
    batch, length, q_heads, kv_heads, head_dim = sizes(shape, *keys)
    step_flops = ThroughputCalculator.attn_flops(batch, length, q_heads, kv_heads, head_dim)
    if mode in ("decode", "mha_decode_with_kvcache"):
        moved = ThroughputCalculator.attn_bytes(batch, length, q_heads, kv_heads, head_dim, dtype)
        return Cost(step_flops, {"all": moved})
    if mode == "mha_prefill":  # Causal: query i sees i + 1 keys.
        moved = 2 * batch * length * head_dim * (q_heads + kv_heads) * dtype.itemsize
        return Cost(step_flops * (length + 1) // 2, {"all": moved})
    return None


def ceiling_share(cost: Cost, latency_us: float, platform: PlatformInfo) -> float | None:
    """The roofline: the larger of the shares of the datasheet's bandwidth and of its rate for this type of math.

    None if the card's datasheet is unknown.
    """
    shares = []
    if platform.memory_bandwidth:
        shares.append(cost.bytes / 1e3 / platform.memory_bandwidth)
    if cost.math is not None and (peak := platform.peak_tflops(cost.math)):
        shares.append(cost.flops / 1e6 / peak)
    return max(shares) / latency_us if shares and latency_us > 0 else None
