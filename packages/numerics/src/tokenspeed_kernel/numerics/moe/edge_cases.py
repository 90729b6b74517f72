"""The cases that every `moe.apply` kernel meets, and how they call it."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
import torch

from tokenspeed_kernel.numerics import layouts
from tokenspeed_kernel.numerics.definition import (
    Case,
    Inputs,
    Params,
    Runner,
)
from tokenspeed_kernel.numerics.moe.problem import (
    ID_PATTERNS,
    SHAPE_KEYS,
    selection_problem,
)
from tokenspeed_kernel.numerics.moe.routers import (
    exact_routes,
)
from tokenspeed_kernel.numerics.runners import (
    KernelFault,
    SkipCase,
    batch_invariant,
    on_side_stream,
    outputs_of,
    replayed_after_other_calls,
    require_memory,
    same_bits_again,
)
from tokenspeed_kernel.ops.moe import plan as plans
from tokenspeed_kernel.ops.moe.formats import (
    BF16,
    WEIGHT_DTYPES,
)
from tokenspeed_kernel.ops.moe.layer import correction_bias_of, layer_of
from tokenspeed_kernel.ops.quantization.microscaling import FORMATS
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import KernelRegistry, KernelSpec, misfits
from tokenspeed_kernel.signature import FormatSignature

# What `moe_plan`, `moe_process_weights` and `moe_apply` do around a kernel, and the ways in which cases call one.

Kernel = Callable[..., Any]

_PER_TOKEN = ("x", "router_logits", "topk_weights", "topk_ids")
_LARGER_BATCH = 1024


def adapt(inputs: Inputs, source: KernelSpec, target: KernelSpec | None) -> Inputs:
    """Names the target in the plan, and routes for it if it cannot."""
    if target is None:
        return inputs
    plan = inputs["plan"] | plans.choice(inputs["plan"], target)
    if plan["support_routing"] or inputs["topk_ids"] is not None:
        return inputs | {"plan": plan}
    weights, ids, _ = exact_routes(
        inputs["router_logits"], correction_bias_of(inputs["w"]), layer_of(inputs["w"]).routing
    )
    return inputs | {"plan": plan, "topk_weights": weights.float(), "topk_ids": ids.int()}


def prepare(inputs: Inputs, spec: KernelSpec) -> Inputs:
    """Runs the weight preprocessor. A layer that `moe_process_weights` would refuse never reaches the kernel."""
    hidden, alignments = layer_of(inputs["w"]).hidden, spec.traits.get("hidden_alignment")
    if alignments and all(hidden % alignment for alignment in alignments):
        raise SkipCase(f"hidden_size={hidden} is not a multiple of any of {sorted(alignments)}")
    if spec.weight_preprocessor is not None:
        try:
            with torch.no_grad():
                spec.weight_preprocessor(plan=inputs["plan"], w=inputs["w"])
        except ValueError as refusal:
            raise SkipCase(f"its weight preprocessor refuses the layer: {refusal}") from None
    return inputs


def _finalize(result: Any, inputs: Inputs) -> torch.Tensor:
    x, top_k = inputs["x"], layer_of(inputs["w"]).routing.top_k
    got = [(output.dtype, tuple(output.shape)) for output in outputs_of(result)]
    count = got[0][1][:1] if got else ()
    wanted = [(x.dtype, (*count, x.shape[1])), (torch.float32, (len(x), top_k)), (torch.int32, (len(x) * top_k,))]
    if got != wanted:
        raise KernelFault(f"returned {got} with do_finalize=False, instead of rows, weights and an index {wanted}")
    rows, weights, index = result
    if bool(((index < -1) | (index >= len(rows))).any()):
        raise KernelFault(f"returned an index that is neither -1 nor one of its {len(rows)} rows")
    routes = (index >= 0).nonzero().flatten()
    weighted = rows[index[routes]].double() * weights.flatten()[routes, None]
    out: torch.Tensor = weighted.new_zeros(x.shape).index_add_(0, routes // top_k, weighted).to(x.dtype)
    return out


def canonical(result: Any, inputs: Inputs) -> Any:
    """The finalized layer, with zeros for the tokens that hold NaN: nobody reads what becomes of padding."""
    x, out = inputs["x"], result if inputs["do_finalize"] else _finalize(result, inputs)
    if not isinstance(out, torch.Tensor) or out.shape != x.shape:
        return out
    return out.masked_fill(x.isnan().any(1, keepdim=True), 0.0)


def for_reference(inputs: Inputs) -> Inputs:
    return inputs | {"x": inputs["x"].double(), "do_finalize": True, "enable_pdl": False}


def _repeated(inputs: Inputs, times: int) -> Inputs:
    return inputs | {name: inputs[name].repeat(times, 1) for name in _PER_TOKEN if inputs.get(name) is not None}


def _on_the_first_experts(inputs: Inputs) -> Inputs:
    for name in _PER_TOKEN:
        if inputs.get(name) is not None:
            inputs[name].zero_()
    return inputs


def replayed_on_other_routes(kernel: Kernel, inputs: Inputs) -> Any:
    """Capture with every token on the same experts, and run a larger batch before the replays."""
    larger = _repeated(inputs, max(2, _LARGER_BATCH // len(inputs["x"])))
    return replayed_after_other_calls(kernel, inputs, disguise=_on_the_first_experts, larger=larger)


def after_far_tokens(kernel: Kernel, inputs: Inputs) -> Any:
    """The batch comes last in so many copies of itself that its expert rows lie past 2^31 elements."""
    x, top_k = inputs["x"], layer_of(inputs["w"]).routing.top_k
    times = 2**31 // (x.numel() * top_k) + 2
    require_memory(times * x.nbytes * (top_k + 2), x.device)
    return kernel(**_repeated(inputs, times))[-len(x) :].clone()


# The edge cases that every kernel meets, in each weight format, at sizes that it accepts.

# For 32 experts and top-4: too few routes to sort, and then about 2, 12, 22, 37, 87 and 512 rows for each expert.
GPU_BATCHES = (2, 19, 100, 180, 300, 700, 4096)

_ENDS = (
    "weight",
    "weight_scale",
    "weight_scale_inv",
    "weight_scale_2",
    "weight_bias",
    "weight_zero_point",
    "weight_order",
)
_WEIGHTS = [f"w.{name}_{end}" for name in ("w13", "w2") for end in _ENDS]

# Each value is far enough from its default to show under FP8's bound too.
_ACTIVATION: tuple[Params, ...] = (
    {"activation": "swiglu", "alpha": 0.25},
    {"activation": "swiglu", "limit": 1.5},
    {"activation": "swiglu", "beta": 1.0},
    {"interleaved": True},
    {"bias": "bf16"},
)
_GROUPS = {"scoring": "sigmoid", "n_group": 4, "topk_group": 2}
_SCALED = {"routed_scaling_factor": 2.5}
_SECOND_RANK = {"ep_size": 2, "ep_rank": 1}
_DEFERRED = {"do_finalize": False}
_EVERY = (*_ACTIVATION, _GROUPS, _SCALED)
_UNEVEN = {"ep_size": 3, "ep_rank": 2}
_GELU = {"activation": "gelu_tanh", "interleaved": True}
_RELU2 = {"activation": "relu2", "bias": "bf16"}
# The ways to store a format, other than its plain one.
_INTEGER_FORMS: tuple[Params, ...] = (
    {"group_size": 32, "zero_points": True, "act_order": True, "order_padding": 24},
    {"group_size": -1, "zero_points": True, "scale_dtype": "fp32"},
    {"group_size": 48, "scale_dtype": "bf16"},
)
_FORMS: dict[str, tuple[Params, ...]] = {
    "fp8": tuple({"fp8_scale_block_shape": block} for block in ((64, 64), (1, -1), (-1, -1))),
    **dict.fromkeys(("int4", "int8"), _INTEGER_FORMS),
}
# Without a GPU these formats meet fewer cases, since all but the reading of their weights is the others' code.
_BRIEF = ("mxfp8", "int4", "int8")

_GPT_OSS = {"activation": "swiglu", "alpha": 1.702, "limit": 7.0, "beta": 1.0, "interleaved": True, "bias": "bf16"}
_DEEPSEEK = {"scoring": "sigmoid", "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5, "logits_dtype": "fp32"}
# One rank's share, by tensor or expert parallelism, which keeps each under half a gigabyte.
_CHECKPOINTS: dict[str, tuple[tuple[int, ...], Params]] = {
    "GPT-OSS": ((37, 32, 4, 2880, 2880), {**_GPT_OSS, "ep_size": 8, "ep_rank": 5}),
    "Qwen1.5-MoE": ((3, 60, 4, 2048, 352), {"normalize": False}),
    "Qwen3-30B-A3B": ((7, 128, 8, 2048, 96), {}),
    "Qwen3-Next": ((130, 512, 10, 2048, 64), {"ep_size": 4, "ep_rank": 3}),
    "DeepSeek-V2": ((300, 160, 6, 5120, 192), {"normalize": False, "ep_size": 8, "ep_rank": 2}),
    "DeepSeek-V3": ((5, 256, 8, 7168, 256), {**_DEEPSEEK, "ep_size": 8, "ep_rank": 7}),
    "Kimi-K2's routing": ((21, 384, 8, 256, 96), {"scoring": "sigmoid", "routed_scaling_factor": 2.827}),
    "Gemma 4": ((9, 128, 8, 2816, 704), {"activation": "gelu_tanh", "ep_size": 6, "ep_rank": 4}),
    "Nemotron 3 Nano": ((150, 128, 6, 2688, 1856), {"activation": "relu2", "ep_size": 12, "ep_rank": 9}),
    "Llama-4's sizes": ((33, 16, 1, 5120, 1024), {"ep_size": 4, "ep_rank": 1}),
}


@attrs.frozen
class _Cases:
    """Builds the cases that one kernel accepts, in one weight format."""

    spec: KernelSpec
    signature: FormatSignature
    weight_dtype: str
    sizes: tuple[int, ...]  # all of SHAPE_KEYS but the first

    def takes(self, params: Params) -> bool:
        return not misfits(self.spec, traits=selection_problem(self.signature, params).traits)

    def resized(self, *sizes: int) -> "_Cases":
        return attrs.evolve(self, sizes=sizes)

    def _shape(self, tokens: int) -> dict[str, Any]:
        shape: dict[str, Any] = dict(zip(SHAPE_KEYS, (tokens, *self.sizes), strict=True))
        for key, trait in ("hidden_size", "hidden_alignment"), ("intermediate_size", "ispp_alignment"):
            block = FORMATS[self.weight_dtype].block if self.weight_dtype in FORMATS else 1
            step = math.lcm(min(self.spec.traits.get(trait) or [1]), block)
            shape[key] += -shape[key] % step
        return shape | {"weight_dtype": self.weight_dtype}

    def case(
        self,
        name: str,
        tokens: int,
        needed: Params | None = None,
        *wanted: Params,
        placed: Mapping[str, layouts.Layout] | None = None,
        run: Runner | None = None,
    ) -> Iterator[Case]:
        """No case if the kernel refuses the options `needed`. Else one, with those of `wanted` that it takes too."""
        shape = self._shape(tokens)
        # A kernel may have only the second activation, or work only where FP8 activations are allowed.
        for parts in itertools.product([{}, {"activation": "swiglu"}], [{}, {"internal_activation_dtype": "fp8"}]):
            options = {**parts[0], **parts[1], **(needed or {})}
            if self.takes(shape | options):
                for more in wanted:
                    options = {**options, **more} if self.takes({**shape, **options, **more}) else options
                yield Case(shape, options, name=name, layouts=placed or {}, run=run)
                return


def _laid_out(per_token: layouts.Layout, weights: layouts.Layout = layouts.padded) -> dict[str, layouts.Layout]:
    return dict.fromkeys(_PER_TOKEN, per_token) | dict.fromkeys(_WEIGHTS, weights)


def _together(cases: _Cases, batches: tuple[int, ...]) -> Iterator[Case]:
    """A kernel's code changes with the batch, so each size meets the options in two calls."""
    absent = {"topk_ids": "absent", "int64_ids": True, "topk_weights": "bf16"}
    for tokens in batches:
        yield from cases.case("every option", tokens, {}, *_EVERY, placed=_laid_out(layouts.padded))
        yield from cases.case("absent experts", tokens, {"values": "nan_rows"}, absent, _SECOND_RANK, _DEFERRED)


