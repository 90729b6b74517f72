"""The scoreboard's sampling rows: float32 logits over Qwen3's vocabulary."""

from __future__ import annotations

from functools import partial

import torch

from scoreboard.peers.loader import package, vllm_function
from scoreboard.row import DEVICE, Call, Operands, Row
from tokenspeed_kernel import argmax, sample
from tokenspeed_kernel.ops.sampling.formats import signature

VOCABULARY = 151936
BATCHES = (1, 64)
TOP_K, TOP_P, SEED = 50, 0.9, 1
TOLERANCE = 0.01  # of the probability mass: the peers search for their threshold, and stop when it is close


def logits(batch: int, vocabulary: int, spread: float) -> Operands:
    return {"logits": spread * torch.randn(batch, vocabulary, device=DEVICE)}


def excess_mass(top_k: int | None, x: Operands, _: torch.Tensor, tokens: torch.Tensor) -> float:
    """How far the worst draw lies outside the nucleus. Each contender has its own random numbers, so tokens differ."""
    drawn = x["logits"].gather(1, tokens.long()[:, None])
    kept = x["logits"] if top_k is None else x["logits"].topk(top_k).values
    return max(0.0, float((kept.softmax(1) * (kept > drawn)).sum(1).max()) - TOP_P)


def flashinfer_sample(top_k: int | None, x: Operands) -> Call:
    """Top-k first, and top-p on what is left, as ours."""
    library = package("flashinfer").sampling
    if top_k is None:
        return lambda: library.top_p_sampling_from_probs(library.softmax(x["logits"]), TOP_P, seed=SEED, offset=0)
    return partial(library.top_k_top_p_sampling_from_logits, x["logits"], top_k, TOP_P, seed=SEED, offset=0)


def vllm_sample(top_k: int | None, x: Operands) -> Call:
    """Its Triton mask, and then its draw by exponential noise. The mask works in place, so the time includes a copy."""
    mask, scores = vllm_function("topk_topp_triton", "apply_top_k_top_p_triton"), x["logits"]
    k = None if top_k is None else scores.new_full((len(scores),), top_k, dtype=torch.int32)
    p = scores.new_full((len(scores),), TOP_P)

    def run() -> torch.Tensor:
        weights: torch.Tensor = mask(scores.clone(), k, p).softmax(1)
        return weights.div_(torch.empty_like(weights).exponential_()).argmax(1)

    return run


def torch_argmax(x: Operands) -> Call:
    return partial(torch.argmax, x["logits"], -1)


_row = partial(Row, signature=signature(torch.float32))


def sample_row(batch: int, vocabulary: int, top_k: int | None) -> Row:
    filters = {"top_p": TOP_P} if top_k is None else {"top_k": top_k, "top_p": TOP_P}
    return _row(
        name=f"{'top-p' if top_k is None else 'top-k-top-p'} {batch}x{vocabulary}",
        op="sampling.sample",
        shape={"M": batch, "V": vocabulary, **filters},
        operands=partial(logits, batch, vocabulary, 3.0),
        ours=partial(sample, top_k=top_k, top_p=TOP_P, seed=SEED, offset=0, enable_pdl=True),
        peers={"FlashInfer": partial(flashinfer_sample, top_k), "vLLM-Triton": partial(vllm_sample, top_k)},
        error=partial(excess_mass, top_k),
        tolerance=TOLERANCE,
    )


def argmax_row(batch: int, vocabulary: int) -> Row:
    return _row(
        name=f"argmax {batch}x{vocabulary}",
        op="sampling.argmax",
        shape={"M": batch, "V": vocabulary},
        operands=partial(logits, batch, vocabulary, 1.0),
        ours=partial(argmax, enable_pdl=True),
        peers={"torch": torch_argmax},
        tolerance=0.0,
    )


def rows() -> list[Row]:
    draws = [sample_row(batch, VOCABULARY, top_k) for top_k in (TOP_K, None) for batch in BATCHES]
    return [*draws, *(argmax_row(batch, VOCABULARY) for batch in BATCHES)]
