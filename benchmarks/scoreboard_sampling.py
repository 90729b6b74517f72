"""The scoreboard's sampling rows: float32 logits over Qwen3's vocabulary."""

from __future__ import annotations

from functools import partial

import torch

from scoreboard_row import Call, Operands, Row
from tokenspeed_kernel import argmax, sample
from tokenspeed_kernel.ops.sampling.formats import signature
from tokenspeed_kernel.platform import load_library

VOCABULARY = 151936
BATCHES = (1, 64)
TOP_K, TOP_P, SEED = 50, 0.9, 1


def logits(batch: int, spread: float) -> Operands:
    return {"logits": spread * torch.randn(batch, VOCABULARY, device="cuda")}


def flashinfer_sample(x: Operands) -> Call:
    """Top-k first, and top-p on what is left, as ours. Its random numbers are others, so the tokens differ."""
    run = load_library("flashinfer").sampling.top_k_top_p_sampling_from_logits
    return partial(run, x["logits"], TOP_K, TOP_P, seed=SEED, offset=0)


def torch_argmax(x: Operands) -> Call:
    return partial(torch.argmax, x["logits"], -1)


def rows() -> list[Row]:
    row = partial(Row, signature=signature(torch.float32))
    return [
        entry
        for batch in BATCHES
        for entry in (
            row(
                name=f"top-k-top-p {batch}x{VOCABULARY}",
                op="sampling.sample",
                shape={"M": batch, "V": VOCABULARY, "top_k": TOP_K, "top_p": TOP_P},
                operands=partial(logits, batch, 3.0),
                ours=partial(sample, top_k=TOP_K, top_p=TOP_P, seed=SEED, enable_pdl=True),
                peers={"FlashInfer": flashinfer_sample},
                selected_target=3.0,
                own_target=3.0,
                needs=("flashinfer",),
            ),
            row(
                name=f"argmax {batch}x{VOCABULARY}",
                op="sampling.argmax",
                shape={"M": batch, "V": VOCABULARY},
                operands=partial(logits, batch, 1.0),
                ours=partial(argmax, enable_pdl=True),
                peers={"torch": torch_argmax},
                selected_target=1.3,
                own_target=1.3,
                agreement=0.0,
            ),
        )
    ]