def _rare(cases: _Cases, batches: tuple[int, ...], *, every: bool = True) -> Iterator[Case]:
    """What few kernels take: each activation and form at `every` batch size, or else at one, in turn."""
    forms = zip(_FORMS.get(cases.weight_dtype, ()), ({}, _RELU2, _GELU), strict=False)
    for turn, option in (*enumerate([_RELU2, _GELU]), *enumerate(form | other for form, other in forms)):
        for tokens in batches if every else [batches[-1 - turn]]:
            ranks = _UNEVEN if tokens > 2 else {}  # So few tokens might all go elsewhere.
            yield from cases.case(_name(option), tokens, option, ranks, placed=_laid_out(layouts.padded))
    if every or not cases.takes(cases._shape(1) | _RELU2):
        yield from cases.case("uneven ranks", batches[-1], _UNEVEN)


def _alone(cases: _Cases, few: int, tokens: int) -> Iterator[Case]:
    options: list[Params] = [
        *_ACTIVATION,
        {"bias": "fp32"},
        {"normalize": False},
        _SCALED,
        {"scoring": "sigmoid"},
        {"scoring": "sigmoid", "correction_bias": None, "normalize": False},
        {**_GROUPS, "correction_bias": "bf16"},
        {"logits_dtype": "fp32"},
        {"logits": "ties"},
        {"internal_activation_dtype": "fp8"},
        {"enable_pdl": True},
        {"values": "extreme"},
        {"values": "extreme", "logits": "extreme", **_GPT_OSS},
        {"ep_size": 2, "ep_rank": 0},
        _DEFERRED,
    ]
    for option in options:
        yield from cases.case(_name(option), tokens, option)
    # Few routes may not be sorted, so they take other code.
    routes: list[Params] = [_SECOND_RANK, {"values": "nan_rows"}, *({"topk_ids": ids} for ids in ID_PATTERNS[1:])]
    for count, option in itertools.product((few, tokens), routes):
        yield from cases.case(_name(option), count, option)


