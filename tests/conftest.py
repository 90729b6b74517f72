"""Choosing the kernels of every op at once, for tests that run whole models."""

from contextlib import ExitStack, contextmanager

import pytest

from tokenspeed_kernel.registry import KernelRegistry, load_builtin_kernels
from tokenspeed_kernel.selection import kernel_override


@pytest.fixture
def only():
    """`with only("triton"):` holds every op to that solution."""

    @contextmanager
    def block(solution):
        load_builtin_kernels()
        with ExitStack() as stack:
            for family, mode in KernelRegistry.get().list_operators():
                stack.enter_context(kernel_override(family, mode, solution))
            yield

    return block


@pytest.fixture
def reference_kernels(only):
    """Without a GPU, a test would otherwise select the Triton kernels, and interpret them."""
    with only("reference"):
        yield
