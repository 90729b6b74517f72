"""With Triton and no vendor library, no GPU is left with a reference kernel, for any public op in any format."""

import functools

import attrs
import pytest

from tokenspeed_kernel.numerics.definition import list_definitions
from tokenspeed_kernel.platform import builtin_platform
from tokenspeed_kernel.registry import KernelRegistry, load_builtin_kernels
from tokenspeed_kernel.selection import select_kernel

GPUS = ["a100", "l40s", "h100", "b200", "rtx5090", "mi300x", "mi355x"]
# The `quantize` family has only references, and no public function.
PUBLIC = [op for op in list_definitions() if op.family != "quantize"]


def without_vendor_libraries(name):
    platform = builtin_platform(name)
    others = {feature for feature in platform.runtime_features if not feature.startswith("lib:")}
    return attrs.evolve(platform, runtime_features=others | {"lib:triton", "lib:gluon"})


@functools.cache
def requests(index):
    """What the op asks of selection in each signature of its references, for their cases and its benchmark's shapes."""
    op, found, registry = PUBLIC[index], {}, KernelRegistry.get()
    # A trait that no kernel of Triton's declares cannot rule one out.
    declared = {
        name for spec in registry.get_for_operator(op.family, op.mode, solution="triton") for name in spec.traits
    }
    for spec in registry.get_for_operator(op.family, op.mode, solution="reference"):
        for signature in spec.format_signatures:
            for platform in map(builtin_platform, ("h100", "mi300x")):  # one for each FP8 type
                timed = op.cases(spec, signature, platform, op.benchmark_shapes(platform))
                for case in [*timed, *op.cases(spec, signature, platform)]:
                    traits = op.traits(signature, case.params)
                    key = signature, *(f"{name}={traits[name]}" for name in declared & traits.keys())
                    found.setdefault(key, traits)
    return {f"{key[0]} {traits}": (key[0], traits) for key, traits in found.items()}


@pytest.mark.parametrize("name", GPUS)
@pytest.mark.parametrize("objective", ["default", "determinism"])
def test_every_request_gets_a_kernel_that_is_no_reference(name, objective):
    load_builtin_kernels()
    platform, gaps = without_vendor_libraries(name), []
    for index, op in enumerate(PUBLIC):
        # Every GPU takes e4m3fn, even without instructions for it. Only gfx942 has e4m3fnuz.
        held = {text: request for text, request in requests(index).items() if "fnuz" not in text or platform.is_cdna3}
        assert set(op.formats(platform).values()) <= {signature for signature, _ in held.values()}, op.name
        for text, (signature, traits) in held.items():
            kernel = select_kernel(op.family, op.mode, signature, platform=platform, objective=objective, traits=traits)
            if kernel.spec.solution == "reference":
                gaps.append(f"{op.name} {text}")
    assert not gaps, "\n".join(gaps)
