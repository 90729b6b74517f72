"""Compiling ahead: each distinct block runs through the public ops, at every size that may choose another kernel."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

import attrs
import torch

from tokenspeed_kernel.benchmark.config import CONTEXT, PAGE_SIZE, SAMPLING_FORMS
from tokenspeed_kernel.numerics.harness.isolation import unrecorded
from tokenspeed_kernel.ops.triton_support.library import triton
from tokenspeed_kernel.ops.triton_support.runtime import has_pdl
from tokenspeed_kernel.selection import without_tuning
from tokenspeed_kernel.workloads.layers import (
    AttentionBlock,
    ExpertBlock,
    Head,
    Maker,
    TokenBlock,
    attention_block,
    token_block,
)
from tokenspeed_kernel.workloads.model import (
    Attention,
    Cache,
    LatentAttention,
    Model,
    Norm,
    Product,
    check_sizes,
    step_sizes,
)
from tokenspeed_kernel.workloads.steps import INDEX_FORMS, Batch, Step, prefixed_batches, ragged_batches, token_counts

__all__ = ["WarmUp", "warm_up"]

# Several prompts may share a prefill. This many tokens fill a GPU, so more of them get the same Triton tiles.
_MOST_JOINT_TOKENS = 8192


@attrs.frozen
class WarmUp:
    """What a warm-up did. Variants are Triton's, by kernel name. Other libraries do not tell what they compile."""

    steps: int
    seconds: float
    compiled: dict[str, int]
    loaded: dict[str, int]
    """From the disk cache. Variants that the process had already are in neither count."""


def warm_up(
    model: Model,
    device: torch.device | str,
    batches: Sequence[int] | None = None,
    prefills: Sequence[int] | None = None,
    *,
    context: int = CONTEXT,
    page_size: int = PAGE_SIZE,
    kv_dtype: str | None = None,
    pdl: bool | None = None,
    sampling: Sequence[str] = SAMPLING_FORMS,
    on_progress: Callable[[int, int, str], None] | None = None,
) -> WarmUp:
    """Compile and load the kernels for requests up to the largest of `batches`, with prompts up to that of `prefills`.

    `pdl` is the engine's `enable_pdl`, or None for both. `sampling` says how it gives the settings of `sample`.
    Meanwhile nothing is tuned, and shape capture pauses.
    """
    started, device = time.monotonic(), torch.device(device)
    make = Maker(model, device)
    batches, prefills = step_sizes(make.platform, batches, prefills)
    check_sizes(context=[context])
    if isinstance(sampling, str) or not set(sampling) <= set(SAMPLING_FORMS):
        raise ValueError(f"sampling must list some of {', '.join(SAMPLING_FORMS)}; got {sampling!r}")
    if not batches and not prefills:
        raise ValueError("there is nothing to warm up without batches or prefills")
    hints = [pdl] if pdl is not None else [True, False] if has_pdl(make.platform) else [False]
    cache = Cache.of(model, make.platform, page_size, kv_dtype)
    sweep = _Sweep(model, make, cache, batches, prefills, context, hints, sampling)

    done, parts = 0, list(sweep.parts())
    total = sum(len(part.batches) for part in parts)
    with without_tuning(), unrecorded(), _counting() as (compiled, loaded), _on(device):
        for part in parts:
            for batch in part.run():
                if on_progress is not None:
                    on_progress(done, total, f"{part.name}, {batch.phase} of {batch.tokens}")
                done += 1
    return WarmUp(total, time.monotonic() - started, dict(sorted(compiled.items())), dict(sorted(loaded.items())))


@attrs.frozen
class _Part:
    name: str
    build: Callable[[], Any]
    step: Callable[[Any, Batch], None]
    batches: list[Batch]

    def run(self) -> Iterator[Batch]:
        """Yields each batch before it runs. The weights live only this long, so a device holds one part at a time."""
        block = self.build()
        for batch in self.batches:
            yield batch
            self.step(block, batch)


