"""`sampling.sample`, and `sampling.argmax`, which is `sample` at temperature 0.

Neither reference reads a value on the host, so both can be captured in a graph. The float64 truth computes its random
bits in another way than the reference, and without overflow.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import attrs
import torch

from tokenspeed_kernel.numerics import layouts
from tokenspeed_kernel.numerics.check import is_main, main_dtype
from tokenspeed_kernel.numerics.definition import (
    Case,
    Cost,
    Inputs,
    Params,
    dtype_option,
    meta,
    sized,
    sizes,
)
from tokenspeed_kernel.numerics.gemm.bound import FP32_STEP
from tokenspeed_kernel.numerics.harness.memory import poison
from tokenspeed_kernel.numerics.harness.options import (
    choice,
    define,
    flag_option,
    with_features,
    without_hints,
)
from tokenspeed_kernel.numerics.inputs import InputGenerator
from tokenspeed_kernel.numerics.runners import (
    KernelFault,
    batch_invariant,
    map_tensors,
    replayed_after_other_calls,
    stream_cases,
)
from tokenspeed_kernel.numerics.tolerance import Tolerance
from tokenspeed_kernel.ops.core.arguments import Problem
from tokenspeed_kernel.ops.core.kernel import reference_kernel
from tokenspeed_kernel.ops.core.op import Op
from tokenspeed_kernel.ops.sampling.argmax import ARGMAX, first_best
from tokenspeed_kernel.ops.sampling.formats import SIGNATURES, signature
from tokenspeed_kernel.ops.sampling.sample import FILTERS, INTEGERS, NAMES, SAMPLE, checked_number, unless_off
from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import KernelSpec
from tokenspeed_kernel.signature import FormatSignature

LOGITS = (
    "normal",
    "peaked",
    "ties",
    "equal",
    "zeros",
    "ascending",
    "descending",
    "bunched",
    "spread",
    "ends",
    "negative",
    "close",
    "extreme",
    "masked",
    "nonfinite",
)
_COMMON = ("logits", "int32", "enable_pdl")
_DRAW = (*NAMES, "settings_dtype", "aim")
# Of the offsets that an aimed case tries: for each row, and in all.
_TRIES_PER_TOKEN, _MOST_TRIES = 32, 2**23
# Sizes around the powers of two that kernels tile by, and the vocabularies of GPT-2, Qwen3 and Gemma 3.
_GPU_SIZES = (2, 3, 31, 32, 33, 127, 1000, 4095, 4096, 4097, 8193, 50257, 151936, 262208, 300007)

_LOW = 2**32 - 1
_WORD, _HALF = 2**32, 2**16
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)

# Relative in a mass or a weight, and so absolute in a score. It covers approximate exp2 and log2, and long fp32 sums.
SLACK = 1e-5
# Of a logarithm's own size: a subtraction, a reciprocal, a product, a change of base and the final sum.
_LOG_ERROR = 4 * FP32_STEP
# Finite stand-ins for NaN and -inf, below every float32.
_NAN, _MASKED = -2e300, -1e300


@attrs.frozen
class Sampling:
    rows: int
    size: int
    logits: str
    """One of `LOGITS`."""
    int32: bool
    """For `out` and the integer tensors."""
    enable_pdl: bool
    settings: dict[str, Any]
    """Each is None, a number, or a list that repeats down the rows. Without a seed, each row gets a random one."""
    settings_dtype: torch.dtype
    aim: bool
    """Choose the offsets so that the tokens on either side of the filters' edge get lucky."""


def _parse(mode: str, params: Params) -> Sampling:
    rows, size = sizes(params, "M", "V", options=_COMMON + _DRAW if mode == "sample" else _COMMON)
    given = {name: _setting(name, params[name]) for name in NAMES if name in params}
    return Sampling(
        rows,
        size,
        choice("logits", params.get("logits", "normal"), LOGITS),
        flag_option(params, "int32"),
        flag_option(params, "enable_pdl"),
        {"temperature": 1.0, "offset": 0} | dict.fromkeys(FILTERS) | given,
        dtype_option(params.get("settings_dtype", "fp32")),
        flag_option(params, "aim"),
    )


