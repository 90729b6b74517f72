"""Registers `moe.apply` and the two routers."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import attrs
import torch

from tokenspeed_kernel.numerics import class_keys
from tokenspeed_kernel.numerics.definition import OpDefinition, Params, dtype_name, register_definition, sized
from tokenspeed_kernel.numerics.moe import calls, exact, problem, routers
from tokenspeed_kernel.numerics.moe.bound import apply_tolerance
from tokenspeed_kernel.numerics.moe.generator import MoeInputGenerator
from tokenspeed_kernel.numerics.moe.hazards import GPU_BATCHES, KEYS, hazards
from tokenspeed_kernel.ops.moe.formats import LOGIT_DTYPES, WEIGHT_DTYPES, router_signature, signature
from tokenspeed_kernel.registry import KernelSpec


def _shapes(rows: Iterable[tuple[int, ...]]) -> list[dict[str, Any]]:
    return [dict(zip(KEYS[: len(row)], row, strict=True)) for row in rows]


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
            _shapes((tokens, 32, 4, 1024, 768) for tokens in (1, *GPU_BATCHES[1:])),
            cpu=_shapes([(1, 8, 2, 128, 128), (19, 8, 3, 256, 160)]),
            interpreter=_shapes([(1, 4, 2, 256, 128)]),
        ),
        # Qwen3-30B-A3B's layer.
        timing_shapes=sized(
            _shapes((tokens, 128, 8, 2048, 768) for tokens in (1, 64, 4096)),
            cpu=_shapes((tokens, 8, 2, 256, 128) for tokens in (1, 64)),
            interpreter=_shapes([(1, 4, 2, 128, 64)]),
        ),
        hazards=hazards,
        formats=lambda platform: {dtype_name(dtype): signature(dtype) for dtype in LOGIT_DTYPES},
        headline=("bf16",),
        variant_trait="weight_dtype",
        variants=WEIGHT_DTYPES,
        traits=problem.layer_traits,
        recorded_sizes=problem.recorded_sizes,
        keys_for=class_keys.moe,
        planned=True,
        cost=problem.layer_cost,
        # The reference declares these for `moe_plan` to read. It judges a kernel that has any part of them.
        layout_traits=frozenset(
            {"weight_dtype", "fp8_scale_block_shape", "routing_mode"}
            | {"supports_all_to_all_ep", "supports_deferred_finalize"}
        ),
        adapt=calls.adapt,
        prepare=calls.prepare,
        canonical=calls.canonical,
        for_reference=calls.for_reference,
        output_dtypes=lambda inputs: (inputs["x"].dtype,),
        evaluate=exact.evaluate,
    )
)


def _register_router(mode: str, ids: torch.dtype, experts: int) -> None:
    register_definition(
        OpDefinition(
            family="moe",
            mode=mode,
            generator=routers.RouterInputGenerator,
            tolerance=routers.tolerance,
            standard_shapes=sized(
                _shapes([(1, 1, 1), (1, 128, 8), (33, 16, 1), (3, 60, 4), (300, 384, 8), (4099, 512, 10)]),
                cpu=_shapes([(1, 1, 1), (3, 60, 4), (33, 384, 10)]),
                interpreter=_shapes([(1, 1, 1), (3, 60, 4)]),
            ),
            timing_shapes=sized(
                _shapes((tokens, experts, 8) for tokens in (1, 64, 4096)), interpreter=_shapes([(1, experts, 8)])
            ),
            hazards=routers.hazards,
            formats=lambda platform: {dtype_name(dtype): router_signature(dtype) for dtype in LOGIT_DTYPES},
            headline=("bf16",),
            traits=partial(problem.router_traits, routers.SCORING[mode]),
            features=problem.router_features,
            cost=partial(problem.router_cost, routers.SCORING[mode]),
            canonical=routers.canonical,
            for_reference=lambda inputs: {name: value for name, value in inputs.items() if name != "enable_pdl"},
            output_dtypes=lambda inputs: (torch.float32, ids),
            evaluate=routers.evaluate,
        )
    )


_register_router("softmax_topk", torch.int64, 128)
_register_router("sigmoid_bias_topk", torch.int32, 256)