def _name(options: Params) -> str:
    return " ".join(f"{key}={value}" for key, value in options.items())


def _layouts(cases: _Cases, tokens: int) -> Iterator[Case]:
    """Weights always have last stride 1."""
    given = {"topk_ids": "distinct"}
    for name, placed, routes in (
        ("misaligned", _laid_out(layouts.misaligned, layouts.misaligned), {}),
        ("odd row stride", _laid_out(layouts.odd_pitch, layouts.odd_pitch), given),
        ("strided", _laid_out(layouts.strided), {}),
        ("transposed", _laid_out(layouts.transposed), given),
        ("stride 0", _laid_out(layouts.broadcast), {}),
    ):
        yield from cases.case(name, tokens, {}, routes, *_EVERY, placed=placed)


def _far_offsets(cases: _Cases, few: int, tokens: int) -> Iterator[Case]:
    """One operand at a time, since each takes gigabytes of address space. Only the last expert is that far."""
    last = {"topk_ids": "one"}
    far = [("w.w13_weight", 0), ("w.w2_weight", 0), ("w.w13_weight", 1), ("x", 0), ("x", 1)]
    far += [("w.w2_weight_scale", 0)] if cases.weight_dtype not in ("unquant", "fp8") else []
    for name, axis in far:
        for count in (few, tokens) if axis == 0 else (tokens,):
            yield from cases.case(f"past 2^31 in {name} axis {axis}", count, {}, last, placed={name: layouts.far(axis)})
    yield from cases.resized(8, 8, 4096, 64).case("past 2^31 in the expert rows", 64, run=after_far_tokens)


