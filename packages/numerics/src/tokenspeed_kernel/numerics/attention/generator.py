"""Attention inputs on which a wrong kernel cannot hide behind rounding error.

Among thousands of random keys, any one weighs less than the error bound. So each query is aimed at one key, which gets
about half of its weight, or would if it were visible. The heads and rows take turns:

    0   the last visible key
    1   the first visible key
    2   the nearest hidden key, behind the window or ahead of the query
    3   any visible key

Whatever a kernel must not use is NaN: unwritten slots, the page that unused table entries name, and the rows of q, k
and v that belong to no request or to one without keys.
"""

import itertools
import math
from typing import Any

import torch

from tokenspeed_kernel.numerics.attention.problem import (
    DECODES,
    MHA_DECODE,
    MHA_PREFILL,
    MLA_DECODE,
    MLA_PREFILL,
    OPTIONS,
    PAGED,
    SCALES,
    Batch,
    dtypes,
    parse,
)
from tokenspeed_kernel.numerics.definition import Inputs, Params
from tokenspeed_kernel.numerics.harness.memory import bits, poison
from tokenspeed_kernel.numerics.inputs import InputGenerator
from tokenspeed_kernel.ops.attention.formats import ROLES, output_dtype, signature
from tokenspeed_kernel.ops.quantization.formats import FP8_MAX

# The standard deviation of the scores that no query is aimed at.
_SPREAD = 1.5
# Extreme scores come from this many channels, in which every key holds the same value. All of it fits FP8.
_EXTREME_CHANNELS, _EXTREME_KEY = 8, 128.0
_WILD_PAGES = (-1, 2**31 - 1, -(2**31))


def _store(values: torch.Tensor, scale: float | None, dtype: torch.dtype) -> torch.Tensor:
    """What gives `values` when it is multiplied by `scale`."""
    largest = FP8_MAX.get(dtype, torch.finfo(dtype).max)
    return (values / (scale or 1.0)).clamp_(-largest, largest).to(dtype)


def _scatter(values: torch.Tensor, slots: torch.Tensor, count: int) -> torch.Tensor:
    """`count` slots, of which those that receive no row of `values` hold NaN."""
    nan = torch.tensor(math.nan).to(values.dtype)
    filled = bits(values).new_full((count, *values.shape[1:]), int(bits(nan)))
    filled[slots] = bits(values)
    return filled.view(values.dtype)


