"""A batch of requests over a paged KV cache: one ragged prefill, then decode steps that replay a CUDA graph."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

import tokenspeed_kernel as tk
from decoder import Decode, Decoder, Prefill

PAGE_SIZE = 64
Result = tuple[Tensor, Tensor]  # each request's logits, and the token chosen from them


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int = 0


class Batch:
    """Request i may grow to `capacities[i]` tokens. Without `sampling`, the choice of tokens is greedy."""

    def __init__(
        self, model: Decoder, capacities: Sequence[int], sampling: Sampling | None = None, page_size: int = PAGE_SIZE
    ) -> None:
        self.model, self.sampling, self.page_size = model, sampling, page_size
        counts = [-(-capacity // page_size) for capacity in capacities]
        self.cache = model.new_cache(sum(counts), page_size)
        free = list(range(sum(counts)))
        self.pages = [[free.pop() for _ in range(count)] for count in counts]
        self.lengths = [0] * len(counts)
        # A seed for each request, so that equal prompts get different answers.
        self._seeds = torch.arange(len(counts), device=self.cache.device) + (sampling.seed if sampling else 0)

        # A graph reads the same memory at each replay, so every decode step's inputs are copied into these rows.
        self._inputs = self._int32([[0] * len(counts)] * 4)
        tokens, positions, slots, lengths = self._inputs
        table = self._int32([pages + [0] * (max(counts) - len(pages)) for pages in self.pages])
        self._step = Decode(tokens, positions, slots, lengths, table)
        self.graph: torch.cuda.CUDAGraph | None = None

    def prefill(self, prompts: Sequence[Sequence[int]]) -> Result:
        rows = [self._append(request, token) for request, prompt in enumerate(prompts) for token in prompt]
        tokens, positions, slots, _ = self._int32(list(zip(*rows, strict=True)))
        offsets = [0, *accumulate(self.lengths)]
        step = Prefill(tokens, positions, slots, self._int32(offsets), offsets, max(self.lengths))
        return self._run(step, self._int32(self.lengths))

    def decode(self, tokens: Sequence[int | None]) -> Result:
        """The next replay overwrites the result. A None is a padding row, which neither stores nor reads any key."""
        rows = [(0, 0, -1, 0) if token is None else self._append(i, token) for i, token in enumerate(tokens)]
        self._inputs.copy_(torch.tensor(list(zip(*rows, strict=True)), dtype=torch.int32))
        # float32 is for comparisons, which may use the reference kernels. Those cannot be captured.
        if not self.cache.is_cuda or self.cache.dtype == torch.float32:
            return self._run(self._step, self._step.lengths)
        if self.graph is None:
            self.graph, self._result = capture(lambda: self._run(self._step, self._step.lengths), self.cache.device)
        self.graph.replay()
        return self._result

    def _append(self, request: int, token: int) -> tuple[int, int, int, int]:
        """The token, its position, its slot in the cache, and the request's new length."""
        position = self.lengths[request]
        self.lengths[request] += 1
        page, offset = divmod(position, self.page_size)
        return token, position, self.pages[request][page] * self.page_size + offset, position + 1

    def _run(self, step: Prefill | Decode, lengths: Tensor) -> Result:
        logits, s = self.model(step, self.cache), self.sampling
        if s is None:
            return logits, tk.argmax(logits, enable_pdl=True)
        # The length is the offset into a request's random numbers: it is on the device, and new at each replay.
        return logits, tk.sample(
            logits,
            temperature=s.temperature,
            top_k=s.top_k,
            top_p=s.top_p,
            min_p=s.min_p,
            seed=self._seeds,
            offset=lengths,
            enable_pdl=True,
        )

    def _int32(self, values: Sequence[object]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.cache.device)


def capture(run: Callable[[], Result], device: torch.device) -> tuple[torch.cuda.CUDAGraph, Result]:
    """The first run compiles the kernels. Repeating a step is harmless, as it stores the same keys again."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(stream):
        run()
        with torch.cuda.graph(graph, stream=stream):
            return graph, run()


def generate(
    model: Decoder,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    stop_ids: Collection[int] = (),
    sampling: Sampling | None = None,
) -> list[list[int]]:
    """Each prompt's new tokens, to a stop token (included), `max_new_tokens` or the model's context limit."""
    budgets = [min(max_new_tokens, len(model.cos_sin) - len(prompt)) for prompt in prompts]
    batch = Batch(model, [len(prompt) + budget for prompt, budget in zip(prompts, budgets, strict=True)], sampling)
    outputs: list[list[int]] = [[] for _ in prompts]
    running = set(range(len(prompts)))
    _, chosen = batch.prefill(prompts)
    while True:
        tokens = chosen.tolist()
        for i in running:
            outputs[i].append(tokens[i])
        running = {i for i in running if tokens[i] not in stop_ids and len(outputs[i]) < budgets[i]}
        if not running:
            return outputs
        _, chosen = batch.decode([token if i in running else None for i, token in enumerate(tokens)])
