"""`moe_plan`, and which kernel a plan stands for on a given device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tokenspeed_kernel.ops.core.scalars import count, describe, flag
from tokenspeed_kernel.ops.moe import formats
from tokenspeed_kernel.platform import PlatformInfo, current_platform, platform_for_device
from tokenspeed_kernel.registry import KernelRegistry, KernelSpec, load_builtin_kernels, misfits
from tokenspeed_kernel.selection import NoKernelFoundError, SelectedKernel, Selector, select_kernel

Plan = Mapping[str, Any]
Traits = Mapping[str, object]

_OP = "moe_plan"
_UNQUANTIZED = ("unquantized", "bf16", "bfloat16", "fp16", "float16")
_TRAIT_KEYS = (
    "weight_dtype",
    "activation",
    "requires_deferred_finalize",
    "a2a_backend",
    "ep_size",
    "ispp",
    "fp8_scale_block_shape",
    "internal_activation_dtype",
    "with_bias",
    "routing_mode",
)
# With the kernel's name, these decide everything that is checked about a call.
REQUEST_KEYS = (*_TRAIT_KEYS, "input_dtype", "requested_solution", "override")


def moe_plan(
    weight_dtype: str,
    input_dtype: torch.dtype = torch.bfloat16,
    activation: str | None = None,
    requires_deferred_finalize: bool = False,
    a2a_backend: str | None = None,
    ep_size: int | None = None,
    ispp: int | None = None,
    fp8_scale_block_shape: Sequence[int] | None = None,
    internal_activation_dtype: str | None = None,
    with_bias: bool = False,
    deepep_group: Any = None,
    solution: str | None = None,
    *,
    routing_mode: str | None = None,
    process_group: Any = None,
    deepep_mode: Any = None,
    deepep_low_latency_max_num_tokens_per_gpu: int | None = None,
    override: str | None = None,
) -> dict[str, Any]:
    """Choose the kernel of a fused MoE layer for the current platform, before its weights exist.

    `weight_dtype` is "unquant", "fp8", "mxfp8", "mxfp4", "nvfp4", "int4" or "int8", and `ispp` is the intermediate
    size on one rank. In `fp8_scale_block_shape`, -1 is a whole side: (1, -1) is a scale for each channel. With
    `a2a_backend="torch"`, `moe_apply` exchanges tokens over `process_group` (by default the world). The plan's
    "support_routing" says whether the kernel itself routes; `moe_apply` takes logits either way.
    """
    if a2a_backend not in (None, "none", "deepep", "torch"):
        raise NotImplementedError(f"{_OP}: a2a_backend must be None, 'none', 'torch' or 'deepep', got {a2a_backend!r}")
    if not isinstance(input_dtype, torch.dtype):
        raise TypeError(f"{_OP}: input_dtype must be a torch.dtype, such as torch.bfloat16; got {input_dtype!r}")
    requires_deferred_finalize = flag(_OP, "requires_deferred_finalize", requires_deferred_finalize)
    if a2a_backend == "torch" and requires_deferred_finalize:
        raise ValueError(f"{_OP}: a2a_backend='torch' sums the experts' rows as it combines, so it cannot defer that")
    if process_group is not None and a2a_backend != "torch":
        raise ValueError(f"{_OP}: process_group is for a2a_backend='torch', but a2a_backend is {a2a_backend!r}")
    if a2a_backend == "torch" and process_group is None:
        process_group = deepep_group
    weight_dtype = "unquant" if weight_dtype in _UNQUANTIZED else weight_dtype
    plan = {
        "weight_dtype": one_of(_OP, "weight_dtype", weight_dtype, (*formats.WEIGHT_DTYPES, "mxint4")),
        "input_dtype": input_dtype,
        "activation": one_of(_OP, "activation", activation, (None, *formats.ACTIVATIONS)),
        "requires_deferred_finalize": requires_deferred_finalize,
        "a2a_backend": a2a_backend,
        "ep_size": _size("ep_size", ep_size),
        "ispp": _size("ispp", ispp),
        "fp8_scale_block_shape": _block_shape(fp8_scale_block_shape),
        "internal_activation_dtype": one_of(
            _OP, "internal_activation_dtype", internal_activation_dtype or "input", ("input", "fp8")
        ),
        "with_bias": flag(_OP, "with_bias", with_bias),
        "routing_mode": one_of(_OP, "routing_mode", routing_mode, (None, *formats.ROUTING_MODES)),
        "deepep_group": deepep_group,
        "process_group": process_group,
        "deepep_mode": deepep_mode,
        "deepep_low_latency_max_num_tokens_per_gpu": _size(
            "deepep_low_latency_max_num_tokens_per_gpu", deepep_low_latency_max_num_tokens_per_gpu
        ),
        "requested_solution": solution,
        "override": override,
    }
    return plan | choice(plan, _select(plan, current_platform(), traits_of(plan)).spec)


def traits_of(plan: Plan) -> dict[str, object]:
    return formats.plan_traits(**{key: plan[key] for key in _TRAIT_KEYS})


def choice(plan: Plan, spec: KernelSpec) -> dict[str, Any]:
    """The entries of a plan that follow from its kernel."""
    defers = plan["requires_deferred_finalize"] or True in spec.traits.get("supports_deferred_finalize", ())
    return {
        "apply_kernel_name": spec.name,
        "solution": spec.solution,
        "weight_preprocessor": spec.weight_preprocessor,
        "supports_deferred_finalize": defers and plan["a2a_backend"] != "torch",
        "support_routing": "kernel_routing" in spec.traits.get("routing_mode", ()),
    }


def check_plan(op: str, plan: object) -> None:
    if not isinstance(plan, Mapping) or not all(key in plan for key in (*REQUEST_KEYS, "apply_kernel_name")):
        raise TypeError(f"{op}: plan must be the dict that moe_plan returned, not this {type(plan).__name__}")


def kernel_on(
    op: str, plan: Plan, device: torch.device, needs: Traits | None = None
) -> tuple[SelectedKernel, dict[str, Any]]:
    """The kernel for tensors on `device`, and the entries of the plan that change with it.

    That is the plan's own, unless it cannot run there (a GPU kernel and CPU tensors, a library that has failed to load,
    or a kernel that cannot be built) or lacks what the layer `needs`, and the caller left the choice open.
    """
    kernel = registered(op, plan["apply_kernel_name"])
    is_open = not (plan["requested_solution"] or plan["override"])
    platform, signature = platform_for_device(device), formats.signature(plan["input_dtype"])
    found = misfits(kernel.spec, platform=platform, format_signature=signature, traits=traits_of(plan))
    traits = {**traits_of(plan), **(needs or {})}
    if needs:
        found += misfits(kernel.spec, platform=platform, format_signature=signature, traits=traits)
    is_lacking = needs and misfits(kernel.spec, traits=needs)
    if is_open and (is_lacking or any(misfit.kind in ("platform", "withdrawn") for misfit in found)):
        kernel = _select(plan, platform, traits)
        return kernel, choice(plan, kernel.spec)
    return kernel, {}


def fall_back(plan: Plan, device: torch.device, needs: Traits, name: str, reason: str) -> bool:
    """The kernel of this name could not be built. Says whether the plan now stands for another."""
    signature, traits = formats.signature(plan["input_dtype"]), {**traits_of(plan), **needs}
    return Selector("moe", "apply", signature, device=device, traits=traits).fall_back(name, reason)


def registered(op: str, name: str) -> SelectedKernel:
    load_builtin_kernels()
    registry = KernelRegistry.get()
    spec, impl = registry.get_by_name(name), registry.get_impl(name)
    if spec is None or impl is None:
        raise NoKernelFoundError(f"{op}: the plan's kernel {name!r} is not registered; make the plan again")
    return SelectedKernel(name, impl, spec)


def one_of(op: str, name: str, value: Any, allowed: Sequence[str | None]) -> Any:
    if not (value is None or isinstance(value, str)) or value not in allowed:
        raise ValueError(f"{op}: {name} must be one of {', '.join(map(repr, allowed))}; got {describe(value)}")
    return allowed[allowed.index(value)]  # a plain string, even for a member of a string enum


def _select(plan: Plan, platform: PlatformInfo, traits: Traits) -> SelectedKernel:
    load_builtin_kernels()
    return select_kernel(
        "moe",
        "apply",
        formats.signature(plan["input_dtype"]),
        platform=platform,
        traits=traits,
        solution=plan["requested_solution"],
        override=plan["override"],
    )


def _size(name: str, value: object) -> int | None:
    return None if value is None else count(_OP, name, value, 1)


def _block_shape(value: object) -> tuple[int, ...] | None:
    if value is None:
        return None
    if not isinstance(value, Sequence) or len(value) != 2:
        raise ValueError(f"{_OP}: fp8_scale_block_shape must be two sizes, such as (128, 128); got {describe(value)}")
    name = "each size in fp8_scale_block_shape that is not -1"
    return tuple(formats.ALL if size == formats.ALL else count(_OP, name, size, 1) for size in value)
