"""One definition per op: its inputs, error bound, cost, formats and cases. Verification and benchmarks both read it."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import torch

from tokenspeed_kernel.platform import PlatformInfo, builtin_platform
from tokenspeed_kernel.signature import did_you_mean

if TYPE_CHECKING:
    from tokenspeed_kernel.numerics.comparison import ToleranceFn
    from tokenspeed_kernel.ops.core.arguments import Problem
    from tokenspeed_kernel.registry import KernelSpec
    from tokenspeed_kernel.signature import FormatSignature

__all__ = [
    "Case",
    "Cost",
    "Inputs",
    "OpDefinition",
    "Params",
    "Runner",
    "Shapes",
    "dtype_name",
    "dtype_option",
    "find_definition",
    "get_definition",
    "list_definitions",
    "meta",
    "register_definition",
    "sized",
    "sizes",
]

Inputs = dict[str, Any]
"""A kernel's keyword arguments."""
Params = Mapping[str, Any]
"""The sizes of a call, and any options."""
Shapes = Callable[[PlatformInfo | None], list[dict[str, Any]]]
"""Shapes sized for a platform. None asks for the full sizes."""
Runner = Callable[[Callable[..., Any], Inputs], Any]
"""Calls a kernel on its inputs in some particular way, and returns its result."""


@attrs.frozen
class Case:
    """One call of a kernel. The input generator receives `shape` and `options` as keywords."""

    shape: Params
    options: Params = attrs.field(factory=dict)
    name: str = attrs.field(default="", kw_only=True)
    match_nonfinite: bool = attrs.field(default=False, kw_only=True)
    """The right answer holds NaN or infinity on purpose, so the same value passes there under any tolerance."""
    layouts: Mapping[str, Callable[[torch.Tensor], torch.Tensor]] = attrs.field(factory=dict, kw_only=True)
    """A tensor's name, as `runners.tensors` gives it, to its place in memory. Absent tensors are ignored."""
    run: Runner | None = attrs.field(default=None, kw_only=True)
    """How to call the kernel, if not plainly."""
    config: Mapping[str, Any] | None = attrs.field(default=None, kw_only=True)
    """A launch configuration, if not the one that the kernel picks by itself."""

    @property
    def params(self) -> dict[str, Any]:
        return {**self.shape, **self.options}

    @property
    def label(self) -> str:
        return " ".join([*(f"{key}={value}" for key, value in self.shape.items()), self.name]).strip()


@attrs.frozen
class Cost:
    """The least work a call needs. `math` names the card's ceiling for `flops`, as `PlatformInfo.peak_tflops` does."""

    flops: int
    operand_bytes: Mapping[str, int]
    math: str | None = None

    @property
    def bytes(self) -> int:
        return sum(self.operand_bytes.values())


def sized(
    gpu: list[Any], cpu: list[Any] | None = None, interpreter: list[Any] | None = None, *, keys: Sequence[str] = ()
) -> Shapes:
    """Pick a list of shapes by platform. Each list defaults to the one before it. With `keys`, a shape is a tuple."""
    full, small, smallest = (
        [dict(zip(keys, shape, strict=True) if keys else shape) for shape in shapes]
        for shapes in (gpu, cpu or gpu, interpreter or cpu or gpu)
    )

    def shapes_for(platform: PlatformInfo | None) -> list[dict[str, Any]]:
        chosen = full
        if platform is not None and platform.is_cpu:
            chosen = smallest if "runtime:triton_interpreter" in platform.features else small
        return [dict(shape) for shape in chosen]

    return shapes_for


def sizes(params: Params, *keys: str, options: Collection[str] | None = None) -> tuple[int, ...]:
    """The named entries of a shape, which must be positive integers. `options` are the only other keys allowed."""
    if options is not None and (unknown := params.keys() - {*keys, *options}):
        raise ValueError(f"unknown shape keys {sorted(unknown)}; the keys are {', '.join([*keys, *sorted(options)])}")
    for key in keys:
        if key not in params:
            raise ValueError(f"shape {dict(params)} is missing {key!r}; give {', '.join(keys)}")
        if isinstance(params[key], bool) or not isinstance(params[key], int) or params[key] <= 0:
            raise ValueError(f"shape entry {key!r} must be a positive integer, got {params[key]!r}")
    return tuple(params[key] for key in keys)


