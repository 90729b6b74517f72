"""What it takes to call a registered kernel on a case: its definition, its inputs and its launch."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from tokenspeed_kernel.numerics.definition import Case, Inputs, OpDefinition, find_definition
from tokenspeed_kernel.numerics.inputs import Device, get_input_generator
from tokenspeed_kernel.numerics.runners import map_tensors
from tokenspeed_kernel.registry import (
    KernelRegistry,
    KernelSpec,
)
from tokenspeed_kernel.signature import FormatSignature

Config = Mapping[str, Any] | None
"""A launch configuration, or None for the kernel's own choice."""


def definition_of(spec: KernelSpec) -> OpDefinition:
    """The definition of a kernel's op, or an empty one."""
    return find_definition(spec.family, spec.mode) or OpDefinition(family=spec.family, mode=spec.mode)


def main_dtype(signature: FormatSignature) -> Any:
    """The storage dtype of the first role."""
    return signature.roles[0][1].storage_dtype if signature.roles else torch.bfloat16


def make_inputs(
    spec: KernelSpec,
    signature: FormatSignature,
    case: Case,
    *,
    device: Device = None,
    seed: int = 42,
    dtype: torch.dtype | None = None,
) -> Inputs:
    """A case's keyword arguments, prepared and laid out as this kernel likes best unless the case says otherwise.

    `dtype` is what the generator is told; the default is that of the signature's first role.
    """
    return definition_of(spec).prepare(generate_inputs(spec, signature, case, device, seed, dtype), spec)


def generate_inputs(
    spec: KernelSpec, signature: FormatSignature, case: Case, device: Device, seed: int, dtype: torch.dtype | None
) -> Inputs:
    generator = get_input_generator(
        spec.family,
        spec.mode,
        dtype or main_dtype(signature),
        spec.traits,
        format_signature=signature,
        device=device,
        seed=seed,
    )
    inputs = definition_of(spec).adapt(generator.generate(**case.params), spec, spec)
    return map_tensors(inputs, lambda name, tensor: case.layouts[name](tensor) if name in case.layouts else tensor)


def cloned(inputs: Inputs) -> Inputs:
    return map_tensors(inputs, lambda _, tensor: tensor.clone())


def copy_inputs(spec: KernelSpec, inputs: Inputs) -> Inputs:
    """Unprepared inputs in new memory, laid out again as the kernel likes best."""
    return definition_of(spec).adapt(cloned(inputs), spec, spec)


def launcher(spec: KernelSpec, config: Config = None) -> Callable[..., Any]:
    impl = KernelRegistry.get().get_impl(spec.name)
    if impl is None:
        raise ValueError(f"The implementation of kernel {spec.name!r} is missing from the registry")
    return impl if config is None else functools.partial(impl, config=config)
