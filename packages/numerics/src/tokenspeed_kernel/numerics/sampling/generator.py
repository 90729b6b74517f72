"""Logits and settings for `argmax` and `sample`."""

import math
from typing import Any

import torch

from tokenspeed_kernel.numerics.definition import Inputs
from tokenspeed_kernel.numerics.harness.memory import poison
from tokenspeed_kernel.numerics.inputs import InputGenerator
from tokenspeed_kernel.numerics.sampling.exact import candidates, column
from tokenspeed_kernel.numerics.sampling.noise import block_bits
from tokenspeed_kernel.numerics.sampling.problem import Problem, sampling_problem
from tokenspeed_kernel.ops.sampling.settings import INTEGERS, is_off

# Of the offsets that an aimed case tries: for each row, and in all.
_TRIES_PER_TOKEN, _MOST_TRIES = 32, 2**23


class SamplingInputGenerator(InputGenerator):
    def generate(self, **shape: Any) -> Inputs:
        problem = sampling_problem(self.op_mode, shape)
        integers = torch.int32 if problem.int32 else torch.int64
        inputs: Inputs = {
            "logits": self._logits(problem.logits, problem.rows, problem.size).to(self.dtype),
            "out": poison(torch.empty(problem.rows, dtype=integers, device=self.device)),
        }
        if problem.enable_pdl:
            inputs["enable_pdl"] = True
        if self.op_mode == "argmax":
            return inputs
        limits = torch.iinfo(integers)
        inputs["seed"] = self._integers(limits.min, limits.max, problem.rows).to(integers)
        for name, value in problem.settings.items():
            inputs[name] = self._setting(problem, name, value, integers if name in INTEGERS else problem.settings_dtype)
        if problem.aim:
            inputs["offset"] = _aimed_offsets(inputs).to(integers)
        return inputs

    def _integers(self, low: int, high: int, *size: int) -> torch.Tensor:
        return torch.randint(low, high, size, generator=self.rng, device=self.device)

    def _setting(self, problem: Problem, name: str, value: Any, dtype: torch.dtype) -> Any:
        if isinstance(value, list | tuple):
            rows = [value[row % len(value)] for row in range(problem.rows)]
            return torch.tensor(rows, dtype=dtype, device=self.device)
        return None if value is None or is_off(name, value, problem.size) else value

    def _logits(self, pattern: str, rows: int, size: int) -> torch.Tensor:
        logits, ids = 2 * self.normal(rows, size), torch.arange(size, device=self.device)
        row, start = torch.arange(rows, device=self.device)[:, None], self._integers(0, size, rows, 1)
        match pattern:
            case "peaked":  # as a trained model's are: a few tokens hold most of the mass
                return -2 * self.uniform(rows, size).clamp_min(1e-9).log()
            case "ties":
                return (logits / 2).round().clamp(-2, 2)
            case "equal":
                return logits[:, :1].repeat(1, size)
            case "zeros":  # the best tokens are 0.0 and -0.0
                return (self.signs(rows, size) * 0).where(logits > -1, logits)
            case "ascending" | "descending":
                return logits.sort(descending=pattern == "descending").values
            case "bunched":  # the best tokens are neighbours
                return logits / 4 + 12 * ((ids >= start) & (ids < start + 40))
            case "spread":  # the best tokens are tied and evenly spaced, from 2 to 4096 apart
                return (logits / 4).masked_fill((ids - start) % 2 ** (12 - row % 12) == 0, 6)
            case "ends":  # the last token is the best, and in odd rows the first ties with it
                return logits.masked_fill((ids == size - 1) | ((ids == 0) & (row % 2 == 1)), 14)
            case "negative":  # below the zeros that a careless load pads with
                return logits - 30
            case "close":  # neighbouring values of the dtype
                return 20 + (logits * 8).round() * 16 * torch.finfo(self.dtype).eps
            case "extreme":
                return (logits / 4).clamp(-1, 1) * torch.finfo(self.dtype).max
            case "masked":  # as under a grammar: from 1 to 64 tokens, and a few more by chance
                allowed = (self.uniform(rows, size) * size < 4 ** (row % 4) - 1) | (ids == start)
                return logits.where(allowed, -math.inf)
            case "nonfinite":
                return self._with_nonfinite(logits, row % 7, ids == start)
        return logits

    def _with_nonfinite(self, logits: torch.Tensor, kind: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
        """By row: some NaN; all NaN; NaN but for some -inf; all -inf; some inf; one finite logit; some of both."""
        luck = self.uniform(*logits.shape)
        nan = torch.full_like(logits, math.nan).copysign(self.signs(*logits.shape))
        some, others = (luck < 1 / 4) & ~chosen, (luck > 7 / 8) | chosen
        logits = nan.where(some | (kind == 1) | (kind == 2) | ((kind == 5) & ~chosen), logits)
        logits = logits.masked_fill((kind == 3) | (others & ((kind == 2) | (kind == 6))), -math.inf)
        return logits.masked_fill((kind == 4) & others, math.inf)


def _aimed_offsets(inputs: Inputs) -> torch.Tensor:
    """Offsets under which the first dropped token (even rows) or the last kept one (odd rows) gets the best noise.

    By chance such a token almost never wins, so a filter that is off by one would pass any affordable number of rows.
    """
    found, (rows, size) = candidates(inputs), inputs["logits"].shape
    odd = torch.arange(rows, device=found.ids.device) % 2 == 1
    ranks = (found.surely.sum(1) - 1).where(odd, found.possibly.sum(1)).clamp_max(size - 1)
    targets = found.ids.gather(1, ranks[:, None])
    tries = torch.arange(max(1, min(_TRIES_PER_TOKEN * size, _MOST_TRIES // rows)), device=targets.device)
    bits = block_bits(targets // 4, column(inputs, "seed"), tries)
    return bits.gather(2, (targets % 4)[..., None].expand(rows, len(tries), 1))[..., 0].argmin(1)
