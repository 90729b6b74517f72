"""Set-up for the tests that plant faulty kernels."""

import pytest
import torch

from tokenspeed_kernel.registry import KernelRegistry, load_builtin_kernels


@pytest.fixture
def planting():
    """A fresh registry. One thread, because threads only slow down thousands of tiny operations."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    KernelRegistry.reset()
    load_builtin_kernels()
    yield
    KernelRegistry.reset()
    torch.set_num_threads(threads)
