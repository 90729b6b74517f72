"""A stand-in for aiter on a simulated AMD GPU. Every call to it is first bound to aiter's recorded signature."""

import ast
import contextlib
import functools
import sys
import types

import attrs
import pytest
import torch

from tokenspeed_kernel.ops.core import vendor
from tokenspeed_kernel.platform import Platform, builtin_platform
from tokenspeed_kernel.registry import load_builtin_kernels

from . import attention_double, moe_double, plain_double
from .checks import SIGNATURES


def bound(path, keywords):
    """The keywords with aiter's defaults, so that a stand-in can check those that the wrapper relies on."""
    signature = SIGNATURES[path]
    assert keywords.keys() <= signature.keys(), f"aiter.{path} has no {keywords.keys() - signature.keys()}"
    complete = dict(keywords)
    for name in signature.keys() - keywords.keys():
        assert signature[name] is not None, f"aiter.{path} needs {name}"
        complete[name] = signature[name]
        with contextlib.suppress(ValueError):
            complete[name] = ast.literal_eval(signature[name])
    return complete


class Aiter:
    def __init__(self, chip):
        self.is_gfx942 = chip == "mi300x"
        self.fp8 = torch.float8_e4m3fnuz if self.is_gfx942 else torch.float8_e4m3fn
        self.functions = plain_double.FUNCTIONS | attention_double.FUNCTIONS | moe_double.FUNCTIONS
        self.calls = []  # (path, keywords)
        self.modules = {}
        self.tuned = None  # the row of aiter's tables that every product finds
        for path in SIGNATURES:
            self.set(path, functools.partial(self.call, path))
        self.set("ActivationType", moe_double.ActivationType)
        self.set("QuantType", moe_double.QuantType)
        self.set("jit.core.ENABLE_CK", True)
        self.set("jit.core.AITER_CONFIGS", types.SimpleNamespace(AITER_CONFIG_GEMM_A8W8_BLOCKSCALE_FILE="blocks.csv"))

    def set(self, path, value):
        module, _, name = f"aiter.{path}".rpartition(".")
        setattr(self.modules.setdefault(module, types.ModuleType(module)), name, value)

    def call(self, path, /, **keywords):
        self.calls.append((path, keywords))
        assert not any(getattr(value, "requires_grad", False) for value in keywords.values())
        return self.functions[path](self, **bound(path, keywords))

    def calls_of(self, path):
        return [keywords for name, keywords in self.calls if name == path]

    def stored(self, values, dtype):
        """aiter's HIP and CK-Tile kernels truncate to bf16 on gfx942."""
        if self.is_gfx942 and dtype == torch.bfloat16:
            values = (values.float().contiguous().view(torch.int32) & -65536).view(torch.float32)
        return values.to(dtype)


@pytest.fixture
def simulate(monkeypatch):
    """`simulate("mi300x")` makes the GPU that chip, with tensors on the CPU. It returns the stand-in."""
    if torch.cuda.is_available():
        pytest.skip("needs Triton's interpreter, which is off on a GPU")

    def start(chip):
        aiter = Aiter(chip)
        for name, module in aiter.modules.items():
            monkeypatch.setitem(sys.modules, name, module)
        monkeypatch.setattr(vendor, "first_devices", {})
        load_builtin_kernels()
        # The interpreter runs a portable kernel's program for each compute unit in turn.
        Platform.override(attrs.evolve(builtin_platform(chip), sm_count=2))
        return aiter

    yield start
    Platform.reset()
