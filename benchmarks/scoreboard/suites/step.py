"""The scoreboard's "step" rows: a whole decode step of Llama-3-8B, from the embedding to the greedy token.

Ours is the model code of `examples/`. Every contender runs on the same weights and the same cache, as one CUDA graph.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import attrs
import torch

sys.path.append(str(Path(__file__).parents[3] / "examples"))

from decoder import Decode, Decoder, Layer, Linear
from scoreboard.contest import Contest, Disqualified, time_side_by_side
from scoreboard.kernels import own_first
from scoreboard.peers.step import Run, peers
from scoreboard.results import SIDES
from scoreboard.row import CustomRow, distance
from tokenspeed_kernel import argmax
from tokenspeed_kernel.benchmark.timing import GraphTimer
from tokenspeed_kernel.ops.gemm.fp8_utils import per_block_quant_fp8

BF16 = torch.bfloat16
TARGET, BANDWIDTH_TARGET = 1.0, 0.75
# The largest relative distance from a peer, of a request's logits or of a token's stored keys or values. In FP8 a
# last-bit difference moves some activations to the next code. Positions that are off by one exceed both.
TOLERANCE = {"bf16": 0.03, "fp8-block": 0.1}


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


def _checked_distance(output: Sequence[torch.Tensor], expected: Sequence[torch.Tensor], limit: float) -> float:
    """Between two contenders' logits, and their stored keys and values. Raises Disqualified beyond the limit."""
    logits, tokens, stored = output
    if not torch.equal(logits.gather(1, tokens[:, None])[:, 0], logits.amax(1)):
        raise Disqualified("chose a token that is not the best")
    distances = {"logits": distance(expected[0], logits), "cache": distance(expected[2], stored)}
    for what, apart in distances.items():
        if not apart <= limit:
            raise Disqualified(f"disagrees with ours in the {what} by {apart:.3g}, more than {limit}")
    return max(distances.values())


def _recording(run: Run, result: list[torch.Tensor]) -> None:
    """The last call is the captured one, so `result` ends up holding the tensors that each replay fills."""
    result[:] = run()


def measure(form: str, batch: int, s: Sizes, device: str, contest: Contest) -> None:
    score, options = contest.score, contest.options
    model = random_model(s, form != "bf16", device)
    step, cache = random_batch(model, s, batch)
    sides = SIDES if options.own else SIDES[:1]
    score.kernels = dict.fromkeys(sides, "examples/decoder.py")
    rivals = peers(model, step, cache) if options.peers else {}
    contenders: dict[str, Callable[[], Run]] = dict.fromkeys(sides, partial(ours, model, step, cache))
    contenders |= rivals
    timers: dict[str, GraphTimer] = {}
    expected: list[torch.Tensor] = []
    distances: list[float] = []

    def enter(name: str) -> None:
        result: list[torch.Tensor] = []
        with own_first() if name == "own" else nullcontext():
            timers[name] = GraphTimer([partial(_recording, contenders[name](), result)])
        if reason := timers[name].fallback_reason:
            raise Disqualified(f"was timed without a graph: {reason}")
        output = _replayed(timers[name], result, step, cache)
        if name == "selected":
            expected[:] = output
        distances.append(_checked_distance(output, expected or output, TOLERANCE[form]))

    for name in contenders:
        contest.turn(name, partial(enter, name))
    if worst := max(distances, default=0):
        score.notes.append(f"the logits and the stored keys and values lie within {worst:.2g} of ours")

    probes = _bandwidth_probes(device) if (form, batch) == ("bf16", 1) else {}
    timers |= {probe: GraphTimer([call] * 8) for probe, (call, _) in probes.items()}
    times = time_side_by_side(timers, options.samples)
    score.us = {side: times[side] for side in sides if side in times}
    contest.settle(times, rivals)
    if probes and "selected" in times:
        card = max(moved / times[probe] for probe, (_, moved) in probes.items()) / 1e3
        reached = bytes_to_read(model, step, cache) / times["selected"] / 1e3
        share = f"selected reads {reached:.0f} GB/s, {reached / card:.1%} of the {card:.0f} GB/s measured"
        score.notes.append(share)
        if reached < BANDWIDTH_TARGET * card:
            score.problems.append(f"selected reads less than {BANDWIDTH_TARGET:.0%} of the measured bandwidth")


def rows() -> list[CustomRow]:
    return [
        CustomRow(f"step {form} {batch}x{Sizes().context}", partial(measure, form, batch, Sizes(), "cuda"), TARGET)
        for form in ("bf16", "fp8-block")
        for batch in (1, 64)
    ]
