"""The cases that break sampling kernels."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tokenspeed_kernel.numerics import layouts
from tokenspeed_kernel.numerics.definition import Case, Inputs, Params
from tokenspeed_kernel.numerics.harness.check import is_main
from tokenspeed_kernel.numerics.harness.options import pdl_features
from tokenspeed_kernel.numerics.harness.runners import (
    batch_invariant,
    in_cuda_graph,
    map_tensors,
    on_side_stream,
    replayed_after_other_calls,
    tensors,
)
from tokenspeed_kernel.numerics.sampling.problem import LOGITS
from tokenspeed_kernel.ops.sampling.settings import NAMES
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import KernelSpec
from tokenspeed_kernel.signature import FormatSignature

# Sizes around the powers of two that kernels tile by, and the vocabularies of GPT-2, Qwen3 and Gemma 3.
_GPU_SIZES = (2, 3, 31, 32, 33, 127, 1000, 4095, 4096, 4097, 8193, 50257, 151936, 262208, 300007)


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


def _row_by_row(kernel: Callable[..., Any], inputs: Inputs) -> Any:
    counts = (1, 3) if len(inputs["out"]) > 3 else (1,)
    return batch_invariant(dict.fromkeys(tensors(inputs), 0), counts, output_axis=0)(kernel, inputs)


def _replayed_on_new_rows(kernel: Callable[..., Any], inputs: Inputs) -> Any:
    """The capture sees the rows and their settings in reverse, and a larger call follows it."""

    def reverse(call: Inputs) -> Inputs:
        return map_tensors(call, lambda _, tensor: tensor.copy_(tensor.flip(0)))

    larger = map_tensors(inputs, lambda _, tensor: torch.cat([tensor] * 8))
    return replayed_after_other_calls(kernel, inputs, disguise=reverse, larger=larger)


def _placed(layout: layouts.Layout) -> dict[str, layouts.Layout]:
    written = layouts.strided if layout is layouts.broadcast else layout
    return dict.fromkeys(("logits", *NAMES), layout) | {"out": written}


def _shared(spec: KernelSpec, main: bool, platform: PlatformInfo, options: Callable[[int], Params]) -> Iterator[Case]:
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
        yield Case(_shape(3 if platform.is_cpu else 300, size), every, name="batch invariance", run=_row_by_row)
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
    yield Case(base, every, name="side stream", run=on_side_stream)
    yield Case(base, every, name="CUDA graph", run=in_cuda_graph)
    yield Case(base, every, name="CUDA graph on new rows", run=_replayed_on_new_rows)


def _filters(main: bool, platform: PlatformInfo) -> Iterator[Case]:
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


def _settings(platform: PlatformInfo) -> Iterator[Case]:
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


def hazards(spec: KernelSpec, signature: FormatSignature, platform: PlatformInfo) -> list[Case]:
    """One signature meets most cases: bf16 if possible, whose logits have the most ties."""
    main = is_main(spec, signature)
    if spec.mode == "argmax":
        cases = list(_shared(spec, main, platform, lambda size: {}))
    else:
        cases = [*_shared(spec, main, platform, _mixed), *_filters(main, platform)]
        cases += _settings(platform) if main else ()
    return [case for case in cases if pdl_features(case.params) <= spec.features]
