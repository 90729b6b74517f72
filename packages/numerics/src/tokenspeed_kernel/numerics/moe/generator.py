"""The arguments of an expert layer's kernel."""

import math
from typing import Any

import torch

from tokenspeed_kernel.numerics.definition import Inputs
from tokenspeed_kernel.numerics.inputs import InputGenerator
from tokenspeed_kernel.numerics.moe.bound import FP8_GROUP, FP8_MAX, grouped
from tokenspeed_kernel.numerics.moe.logits import router_inputs
from tokenspeed_kernel.numerics.moe.problem import LayerProblem, layer_problem, plan_request
from tokenspeed_kernel.numerics.moe.weights import expert_weights


def _held_by_fp8(groups: torch.Tensor) -> torch.Tensor:
    """Nearby values that quantize without error: FP8's own, times a power of two that makes the largest 448."""
    largest = groups.abs().amax(-1, keepdim=True)
    scale = (largest / FP8_MAX).log2().ceil().exp2()
    codes = (groups / scale).to(torch.float8_e4m3fn).float()
    return codes.where(groups.abs() < largest, FP8_MAX * groups.sign()) * scale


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
        groups = grouped(self.normal(problem.router.tokens, problem.layer.hidden), FP8_GROUP)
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
