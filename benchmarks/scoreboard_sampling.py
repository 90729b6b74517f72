"""The scoreboard's sampling rows: float32 logits over Qwen3's vocabulary."""

from __future__ import annotations

from functools import partial

import torch

from scoreboard_row import DEVICE, Call, Operands, Row
from tokenspeed_kernel import argmax, sample
from tokenspeed_kernel.ops.sampling.formats import signature
from tokenspeed_kernel.platform import load_library

VOCABULARY = 151936
BATCHES = (1, 64)
TOP_K, TOP_P, SEED = 50, 0.9, 1


def logits(batch: int, vocabulary: int, spread: float) -> Operands:
    return {"logits": spread * torch.randn(batch, vocabulary, device=DEVICE)}


def flashinfer_sample(x: Operands) -> Call:
    """Top-k first, and top-p on what is left, as ours. Its random numbers are others, so the tokens differ."""
    run = load_library("flashinfer").sampling.top_k_top_p_sampling_from_logits
    return partial(run, x["logits"], TOP_K, TOP_P, seed=SEED, offset=0)


def torch_argmax(x: Operands) -> Call:
    return partial(torch.argmax, x["logits"], -1)


_row = partial(Row, signature=signature(torch.float32))


def sample_row(batch: int, vocabulary: int) -> Row:
    return _row(
        name=f"top-k-top-p {batch}x{vocabulary}",
        op="sampling.sample",
        shape={"M": batch, "V": vocabulary, "top_k": TOP_K, "top_p": TOP_P},
        operands=partial(logits, batch, vocabulary, 3.0),
        ours=partial(sample, top_k=TOP_K, top_p=TOP_P, seed=SEED, enable_pdl=True),
        peers={"FlashInfer": flashinfer_sample},
        selected_target=3.0,
        own_target=5.0,
        needs=("flashinfer",),
    )


def argmax_row(batch: int, vocabulary: int) -> Row:
    return _row(
        name=f"argmax {batch}x{vocabulary}",
        op="sampling.argmax",
        shape={"M": batch, "V": vocabulary},
        operands=partial(logits, batch, vocabulary, 1.0),
        ours=partial(argmax, enable_pdl=True),
        peers={"torch": torch_argmax},
        selected_target=1.3,
        own_target=1.5,
        agreement=0.0,
    )


def rows() -> list[Row]:
    return [row(batch, VOCABULARY) for batch in BATCHES for row in (sample_row, argmax_row)]