def _setting(name: str, value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return checked_number("sample", name, value)
    kind = int if name in INTEGERS else int | float
    if not value or not all(isinstance(entry, kind) for entry in value):
        raise ValueError(f"shape entry {name!r} must list a value for one row or more, got {value!r}")
    return value


class SamplingInputGenerator(InputGenerator):
    def generate(self, **shape: Any) -> Inputs:
        problem = _parse(self.op_mode, shape)
        integers = torch.int32 if problem.int32 else torch.int64
        inputs: Inputs = {
            "logits": self._logits(problem.logits, problem.rows, problem.size).to(self.dtype),
            "out": poison(torch.empty(problem.rows, dtype=integers, device=self.device)),
        } | self.hints(shape)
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

    def _setting(self, problem: Sampling, name: str, value: Any, dtype: torch.dtype) -> Any:
        if isinstance(value, list | tuple):
            rows = [value[row % len(value)] for row in range(problem.rows)]
            return torch.tensor(rows, dtype=dtype, device=self.device)
        return None if value is None else unless_off(name, problem.size, value)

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
    bits = _block_bits(targets // 4, column(inputs, "seed"), tries)
    return bits.gather(2, (targets % 4)[..., None].expand(rows, len(tries), 1))[..., 0].argmin(1)


def philox(counter: list[torch.Tensor], key: list[torch.Tensor]) -> list[torch.Tensor]:
    """Philox4x32-10 of four counter words and two key words, each held in an int64."""
    (a, b, c, d), (low, high) = counter, key
    for _ in range(10):
        # A product may wrap past the sign bit, which leaves its 64 bits right.
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = ((second >> 32) ^ b ^ low) & _LOW, second & _LOW, ((first >> 32) ^ d ^ high) & _LOW, first & _LOW
        low, high = low + 0x9E3779B9, high + 0xBB67AE85
    return [a, b, c, d]


def _exponentials(size: int, seed: torch.Tensor, offset: torch.Tensor) -> torch.Tensor:
    blocks = torch.arange(ceil_div(size, 4), device=seed.device)
    counter = [blocks, torch.zeros_like(blocks), offset & _LOW, (offset >> 32) & _LOW]
    bits = torch.stack(philox(counter, [seed & _LOW, (seed >> 32) & _LOW]), -1).flatten(1)[:, :size]
    return -torch.log1p(-((bits.float() + 0.5) * 2.0**-32).clamp_max(1 - 2.0**-24))


def _column(value: torch.Tensor | float, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.to(dtype)[:, None]
    return torch.full((1, 1), value, dtype=dtype, device=device)


def _leading(
    values: torch.Tensor, weights: torch.Tensor, top_k: torch.Tensor | int | None, top_p: torch.Tensor | float | None
) -> torch.Tensor:
    """The tokens that `top_k` and `top_p` keep."""
    device = values.device
    # Adding zero turns -0.0 into 0.0, which a radix sort would tell apart.
    order = (values + 0.0).argsort(dim=1, descending=True, stable=True)
    kept = torch.ones_like(order, dtype=torch.bool)
    if top_k is not None:
        count = _column(top_k, torch.int64, device)
        kept = (torch.arange(values.shape[1], device=device) < count) | (count <= 0)
        kept = kept.expand(order.shape)
    if top_p is not None:
        share, ranked = _column(top_p, torch.float32, device), (weights.gather(1, order) * kept).double()
        mass = ranked.cumsum(1)
        kept = kept & ~((mass - ranked >= share * mass[:, -1:]) & (share < 1))
    return torch.empty_like(order, dtype=torch.bool).scatter_(1, order, kept)


@reference_kernel("sampling.argmax", name="torch_argmax", formats=SIGNATURES)
def torch_argmax(logits: torch.Tensor, *, out: torch.Tensor | None = None) -> torch.Tensor:
    ids = first_best(logits)
    return ids if out is None else out.copy_(ids)


@reference_kernel("sampling.sample", name="torch_sample", formats=SIGNATURES)
@torch.no_grad()
def torch_sample(
    logits: torch.Tensor,
    temperature: torch.Tensor | float,
    top_k: torch.Tensor | int | None,
    top_p: torch.Tensor | float | None,
    min_p: torch.Tensor | float | None,
    seed: torch.Tensor | int,
    offset: torch.Tensor | int,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    device, greedy = logits.device, first_best(logits)[:, None]
    values = logits.float().masked_fill(logits.isnan(), -math.inf)
    best, heat = values.gather(1, greedy), _column(temperature, torch.float32, device)
    log_weights = (values - best) / heat
    weights, kept = log_weights.exp().nan_to_num(0.0), values > -math.inf
    if top_k is not None or top_p is not None:
        kept &= _leading(values, weights, top_k, top_p)
    if min_p is not None:
        kept &= ~(weights < _column(min_p, torch.float32, device))
    noise = _exponentials(logits.shape[1], _column(seed, torch.int64, device), _column(offset, torch.int64, device))
    scores = (log_weights - noise.log()).masked_fill(~kept.scatter_(1, greedy, True), -math.inf)
    ids = scores.argmax(1).where(((heat > 0) & best.isfinite())[:, 0], greedy[:, 0])
    return ids if out is None else out.copy_(ids)


def _multiply(word: torch.Tensor, factor: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The high and low words of a product, from two parts of 48 bits."""
    low, high = word * (factor % _HALF), word * (factor // _HALF)
    return (high + (low >> 16)) >> 16, (low + (high << 16 & _WORD - 1)) & _WORD - 1


def exact_philox(counter: list[torch.Tensor], key: list[torch.Tensor]) -> torch.Tensor:
    """Philox4x32-10, with its four words along a new last axis."""
    for turn in range(10):
        keys = [(word + turn * step) % _WORD for word, step in zip(key, _KEY_STEPS, strict=True)]
        (high0, low0), (high1, low1) = map(_multiply, counter[::2], _MULTIPLIERS)
        counter = [high1 ^ counter[1] ^ keys[0], low1, high0 ^ counter[3] ^ keys[1], low0]
    return torch.stack(counter, -1)


def _words(value: torch.Tensor) -> list[torch.Tensor]:
    return [value % _WORD, (value >> 32) % _WORD]


def _block_bits(blocks: torch.Tensor, seed: torch.Tensor, offset: torch.Tensor) -> torch.Tensor:
    """[..., 4]: the bits of tokens `4 * block` and the next three. The int64 arguments broadcast."""
    return exact_philox([blocks, torch.zeros_like(blocks), *_words(offset)], _words(seed))


def uniforms(size: int, seed: torch.Tensor, offset: torch.Tensor) -> torch.Tensor:
    """float64 [rows, size], for a seed and an offset of [rows, 1]."""
    bits = _block_bits(torch.arange((size + 3) // 4, device=seed.device), seed, offset).flatten(1)[:, :size]
    return ((bits.double() + 0.5) / _WORD).clamp_max(1 - 2.0**-24)


class Candidates(NamedTuple):
    """The tokens of each row, best first. A filter's edge may round either way, so there are three kept sets."""

    ids: torch.Tensor
    log_weights: torch.Tensor
    surely: torch.Tensor
    kept: torch.Tensor
    possibly: torch.Tensor


def column(inputs: Inputs, name: str, off: float = 0) -> torch.Tensor:
    """A setting as [rows, 1]: int64, or float64 that holds its float32 value."""
    logits, value = inputs["logits"], off if inputs[name] is None else inputs[name]
    dtype = torch.int64 if name in INTEGERS else torch.float32
    values = torch.as_tensor(value, dtype=dtype, device=logits.device).expand(len(logits))[:, None]
    return values.double() if values.is_floating_point() else values


def _keys(logits: torch.Tensor) -> torch.Tensor:
    keys = logits.double().nan_to_num(nan=_NAN, neginf=_MASKED, posinf=math.inf)
    return keys.masked_fill(keys == 0, 0.0)


def _lowest_id_of_best(values: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    return ids.where(values == values.amax(1, keepdim=True), values.shape[1]).amin(1)


def candidates(inputs: Inputs) -> Candidates:
    values, ids = (-_keys(inputs["logits"])).sort(dim=1, stable=True)
    values, ranks = -values, torch.arange(ids.shape[1], device=ids.device)
    temperature, top_k = column(inputs, "temperature"), column(inputs, "top_k")
    top_p, min_p = column(inputs, "top_p", 1).nan_to_num(nan=1.0), column(inputs, "min_p").nan_to_num(nan=0.0)

    random = (temperature > 0) & (values[:, :1] > _MASKED) & (values[:, :1] < math.inf)
    eligible = random & (values > _MASKED) & ((top_k <= 0) | (ranks < top_k))
    log_weights = ((values - values[:, :1]) / temperature).where(eligible, -math.inf).where(ranks > 0, 0.0)
    weights = log_weights.exp()
    ahead, total = weights.cumsum(1) - weights, weights.sum(1, keepdim=True)
    # A tie with the best token weighs exactly 1 in any precision.
    weight_error = (SLACK + _LOG_ERROR * log_weights.abs()) * (values < values[:, :1])

    def kept(lean: int) -> torch.Tensor:
        nucleus = (top_p >= 1) | (ahead < top_p * total * (1 + lean * SLACK))
        likely = (min_p <= 0) | (log_weights + lean * weight_error >= min_p.log())
        return (eligible & nucleus & likely) | (ranks == 0)

    return Candidates(ids, log_weights, kept(-1), kept(0), kept(1))


def draws(inputs: Inputs) -> tuple[torch.Tensor, torch.Tensor]:
    """The right token of each row, and [rows, V] of whether a token could win in fp32."""
    ids, log_weights, surely, kept, possibly = candidates(inputs)
    u = uniforms(ids.shape[1], column(inputs, "seed"), column(inputs, "offset")).gather(1, ids)
    noise = -torch.log1p(-u)
    scores = log_weights - noise.log()
    # Rounding u to fp32 moves log(noise) by up to an ulp, and by far more as u nears 1.
    error = SLACK + _LOG_ERROR * (log_weights.abs() + noise.log().abs()) + FP32_STEP * u / ((1 - u) * noise)
    to_beat = (scores - error).where(surely, -math.inf).amax(1, keepdim=True)
    could_win = possibly & (scores + error >= to_beat)
    return _lowest_id_of_best(scores.where(kept, -math.inf), ids), torch.empty_like(kept).scatter_(1, ids, could_win)


def evaluate(inputs: Inputs) -> torch.Tensor:
    if "seed" in inputs:
        return draws(inputs)[0]
    keys = _keys(inputs["logits"])
    return _lowest_id_of_best(keys, torch.arange(keys.shape[1], device=keys.device))


def canonical(result: Any, inputs: Inputs) -> Any:
    """Replaces a token that could win at a near-tie with the one that wins in float64."""
    rows, size = inputs["logits"].shape
    if not isinstance(result, torch.Tensor) or result.shape != (rows,) or result.is_floating_point():
        return result
    if bool(((result < 0) | (result >= size)).any()):
        raise KernelFault("gave a token id that is out of range")
    right, could_win = draws(inputs)
    near_tie = could_win.gather(1, result.long()[:, None])[:, 0]
    # In place, because the check goes on to ask whether this tensor is the kernel's `out`.
    return result.copy_(right.where(near_tie, result))


def _shape(rows: int, size: int) -> dict[str, int]:
    return {"M": rows, "V": size}


def _mixed(size: int) -> dict[str, Any]:
    """Settings for each row. The lists' lengths share no factor, so long batches meet many combinations."""
    return {
        "temperature": [1.5, 0.7, 1.0, 2.0, 0.0, 4.0, 0.3],
        "top_k": [5, 0, 20, 2, size // 2, -1, 1, size - 1, 1 << 30, 64, size],
        "top_p": [1.0, 0.8, 0.5, 0.95, 1.0],
        "min_p": [0.0, 0.0, 0.05],
        "offset": [3, 1 << 30],
    }


def _replayed_on_new_rows(kernel: Callable[..., Any], inputs: Inputs) -> Any:
    """The capture sees the rows and their settings in reverse, and a larger call follows it."""

    def reverse(call: Inputs) -> Inputs:
        return map_tensors(call, lambda _, tensor: tensor.copy_(tensor.flip(0)))

    larger = map_tensors(inputs, lambda _, tensor: torch.cat([tensor] * 8))
    return replayed_after_other_calls(kernel, inputs, disguise=reverse, larger=larger)


def _placed(layout: layouts.Layout) -> dict[str, layouts.Layout]:
    written = layouts.strided if layout is layouts.broadcast else layout
    return dict.fromkeys(("logits", *NAMES), layout) | {"out": written}


def _shared_cases(
    spec: KernelSpec, main: bool, platform: PlatformInfo, options: Callable[[int], Params]
) -> Iterator[Case]:
    """What both ops meet: odd logits, and where and how a call runs."""
    rows, size = (7, 75) if platform.is_cpu else (28, 50257)
    base, every = _shape(rows, size), {**options(size)}
    odd = every | {"logits": "nonfinite", "int32": True}
    shape = _shape(3, size) if platform.is_cpu and not main else base
    yield Case(shape, odd, name="nonfinite, strided, int32", layouts=_placed(layouts.strided))
    # The dtype decides how values are loaded and ordered, and nothing else.
    if main or not platform.is_cpu:
        for pattern in ("zeros", "ends", "negative", "extreme") if platform.is_cpu else LOGITS[1:]:
            yield Case(_shape(2, size) if platform.is_cpu else base, every | {"logits": pattern}, name=pattern)
    if not main:
        return
    yield Case(_shape(1 if platform.is_cpu else 2, size), every | {"enable_pdl": True}, name="pdl")
    if "determinism" in spec.tags:
        batch, counts = (3, (1,)) if platform.is_cpu else (300, (1, 3))
        run = batch_invariant(dict.fromkeys(("logits", "out", *NAMES), 0), counts, output_axis=0)
        yield Case(_shape(batch, size), every, name="batch invariance", run=run)
    if platform.is_cpu:
        yield Case(_shape(2, 4200), {**options(4200), "logits": "ties"}, name="ties in a long row")
        return
    for other in _GPU_SIZES:
        for pattern in "normal", "ties", "ends", "nonfinite":
            yield Case(_shape(14, other), {**options(other), "logits": pattern}, name=pattern)
    yield Case(_shape(70000, 37), options(37), name="more rows than a grid's second axis")
    for layout in layouts.padded, layouts.misaligned, layouts.odd_pitch, layouts.transposed, layouts.broadcast:
        yield Case(base, every, name=layout.__name__, layouts=_placed(layout))
    for axis in 0, 1:
        yield Case(base, every, name=f"past 2^31 in axis {axis}", layouts={"logits": layouts.far(axis)})
    yield from stream_cases(base, every)
    yield Case(base, every, name="CUDA graph on new rows", run=_replayed_on_new_rows)


def _filter_cases(main: bool, platform: PlatformInfo) -> Iterator[Case]:
    """Each filter's edge, with numbers for settings."""
    base = _shape(2, 75) if platform.is_cpu else _shape(16, 151936)
    edges: dict[str, dict[str, Any]] = {
        "top_k": {"top_k": 10},
        "top_p": {"top_p": 0.7, "temperature": 1.5},
        "min_p": {"min_p": 0.1, "temperature": 1.5},
        "top_p of top_k": {"top_k": 20, "top_p": 0.6, "temperature": 3.0},
        "top_p before min_p": {"top_p": 0.6, "min_p": 0.08, "temperature": 2.0},
    }
    if platform.is_cpu:
        close = {"top_k": 9, "top_p": 0.8, "logits": "close", "aim": True}
        yield Case(base, close, name="edge in close logits")
        patterns: tuple[str, ...] = ("normal",) if main else ()
    else:
        patterns = LOGITS if main else ("normal", "ties", "close")
    for pattern in patterns:
        for name, options in edges.items():
            yield Case(base, options | {"logits": pattern, "aim": True}, name=f"edge of {name} in {pattern} logits")
    if not main:
        return
    if platform.is_cpu:
        yield Case(base, {"top_k": 40, "logits": "ties", "aim": True}, name="edge of top_k in a tie")
        yield Case(base, {"top_p": 0.5, "logits": "equal", "aim": True}, name="edge of top_p in a tie")
        return
    for size in 1000, 50257, 262208:
        for top_k in 1, 2, 32, 33, 128, 129, 999, size // 32, size // 32 + 2, size // 2, size - 1:
            for pattern, top_p in ("normal", None), ("ties", 0.9):
                options = {"top_k": top_k, "top_p": top_p, "temperature": 2.0, "logits": pattern, "aim": True}
                yield Case(_shape(8, size), options, name=f"top_k={top_k} top_p={top_p} in {pattern} logits")
    for share in 0.0, 1e-30, 1e-4, 0.01, 0.5, 0.999, 1 - 2**-24:
        for pattern in "normal", "peaked", "equal":
            yield Case(
                base, {"top_p": share, "logits": pattern, "aim": True}, name=f"top_p={share} in {pattern} logits"
            )
    for share in 1e-30, 1e-4, 0.999, 1.0:
        yield Case(base, {"min_p": share, "logits": "ties", "aim": True}, name=f"min_p={share}")


def _setting_cases(platform: PlatformInfo) -> Iterator[Case]:
    """The range of each setting, as a number and in a tensor."""
    cpu = platform.is_cpu
    base, few = (_shape(6, 75), _shape(1, 75)) if cpu else (_shape(64, 50257),) * 2
    words = [-1, 2**63 - 1, -(2**63), 2**32 + 5, 2**31, 1]
    wide = {"seed": words, "offset": words[1:], "temperature": 5.0}
    yield Case(_shape(3, 75) if cpu else base, wide, name="64-bit seeds and offsets")
    # Triton types a number by its size, and turns 1 into a constant.
    for seed, offset in [(-3, 2**40), (1, 1)] if cpu else zip(words, words[1:] + words[:1], strict=True):
        yield Case(few, {"seed": seed, "offset": offset, "temperature": 5.0}, name=f"seed={seed} offset={offset}")
    yield Case(few, {"temperature": 0.0, "top_p": 0.9, "logits": "ties"}, name="temperature=0")
    hot = [1e-30, 1e30, -1.0, math.nan, math.inf, 1e-4]
    options = {"temperature": hot, "top_k": [0, 30, 0, 0, 30], "logits": "ties"}
    yield Case(base, options, name="extreme temperatures")
    odd = {"top_p": [math.nan, 0.0, 1.0, 2.0, -1.0, 1.0, 1e-30], "min_p": [math.nan, 0.0, 1.0, -1.0, 0.0, 2.0]}
    yield Case(base, odd | {"logits": "ties"}, name="settings out of range")
    yield Case(few, _mixed(base["V"]) | {"settings_dtype": "bf16", "aim": True}, name="bf16 settings")
    if cpu:
        return
    yield Case(base, {"top_k": [2**32 + 1, -(2**32) + 1, 3], "temperature": 5.0}, name="64-bit top_k")
    for dtype in torch.float16, torch.float64:
        yield Case(base, _mixed(base["V"]) | {"settings_dtype": dtype}, name=f"{dtype} settings")
    for pattern in "normal", "masked", "nonfinite":
        yield Case(base, {"temperature": hot, "logits": pattern}, name=f"extreme temperatures in {pattern} logits")
        for temperature in 1e-30, 0.01, 100.0, 1e30:
            options = {"temperature": temperature, "top_k": 300, "top_p": 0.9, "logits": pattern}
            yield Case(base, options, name=f"temperature={temperature} in {pattern} logits")
    for pattern in "normal", "peaked", "ties":
        yield Case(_shape(1155, 4500), _mixed(4500) | {"logits": pattern, "aim": True}, name=f"every mix, {pattern}")


def _edge_cases(spec: KernelSpec, signature: FormatSignature, platform: PlatformInfo) -> Iterator[Case]:
    """One signature meets most cases: bf16 if possible, whose logits have the most ties."""
    main, is_draw = is_main(spec, signature), spec.mode != "argmax"
    yield from _shared_cases(spec, main, platform, _mixed if is_draw else lambda size: {})
    if is_draw:
        yield from _filter_cases(main, platform)
        yield from _setting_cases(platform) if main else ()


def _problem(op: Op[Any], signature: FormatSignature, params: Params) -> Problem:
    case = _parse(op.mode, params)
    return op.problem(logits=meta((case.rows, case.size), main_dtype(signature)))


def _cost(mode: str, signature: FormatSignature, params: Params) -> Cost:
    """One reading of the logits, with a comparison for each."""
    problem = _parse(mode, params)
    count, ids = problem.rows * problem.size, problem.rows * (4 if problem.int32 else 8)
    return Cost(count, {"logits": count * main_dtype(signature).itemsize, "out": ids})


def _shapes(sizes: list[tuple[int, int]], *settings: dict[str, Any]) -> list[dict[str, Any]]:
    return [{"M": rows, "V": size, **options} for options in settings or ({},) for rows, size in sizes]


def _register(op: Op[Any], *settings: dict[str, Any], **fields: Any) -> None:
    define(
        op.id,
        signature,
        generator=SamplingInputGenerator,
        tolerance=lambda dtype, **_: Tolerance(0.0, 0.0),
        standard_shapes=sized(
            _shapes([(1, 1), (3, 100), (1, 128256), (64, 151936), (257, 32000)], *settings),
            cpu=_shapes([(1, 1), (3, 100), (2, 50257)], *settings),
            interpreter=_shapes([(1, 1)]) + _shapes([(1, 100)], *settings[:2]),
        ),
        # Llama 3's vocabulary.
        timing_shapes=sized(
            _shapes([(1, 128256), (64, 128256)], *settings),
            cpu=_shapes([(1, 128256)], *settings),
            interpreter=_shapes([(1, 256)], *settings),
        ),
        hazards=with_features(_edge_cases),
        headline=("bf16", "fp32"),
        problem=partial(_problem, op),
        cost=partial(_cost, op.mode),
        writes=frozenset({"out"}),
        for_reference=lambda inputs: without_hints(inputs, "out"),
        output_dtypes=lambda inputs: (inputs["out"].dtype,),
        evaluate=evaluate,
        **fields,
    )


_register(ARGMAX)
_register(SAMPLE, {}, {"top_k": 50, "top_p": 0.9}, {"top_p": 0.9}, canonical=canonical)
