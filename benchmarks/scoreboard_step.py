"""The scoreboard's "step" rows: a whole decode step of Llama-3-8B, from the embedding to the greedy token.

Ours is the model code of `examples/`. Every contender runs on the same weights and the same cache, as one CUDA graph.
"""

from __future__ import annotations

import gc
import math
import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import attrs
import torch

sys.path.append(str(Path(__file__).parents[1] / "examples"))

from decoder import Decode, Decoder, Layer, Linear
from scoreboard_measure import distance, time_side_by_side
from scoreboard_own import own_first
from scoreboard_row import CustomRow
from scoreboard_score import SIDES, Score
from scoreboard_step_peers import Run, peers
from tokenspeed_kernel import argmax
from tokenspeed_kernel.benchmark.timing import GraphTimer
from tokenspeed_kernel.ops.gemm.fp8_utils import per_block_quant_fp8

BF16 = torch.bfloat16
TARGET, BANDWIDTH_TARGET = 1.0, 0.75
# The largest relative distance from a peer, of a request's logits or of a token's stored keys or values. In FP8 a
# last-bit difference moves some activations to the next code. Positions that are off by one exceed both.
AGREEMENT = {"bf16": 0.03, "fp8-block": 0.1}


@attrs.frozen
class Sizes:
    """Llama-3-8B, and the workload. The context counts the new token."""

    layers: int = 32
    hidden: int = 4096
    inner: int = 14336
    q_heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    vocabulary: int = 128256
    context_limit: int = 8192
    context: int = 4096
    page_size: int = 64


def random_model(s: Sizes, fp8: bool, device: str) -> Decoder:
    """Scaled so that attention, the MLPs and the embedding all show in the logits, and rounding does not snowball."""

    def normal(*shape: int, mean: float = 0.0, std: float = 1.0) -> torch.Tensor:
        return torch.empty(shape, dtype=BF16, device=device).normal_(mean, std)

    def linear(outputs: int, inputs: int, gain: float = 1.0) -> Linear:
        weight = normal(outputs, inputs, std=gain / math.sqrt(inputs))
        weight, scales = per_block_quant_fp8(weight) if fp8 else (weight, None)
        return Linear(weight, scales=scales)

    norm, branch = partial(normal, s.hidden, mean=1.0, std=0.1), 1 / math.sqrt(2 * s.layers)
    layers = [
        Layer(
            attention_norm=norm(),
            qkv=linear((s.q_heads + 2 * s.kv_heads) * s.head_dim, s.hidden),
            # Unit scores average unit values down to a variance of e / context, which this gain undoes.
            out=linear(s.hidden, s.q_heads * s.head_dim, branch * math.sqrt(s.context / math.e)),
            mlp_norm=norm(),
            gate_up=linear(2 * s.inner, s.hidden),
            down=linear(s.hidden, s.inner, branch),
        )
        for _ in range(s.layers)
    ]
    frequencies = 500000.0 ** -(torch.arange(0, s.head_dim, 2, device=device) / s.head_dim)
    angles = torch.arange(s.context_limit, device=device)[:, None] * frequencies
    cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1)
    embedding, head = normal(s.vocabulary, s.hidden), normal(s.vocabulary, s.hidden, std=s.hidden**-0.5)
    return Decoder(embedding, layers, norm(), head, cos_sin, s.q_heads, s.kv_heads, s.head_dim, eps=1e-5)