def _invariance(cases: _Cases, *batches: int, move: bool = True) -> Iterator[Case]:
    if "determinism" in cases.spec.tags:
        routes = "kernel_routing" in cases.spec.traits.get("routing_mode", ())
        per_token = ("x", "router_logits") if routes else _PER_TOKEN
        run = batch_invariant(dict.fromkeys(per_token, 0), batches[:-1], move=move)
        yield from cases.case("batch invariance", batches[-1], {}, *_EVERY, run=run)


def _has_faster_twin(spec: KernelSpec) -> bool:
    """Whether this is the batch-invariant form of another kernel, which then meets the cases for their shared code."""
    return "determinism" in spec.tags and any(
        (other.solution, other.traits.get("weight_dtype")) == (spec.solution, spec.traits.get("weight_dtype"))
        for other in KernelRegistry.get().list_kernels(spec.family, spec.mode)
        if "determinism" not in other.tags
    )


def _on_gpu(cases: _Cases, main: bool) -> Iterator[Case]:
    few, tokens, *_, many, most = GPU_BATCHES
    yield from _together(cases, (few, tokens, many))
    yield from cases.case("extreme", tokens, {"values": "extreme"}, *_EVERY)
    # Long reductions, which a kernel is tempted to split in small batches.
    yield from _invariance(cases.resized(32, 4, 2048, 768), 1, 64, 300, 1100)
    yield from cases.resized(32, 4, 1024, 512).case("long sums", 1, {}, *_EVERY)
    yield from cases.case("CUDA graph", tokens, run=replayed_on_other_routes)
    yield from _rare(cases, (few, tokens, many), every=main)
    for form in _FORMS.get(cases.weight_dtype, ()):
        yield from cases.resized(32, 4, 1024, 512).case(f"long sums, {_name(form)}", 1, form)
        yield from cases.case(f"CUDA graph, {_name(form)}", tokens, form, run=replayed_on_other_routes)
    if main:
        narrow, absent = cases.resized(8, 2, 128, 128), {"topk_ids": "absent", "int64_ids": True}
        yield from narrow.case("more tokens than a grid axis", 70001)
        yield from narrow.case("more tokens than a grid axis, absent experts", 70001, absent)
    if not main or _has_faster_twin(cases.spec):
        return
    for count in sorted({*GPU_BATCHES} - {few, tokens, many}):
        yield from cases.case("every option", count, {}, *_EVERY, placed=_laid_out(layouts.padded))
    yield from _alone(cases, few, tokens)
    yield from _layouts(cases, tokens)
    yield from cases.case("all on one expert", most, {}, {"topk_ids": "one"})
    yield from cases.case("all on the same experts", many, {"logits": "skewed"})
    yield from cases.case("no route to this rank", many, {"topk_ids": "foreign"}, _SECOND_RANK)
    yield from cases.resized(3, 1, 1, 1).case("smallest", 1)
    yield from cases.resized(5, 3, 203, 73).case("odd sizes", 45, {}, *_ACTIVATION)
    for name, ((count, *dims), options) in _CHECKPOINTS.items():
        yield from cases.resized(*dims).case(name, count, options)
    yield from _far_offsets(cases, few, tokens)
    for count in few, tokens, many:
        if "atomic_sums" not in cases.spec.features:
            yield from cases.case("same bits again", count, run=same_bits_again)
        yield from cases.case("CUDA graph with PDL", count, {"enable_pdl": True}, run=replayed_on_other_routes)
    yield from cases.case("side stream", tokens, run=on_side_stream)


