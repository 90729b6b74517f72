"""What `moe_plan`, `moe_process_weights` and `moe_apply` do around a kernel, and the ways in which cases call one."""

from collections.abc import Callable
from typing import Any

import torch

from tokenspeed_kernel.numerics.definition import Inputs
from tokenspeed_kernel.numerics.harness.runners import (
    KernelFault,
    SkipCase,
    outputs_of,
    replayed_after_other_calls,
    require_memory,
)
from tokenspeed_kernel.numerics.moe.routing import route
from tokenspeed_kernel.ops.moe.layer import correction_bias_of, layer_of
from tokenspeed_kernel.ops.moe.plan import choice
from tokenspeed_kernel.registry import KernelSpec

Kernel = Callable[..., Any]

PER_TOKEN = ("x", "router_logits", "topk_weights", "topk_ids")
_LARGER_BATCH = 1024


def adapt(inputs: Inputs, source: KernelSpec, target: KernelSpec | None) -> Inputs:
    """Names the target in the plan, and routes for it if it cannot."""
    if target is None:
        return inputs
    plan = inputs["plan"] | choice(inputs["plan"], target)
    if plan["support_routing"] or inputs["topk_ids"] is not None:
        return inputs | {"plan": plan}
    weights, ids, _ = route(inputs["router_logits"], correction_bias_of(inputs["w"]), layer_of(inputs["w"]).routing)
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
    return inputs | {name: inputs[name].repeat(times, 1) for name in PER_TOKEN if inputs.get(name) is not None}


def _on_the_first_experts(inputs: Inputs) -> Inputs:
    for name in PER_TOKEN:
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