class AttentionInputGenerator(InputGenerator):
    """For every attention op but the merge."""

    def generate(self, **shape: Any) -> Inputs:
        mode = self.op_mode
        p = parse(mode, shape)
        q_dtype, kv_dtype = dtypes(mode, self.format_signature or signature(mode, self.dtype))
        softmax_scale = float(p.qk_dim**-0.5 if shape.get("softmax_scale") is None else shape["softmax_scale"])

        q, k, v = self._values(p, softmax_scale or p.qk_dim**-0.5)
        inputs: Inputs = {"q": _store(q, shape.get("q_scale"), q_dtype)}
        slots = torch.arange(len(k), device=self.device)
        page_shape: tuple[int, ...] = (len(k) + p.padding_rows,)
        if mode in PAGED:
            inputs["page_table"], slots, pages = self._pages(p, shape)
            inputs["cache_seqlens"] = self._int32(p.kv_lens)
            page_shape = (pages, p.page_size)
        for role, values, scale in zip(ROLES[mode][1:], (k, v), SCALES[1:], strict=False):
            stored = _scatter(_store(values, shape.get(scale), kv_dtype), slots, math.prod(page_shape))
            inputs[role] = stored.unflatten(0, page_shape)
        if mode == MLA_DECODE:
            inputs["q"] = inputs["q"].unflatten(0, (len(p.q_lens), -1))
        if shape.get("out"):
            inputs["out"] = poison(q.new_empty((*inputs["q"].shape[:-1], p.v_dim), dtype=output_dtype(q_dtype)))
        return inputs | self._lengths(p, shape) | self._options(p, shape) | {"softmax_scale": softmax_scale}

    def _int32(self, values: list[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def _tokens(self, lengths: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
        """The request of each token of a ragged batch, and its index there."""
        counts = self._int32(lengths).long()
        request = torch.repeat_interleave(counts, output_size=sum(lengths))
        return request, torch.arange(len(request), device=self.device) - (counts.cumsum(0) - counts)[request]

    def _aims(self, p: Batch) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The row of k that each query [T, Hq] is aimed at, and each row's counts of visible and of all keys."""
        request, index = self._tokens(p.q_lens)
        kv_lens = self._int32(p.kv_lens).long()
        kv_len, origin = kv_lens[request], (kv_lens.cumsum(0) - kv_lens)[request]
        position = kv_len - self._int32(p.q_lens)[request] + index
        last = position if p.is_causal else kv_len - 1
        first = (position - p.window_left).clamp_min(0) if p.window_left >= 0 else torch.zeros_like(last)
        visible = (last - first + 1).clamp_min(1)
        hidden = torch.where((first > 0) & ((last == kv_len - 1) | (index % 2 == 0)), first - 1, last + 1)
        anywhere = first + (self.uniform(len(first)) * visible).long()
        choices = torch.stack([last, first, hidden, anywhere], dim=1).minimum(kv_len[:, None] - 1) + origin[:, None]
        rows, heads = (torch.arange(count, device=self.device) for count in (len(first), p.q_heads))
        return choices.clamp_min(0).gather(1, (rows[:, None] + heads) % 4), visible, kv_len

    def _values(self, p: Batch, scale: float) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Ragged q, k and v in fp32, as they are once q_scale, k_scale and v_scale have been applied."""
        k = self.normal(sum(p.kv_lens), p.kv_heads, p.qk_dim)
        v = k[..., : p.v_dim] if self.op_mode == MLA_DECODE else self.normal(len(k), p.kv_heads, p.v_dim)
        q = self.normal(sum(p.q_lens), p.q_heads, p.qk_dim).mul_(_SPREAD / math.sqrt(p.qk_dim))
        aims, visible, kv_len = self._aims(p)
        heads = torch.arange(p.q_heads, device=self.device)

        if p.values == "peaked":
            target = k[aims, heads // (p.q_heads // p.kv_heads)]
            # The other keys' weights add up to about exp(score).
            score = visible.log()[:, None, None] + _SPREAD**2 / 2
            q += target * ((score - (q * target).sum(-1, keepdim=True)) / target.square().sum(-1, keepdim=True))
        elif p.values == "gentle":  # Scores so small that their own error cannot hide coarsely rounded weights.
            q *= 0.1
        elif p.values == "flat":  # The output is the mean of the visible positions, and the LSE the log of their count.
            q.zero_()
            v[:] = self._tokens(p.kv_lens)[1][:, None, None] % 256
        else:  # A query's scores are all very high, all very low, or far apart.
            size = 10000.0 if p.logit_cap else 1000.0
            turn = ((torch.arange(len(q), device=self.device)[:, None] + heads) % 3 - 1)[..., None]
            q *= torch.where(turn == 0, size / 100, 1.0)
            k[..., :_EXTREME_CHANNELS] = _EXTREME_KEY
            q[..., :_EXTREME_CHANNELS] = turn * (size / (_EXTREME_CHANNELS * _EXTREME_KEY))
        q.div_(scale).masked_fill_(kv_len[:, None, None] == 0, math.nan)
        return torch.cat([q, q.new_full((p.padding_rows, *q.shape[1:]), math.nan)]), k, v

    def _pages(self, p: Batch, shape: Params) -> tuple[torch.Tensor, torch.Tensor, int]:
        """The page table, the slot of each key and the number of pages. Page 0 is never written."""
        counts = [-(-length // p.page_size) for length in p.kv_lens]
        width = max(*counts, -(-(shape.get("max_seqlen_k") or 0) // p.page_size))
        columns = torch.arange(width, device=self.device)
        used = columns < self._int32(counts)[:, None]
        table = torch.zeros_like(used, dtype=torch.int64)
        table.masked_scatter_(used, torch.randperm(sum(counts), generator=self.rng, device=self.device) + 1)
        request, position = self._tokens(p.kv_lens)
        slots = table[request, position // p.page_size] * p.page_size + position % p.page_size

        # An engine frees the pages that have left the window.
        first = [p.first_key(*lengths) // p.page_size for lengths in zip(p.q_lens, p.kv_lens, strict=True)]
        used &= columns >= self._int32(first)[:, None]
        garbage = self._int32(list(_WILD_PAGES))[columns % len(_WILD_PAGES)] if shape.get("wild_pages") else 0
        pages = sum(counts) + 1
        if shape.get("missing_pages"):  # Two in a row, then three that exist, from another place in each request.
            turn = columns + torch.arange(len(counts), device=self.device)[:, None] * 2
            outside = self._int32([pages, *_WILD_PAGES])[turn % (len(_WILD_PAGES) + 1)]
            table = torch.where(turn % 5 >= 3, outside, table)
        return (
            torch.where(used, table, garbage)[:, : shape.get("table_width") or width].int().contiguous(),
            slots,
            pages,
        )

    def _lengths(self, p: Batch, shape: Params) -> Inputs:
        mode = self.op_mode
        max_q, max_k = shape.get("max_seqlen_q") or max(p.q_lens), shape.get("max_seqlen_k") or max(p.kv_lens)
        if mode in DECODES:
            own = {"max_seqlen_q": max_q} if mode == MHA_DECODE else {"kv_lora_rank": p.v_dim}
            return own | {"max_seqlen_k": max_k}
        q_offsets, kv_offsets = ([0, *itertools.accumulate(lengths)] for lengths in (p.q_lens, p.kv_lens))
        if mode == MHA_PREFILL:
            return {"cu_seqlens": self._int32(q_offsets), "cu_seqlens_cpu": q_offsets, "max_seqlen": max_k}
        shared = {"cu_seqlens_q": self._int32(q_offsets), "max_seqlen_q": max_q, "is_causal": p.is_causal}
        if mode == MLA_PREFILL:
            return shared | {"cu_seqlens_kv": self._int32(kv_offsets), "max_seqlen_kv": max_k}
        return shared | {"max_seqlen_k": max_k}

    def _options(self, p: Batch, shape: Params) -> Inputs:
        options: Inputs = {"window_left": p.window_left, "logit_cap": p.logit_cap, "sinks": None}
        options["return_lse"] = bool(shape.get("return_lse"))
        if p.sinks:
            # About as heavy as the keys together, so that neither hides the other. One head has no sink.
            keys = min(max(p.kv_lens), p.window_left + 1 if p.window_left >= 0 else math.inf)
            sinks = math.log(keys) + 1 + self.normal(p.q_heads)
            sinks[1:2] = -math.inf
            options["sinks"] = sinks.to(p.sinks)
        for name in filter(OPTIONS[self.op_mode].__contains__, SCALES):
            options[name] = None if shape.get(name) is None else float(shape[name])
            if options[name] is not None and shape.get("tensor_scales"):
                options[name] = torch.tensor([options[name]], dtype=torch.float32, device=self.device)
        return options