def _in_interpreter(cases: _Cases, main: bool) -> Iterator[Case]:
    """A case takes up to a second. These batches have up to 8 routes, up to 32, and more."""
    few, tokens, many = 2, 7, 19
    if "determinism" in cases.spec.tags:
        # The interpreter's dot is a CPU BLAS call, whose rounding depends on a row's place in the tile.
        yield from _invariance(cases, 1, tokens, move=False) if main else _together(cases, (tokens,))
    elif main and cases.weight_dtype in _BRIEF:
        yield from _rare(cases, (few, tokens, many), every=False)
        yield from cases.resized(3, 2, 256, 256).case("long sums", 1, {}, *_ACTIVATION)
        yield from cases.resized(2, 2, 75, 41).case("odd sizes", many, {}, {"topk_ids": "absent"})
    elif main:
        yield from _together(cases, (few, tokens, many))
        yield from _rare(cases, (few, tokens, many), every=False)
        yield from cases.case("no route to this rank", many, {"topk_ids": "foreign"}, _SECOND_RANK)
        yield from cases.resized(5, 3, 75, 41).case("odd sizes", tokens, {"logits": "ties"})
        yield from cases.resized(3, 2, 256, 256).case("long sums", 1, {}, *_ACTIVATION)
        strided = _laid_out(layouts.strided, layouts.odd_pitch)
        yield from cases.case("extreme", tokens, {"values": "extreme", "normalize": False}, placed=strided)
        # The intermediate size spans two scale blocks, and the expert's rows two tiles of tokens.
        yield from cases.resized(2, 2, 96, 192).case("all on one expert", 9, {}, {"topk_ids": "one"})
    else:
        yield from cases.case("every option", many, {}, *_EVERY, _SECOND_RANK)


def _on_cpu(cases: _Cases, main: bool) -> Iterator[Case]:
    yield from _together(cases, (7,))
    if main:
        if cases.weight_dtype not in _BRIEF:
            yield from _alone(cases, 2, 7)
            yield from _layouts(cases, 7)
        yield from _rare(cases, (7,))
        yield from _invariance(cases, 1, 7, 19)
        yield from cases.resized(5, 3, 75, 201).case("odd sizes", 7, run=same_bits_again)


def edge_cases(spec: KernelSpec, signature: FormatSignature, platform: PlatformInfo) -> list[Case]:
    """The main signature, which is bf16 where a kernel has it, meets them all. A reference keeps to a CPU's cases."""
    main = signature == BF16 or BF16 not in spec.format_signatures
    # No size is a multiple of a scale block or of a tile.
    build, sizes = _on_cpu, (8, 3, 160, 96)
    if not platform.is_cpu and spec.solution != "reference":
        build, sizes = _on_gpu, (32, 4, 416, 192)
    elif "lib:triton" in spec.capability.required_features:
        build = _in_interpreter
    formats = [name for name in WEIGHT_DTYPES if name in spec.traits.get("weight_dtype", WEIGHT_DTYPES)]
    return [case for name in formats for case in build(_Cases(spec, signature, name, sizes), main)]