@attrs.frozen
class _Sweep:
    model: Model
    make: Maker
    cache: Cache
    batches: Sequence[int]
    prefills: Sequence[int]
    context: int
    hints: list[bool]
    sampling: Sequence[str]

    def parts(self) -> Iterator[_Part]:
        requests, longest = max(self.batches, default=0), max(self.prefills, default=0)
        tokens = longest if self.make.platform.is_cpu else max(longest, min(requests * longest, _MOST_JOINT_TOKENS))
        decoded, prefilled = list(range(1, requests + 1)), token_counts(tokens)
        ragged = list(ragged_batches(max(requests, 1), tokens, self.context))
        prefixed = list(prefixed_batches(max(requests, 1), tokens))
        if self.make.platform.is_cpu:  # nothing compiles there, so the given sizes do
            decoded, prefilled, ragged, prefixed = sorted(self.batches), sorted(self.prefills), ragged[-1:], []
        decodes = [Batch("decode", size, size, self.context - 1) for size in decoded]
        prefills = [Batch("prefill", 1, size) for size in prefilled]
        # The largest batch comes first, so that the others reuse its memory, and too little memory shows at once.
        by_tokens = sorted({b.tokens: b for b in prefills + decodes}.values(), key=lambda batch: -batch.tokens)

        capacity = max(requests, tokens + self.context)
        for block in dict.fromkeys(block for layer in self.model.layers for block in layer):
            if isinstance(block, Attention | LatentAttention):
                build = partial(attention_block, block, self.make, self.cache, capacity)
                yield _Part("attention", build, self.attention, [*reversed(prefills), *decodes])
                # A paged cache's lengths stay on the device, but the host sees those of an expanded latent one.
                latent = isinstance(block, LatentAttention)
                yield _Part("attention", build, self.attend, [*ragged, *(prefixed if latent else ()), *decodes])
            else:
                name = block.part if isinstance(block, Norm | Product) else "experts"
                yield _Part(name, partial(token_block, block, self.make), self.tokens, by_tokens)
        yield _Part("head", partial(Head, self.model, self.make), self.head, decodes or [Batch("prefill", 1, 1)])

    def attention(self, block: AttentionBlock, batch: Batch) -> None:
        step = Step(batch, self.cache.page_size, self.make.device)
        for pdl in self.hints:
            block(step, pdl)

    def attend(self, block: AttentionBlock, batch: Batch) -> None:
        parts = block.inputs(batch.tokens, self.hints[0])
        for form in INDEX_FORMS:
            step = Step(batch, self.cache.page_size, self.make.device, form)
            for scale, pdl in product(block.scales, self.hints):
                block.attend(parts, step, scale, pdl)

    def tokens(self, block: TokenBlock, batch: Batch) -> None:
        for pdl in self.hints:
            block(batch.tokens, pdl)
            if isinstance(block, ExpertBlock):
                block.route_first(batch.tokens, pdl)

    def head(self, block: Head, batch: Batch) -> None:
        for pdl in self.hints:
            logits = block(batch.tokens, pdl)
            for form in self.sampling:
                block.sample(logits, form, pdl)


@contextlib.contextmanager
def _counting() -> Iterator[tuple[Counter[str], Counter[str]]]:
    """The variants that Triton compiles, and those that it reads from its disk cache."""
    counts = Counter[str](), Counter[str]()
    if triton is None:
        yield counts
        return
    settings = triton.knobs.compilation
    previous = settings.listener

    def listen(**event: Any) -> None:
        counts[bool(event["cache_hit"])][event["src"].name] += 1
        if previous is not None:
            previous(**event)

    settings.listener = listen
    try:
        yield counts
    finally:
        settings.listener = previous


@contextlib.contextmanager
def _on(device: torch.device) -> Iterator[None]:
    """Afterwards the GPU is idle, and has the memory back."""
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device):
        yield
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
