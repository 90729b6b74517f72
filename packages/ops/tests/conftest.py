"""Expert layers and stand-in kernels for the mixture-of-experts tests."""

from types import SimpleNamespace

import pytest
import torch

from tokenspeed_kernel.ops.moe import formats
from tokenspeed_kernel.registry import KernelRegistry, Priority, load_builtin_kernels, register_kernel


def _make_experts(kind="unquant", *, dtype=torch.float32, device="cpu", module=False, bias=False, seed=0, **settings):
    """One rank's random weights, by default all 8 experts of hidden size 64 and intermediate size 32."""
    settings = {"top_k": 2, "num_experts": 8, "hidden_size": 64, "intermediate_size": 32} | settings
    experts = settings["num_experts"] // settings.get("ep_size", 1)
    hidden, inner = settings["hidden_size"], settings["intermediate_size"]
    generator, tensors = torch.Generator().manual_seed(seed), {}

    def normal(*shape):
        return torch.randn(experts, *shape, generator=generator)

    def integers(low, high, *shape):
        return torch.randint(low, high, (experts, *shape), generator=generator, dtype=torch.uint8)

    for name, halves, rows, depth in ("w13_weight", 2, inner, hidden), ("w2_weight", 1, hidden, inner):
        if kind == "unquant":
            tensors[name] = (normal(halves * rows, depth) / depth**0.5).to(dtype)
        elif kind == "fp8":
            tensors[name] = normal(halves * rows, depth).to(torch.float8_e4m3fn)
            blocks = halves * -(-rows // 128), -(-depth // 128)
            tensors[f"{name}_scale_inv"] = (1 + normal(*blocks) / 8) / depth**0.5
        else:
            tensors[name] = integers(0, 256, halves * rows, depth // 2)
        if kind == "mxfp4":
            tensors[f"{name}_scale"] = integers(121, 124, halves * rows, depth // 32)
        elif kind == "nvfp4":
            tensors[f"{name}_scale"] = integers(48, 60, halves * rows, depth // 16).view(torch.float8_e4m3fn)
            tensors[f"{name}_scale_2"] = (0.04 + normal(halves) / 256).squeeze(1)
        if bias:
            tensors[f"{name}_bias"] = normal(halves * rows).to(dtype) / 4
    w = torch.nn.Module() if module else SimpleNamespace()
    for name, tensor in tensors.items():
        tensor = tensor.to(device)
        setattr(w, name, torch.nn.Parameter(tensor, requires_grad=tensor.itemsize > 1) if module else tensor)
    vars(w).update(settings)
    return w


def _make_tokens(w, count=5, dtype=torch.float32, seed=1):
    """(x, router logits) on the weights' device."""
    generator, device = torch.Generator().manual_seed(seed), w.w13_weight.device
    x, logits = (torch.randn(count, size, generator=generator) for size in (w.hidden_size, w.num_experts))
    return x.to(device, dtype), logits.to(device)


@pytest.fixture(scope="session")
def make_experts():
    return _make_experts


@pytest.fixture(scope="session")
def make_tokens():
    return _make_tokens


@pytest.fixture
def moe_kernel():
    """Registers a kernel above all others, by default one that runs the reference, and gives the list of its calls."""
    load_builtin_kernels()
    reference = KernelRegistry.get().get_impl("torch_moe_apply")

    def register(name="spy", run=lambda reference, **call: reference(**call), priority=Priority.PLUGIN, **declared):
        calls, signatures = [], [formats.signature(dtype) for dtype in formats.LOGIT_DTYPES]

        @register_kernel("moe", "apply", name=name, solution=name, signatures=signatures, priority=priority, **declared)
        def kernel(**call):
            calls.append(call)
            return run(reference, **call)

        return calls

    yield register
    KernelRegistry.reset()
