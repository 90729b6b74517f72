"""`moe.apply`, the fused MoE layer."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import attrs
import torch
from torch.nn.functional import pad

from tokenspeed_kernel.numerics import layouts
from tokenspeed_kernel.numerics.definition import (
    Case,
    Cost,
    Inputs,
    OpDefinition,
    Params,
    Runner,
    dtype_name,
    register_definition,
    sized,
    sizes,
)
from tokenspeed_kernel.numerics.gemm.bound import FP32_STEP, accumulation_step
from tokenspeed_kernel.numerics.harness.options import choice, flag_option, integer_option
from tokenspeed_kernel.numerics.inputs import InputGenerator
from tokenspeed_kernel.numerics.moe.routers import (
    EXP_STEP,
    ROUTER_KEYS,
    SIGMOID_OPTIONS,
    RouterProblem,
    Routes,
    exact_routes,
    float_dtype,
    number,
    parse_router,
    reference_routes,
    role_dtype,
    router_inputs,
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
from tokenspeed_kernel.numerics.tolerance import Tolerance, finite_part
from tokenspeed_kernel.ops.core.arguments import Problem
from tokenspeed_kernel.ops.core.kernel import reference_kernel
from tokenspeed_kernel.ops.moe import plan as plans
from tokenspeed_kernel.ops.moe.apply import problem_of
from tokenspeed_kernel.ops.moe.formats import (
    BF16,
    FP8_BLOCK,
    FP16,
    FP32,
    WEIGHT_DTYPES,
    Result,
)
from tokenspeed_kernel.ops.moe.layer import LAYER_ATTRIBUTE, Activation, Layer, correction_bias_of, layer_of
from tokenspeed_kernel.ops.quantization.microscaling import FORMATS, dequantize
from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import KernelRegistry, KernelSpec, misfits
from tokenspeed_kernel.signature import FormatSignature

# What a case's shape and options mean.

_IDS = ("distinct", "repeated", "absent", "one", "foreign")
_VALUES = ("normal", "extreme", "nan_rows")

_FP8_GROUP, _FP8_MAX = 128, 448.0
_FP4_GROUP, _FP4_MAX = 16, 6.0

_KEYS = (*ROUTER_KEYS, "hidden_size", "intermediate_size")
_LAYER_OPTIONS = (
    *SIGMOID_OPTIONS,
    *("scoring", "logits_dtype", "topk_ids", "int64_ids", "topk_weights", "ep_size", "ep_rank", "do_finalize"),
    *("weight_dtype", "internal_activation_dtype", "interleaved", "bias", "activation", "alpha", "limit", "beta"),
    "values",
)


@attrs.frozen(kw_only=True)
class LayerProblem:
    layer: Layer
    router: RouterProblem
    activation: str
    internal_activation_dtype: str
    bias: torch.dtype | None
    logits_dtype: torch.dtype | None  # None stands for x's
    ids: str | None  # one of _IDS, if the caller has routed
    ids_dtype: torch.dtype
    weights_dtype: torch.dtype
    values: str  # one of _VALUES
    do_finalize: bool


def _activation(params: Params) -> tuple[str, Activation]:
    settings = Activation(number(params, "alpha", 1.0), number(params, "limit", math.inf), number(params, "beta", 0))
    if settings.limit <= 0:
        raise ValueError(f"shape entry 'limit' must be positive, got {settings.limit}")
    names = ("silu", "swiglu") if settings == Activation() else ("swiglu",)
    return choice("activation", params.get("activation", names[0]), names), settings


def layer_problem(params: Params) -> LayerProblem:
    tokens, experts, top_k, hidden, inner = sizes(params, *_KEYS, options=_LAYER_OPTIONS)
    scoring = choice("scoring", params.get("scoring", "softmax"), ("softmax", "sigmoid"))
    router = parse_router(scoring, params, tokens, experts, top_k)
    weight_dtype = choice("weight_dtype", params.get("weight_dtype", "unquant"), WEIGHT_DTYPES)
    if weight_dtype in FORMATS and math.gcd(hidden, inner) % (block := FORMATS[weight_dtype].block):
        raise ValueError(
            f"{weight_dtype} needs a hidden_size and an intermediate_size that are multiples of {block}; "
            "round them up, or name another weight_dtype"
        )
    ranks, rank = integer_option(params, "ep_size", least=1), integer_option(params, "ep_rank", least=0)
    if experts % ranks or rank >= ranks:
        raise ValueError(f"ep_size ({ranks}) must divide num_experts ({experts}) and exceed ep_rank ({rank})")
    name, activation = _activation(params)
    internal = params.get("internal_activation_dtype", "input")
    return LayerProblem(
        layer=Layer(
            weight_dtype=weight_dtype,
            hidden=hidden,
            inner=inner,
            experts=experts,
            local_experts=experts // ranks,
            first_expert=experts // ranks * rank,
            interleaved=flag_option(params, "interleaved"),
            activation=activation,
            routing=router.routing,
        ),
        router=router,
        activation=name,
        internal_activation_dtype=choice("internal_activation_dtype", internal, ("input", "fp8")),
        bias=float_dtype(params, "bias"),
        logits_dtype=float_dtype(params, "logits_dtype"),
        ids=choice("topk_ids", params["topk_ids"], _IDS) if params.get("topk_ids") else None,
        ids_dtype=torch.int64 if flag_option(params, "int64_ids") else torch.int32,
        weights_dtype=float_dtype(params, "topk_weights") or torch.float32,
        values=choice("values", params.get("values", "normal"), _VALUES),
        do_finalize=flag_option({"do_finalize": True, **params}, "do_finalize"),
    )


def plan_request(problem: LayerProblem, dtype: torch.dtype) -> dict[str, Any]:
    """The entries of `moe_plan`'s result that do not depend on the kernel."""
    layer = problem.layer
    unused = ("a2a_backend", "deepep_group", "process_group", "deepep_mode", "requested_solution", "override")
    return dict.fromkeys((*unused, "deepep_low_latency_max_num_tokens_per_gpu")) | {
        "weight_dtype": layer.weight_dtype,
        "input_dtype": dtype,
        "activation": problem.activation,
        "requires_deferred_finalize": not problem.do_finalize,
        "ep_size": layer.experts // layer.local_experts,
        "ispp": layer.inner,
        "fp8_scale_block_shape": FP8_BLOCK if layer.weight_dtype == "fp8" else None,
        "internal_activation_dtype": problem.internal_activation_dtype,
        "with_bias": problem.bias is not None,
        "routing_mode": "precomputed_topk" if problem.ids else None,
    }


