"""Attention inputs on which a wrong kernel cannot hide behind rounding error.

Among thousands of random keys, any one weighs less than the error bound. So each query is aimed at one key, which gets
about half of its weight, or would if it were visible. The heads and rows take turns:

    0   the last visible key
    1   the first visible key
    2   the nearest hidden key, behind the window or ahead of the query
    3   any visible key

In a tree, 2 and 3 are any of its nodes for every second token.

Whatever a kernel must not use is NaN: unwritten slots, left padding, the page that unused table entries name, the rows
of q, k and v that belong to no request or to one without keys, and the scales of such a request.
"""

import itertools
import math
from typing import Any

import torch

from tokenspeed_kernel.numerics import layouts
from tokenspeed_kernel.numerics.attention.problem import (
    DECODES,
    MHA_DECODE,
    MHA_EXTEND,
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
from tokenspeed_kernel.ops.attention.formats import ROLES, Scale, output_dtype, signature
from tokenspeed_kernel.ops.quantization.formats import FP8_MAX

# The standard deviation of the scores that no query is aimed at.
_SPREAD = 1.5
# Extreme scores come from this many channels, in which every key holds the same value. All of it fits FP8.
_EXTREME_CHANNELS, _EXTREME_KEY = 8, 128.0
# Cut to 32 bits, the wider ones would be the first pages.
_WILD_PAGES = {torch.int32: (-1, 2**31 - 1, -(2**31)), torch.int64: (2**32, 2**32 + 1, 1 - 2**63)}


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

        tree = self._tree(len(p.q_lens), p.q_lens[0]) if p.has_tree else None
        q, k, v = self._values(p, tree, softmax_scale or p.qk_dim**-0.5)
        options = self._options(p, shape)
        inputs: Inputs = {"q": self._store(q, p.q_lens, options["q_scale"], q_dtype)}
        slots = torch.arange(len(k), device=self.device)
        page_shape: tuple[int, ...] = (len(k) + p.padding_rows,)
        if mode in PAGED:
            table, slots, pages = self._pages(p, shape)
            inputs["page_table"] = table if p.has_table else None
            inputs["cache_seqlens"] = self._integers(p.kv_lens, p.index_dtypes[2])
            page_shape = (pages, p.page_size)
        if p.first_keys:
            inputs["cache_leftpad"] = self._integers(p.first_keys, p.index_dtypes[3])
            request, position = self._tokens(p.kv_lens)
            padding = (position < inputs["cache_leftpad"][request])[:, None, None]
            k, v = k.masked_fill(padding, math.nan), v.masked_fill(padding, math.nan)
        for role, values, scale in zip(ROLES[mode][1:], (k, v), SCALES[1:], strict=False):
            stored = _scatter(self._store(values, p.kv_lens, options[scale], kv_dtype), slots, math.prod(page_shape))
            stored = stored.unflatten(0, page_shape)
            inputs[role] = layouts.heads_first(bits(stored)).view(kv_dtype) if p.is_dense else stored
        if mode == MLA_DECODE:
            inputs["q"] = inputs["q"].unflatten(0, (len(p.q_lens), -1))
        if tree is not None:
            inputs["tree_mask"] = tree
        if shape.get("out"):
            inputs["out"] = poison(q.new_empty((*inputs["q"].shape[:-1], p.v_dim), dtype=output_dtype(q_dtype)))
        return inputs | self._lengths(p, shape) | options | {"softmax_scale": softmax_scale}

    def _integers(self, values: list[int], dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return torch.tensor(values, dtype=dtype, device=self.device)

    def _store(self, values: torch.Tensor, lengths: list[int], scale: Scale, dtype: torch.dtype) -> torch.Tensor:
        """What gives these rows of a ragged batch when it is multiplied by `scale`. Rows of padding may follow."""
        largest, stored = FP8_MAX.get(dtype, torch.finfo(dtype).max), values.clone()
        if isinstance(scale, torch.Tensor):
            factors = scale[self._tokens(lengths)[0]] if scale.ndim == 2 else scale[None]
            by_head = stored[: sum(lengths)].unflatten(1, (scale.shape[-1], -1))
            by_head /= factors.where(factors != 0, 1.0)[..., None, None]
        else:
            stored /= scale or 1.0
        return stored.clamp_(-largest, largest).to(dtype)

    def _tree(self, batch: int, nodes: int) -> torch.Tensor:
        """A node's parent is one of the three nodes before it, so the tree is both deep and branched."""
        mask = torch.eye(nodes, dtype=torch.bool, device=self.device).repeat(batch, 1, 1)
        steps, requests = (self.uniform(batch, nodes) * 3).long() + 1, torch.arange(batch, device=self.device)
        for node in range(1, nodes):
            mask[:, node] |= mask[requests, (node - steps[:, node]).clamp_min(0)]
        return mask

    def _tokens(self, lengths: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
        """The request of each token of a ragged batch, and its index there."""
        counts = self._integers(lengths)
        request = torch.repeat_interleave(counts, output_size=sum(lengths))
        return request, torch.arange(len(request), device=self.device) - (counts.cumsum(0) - counts)[request]

    def _aims(self, p: Batch, tree: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The row of k that each query [T, Hq] is aimed at, and each row's counts of visible and of all keys."""
        request, index = self._tokens(p.q_lens)
        kv_lens = self._integers(p.kv_lens)
        kv_len, origin = kv_lens[request], (kv_lens.cumsum(0) - kv_lens)[request]
        root = kv_len - self._integers(p.q_lens)[request]
        last = (root + index + p.ahead).minimum(kv_len - 1) if p.ahead >= 0 else kv_len - 1
        position = root + (index if tree is None else tree.sum(dim=2).flatten() - 1)
        first = self._integers(p.first_keys or [0] * len(p.q_lens))[request]
        if p.window_left >= 0:
            first = first.maximum(position - p.window_left)
        visible = (last - first + 1).clamp_min(1)
        hidden = torch.where((first > 0) & ((last == kv_len - 1) | (index % 2 == 0)), first - 1, last + 1)
        anywhere = first + (self.uniform(len(first)) * visible).long()
        if tree is not None:
            nodes = root + (self.uniform(2, len(first)) * tree.shape[1]).long()
            hidden, anywhere = torch.stack([hidden, anywhere]).where(index % 2 == 0, nodes)
        choices = torch.stack([last, first, hidden, anywhere], dim=1).minimum(kv_len[:, None] - 1) + origin[:, None]
        rows, heads = (torch.arange(count, device=self.device) for count in (len(first), p.q_heads))
        return choices.clamp_min(0).gather(1, (rows[:, None] + heads) % 4), visible, kv_len

    def _values(self, p: Batch, tree: torch.Tensor | None, scale: float) -> tuple[torch.Tensor, ...]:
        """Ragged q, k and v in fp32, as they are once q_scale, k_scale and v_scale have been applied."""
        k = self.normal(sum(p.kv_lens), p.kv_heads, p.qk_dim)
        v = k[..., : p.v_dim] if self.op_mode == MLA_DECODE else self.normal(len(k), p.kv_heads, p.v_dim)
        q = self.normal(sum(p.q_lens), p.q_heads, p.qk_dim).mul_(_SPREAD / math.sqrt(p.qk_dim))
        aims, visible, kv_len = self._aims(p, tree)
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
        """The page table, the slot of each key and the number of pages. With a table, page 0 is never written."""
        request, position = self._tokens(p.kv_lens)
        if not p.has_table:
            return request, request * p.page_size + position, len(p.kv_lens)
        counts, dtype = [-(-length // p.page_size) for length in p.kv_lens], p.index_dtypes[1]
        width = 1 if p.is_dense else max(*counts, -(-(shape.get("max_seqlen_k") or 0) // p.page_size))
        columns = torch.arange(width, device=self.device)
        used = columns < self._integers(counts)[:, None]
        table = torch.zeros_like(used, dtype=torch.int64)
        table.masked_scatter_(used, torch.randperm(sum(counts), generator=self.rng, device=self.device) + 1)
        slots = table[request, position // p.page_size] * p.page_size + position % p.page_size

        # An engine frees the pages that have left the window, and needs none for padding.
        first = [p.first_key(each) // p.page_size for each in range(len(counts))]
        used &= columns >= self._integers(first)[:, None]
        wild = _WILD_PAGES[dtype]
        garbage = self._integers(list(wild))[columns % len(wild)] if shape.get("wild_pages") else 0
        pages = sum(counts) + 1
        if shape.get("missing_pages"):  # Two in a row, then three that exist, from another place in each request.
            turn = columns + torch.arange(len(counts), device=self.device)[:, None] * 2
            outside = self._integers([pages, *wild])[turn % (len(wild) + 1)]
            table = torch.where(turn % 5 >= 3, outside, table)
        return (
            torch.where(used, table, garbage)[:, : shape.get("table_width") or width].to(dtype).contiguous(),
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
        cu_q, cu_kv = (self._integers(offsets, p.index_dtypes[0]) for offsets in (q_offsets, kv_offsets))
        if mode == MHA_PREFILL:
            return {"cu_seqlens": cu_q, "cu_seqlens_cpu": q_offsets, "max_seqlen": max_k}
        shared = {"cu_seqlens_q": cu_q, "max_seqlen_q": max_q}
        if mode == MLA_PREFILL:
            return shared | {"cu_seqlens_kv": cu_kv, "max_seqlen_kv": max_k}
        return shared | {"max_seqlen_k": max_k}

    def _options(self, p: Batch, shape: Params) -> Inputs:
        options: Inputs = {"window_left": p.window_left, "logit_cap": p.logit_cap, "sinks": None}
        options["return_lse"] = bool(shape.get("return_lse"))
        if not p.is_causal or self.op_mode in (MHA_EXTEND, MLA_PREFILL):
            options["is_causal"] = p.is_causal
        if p.window_right >= 0:
            options["window_right"] = p.window_right
        if p.sinks:
            # About as heavy as the keys together, so that neither hides the other. One head has no sink.
            keys = min(max(p.kv_lens), p.window_left + 1 if p.window_left >= 0 else math.inf)
            sinks = math.log(keys) + 1 + self.normal(p.q_heads)
            sinks[1:2] = -math.inf
            options["sinks"] = sinks.to(p.sinks)
        for name, kind in zip(SCALES, p.head_scales, strict=True):
            if name in OPTIONS[self.op_mode]:
                options[name] = self._scale(p, shape.get(name), kind, bool(shape.get("tensor_scales")))
        return options

    def _scale(self, p: Batch, value: float | None, kind: str | None, as_tensor: bool) -> Scale:
        if value is None:
            return None
        if kind is None or math.prod(p.scale_shape(kind)) == 1:
            return torch.tensor([value], dtype=torch.float32, device=self.device) if as_tensor or kind else float(value)
        factors = value * 2 ** (2 * self.uniform(*p.scale_shape(kind)) - 1)
        return factors if kind == "head" else factors.masked_fill_(self._integers(p.kv_lens)[:, None] == 0, math.nan)
