"""The inputs, truth, bound and cases of `moe.softmax_topk` and `moe.sigmoid_bias_topk`."""

from collections.abc import Iterator
from typing import Any

import torch

from tokenspeed_kernel.numerics import layouts
from tokenspeed_kernel.numerics.definition import Case, Inputs
from tokenspeed_kernel.numerics.harness.runners import (
    KernelFault,
    batch_invariant,
    in_cuda_graph,
    on_side_stream,
    outputs_of,
)
from tokenspeed_kernel.numerics.inputs import InputGenerator
from tokenspeed_kernel.numerics.moe.logits import router_inputs
from tokenspeed_kernel.numerics.moe.problem import LOGITS, router_features, router_problem
from tokenspeed_kernel.numerics.moe.routing import Routes, route
from tokenspeed_kernel.numerics.tolerance import Tolerance
from tokenspeed_kernel.ops.moe.formats import router_signature
from tokenspeed_kernel.ops.moe.layer import Routing
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import KernelSpec
from tokenspeed_kernel.signature import FormatSignature

SCORING = {"softmax_topk": "softmax", "sigmoid_bias_topk": "sigmoid"}


class RouterInputGenerator(InputGenerator):
    def generate(self, **shape: Any) -> Inputs:
        problem = router_problem(SCORING[self.op_mode], shape)
        routing, (logits, bias) = problem.routing, router_inputs(self, problem, self.dtype)
        inputs = {"router_logits": logits, "topk": routing.top_k, "routed_scaling_factor": routing.scale}
        inputs |= {"enable_pdl": True} if problem.enable_pdl else {}
        if routing.scoring == "softmax":
            return inputs | {"renormalize": routing.normalize}
        groups = {"n_group": routing.groups, "topk_group": routing.chosen_groups}
        return inputs | groups | {"correction_bias": bias, "normalize_topk_weights": routing.normalize}


def _routes(inputs: Inputs) -> Routes:
    top_k, scale = inputs["topk"], inputs["routed_scaling_factor"]
    if "renormalize" in inputs:
        return route(inputs["router_logits"], None, Routing(top_k, "softmax", inputs["renormalize"], scale))
    groups = inputs["n_group"], inputs["topk_group"]
    routing = Routing(top_k, "sigmoid", inputs["normalize_topk_weights"], scale, *groups)
    return route(inputs["router_logits"], inputs["correction_bias"], routing)


def evaluate(inputs: Inputs) -> tuple[torch.Tensor, torch.Tensor]:
    return _routes(inputs)[:2]


def tolerance(dtype: torch.dtype, *, inputs: Inputs, **shape: Any) -> tuple[Tolerance, Tolerance]:
    """The ids are exact, and so is their order."""
    return Tolerance(_routes(inputs).error.nan_to_num(nan=0.0), 0.0), Tolerance(0.0, 0.0)


def canonical(result: Any, inputs: Inputs) -> Any:
    """A row without a finite logit may have any weights, and any ids that are valid and distinct."""
    logits, outputs = inputs["router_logits"], outputs_of(result)
    if [output.shape for output in outputs] != [(len(logits), inputs["topk"])] * 2:
        return result
    ids = outputs[1].sort().values
    if bool((ids[:, 0] < 0).any() | (ids[:, -1] >= logits.shape[1]).any() | (ids.diff() == 0).any()):
        raise KernelFault("gave a token an id that is out of range, or the same id twice")
    return [output.masked_fill(~logits.isfinite().any(1, keepdim=True), 0) for output in outputs]


def _shape(tokens: int, num_experts: int, top_k: int) -> dict[str, int]:
    return {"tokens": tokens, "num_experts": num_experts, "top_k": top_k}


def _cases(spec: KernelSpec, main: bool, platform: PlatformInfo) -> Iterator[Case]:
    sigmoid = SCORING[spec.mode] == "sigmoid"
    base = _shape(10, 24, 5) if platform.is_cpu else _shape(67, 160, 6)
    groups = {"n_group": 4 if platform.is_cpu else 8, "topk_group": 2} if sigmoid else {}
    every = {"normalize": False, "routed_scaling_factor": 2.5, **groups}
    yield Case(base, every | {"logits": "nonfinite"}, name="every option", layouts={"router_logits": layouts.strided})
    if not main:
        return
    yield Case(base, {"normalize": False}, name="not normalized")
    yield Case(base, {"routed_scaling_factor": 2.5}, name="scaled")
    yield Case(base, {"enable_pdl": True}, name="pdl")
    for pattern in LOGITS[2:]:
        yield Case(base, {"logits": pattern}, name=f"{pattern} logits")
    yield Case(_shape(3, 5, 5), name="every expert")
    if sigmoid:
        yield Case(base, groups | {"correction_bias": "bf16"}, name="groups")
        yield Case(base, groups | {"logits": "ties"}, name="tied groups")
        yield Case(base, {"correction_bias": None}, name="no bias")
        yield Case(_shape(3, 6, 2), {"n_group": 6, "topk_group": 3}, name="groups of one")
    if "determinism" in spec.tags:
        yield Case(base, groups, name="batch invariance", run=batch_invariant({"router_logits": 0}, (1, 3)))
    if platform.is_cpu:
        return
    for layout in layouts.padded, layouts.misaligned, layouts.odd_pitch, layouts.transposed, layouts.broadcast:
        placed = {"router_logits": layout, "correction_bias": layouts.misaligned}
        yield Case(base, every, name=layout.__name__, layouts=placed)
    if sigmoid:
        deepseek = {"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5}
        yield Case(_shape(4096, 256, 8), deepseek, name="DeepSeek-V3")
    yield Case(_shape(70001, 24, 2), every, name="more tokens than a grid axis")
    for axis in 0, 1:
        yield Case(base, every, name=f"past 2^31 in axis {axis}", layouts={"router_logits": layouts.far(axis)})
    if spec.solution != "reference":
        yield Case(base, every, name="side stream", run=on_side_stream)
        yield Case(base, every, name="CUDA graph", run=in_cuda_graph)


def hazards(spec: KernelSpec, signature: FormatSignature, platform: PlatformInfo) -> list[Case]:
    """The logits' dtype changes only how they are loaded, so one signature meets most cases: bf16 if possible."""
    bf16 = router_signature(torch.bfloat16)
    main = signature == bf16 or bf16 not in spec.format_signatures
    return [case for case in _cases(spec, main, platform) if router_features(case.params) <= spec.features]
