"""A layer's MLP or experts, and a model's head, on the public ops. `calls.py` lists the same calls."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import tokenspeed_kernel as tk
from tokenspeed_kernel.ops.moe.formats import ROUTING_MODES
from tokenspeed_kernel.registry import KernelRegistry
from tokenspeed_kernel.workloads.model import Experts, Mlp, Model
from tokenspeed_kernel.workloads.weights import Maker, Norm, Projection, expert_layer

# `sample` compiles for each mix of numbers and tensors among its settings, and not for their values or for None.
SAMPLING_FORMS = ("numbers", "tensors")
_FILTERS = {"temperature": 0.8, "top_k": 2, "top_p": 0.9, "min_p": 0.05}


class MlpBlock:
    def __init__(self, mlp: Mlp, make: Maker) -> None:
        self._gate_up, self._down = Projection(mlp.gate_up, make), Projection(mlp.down, make)
        self._norm = Norm(make.hidden_size, make, self._gate_up)

    def __call__(self, x: Tensor, residual: Tensor, pdl: bool) -> Tensor:
        return self.after_norm(*self._norm(x, residual, pdl=pdl), pdl)

    def after_norm(self, x: Tensor, scales: Tensor | None, pdl: bool) -> Tensor:
        gate_up, down = self._gate_up(x, scales, pdl=pdl), self._down
        if down.linear.is_fp8:
            return down(*tk.act_and_mul_quantize_fp8(gate_up, "silu", enable_pdl=pdl, **down.fused), pdl=pdl)
        return down(tk.silu_and_mul(gate_up, enable_pdl=pdl), pdl=pdl)


class ExpertBlock:
    def __init__(self, e: Experts, make: Maker) -> None:
        self._e, self._norm = e, Norm(make.hidden_size, make)
        self._router = Projection(e.router, make, torch.float32 if e.groups else None)
        self._plan, self._w = expert_layer(e, make)
        self._shared = MlpBlock(e.shared, make) if e.shared else None

    def __call__(self, x: Tensor, residual: Tensor, pdl: bool) -> Tensor:
        x, _ = self._norm(x, residual, pdl=pdl)
        out = tk.moe_apply(self._plan, x, self._w, self._router(x, pdl=pdl), enable_pdl=pdl)
        assert isinstance(out, Tensor)  # three only without do_finalize
        return out if self._shared is None else out + self._shared.after_norm(x, None, pdl)

    def route_first(self, x: Tensor, pdl: bool) -> None:
        """The experts as an engine runs them that calls the router itself."""
        e, logits = self._e, self._router(x, pdl=pdl)
        if e.groups:
            weights, ids = tk.moe_sigmoid_bias_topk(
                *(logits, self._w.routing_config["correction_bias"], e.top_k),
                routed_scaling_factor=e.routed_scaling_factor,
                normalize_topk_weights=e.normalize,
                n_group=e.groups[0],
                topk_group=e.groups[1],
                enable_pdl=pdl,
            )
        else:
            weights, ids = tk.moe_softmax_topk(logits, e.top_k, renormalize=e.normalize, enable_pdl=pdl)
        tk.moe_apply(self._plan, x, self._w, logits, weights, ids, enable_pdl=pdl)

    @property
    def takes_routes(self) -> bool:
        spec = KernelRegistry.get().get_by_name(self._plan["apply_kernel_name"])
        return spec is not None and "precomputed_topk" in spec.traits.get("routing_mode", ROUTING_MODES)


class Head:
    def __init__(self, model: Model, make: Maker) -> None:
        self._model, self._make = model, make
        self._norm, self._weight = Norm(model.hidden_size, make), Projection(model.head, make)

    def __call__(self, x: Tensor, residual: Tensor, pdl: bool) -> Tensor:
        """Takes the best tokens, and returns the logits."""
        logits = self._weight(*self._norm(x, residual, pdl=pdl), pdl=pdl)
        if self._model.tp > 1:  # as if gathered from the ranks
            logits = logits.repeat(1, self._model.tp)[:, : self._model.vocab_size]
        tk.argmax(logits, enable_pdl=pdl)
        return logits

    def sample(self, logits: Tensor, form: str, pdl: bool) -> None:
        """The seeds and offsets are always tensors, as a CUDA graph needs."""
        rows, full = len(logits), self._make.full
        settings: dict[str, Any] = dict(_FILTERS)
        if form == "tensors":
            dtypes = {int: torch.int32, float: torch.float32}
            settings = {name: full(value, rows, dtype=dtypes[type(value)]) for name, value in settings.items()}
        seed, offset = full(1, rows, dtype=torch.int64), full(1, rows, dtype=torch.int32)
        tk.sample(logits, **settings, seed=seed, offset=offset, enable_pdl=pdl)