def random_batch(model: Decoder, s: Sizes, batch: int) -> tuple[Decode, torch.Tensor]:
    """A step and its full cache. The pages are shuffled, and the table is as wide as the context limit."""
    count = -(-s.context // s.page_size)
    cache = model.new_cache(batch * count, s.page_size)
    for layer in cache:
        layer.normal_()
    table = torch.zeros(batch, -(-s.context_limit // s.page_size), dtype=torch.int32)
    table[:, :count] = torch.randperm(batch * count).view(batch, count)
    lengths = torch.full((batch,), s.context)
    slots = table[:, count - 1] * s.page_size + (s.context - 1) % s.page_size
    tensors = torch.randint(s.vocabulary, (batch,)), lengths - 1, slots, lengths, table
    return Decode(*(tensor.to(cache.device, torch.int32) for tensor in tensors)), cache


def ours(model: Decoder, step: Decode, cache: torch.Tensor) -> Run:
    def run() -> tuple[torch.Tensor, torch.Tensor]:
        logits = model(step, cache)
        return logits, argmax(logits, enable_pdl=True)

    return run


def bytes_to_read(model: Decoder, step: Decode, cache: torch.Tensor) -> int:
    """The layers, the head, the tokens' rows of the embedding, and each request's keys and values."""
    tensors: list[torch.Tensor | None] = [model.embedding[step.tokens], model.final_norm, model.head]
    for layer in model.layers:
        tensors += [layer.attention_norm, layer.mlp_norm]
        tensors += [t for each in (layer.qkv, layer.out, layer.gate_up, layer.down) for t in (each.weight, each.scales)]
    return sum(t.nbytes for t in tensors if t is not None) + int(step.lengths.sum()) * cache[:, :, 0, 0].nbytes


def _bandwidth_probes(device: str) -> dict[str, tuple[Callable[[], object], int]]:
    """Each call, and the bytes that it moves. The faster gives the card's bandwidth."""
    source, target = torch.randn(2, 1 << 28, device=device)
    copy = partial(torch.neg, source, out=target)
    return {"read 1 GiB": (source.sum, source.nbytes), "read and write 1 GiB": (copy, 2 * source.nbytes)}


def _replayed(timer: GraphTimer, result: list[torch.Tensor], step: Decode, cache: torch.Tensor) -> list[torch.Tensor]:
    """What one replay gives and stores. The slots are spoilt first, since another contender has filled them."""
    slots = cache.flatten(2, 3)
    slots[:, :, step.slots] = math.nan
    timer.sample()
    stored = slots[:, :, step.slots].flatten(-2)
    return [*(tensor.clone() for tensor in result), stored]


def _disagreements(outputs: Mapping[str, list[torch.Tensor]], limit: float, score: Score) -> None:
    worst = 0.0
    for side in (side for side in SIDES if side in outputs):
        logits, tokens, stored = outputs[side]
        if not torch.equal(logits.gather(1, tokens[:, None])[:, 0], logits.amax(1)):
            score.fault(f"{side} chose a token that is not the best", side)
        for peer in (name for name in outputs if name not in SIDES):
            for what, mine, theirs in ("logits", logits, outputs[peer][0]), ("cache", stored, outputs[peer][2]):
                if not (apart := distance(mine, theirs)) <= limit:
                    score.fault(f"{side} differs from {peer} in the {what} by {apart:.3g}, over {limit}", side)
                worst = max(apart, worst)
    if worst:
        score.notes.append(f"our logits and stored keys and values lie within {worst:.2g} of the peers'")


def _recording(run: Run, result: list[torch.Tensor]) -> None:
    """The last call is the captured one, so `result` ends up holding the tensors that each replay fills."""
    result[:] = run()


def _measure(form: str, batch: int, score: Score, samples: int, verify: bool, s: Sizes, device: str) -> None:
    score.kernels = dict.fromkeys(SIDES, "examples/decoder.py")
    model = random_model(s, form != "bf16", device)
    step, cache = random_batch(model, s, batch)
    rivals = peers(model, step, cache)
    sides: dict[str, Callable[[], Run]] = dict.fromkeys(SIDES, partial(ours, model, step, cache))

    timers, outputs = {}, {}
    for contender, prepare in {**sides, **rivals}.items():
        result: list[torch.Tensor] = []
        affected = (contender,) if contender in SIDES else SIDES
        try:
            with own_first() if contender == "own" else nullcontext():
                timers[contender] = GraphTimer([partial(_recording, prepare(), result)])
        except Exception as error:  # one broken contender must not cost the others
            score.fault(f"{contender} failed: {type(error).__name__}: {error}", *affected)
            continue
        if reason := timers[contender].fallback_reason:
            score.fault(f"{contender} was timed without a graph: {reason}", *affected)
        if verify:
            outputs[contender] = _replayed(timers[contender], result, step, cache)
    _disagreements(outputs, AGREEMENT[form], score)

    probes = _bandwidth_probes(device) if (form, batch) == ("bf16", 1) else {}
    timers |= {probe: GraphTimer([call] * 8) for probe, (call, _) in probes.items()}
    score.us = time_side_by_side(timers, samples)
    score.judge(rivals)
    if probes and "selected" in score.us:
        card = max(moved / score.us[probe] for probe, (_, moved) in probes.items()) / 1e3
        reached = bytes_to_read(model, step, cache) / score.us["selected"] / 1e3
        share = f"selected reads {reached:.0f} GB/s, {reached / card:.1%} of the {card:.0f} GB/s measured"
        score.notes.append(share)
        if reached < BANDWIDTH_TARGET * card:
            score.problems.append(f"{share}, under its target of {BANDWIDTH_TARGET:.0%}")


def _measure_and_free(form: str, batch: int, score: Score, samples: int, verify: bool) -> None:
    """The largest row takes 50 GB, so no two fit the card together."""
    try:
        _measure(form, batch, score, samples, verify, Sizes(), "cuda")
    finally:
        gc.collect()
        torch.cuda.empty_cache()


def rows() -> list[CustomRow]:
    return [
        CustomRow(f"step {form} {batch}x{Sizes().context}", partial(_measure_and_free, form, batch), needs, TARGET)
        for form, needs in (("bf16", ("flashinfer",)), ("fp8-block", ("flashinfer", "deep_gemm")))
        for batch in (1, 64)
    ]
