"""A batch of requests on a paged cache: one ragged prefill, and then decode steps that replay a CUDA graph."""

from __future__ import annotations

import warnings
from typing import Any

import attrs
import torch
from torch import Tensor

import tokenspeed_kernel as tk
from tokenspeed_kernel.integrations.transformers.graphs import Graph, capture
from tokenspeed_kernel.integrations.transformers.kv import Paged, Requests
from tokenspeed_kernel.integrations.transformers.linear import decoding
from tokenspeed_kernel.integrations.transformers.replacement import form_of
from tokenspeed_kernel.integrations.transformers.stack import Stack

PAGE_SIZE = 64
_MOST_GRAPHS = 16
# Four sizes for each doubling, to 8192. The largest comes first, so that the others reuse its memory.
_WARM_UP_TOKENS = sorted({factor << power for factor in range(1, 9) for power in range(11)}, reverse=True)


class Step:
    """The decode step of one batch size. A graph reads the same memory at each replay, so the inputs are here."""

    def __init__(self, batch: int, pages: int, device: torch.device) -> None:
        # Page p of request b is p * batch + b, so a cache that grows keeps every token where it is. A width that is
        # always a multiple of 16 needs only one variant of each kernel.
        width = -(-(pages // batch) // 16) * 16
        numbers = torch.arange(max(width * batch, PAGE_SIZE), dtype=torch.int32, device=device)
        self.page_table = numbers[: width * batch].view(width, batch).T.contiguous()
        self.slots = (self.page_table[:, :, None] * PAGE_SIZE + numbers[:PAGE_SIZE]).flatten(1)
        self.tokens = torch.zeros(1, batch, dtype=torch.int64, device=device)
        # Each request's length, its last token's position, and that token's index in `slots`.
        self.counters = torch.zeros(3, batch, dtype=torch.int32, device=device)
        self.graph: Graph | None = None


class Decoder:
    """It serves one batch at a time, and keeps its cache and its graphs for the next."""

    def __init__(self, stack: Stack) -> None:
        self.stack = stack
        self.device, self.dtype = stack.model.device, stack.model.dtype
        self.captures = self.device.type == "cuda"
        self._stream = torch.cuda.Stream(self.device) if self.captures else None
        self._caches: list[tuple[Tensor, Tensor]] = []
        self._pages = 0
        self._steps: dict[int, Step] = {}  # by batch size, the most recently used last

    def warm_up(self) -> None:
        """After `reserve`. Compiles the kernels that experts and quantized layers need for prompts of any length."""
        kinds = {}
        for layer in self.stack.layers:
            if any(form.compiles_by_size for form in map(form_of, layer.module.modules()) if form is not None):
                tensors = *layer.module.parameters(), *layer.module.buffers()
                kinds[tuple((tensor.shape, tensor.dtype) for tensor in tensors)] = layer
        stack = attrs.evolve(self.stack, layers=list(kinds.values()))
        for tokens in _WARM_UP_TOKENS if kinds else ():
            zeros = torch.zeros(1, tokens, dtype=torch.int64, device=self.device)
            offsets = torch.tensor([0, tokens], dtype=torch.int32, device=self.device)
            nowhere = Requests(zeros[0].int() - 1, self._step.page_table[:1], offsets[1:], offsets, [0, tokens])
            kvs = self._kvs(nowhere)
            stack.hidden_states(zeros, zeros, [kvs[layer.attention.layer] for layer in stack.layers])

    def reserve(self, batch: int, length: int) -> None:
        """Makes room for `batch` requests of `length` tokens. A larger cache needs new graphs."""
        pages = batch * -(-length // PAGE_SIZE)
        # Tensors made in inference mode could not be written outside it.
        with torch.inference_mode(False), torch.no_grad():
            if pages > self._pages:
                self._steps.clear()
                unit = max(1, 2 ** pages.bit_length() // 8)
                self._grow(-(-pages // unit) * unit)
            self._step = self._steps.pop(batch) if batch in self._steps else Step(batch, self._pages, self.device)
        self._steps[batch] = self._step
        if len(self._steps) > _MOST_GRAPHS:
            del self._steps[next(iter(self._steps))]

    def _grow(self, pages: int) -> None:
        """Layer by layer, so that the old cache and the new one are not both held."""
        for index, layer in enumerate(self.stack.layers):
            heads = layer.attention.heads
            # Zeros, because keys before a window are masked by multiplying their values.
            k_cache, v_cache = (
                torch.zeros(pages, PAGE_SIZE, heads.keys, size, dtype=self.dtype, device=self.device)
                for size in (heads.size, heads.value_size)
            )
            if index == len(self._caches):
                self._caches.append((k_cache, v_cache))
            else:
                k_cache[: self._pages], v_cache[: self._pages] = (old[: self._pages] for old in self._caches[index])
                self._caches[index] = k_cache, v_cache
        self._pages = pages

    def prefill(self, input_ids: Tensor, position_ids: Tensor, padding: Tensor, cache: Any) -> Tensor:
        """The logits after prompts that are [batch, length], with this much `padding` on their left.

        `cache` is transformers', and holds the keys and values of as many of their first tokens as it has.
        """
        step, (batch, self._length), self._padding = self._step, input_ids.shape, padding
        self._past = past = int(cache.get_seq_length())
        for index, (k_cache, v_cache) in enumerate(self._caches if past else ()):
            k, v = (t.transpose(1, 2).flatten(0, 1) for t in (cache.layers[index].keys, cache.layers[index].values))
            slots, real = self._slots(past - len(k) // batch, past)
            tk.store_kv_cache(k, v, k_cache, v_cache, torch.where(real, slots, -1).flatten())

        slots, real = self._slots(past, self._length)
        rows, columns = real.nonzero(as_tuple=True)
        offsets = torch.nn.functional.pad(real.sum(1).cumsum(0), (1, 0)).int()
        lengths = (self._length - padding).int()
        requests = Requests(slots[rows, columns], step.page_table, lengths, offsets, None if past else offsets.tolist())
        self._set_counters(lengths, position_ids[:, -1])
        tokens, positions = (tensor[rows, past + columns][None] for tensor in (input_ids, position_ids))
        return self.stack.logits(tokens, positions, self._kvs(requests), offsets[1:] - 1)

    def decode(self, tokens: Tensor, limit: int) -> Tensor:
        """Appends a token to each request, of at most `limit`. The next step overwrites the logits that it returns."""
        self._length += 1
        if self._length > self._pages // len(tokens) * PAGE_SIZE:
            lengths, positions, _ = self._step.counters
            self.reserve(len(tokens), max(self._length, min(2 * self._length, limit)))
            self._set_counters(lengths, positions)
        step = self._step
        step.tokens.copy_(tokens)
        step.counters.add_(1)
        if step.graph is None and self.captures:
            step.graph = capture(self._run_step, self._stream)
            if step.graph is None:
                self.captures = False
                warnings.warn(
                    f"tskernel: a module of {type(self.stack.model).__name__} waits for the GPU in each step, so it "
                    "decodes without CUDA graphs. Dynamic RoPE does that, and so may the modules that report(model) "
                    "lists as left",
                    stacklevel=1,
                )
        return self._run_step() if step.graph is None else step.graph.replay()

    def _run_step(self) -> Tensor:
        """Running it again is harmless, as it stores the same keys again."""
        step = self._step
        lengths, positions, indices = step.counters
        requests = Requests(step.slots.flatten().index_select(0, indices), step.page_table, lengths)
        with decoding():
            return self.stack.logits(step.tokens, positions[None], self._kvs(requests))

    def export(self, cache: Any, length: int) -> None:
        """Extends the `cache` that `prefill` was given to `length` tokens, padding included."""
        slots, _ = self._slots(self._past, length)
        for index, pair in enumerate(self._caches):
            cache.update(*(tensor.flatten(0, 1)[slots].transpose(1, 2) for tensor in pair), index)

    def _kvs(self, requests: Requests) -> list[Paged]:
        return [Paged(k_cache, v_cache, requests) for k_cache, v_cache in self._caches]

    def _slots(self, start: int, end: int) -> tuple[Tensor, Tensor]:
        """The slots of these columns of the padded batch, and whether each holds a token."""
        index = torch.arange(start, end, device=self.device) - self._padding[:, None]
        return self._step.slots.gather(1, index.clamp(min=0)), index >= 0

    def _set_counters(self, lengths: Tensor, positions: Tensor) -> None:
        batch, width = self._step.slots.shape
        indices = torch.arange(batch, device=self.device) * width + lengths - 1
        self._step.counters.copy_(torch.stack([lengths.long(), positions.long(), indices]))