def _problem(signature: FormatSignature, params: Params) -> Problem:
    """`APPLY.problem` would need a plan's kernel, which is yet to be chosen by these traits."""
    problem, dtype = layer_problem(params), role_dtype(signature, "x")
    return problem_of(problem.layer, plans.traits_of(plan_request(problem, dtype)), dtype, problem.router.tokens)


# The inputs. Quantized weights are random codes and scales, which is fast and uses every code. A matrix keeps the size
# of what it multiplies, give or take its scales: these vary several times over, so that a wrong one shows.

# The root mean squares of evenly drawn codes: of e4m3, of e2m1, and of the e4m3 codes from 32 up that scale NVFP4.
_FP8_RMS, _FP4_RMS, _FP4_SCALE_RMS = 100.0, 2.93, 200.0


def _bytes(source: InputGenerator, low: int, high: int, *size: int) -> torch.Tensor:
    return torch.randint(low, high, size, generator=source.rng, device=source.device, dtype=torch.uint8)


def _factors(source: InputGenerator, *size: int) -> torch.Tensor:
    return (source.uniform(*size) * 2.5 - 1.5).exp2()


def _matrices(source: InputGenerator, layer: Layer, parts: int, rows: int, columns: int) -> dict[str, torch.Tensor]:
    """One projection's tensors, by the ends of their names. It is made of `parts` matrices of rows by columns."""
    stacked, size = (layer.local_experts, parts * rows), columns**-0.5
    if layer.weight_dtype == "unquant":
        values = torch.empty((*stacked, columns), dtype=source.dtype, device=source.device)
        return {"weight": values.normal_(std=size, generator=source.rng)}
    if layer.weight_dtype == "fp8":
        codes = _bytes(source, 0, 254, *stacked, columns)
        codes += codes >= 127  # Skips the two NaNs.
        blocks = parts * ceil_div(rows, FP8_BLOCK[0]), ceil_div(columns, FP8_BLOCK[1])
        scales = _factors(source, layer.local_experts, *blocks) * size / _FP8_RMS
        return {"weight": codes.view(torch.float8_e4m3fn), "weight_scale_inv": scales}
    codes = _bytes(source, 0, 256, *stacked, columns // 2)
    if layer.weight_dtype == "mxfp4":
        middle = 127 + math.floor(math.log2(size / _FP4_RMS))
        return {"weight": codes, "weight_scale": _bytes(source, middle - 1, middle + 2, *stacked, columns // 32)}
    scales = _bytes(source, 0x60, 0x7F, *stacked, columns // 16).view(torch.float8_e4m3fn)
    second = _factors(source, layer.local_experts) * size / (_FP4_RMS * _FP4_SCALE_RMS)
    if parts == 2:
        second = torch.stack([second, second * 1.5 ** source.signs(layer.local_experts)], dim=1)
    return {"weight": codes, "weight_scale": scales, "weight_scale_2": second}


def _input_scales(source: InputGenerator, problem: LayerProblem, gain: float) -> dict[str, torch.Tensor]:
    """Static scales that leave x and h room, for the kernels that quantize by them."""
    layer, largest = problem.layer, {"w13": 32 * gain, "w2": 1024 * max(gain, 1) ** 2}
    if layer.weight_dtype == "nvfp4":
        scales = {name: (1 + source.uniform(layer.local_experts)) * top / (448 * 6) for name, top in largest.items()}
        return scales | {"w13": scales["w13"][:, None].repeat(1, 2)}
    if layer.weight_dtype == "mxfp4" and problem.internal_activation_dtype == "fp8":
        ones = torch.ones(layer.local_experts, device=source.device)
        return {name: ones * 2 ** math.ceil(math.log2(top / 448)) for name, top in largest.items()}
    return {}


def _settings(problem: LayerProblem, correction_bias: torch.Tensor | None) -> dict[str, Any]:
    layer = problem.layer
    routing, activation, swiglu = layer.routing, layer.activation, problem.activation == "swiglu"
    limit = activation.limit if math.isfinite(activation.limit) else None
    return {
        LAYER_ATTRIBUTE: layer,
        "top_k": routing.top_k,
        "num_experts": layer.experts,
        "num_local_experts": layer.local_experts,
        "hidden_size": layer.hidden,
        "intermediate_size": layer.inner,
        "tp_rank": 0,
        "tp_size": 1,
        "ep_rank": layer.first_expert // layer.local_experts,
        "ep_size": layer.experts // layer.local_experts,
        "activation": problem.activation,
        "swiglu_arg": SimpleNamespace(alpha=activation.alpha, limit=limit) if swiglu else None,
        "swiglu_beta": activation.beta if swiglu else None,
        "w13_input_layout": "interleaved" if layer.interleaved else "concatenated",
        "routing_config": {
            "routing_method_type": 2 if routing.scoring == "sigmoid" else int(routing.normalize),
            "correction_bias": correction_bias,
            "n_group": routing.groups,
            "topk_group": routing.chosen_groups,
            "routed_scaling_factor": routing.scale,
            "normalize_topk_weights": routing.normalize,
        },
    }


def expert_weights(
    source: InputGenerator, problem: LayerProblem, correction_bias: torch.Tensor | None, gain: float
) -> torch.nn.Module:
    """The module `w` as `moe_process_weights` hands it to a preprocessor, for an x of about the size `gain`."""
    layer, attributes = problem.layer, _settings(problem, correction_bias)
    for name, (parts, rows, columns) in (
        ("w13", (2, layer.inner, layer.hidden)),
        ("w2", (1, layer.hidden, layer.inner)),
    ):
        attributes |= {f"{name}_{end}": value for end, value in _matrices(source, layer, parts, rows, columns).items()}
        if problem.bias:
            attributes[f"{name}_weight_bias"] = source.normal(layer.local_experts, parts * rows).to(problem.bias)
    attributes |= {f"{name}_input_scale": value for name, value in _input_scales(source, problem, gain).items()}
    w = torch.nn.Module()
    vars(w).update(attributes)
    return w


def _grouped(values: torch.Tensor, size: int) -> torch.Tensor:
    """[rows, K] as [rows, groups, size], padded with zeros."""
    return pad(values, (0, -values.shape[1] % size)).reshape(len(values), -1, size)


def _held_by_fp8(groups: torch.Tensor) -> torch.Tensor:
    """Nearby values that quantize without error: FP8's own, times a power of two that makes the largest 448."""
    largest = groups.abs().amax(-1, keepdim=True)
    scale = (largest / _FP8_MAX).log2().ceil().exp2()
    codes = (groups / scale).to(torch.float8_e4m3fn).float()
    return codes.where(groups.abs() < largest, _FP8_MAX * groups.sign()) * scale


class MoeInputGenerator(InputGenerator):
    """Gates spread over the bend of the activation and past its limit. The plan names no kernel until it is adapted."""

    def generate(self, **shape: Any) -> Inputs:
        problem = layer_problem(shape)
        logits, correction_bias = router_inputs(self, problem.router, problem.logits_dtype or self.dtype)
        gain = self._gain(problem)
        x = self._tokens(problem, gain)
        weights, ids = self._given_routes(problem) if problem.ids else (None, None)
        if problem.values == "nan_rows":
            for tensor in x, logits, *([] if weights is None else [weights]):
                tensor[1::3] = math.nan
        return {
            "plan": plan_request(problem, self.dtype),
            "x": x,
            "w": expert_weights(self, problem, correction_bias, gain),
            "router_logits": None if problem.ids else logits,
            "topk_weights": weights,
            "topk_ids": ids,
            "num_tokens_global": None,
            "max_num_tokens_per_gpu": None,
            "do_finalize": problem.do_finalize,
            "enable_pdl": problem.router.enable_pdl,
        }

    def _gain(self, problem: LayerProblem) -> float:
        """The size of x. A gate's standard deviation is about one and a half times this."""
        limit = problem.layer.activation.limit
        if problem.values == "extreme":
            # Far enough for exp to overflow, unless h would then overflow too.
            return 4.0 if self.dtype == torch.float16 and limit > 16 else 64.0
        return min(limit * 0.75, 4.0) if math.isfinite(limit) else 1.25

    def _tokens(self, problem: LayerProblem, gain: float) -> torch.Tensor:
        """Each group of channels has a size of its own, so that a wrong activation scale shows."""
        groups = _grouped(self.normal(problem.router.tokens, problem.layer.hidden), _FP8_GROUP)
        groups *= gain * (self.uniform(*groups.shape[:2], 1) * 2 - 1).exp2()
        if "fp8" in self.traits.get("activation_rounding", ()):
            # That halves the bound of these tokens.
            groups[::2] = _held_by_fp8(groups[::2])
        if problem.values == "extreme":
            groups[1::4] = 0
        return groups.flatten(1)[:, : problem.layer.hidden].to(self.dtype).contiguous()

    def _given_routes(self, problem: LayerProblem) -> tuple[torch.Tensor, torch.Tensor]:
        layer, tokens, top_k = problem.layer, problem.router.tokens, problem.layer.routing.top_k
        first, end = layer.first_expert, layer.first_expert + layer.local_experts
        ids = self.uniform(tokens, layer.experts).topk(top_k).indices
        if problem.ids in ("repeated", "absent"):
            ids[0, 0] = first  # Even the smallest batch gives this rank something to do.
            ids[::2, -1] = ids[::2, 0]
        if problem.ids == "one":
            ids.fill_(end - 1)
        if problem.ids in ("absent", "foreign"):
            limits = torch.iinfo(problem.ids_dtype)
            strays = [-1, end, first - 1, layer.experts, limits.max, limits.min]
            if problem.ids_dtype == torch.int64:
                strays.insert(1, 2**32 + first)  # A local expert, if it is cut to 32 bits.
            gone = torch.ones_like(ids, dtype=torch.bool)
            if problem.ids == "absent":
                # A third of the routes, in every slot, and all of the third token's.
                row, slot = (torch.arange(size, device=self.device) for size in ids.shape)
                gone = ((row[:, None] + slot) % 3 == 2) | (row[:, None] == 2)
            turns = (gone.flatten().cumsum(0).view_as(ids) - 1) % len(strays)
            ids = torch.tensor(strays, device=self.device)[turns].where(gone, ids)
        weights = (0.25 + self.uniform(tokens, top_k)).masked_fill((ids < first) | (ids >= end), math.nan)
        return weights.to(problem.weights_dtype), ids.to(problem.ids_dtype)


# The reference kernel. It computes in fp32, or in float64 for such an x, and rounds once. It visits the experts in use
# one by one, so it reads the ids on the host and cannot be captured in a graph.


def _halves(rows: torch.Tensor, layer: Layer, axis: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of the gate and the up entries."""
    gate, up = rows.unflatten(axis, (-1, 2)).unbind(axis + 1) if layer.interleaved else rows.chunk(2, axis)
    return gate, up


def _unblock(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    spread = scales.repeat_interleave(FP8_BLOCK[0], 0).repeat_interleave(FP8_BLOCK[1], 1)
    return values.float() * spread[: values.shape[0], : values.shape[1]]


def _matrix(w: Any, layer: Layer, name: str, expert: int) -> torch.Tensor:
    """One expert's `w13` or `w2`, dequantized."""
    values: torch.Tensor = getattr(w, f"{name}_weight")[expert]
    if layer.weight_dtype == "unquant":
        return values
    if layer.weight_dtype == "fp8":
        scales = getattr(w, f"{name}_weight_scale_inv")[expert]
        if name == "w2" or layer.interleaved:
            return _unblock(values, scales)
        return torch.cat([_unblock(*half) for half in zip(values.chunk(2), scales.chunk(2), strict=True)])
    matrix = dequantize(values, getattr(w, f"{name}_weight_scale")[expert])
    if layer.weight_dtype == "nvfp4":
        parts = _halves(matrix, layer, 0) if name == "w13" else (matrix,)
        for part, scale in zip(parts, getattr(w, f"{name}_weight_scale_2")[expert].reshape(-1), strict=True):
            part.mul_(scale)
    return matrix


def _project(rows: torch.Tensor, w: Any, layer: Layer, name: str, expert: int) -> torch.Tensor:
    matrix, bias = _matrix(w, layer, name, expert), getattr(w, f"{name}_weight_bias", None)
    # Autocast would lower the precision of a matmul that has no `out`.
    result = torch.matmul(rows, matrix.to(rows.dtype).T, out=rows.new_empty(len(rows), len(matrix)))
    return result if bias is None else result + bias[expert].to(rows.dtype)


def _expert(rows: torch.Tensor, w: Any, layer: Layer, expert: int) -> torch.Tensor:
    activation = layer.activation
    gate, up = _halves(_project(rows, w, layer, "w13", expert), layer, 1)
    gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    return _project(gate * (activation.alpha * gate).sigmoid() * (up + activation.beta), w, layer, "w2", expert)


@reference_kernel(
    "moe.apply",
    name="torch_moe_apply",
    formats=(BF16, FP16, FP32),
    traits={
        "weight_dtype": frozenset(WEIGHT_DTYPES),
        "fp8_scale_block_shape": {FP8_BLOCK},
        "routing_mode": {"kernel_routing", "precomputed_topk"},
        "supports_all_to_all_ep": {False},
        "supports_deferred_finalize": {False, True},
    },
)
@torch.no_grad()
def torch_moe_apply(
    *,
    plan: Any,
    x: torch.Tensor,
    w: Any,
    router_logits: torch.Tensor | None,
    topk_weights: torch.Tensor | None = None,
    topk_ids: torch.Tensor | None = None,
    num_tokens_global: int | None = None,
    max_num_tokens_per_gpu: int | None = None,
    do_finalize: bool = True,
    enable_pdl: bool = False,
) -> Result:
    layer = layer_of(w)
    if topk_weights is None or topk_ids is None:
        assert router_logits is not None
        topk_weights, topk_ids = reference_routes(router_logits, layer.routing, correction_bias_of(w))
    wide = torch.promote_types(x.dtype, torch.float32)
    local = topk_ids.long() - layer.first_expert
    present = (local >= 0) & (local < layer.local_experts)
    rows = x.new_zeros((*local.shape, layer.hidden), dtype=wide)
    for expert in local[present].unique().tolist():
        tokens, slots = torch.where(local == expert)
        rows[tokens, slots] = _expert(x[tokens].to(wide), w, layer, expert)
    if do_finalize:
        return (rows * topk_weights.to(wide).where(present, 0.0)[..., None]).sum(1).to(x.dtype)
    index = torch.arange(local.numel(), dtype=torch.int32, device=x.device).where(present.flatten(), -1)
    return rows.flatten(0, 1).to(x.dtype), topk_weights.float().contiguous(), index


# The truth in float64. It shares no code with the reference kernel, not even the decoding of weights.

# A sign, two bits of exponent and one of mantissa.
_MAGNITUDES = [(code & 1) / 2 if code < 2 else (2 + (code & 1)) * 2.0 ** ((code >> 1) - 2) for code in range(8)]
_E2M1 = [*_MAGNITUDES, *(-value for value in _MAGNITUDES)]


class Linear(NamedTuple):
    matrix: torch.Tensor
    bias: torch.Tensor

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        return rows @ self.matrix.T + self.bias


class Visit(NamedTuple):
    """One expert, and the routes to it."""

    tokens: torch.Tensor
    weights: torch.Tensor  # a column
    weight_error: torch.Tensor
    gate_up: Linear  # the gate rows, then the up rows
    down: Linear


def _linear(w: Any, name: str, expert: int) -> Linear:
    layer, stored = layer_of(w), getattr(w, f"{name}_weight")[expert].detach()
    height, width = (2 * layer.inner, layer.hidden) if name == "w13" else (layer.hidden, layer.inner)
    row, column = (torch.arange(size, device=stored.device) for size in (height, width))
    half = row // layer.inner if name == "w13" else row * 0
    if name == "w13" and layer.interleaved:
        row = 2 * (row % layer.inner) + half

    if layer.weight_dtype == "unquant":
        matrix = stored.double()[row]
    elif layer.weight_dtype == "fp8":
        block = row // 128
        if name == "w13" and not layer.interleaved:
            block = half * -(-layer.inner // 128) + row % layer.inner // 128
        scales = getattr(w, f"{name}_weight_scale_inv")[expert].double()
        matrix = stored.double()[row] * scales[block][:, column // 128]
    else:
        codes = stored.view(torch.uint8)[row][:, column // 2].long() >> column % 2 * 4 & 15
        matrix = torch.tensor(_E2M1, dtype=torch.float64, device=stored.device)[codes]
        scales = getattr(w, f"{name}_weight_scale")[expert]
        if layer.weight_dtype == "mxfp4":
            exponents = scales.view(torch.uint8)[row].double()
            matrix *= (exponents - 127).exp2().masked_fill(exponents == 255, torch.nan)[:, column // 32]
        else:
            second = getattr(w, f"{name}_weight_scale_2")[expert].double().reshape(-1)
            matrix *= scales.double()[row][:, column // 16] * second[half, None]
    bias = getattr(w, f"{name}_weight_bias", None)
    return Linear(matrix, matrix.new_zeros(height) if bias is None else bias[expert].double()[row])


def _routes(inputs: Inputs) -> Routes:
    if inputs.get("topk_ids") is None:
        return exact_routes(inputs["router_logits"], correction_bias_of(inputs["w"]), layer_of(inputs["w"]).routing)
    weights = inputs["topk_weights"].double()
    return Routes(weights, inputs["topk_ids"].long(), torch.zeros_like(weights))


def visits(inputs: Inputs) -> Iterator[Visit]:
    """Each of this rank's experts that is in use."""
    w, (weights, ids, error) = inputs["w"], _routes(inputs)
    layer = layer_of(w)
    for chosen in sorted(set(ids.flatten().tolist())):
        if 0 <= (expert := chosen - layer.first_expert) < layer.local_experts:
            where = (ids == chosen).nonzero(as_tuple=True)
            projections = _linear(w, "w13", expert), _linear(w, "w2", expert)
            yield Visit(where[0], weights[where][:, None], error[where][:, None], *projections)


def gate_factor(gate: torch.Tensor, activation: Activation) -> torch.Tensor:
    gate = gate.clamp_max(activation.limit)
    return gate / (1 + (-activation.alpha * gate).exp())


def up_factor(up: torch.Tensor, activation: Activation) -> torch.Tensor:
    return up.clamp(-activation.limit, activation.limit) + activation.beta


@torch.no_grad()
def evaluate(inputs: Inputs) -> torch.Tensor:
    x, activation = inputs["x"].double(), layer_of(inputs["w"]).activation
    out = torch.zeros(x.shape, dtype=torch.float64, device=x.device)
    for visit in visits(inputs):
        gate, up = visit.gate_up(x[visit.tokens]).chunk(2, dim=1)
        rows = visit.down(gate_factor(gate, activation) * up_factor(up, activation))
        out.index_add_(0, visit.tokens, visit.weights * rows)
    return out


# The bound, whose terms the manual derives. Errors made before the second GEMM pass through weights of either sign, so
# they add up as independent ones do: by their squares. "Noise" here is such a sum of squared largest errors. Errors
# made after it are added in full.

# A rounding error's standard deviation is at most its largest size over sqrt(3), so this is about seven of them.
_REACH = 4.0


def _fp8_error(values: torch.Tensor, *, known: bool) -> torch.Tensor:
    """With a scale for each group that fits its largest value, or is the next power of two.

    A group that a kernel is `known` to hold loses nothing if both scales are the same and its values are FP8's.
    """
    groups = _grouped(values, _FP8_GROUP)
    scale = groups.abs().amax(-1, keepdim=True) / _FP8_MAX
    error = torch.maximum(groups.abs() / 16, scale * 2.0**-9)
    if known:
        power = scale.log2().round().exp2()
        held = (groups / power).to(torch.float8_e4m3fn).double() * power == groups
        error = error.masked_fill((held & ((scale / power - 1).abs() < 1e-12)).all(-1, keepdim=True), 0.0)
    return error.flatten(1)[:, : values.shape[1]]


def _fp4_error(values: torch.Tensor, input_scale: torch.Tensor) -> torch.Tensor:
    """Half a step of FP4, under a block scale that was rounded to e4m3 and may be subnormal."""
    groups = _grouped(values, _FP4_GROUP).abs()
    scale = groups.amax(-1, keepdim=True) / _FP4_MAX * 17 / 16
    error = (groups / 4).clamp(scale / 4, scale) + _FP4_MAX * 2.0**-10 * input_scale.double().max()
    return error.flatten(1)[:, : values.shape[1]]


@attrs.frozen
class _Arithmetic:
    """What one kernel may do to one layer."""

    w: Any
    dtype: torch.dtype
    activation_rounding: Collection[str]

    def rounding(self, values: torch.Tensor) -> torch.Tensor:
        limits = torch.finfo(self.dtype)
        return limits.eps / 2 * values.abs().clamp_min(limits.smallest_normal)

    def quantization(self, values: torch.Tensor, name: str) -> torch.Tensor:
        """The noise of the activations that meet the weights `name`."""
        error = torch.zeros_like(values)
        if "fp8" in self.activation_rounding:
            error = _fp8_error(values, known=name == "w13")
        if "fp4" in self.activation_rounding:
            error = torch.maximum(error, _fp4_error(values, getattr(self.w, f"{name}_input_scale")))
        return error.square()

    def gemm(
        self, linear: Linear, rows: torch.Tensor, noise: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The result, the noise that reaches it, and the error of its sum and of rounding it to x's dtype."""
        result, squares = linear(rows), linear.matrix.square().T
        spread, noise = rows.square() @ squares, noise @ squares
        if layer_of(self.w).weight_dtype == "fp8":
            noise += (torch.finfo(self.dtype).eps / 2) ** 2 * spread  # Weights dequantized to x's dtype.
        step = accumulation_step(rows.shape[1], fp8=not {"fp8", "fp4"}.isdisjoint(self.activation_rounding))
        # The bias may be what the accumulator starts from.
        error = step * ((result - linear.bias).abs() + 2 * spread.sqrt() + linear.bias.abs())
        return result, noise, error + self.rounding(result.abs() + error)


def _through(
    function: Callable[[torch.Tensor, Activation], torch.Tensor],
    values: torch.Tensor,
    noise: torch.Tensor,
    activation: Activation,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The function and its noise. The slope at the value itself would miss a limit that the error can cross."""
    result, reach = function(values, activation), _REACH * noise.sqrt()
    below, above = ((function(values + step, activation) - result).abs() for step in (-reach, reach))
    return result, (torch.maximum(below, above) / _REACH).square()


def _hidden(arithmetic: _Arithmetic, gate_up: Linear, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The input of the second GEMM, and its noise."""
    activation = layer_of(arithmetic.w).activation
    both, noise, error = arithmetic.gemm(gate_up, x, arithmetic.quantization(x, "w13"))
    (gate, up), (gate_noise, up_noise) = both.chunk(2, dim=1), (noise + error.square()).chunk(2, dim=1)
    left, left_noise = _through(gate_factor, gate, gate_noise, activation)
    right, right_noise = _through(up_factor, up, up_noise, activation)
    h = left * right
    exp_error = EXP_STEP * (2 + (activation.alpha * gate.clamp_max(activation.limit)).abs()) * h.abs()
    noise = left_noise * (right.square() + right_noise) + left.square() * right_noise
    return h, noise + (exp_error + arithmetic.rounding(h)).square() + arithmetic.quantization(h, "w2")


def _bound(inputs: Inputs, arithmetic: _Arithmetic) -> torch.Tensor:
    x = inputs["x"].double()
    out, noise, error = (torch.zeros(x.shape, dtype=torch.float64, device=x.device) for _ in range(3))
    # The fp32 sum of a token's weighted rows.
    combine_step = (layer_of(arithmetic.w).routing.top_k + 1) * FP32_STEP
    for visit in visits(inputs):
        h, h_noise = _hidden(arithmetic, visit.gate_up, x[visit.tokens])
        rows, row_noise, row_error = arithmetic.gemm(visit.down, h, h_noise)
        weights = visit.weights.abs()
        # A token that names an expert twice gets the same error twice, which is no independent one.
        repeats = visit.tokens.bincount()[visit.tokens, None]
        out.index_add_(0, visit.tokens, visit.weights * rows)
        noise.index_add_(0, visit.tokens, repeats * weights.square() * row_noise)
        weighting = (visit.weight_error + combine_step * weights) * rows.abs()
        error.index_add_(0, visit.tokens, weights * row_error + weighting)
    error += _REACH * noise.sqrt()
    # A token that none of this rank's experts serves must be exactly zero.
    return (error + arithmetic.rounding(out.abs() + error)).masked_fill(error == 0, 0.0)


@torch.no_grad()
def apply_tolerance(
    dtype: torch.dtype, *, inputs: Inputs, activation_rounding: Collection[str] | None = None, **shape: Any
) -> Tolerance:
    """A bound for each element of a finalized `moe.apply`, given a kernel's arguments before any weight preprocessor.

    `activation_rounding` defaults to that trait of the plan's kernel.
    """
    if activation_rounding is None:
        spec = KernelRegistry.get().get_by_name(inputs["plan"]["apply_kernel_name"])
        activation_rounding = spec.traits.get("activation_rounding", ()) if spec else ()
    bound = _bound(inputs, _Arithmetic(inputs["w"], inputs["x"].dtype, activation_rounding))
    return Tolerance(finite_part(bound), 0.0)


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
_GPU_BATCHES = (2, 19, 100, 180, 300, 700, 4096)

_ENDS = ("weight", "weight_scale", "weight_scale_inv", "weight_scale_2", "weight_bias")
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
    "Llama-4's sizes": ((33, 16, 1, 5120, 1024), {"ep_size": 4, "ep_rank": 1}),
}


@attrs.frozen
class _Cases:
    """Builds the cases that one kernel accepts, in one weight format."""

    spec: KernelSpec
    signature: FormatSignature
    weight_dtype: str
    sizes: tuple[int, ...]  # all of _KEYS but the first

    def takes(self, params: Params) -> bool:
        return not misfits(self.spec, traits=_problem(self.signature, params).traits)

    def resized(self, *sizes: int) -> "_Cases":
        return attrs.evolve(self, sizes=sizes)

    def _shape(self, tokens: int) -> dict[str, Any]:
        shape: dict[str, Any] = dict(zip(_KEYS, (tokens, *self.sizes), strict=True))
        for key, trait in ("hidden_size", "hidden_alignment"), ("intermediate_size", "ispp_alignment"):
            step = math.lcm(
                min(self.spec.traits.get(trait) or [1]), {"mxfp4": 32, "nvfp4": 16}.get(self.weight_dtype, 1)
            )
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
    routes: list[Params] = [_SECOND_RANK, {"values": "nan_rows"}, *({"topk_ids": ids} for ids in _IDS[1:])]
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
    far += [("w.w2_weight_scale", 0)] if cases.weight_dtype.endswith("fp4") else []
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
    few, tokens, *_, many, most = _GPU_BATCHES
    yield from _together(cases, (few, tokens, many))
    yield from cases.case("extreme", tokens, {"values": "extreme"}, *_EVERY)
    # Long reductions, which a kernel is tempted to split in small batches.
    yield from _invariance(cases.resized(32, 4, 2048, 768), 1, 64, 300, 1100)
    yield from cases.resized(32, 4, 1024, 512).case("long sums", 1, {}, *_EVERY)
    yield from cases.case("CUDA graph", tokens, run=replayed_on_other_routes)
    if main:
        narrow, absent = cases.resized(8, 2, 128, 128), {"topk_ids": "absent", "int64_ids": True}
        yield from narrow.case("more tokens than a grid axis", 70001)
        yield from narrow.case("more tokens than a grid axis, absent experts", 70001, absent)
    if not main or _has_faster_twin(cases.spec):
        return
    for count in sorted({*_GPU_BATCHES} - {few, tokens, many}):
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
    elif main:
        yield from _together(cases, (few, tokens, many))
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
        yield from _alone(cases, 2, 7)
        yield from _layouts(cases, 7)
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


# The cost and the definition.


def _matrix_bytes(weight_dtype: str, rows: int, columns: int, dtype: torch.dtype) -> int:
    """With its scales."""
    if weight_dtype == "unquant":
        return rows * columns * dtype.itemsize
    if weight_dtype == "fp8":
        return rows * columns + 4 * ceil_div(rows, FP8_BLOCK[0]) * ceil_div(columns, FP8_BLOCK[1])
    return rows * (columns // 2 + columns // FORMATS[weight_dtype].block)


def layer_cost(signature: FormatSignature, params: Params) -> Cost:
    """For tokens that choose evenly: only the experts that some token is expected to choose are read."""
    problem, dtype = layer_problem(params), role_dtype(signature, "x")
    layer, tokens = problem.layer, problem.router.tokens
    H, inner, chance = layer.hidden, layer.inner, layer.routing.top_k / layer.experts
    used = layer.local_experts * (1 - (1 - chance) ** tokens)
    expert = 2 * _matrix_bytes(layer.weight_dtype, inner, H, dtype) + _matrix_bytes(layer.weight_dtype, H, inner, dtype)
    expert += (2 * inner + H) * problem.bias.itemsize if problem.bias else 0
    routing = layer.experts * (problem.logits_dtype or dtype).itemsize
    if problem.ids:
        routing = layer.routing.top_k * (problem.ids_dtype.itemsize + problem.weights_dtype.itemsize)
    moved = {"w": round(used * expert), "routing": tokens * routing}
    moved |= dict.fromkeys(("x", "out"), tokens * H * dtype.itemsize)
    flops = round(tokens * chance * layer.local_experts * 6 * H * inner)
    return Cost(flops, moved, "fp8" if layer.weight_dtype == "fp8" else dtype_name(dtype))


def _keys_for(call: Params, platform: PlatformInfo) -> dict[str, Any]:
    """The shape keys that make a call request a shape class's options. An older capture has none of them."""
    keys = {name: call[name] for name in ("weight_dtype", "internal_activation_dtype", "activation") if name in call}
    return keys | ({"bias": "fp32"} if call.get("supports_bias") else {})


def _shapes(rows: Iterable[tuple[int, ...]]) -> list[dict[str, Any]]:
    return [dict(zip(_KEYS, row, strict=True)) for row in rows]


@attrs.frozen(kw_only=True)
class _LayerDefinition(OpDefinition):
    def shapes_for(self, spec: KernelSpec, shapes: Iterable[Params]) -> list[dict[str, Any]]:
        """A kernel that always quantizes its activations takes only a layer that allows it."""
        quantizes = "input" not in spec.traits.get("internal_activation_dtype", ["input"])
        allowed = {"internal_activation_dtype": "fp8"} if quantizes else {}
        return [shape | allowed | shape for shape in super().shapes_for(spec, shapes)]


register_definition(
    _LayerDefinition(
        family="moe",
        mode="apply",
        generator=MoeInputGenerator,
        tolerance=apply_tolerance,
        standard_shapes=sized(
            _shapes((tokens, 32, 4, 1024, 768) for tokens in (1, *_GPU_BATCHES[1:])),
            cpu=_shapes([(1, 8, 2, 128, 128), (19, 8, 3, 256, 160)]),
            interpreter=_shapes([(1, 4, 2, 256, 128)]),
        ),
        # Qwen3-30B-A3B's layer.
        timing_shapes=sized(
            _shapes((tokens, 128, 8, 2048, 768) for tokens in (1, 64, 4096)),
            cpu=_shapes((tokens, 8, 2, 256, 128) for tokens in (1, 64)),
            interpreter=_shapes([(1, 4, 2, 128, 64)]),
        ),
        hazards=edge_cases,
        formats=lambda platform: {"bf16": BF16, "fp16": FP16, "fp32": FP32},
        headline=("bf16",),
        variant_trait="weight_dtype",
        variants=WEIGHT_DTYPES,
        problem=_problem,
        keys_for=_keys_for,
        planned=True,
        cost=layer_cost,
        # The reference declares these for `moe_plan` to read. It judges a kernel that has any part of them.
        layout_traits=frozenset(
            {"weight_dtype", "fp8_scale_block_shape", "routing_mode"}
            | {"supports_all_to_all_ep", "supports_deferred_finalize"}
        ),
        adapt=adapt,
        prepare=prepare,
        canonical=canonical,
        for_reference=for_reference,
        output_dtypes=lambda inputs: (inputs["x"].dtype,),
        evaluate=evaluate,
    )
)
