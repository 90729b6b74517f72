"""Input generators, and access to the generator and shapes of an op's definition."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from tokenspeed_kernel.numerics.definition import Params, amend_definition, find_definition, sized
from tokenspeed_kernel.signature import FormatSignature

__all__ = [
    "InputGenerator",
    "get_benchmark_shapes",
    "get_input_generator",
    "get_standard_shapes",
    "set_benchmark_shapes",
    "set_input_generator",
    "set_standard_shapes",
]

Device = torch.device | str | None


def default_device(device: Device) -> torch.device | str:
    if device is not None:
        return device
    return "cuda" if torch.cuda.is_available() else "cpu"


class InputGenerator:
    """Makes a kernel's keyword arguments. `traits` are the kernel's; draw every random value from `rng`."""

    def __init__(
        self,
        op_family: str,
        op_mode: str,
        dtype: torch.dtype,
        traits: Mapping[str, Any],
        *,
        format_signature: FormatSignature | None = None,
        device: Device = None,
        seed: int = 42,
    ) -> None:
        self.op_family = op_family
        self.op_mode = op_mode
        self.dtype = dtype
        self.traits = traits
        self.format_signature = format_signature
        self.device = default_device(device)
        holds_values = torch.device(self.device).type != "meta"
        self.rng = torch.Generator(device=self.device if holds_values else "cpu").manual_seed(seed)

    def generate(self, **shape: Any) -> dict[str, Any]:
        raise NotImplementedError(f"{type(self).__name__} must implement generate(**shape)")

    def normal(self, *size: int) -> torch.Tensor:
        """Standard normal fp32 values."""
        return torch.randn(size, generator=self.rng, device=self.device, dtype=torch.float32)

    def uniform(self, *size: int) -> torch.Tensor:
        """fp32 values in [0, 1)."""
        return torch.rand(size, generator=self.rng, device=self.device, dtype=torch.float32)

    def signs(self, *size: int) -> torch.Tensor:
        """fp32 values of -1 and 1."""
        return (self.uniform(*size) < 0.5).float() * 2 - 1

    def within(self, size: float, *shape: int) -> torch.Tensor:
        """fp32 values from -size to size."""
        return (self.uniform(*shape) * 2 - 1) * size

    @staticmethod
    def hints(params: Params) -> dict[str, Any]:
        return {"enable_pdl": True} if params.get("enable_pdl") else {}


def set_input_generator(op_family: str, op_mode: str, generator_factory: Callable[..., InputGenerator]) -> None:
    if not callable(generator_factory):
        raise TypeError("generator_factory must be an InputGenerator subclass, or a function with its arguments")
    amend_definition(op_family, op_mode, generator=generator_factory)


def get_input_generator(
    op_family: str,
    op_mode: str,
    dtype: torch.dtype,
    traits: Mapping[str, Any],
    *,
    format_signature: FormatSignature | None = None,
    device: Device = None,
    seed: int = 42,
) -> InputGenerator:
    definition = find_definition(op_family, op_mode)
    if definition is None or definition.generator is None:
        raise KeyError(f"No input generator registered for {op_family}.{op_mode}; call set_input_generator")
    generator: InputGenerator = definition.generator(
        op_family, op_mode, dtype, traits, format_signature=format_signature, device=device, seed=seed
    )
    return generator


def set_standard_shapes(op_family: str, op_mode: str, shapes: Iterable[Params]) -> None:
    """Verify the op at these shapes, on every platform."""
    amend_definition(op_family, op_mode, standard_shapes=sized([dict(shape) for shape in shapes]))


def set_benchmark_shapes(op_family: str, op_mode: str, shapes: Iterable[Params]) -> None:
    """Time the op at these shapes, on every platform."""
    amend_definition(op_family, op_mode, timing_shapes=sized([dict(shape) for shape in shapes]))


def get_standard_shapes(op_family: str, op_mode: str) -> list[dict[str, Any]]:
    """The full-size shapes. A definition may give a CPU smaller ones."""
    definition = find_definition(op_family, op_mode)
    shapes = definition.standard_shapes(None) if definition else []
    if not shapes:
        raise KeyError(f"No standard shapes registered for {op_family}.{op_mode}; call set_standard_shapes")
    return shapes


def get_benchmark_shapes(op_family: str, op_mode: str) -> list[dict[str, Any]]:
    """The full-size shapes to time, or else the standard ones."""
    definition = find_definition(op_family, op_mode)
    return (definition.timing_shapes(None) if definition else []) or get_standard_shapes(op_family, op_mode)