def meta(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A tensor without memory, for `Op.problem`."""
    return torch.empty(tuple(shape), dtype=dtype, device="meta")


_DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "fp8": torch.float8_e4m3fn,
    "fp8-fnuz": torch.float8_e4m3fnuz,
    "e5m2": torch.float8_e5m2,
}


def dtype_name(dtype: torch.dtype) -> str:
    return next((name for name, known in _DTYPES.items() if known == dtype), str(dtype))


def dtype_option(value: object) -> torch.dtype:
    """A dtype, or its short name: shapes given as JSON cannot hold the former."""
    if isinstance(value, torch.dtype):
        return value
    if not isinstance(value, str) or value not in _DTYPES:
        raise ValueError(f"{value!r} is not a dtype; use one of {', '.join(_DTYPES)}")
    return _DTYPES[value]


@attrs.frozen(kw_only=True)
class OpDefinition:
    """What every kernel of an op is held to. Verifying needs `generator`, `tolerance` and `standard_shapes`."""

    family: str
    mode: str

    generator: Callable[..., Any] | None = None
    """Takes the arguments of `InputGenerator`, and gives one."""
    tolerance: ToleranceFn | None = None
    """The error bound of one call, given its inputs in the op's own layout."""
    standard_shapes: Shapes = lambda platform: []
    timing_shapes: Shapes = lambda platform: []
    widest_shapes: Sequence[Params] = ()
    """Those that take more shared memory than any of the others, for `tskernel compile`."""
    hazards: Callable[[KernelSpec, FormatSignature, PlatformInfo], list[Case]] = lambda spec, signature, platform: []
    """The cases beyond the standard shapes, at sizes that this kernel accepts."""

    formats: Callable[[PlatformInfo], dict[str, FormatSignature]] = lambda platform: {}
    """Short names for the op's signatures on a platform."""
    headline: tuple[str, ...] = ()
    """The formats that a benchmark shows by default."""
    variant_trait: str = ""
    variants: tuple[str, ...] = ()
    """Formats that are no part of a signature, but values of `variant_trait`, which is then a shape key too."""
    problem: Callable[[FormatSignature, Params], Problem] | None = None
    """For a built-in op: its `Op.problem` for such a call. `traits` and the tuning key follow from it."""
    traits: Callable[[FormatSignature, Params], dict[str, Any]] = attrs.field()
    """What the op requests from selection for such a call. Raises ValueError for a bad size or option."""
    features: Callable[[Params], frozenset[str]] = lambda params: frozenset()
    """What a kernel must declare to be given such a call's options."""
    feature_keys: Mapping[str, Params] = attrs.field(factory=dict)
    """For a feature, the options of a call that uses it."""
    cost: Callable[[FormatSignature, Params], Cost | None] = lambda signature, params: None
    recorded_sizes: Callable[[Params], dict[str, int]] | None = None
    """The sizes that the public op records for such a call. By default, the integers in every standard shape."""
    keys_for: Callable[[Params, PlatformInfo], dict[str, Any]] = lambda call, platform: {}
    """The reverse of `traits`, for tuning: from a call's recorded sizes and its traits, the shape keys it needs."""
    small_sizes: Mapping[str, int] = attrs.field(factory=dict)
    """For a recorded size that has an effect on a small call only if it is small too, such as a window: its limit."""
    planned: bool = False
    """A plan picks the kernel before any size is known, so a call's shape decides only how it is launched."""

    writes: frozenset[str] = frozenset()
    """The arguments that a kernel may write. Those that the reference also receives are compared as outputs."""
    layout_traits: frozenset[str] = frozenset()
    """The traits that `adapt` bridges, so that they need not agree between a kernel and its reference."""
    adapt: Callable[[Inputs, KernelSpec, KernelSpec | None], Inputs] = lambda inputs, source, target: inputs
    """Lays out the inputs of one kernel as another wants them; None stands for the op's own layout."""
    prepare: Callable[[Inputs, KernelSpec], Inputs] = lambda inputs, spec: inputs
    """What is done once before a kernel's calls, such as its weight preprocessor. It is neither timed nor watched."""
    canonical: Callable[[Any, Inputs], Any] = lambda result, inputs: result
    """Where a call has many right results, turns each into the same one. It may raise `KernelFault`."""
    for_reference: Callable[[Inputs], Inputs] = lambda inputs: inputs
    """Rewrites a call so that the reference gives an unrounded result, and drops hints that change no value."""
    output_dtypes: Callable[[Inputs], tuple[torch.dtype, ...]] | None = None
    """Needed when `for_reference` widens the result. The default is the reference's dtypes."""
    evaluate: Callable[[Inputs], Any] | None = None
    """The op in float64, sharing no code with the reference kernels. It is what checks them."""

    @traits.default
    def _traits_of_problem(self) -> Callable[[FormatSignature, Params], dict[str, Any]]:
        problem = self.problem
        return lambda signature, params: problem(signature, params).traits if problem else {}

    @property
    def name(self) -> str:
        return f"{self.family}.{self.mode}"

    def benchmark_shapes(self, platform: PlatformInfo | None) -> list[dict[str, Any]]:
        return self.timing_shapes(platform) or self.standard_shapes(platform)

    def variants_of(self, spec: KernelSpec | None) -> list[str]:
        """Those that a kernel takes."""
        declared = spec.traits.get(self.variant_trait, self.variants) if spec else self.variants
        return [variant for variant in self.variants if variant in declared]

    def in_variants(self, shapes: Iterable[Params], variants: Iterable[str]) -> list[dict[str, Any]]:
        """The shapes in each of these variants in turn, and then those that name their own."""
        listed = [dict(shape) for shape in shapes]
        open_shapes = [shape for shape in listed if self.variant_trait not in shape]
        varied = [shape | {self.variant_trait: variant} for variant in variants for shape in open_shapes]
        return [*varied, *(shape for shape in listed if self.variant_trait in shape)] if varied else listed

    def shapes_for(self, spec: KernelSpec, shapes: Iterable[Params]) -> list[dict[str, Any]]:
        """The shapes in each form that a kernel takes."""
        return self.in_variants(shapes, self.variants_of(spec))

    def cases(
        self, spec: KernelSpec, signature: FormatSignature, platform: PlatformInfo, shapes: Iterable[Params] = ()
    ) -> list[Case]:
        """A plain case for each of `shapes`. Without any, the standard shapes and the hazards."""
        given = list(shapes)
        plain = self.shapes_for(spec, given or self.standard_shapes(platform))
        return [*map(Case, plain), *([] if given else self.hazards(spec, signature, platform))]

    def format_name(self, signature: FormatSignature) -> str:
        for platform, suffix in (("h100", ""), ("mi300x", "-fnuz")):
            for name, candidate in self.formats(builtin_platform(platform)).items():
                if candidate == signature:
                    return name + suffix
        return str(signature)


# Each is a module of this package, which registers its family's definitions when it is imported.
_BUILTIN_FAMILIES = (
    "activation",
    "attention",
    "embedding",
    "gemm",
    "kvcache",
    "layernorm",
    "moe",
    "quantization",
    "quantize",
    "sampling",
    "transform",
)

_definitions: dict[tuple[str, str], OpDefinition] = {}
# A tolerance can be set for a whole family, even before any of its ops is known.
_family_tolerances: dict[str, ToleranceFn] = {}


def _load(*families: str) -> None:
    for family in families:
        if family in _BUILTIN_FAMILIES:
            importlib.import_module(f"{__package__}.{family}")


def register_definition(definition: OpDefinition) -> None:
    """Add a definition, or replace that of the same op."""
    _load(definition.family)
    if definition.tolerance is None:
        definition = attrs.evolve(definition, tolerance=_family_tolerances.get(definition.family))
    _definitions[definition.family, definition.mode] = definition


def find_definition(family: str, mode: str) -> OpDefinition | None:
    _load(family)
    return _definitions.get((family, mode))


def get_definition(family: str, mode: str) -> OpDefinition:
    definition = find_definition(family, mode)
    if definition is None:
        known = [known.name for known in list_definitions()]
        hint = did_you_mean(f"{family}.{mode}", known) or f" There are {', '.join(known)}"
        raise KeyError(f"No definition registered for {family}.{mode}.{hint}")
    return definition


def list_definitions() -> list[OpDefinition]:
    """Every definition that has a generator and shapes, by name."""
    _load(*_BUILTIN_FAMILIES)
    return [entry for _, entry in sorted(_definitions.items()) if entry.generator and entry.benchmark_shapes(None)]


def amend_definition(family: str, mode: str, **fields: Any) -> None:
    """Set some fields of an op's definition, starting an empty one if there is none."""
    register_definition(attrs.evolve(find_definition(family, mode) or OpDefinition(family=family, mode=mode), **fields))


def set_family_tolerance(family: str, tolerance_fn: ToleranceFn) -> None:
    """Make this the tolerance of every op of the family, and of later ones that bring none."""
    if not callable(tolerance_fn):
        raise TypeError("tolerance_fn must be a function that returns a Tolerance")
    _load(family)
    _family_tolerances[family] = tolerance_fn
    for key in [key for key in _definitions if key[0] == family]:
        amend_definition(*key, tolerance=tolerance_fn)


def family_tolerances() -> dict[str, ToleranceFn]:
    """Each family's tolerance: the one set for it, or else that of its first op."""
    _load(*_BUILTIN_FAMILIES)
    return {entry.family: entry.tolerance for entry in reversed(_definitions.values()) if entry.tolerance} | (
        _family_tolerances
    )
