"""The real FlashInfer, and stand-ins for it in PyTorch.

The one for attention is here, with the layouts that FlashInfer documents and the faults that its source shows.
"""

import functools
import importlib
import itertools
import math
import sys
import types
from pathlib import Path

import attrs
import pytest
import torch

from tokenspeed_kernel.ops.attention.flashinfer import kernels, plans
from tokenspeed_kernel.ops.core.vendor import first_devices
from tokenspeed_kernel.ops.moe.flashinfer import deepep
from tokenspeed_kernel.platform import ArchVersion, Platform, builtin_platform, installed_libraries
from tokenspeed_kernel.registry import load_builtin_kernels

from . import deepep_double
from .flashinfer_double import FlashInfer
from .pointwise_double import Pointwise

MASKED, KEY_TILE = -5e4, 128


def assert_readable(*tensors):
    for tensor in tensors:
        *outer, inner = tensor.stride()
        assert inner == 1 and not tensor.requires_grad and tensor.data_ptr() % 16 == 0
        assert all(stride > 0 and stride * tensor.itemsize % 16 == 0 for stride in outer)


def fa3(q, k, v, length, causal=False, window_left=-1, sm_scale=None):
    """One request's output and base-2 LSE. Keys past `length` are masked, but their values are still multiplied."""
    if length == 0:
        return 0.0, MASKED
    k, v = (tensor.float().repeat_interleave(q.shape[1] // k.shape[1], dim=1) for tensor in (k, v))
    keys, positions = torch.arange(len(k)), torch.arange(length - len(q), length)[:, None]
    visible = (keys < length) & ((keys <= positions) | (not causal))
    visible &= (keys >= positions - window_left) | (window_left < 0)
    scores = torch.einsum("qhd,khd->hqk", q.float(), k).where(visible.to(q.device), MASKED) * sm_scale
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v), scores.logsumexp(-1).T / math.log(2)


def stand_in():
    module = types.ModuleType("flashinfer")
    module.calls = []  # (dotted name, keywords)

    def recorded(function):
        @functools.wraps(function)
        def call(*instance, **keywords):
            name = f"{type(instance[0]).__name__}.{function.__name__}" if instance else function.__name__
            module.calls.append((name, keywords))
            return function(*instance, **keywords)

        return call

    class Wrapper:
        @recorded
        def __init__(self, float_workspace_buffer, kv_layout, backend):
            assert (kv_layout, backend) == ("NHD", "fa3")

        @recorded
        def reset_workspace_buffer(self, float_workspace_buffer, int_workspace_buffer):
            self.room = int_workspace_buffer.nbytes

        def keep(self, qo_indptr, num_qo_heads, num_kv_heads, head_dim_qk, q_data_type, **options):
            assert qo_indptr.is_cpu and qo_indptr.dtype == torch.int32
            self.rows = list(itertools.pairwise(qo_indptr.tolist()))
            assert 28 * num_qo_heads * sum(-((start - end) // 128) for start, end in self.rows) + 700 <= self.room
            self.form, self.options = (num_qo_heads, num_kv_heads, head_dim_qk, q_data_type), options

        def attend(self, q, requests, kv_heads, out, lse):
            assert self.form == (q.shape[1], kv_heads, q.shape[2], q.dtype) and len(q) == len(out) == self.rows[-1][1]
            for (start, end), request in zip(self.rows, requests, strict=True):
                if start < end:
                    out[start:end], lse[start:end] = fa3(q[start:end], *request, **self.options)

    class BatchPrefillWithRaggedKVCacheWrapper(Wrapper):
        @recorded
        def plan(self, kv_indptr, head_dim_vo, **shared):
            self.keys = list(itertools.pairwise(kv_indptr.tolist()))
            self.keep(**shared)

        @recorded
        def run(self, q, k, v, out, lse, return_lse):
            assert_readable(q, k, v, out)
            tiles = [(slice(a, a + -((a - b) // KEY_TILE) * KEY_TILE), b - a) for a, b in self.keys]
            self.attend(q, [(k[span], v[span], length) for span, length in tiles], k.shape[1], out, lse)

    class BatchPrefillWithPagedKVCacheWrapper(Wrapper):
        @recorded
        def plan(self, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len, page_size, **shared):
            spans = zip(itertools.pairwise(paged_kv_indptr.tolist()), paged_kv_last_page_len.tolist(), strict=True)
            self.keys = [(paged_kv_indices[a:b], max(b - a - 1, 0) * page_size + last) for (a, b), last in spans]
            self.keep(**shared)

        @recorded
        def run(self, q, paged_kv_cache, out, lse, return_lse):
            k, v = paged_kv_cache
            assert_readable(q, k, v, out)
            assert k.stride() == v.stride()
            requests = [(k[pages].flatten(0, 1)[:n], v[pages].flatten(0, 1)[:n], n) for pages, n in self.keys]
            self.attend(q, requests, k.shape[2], out, lse)

    @recorded
    def xqa(q, k_cache, v_cache, page_table, seq_lens, output, semaphores, num_kv_heads, page_size, q_scale, **_):
        assert_readable(q, k_cache, v_cache)
        assert q.is_contiguous() and page_table.is_contiguous() and type(q_scale) is float
        assert k_cache.stride() == v_cache.stride() and all(s % q.shape[-1] == 0 for s in k_cache.stride()[:3])
        assert len(semaphores) >= len(q) * num_kv_heads and not semaphores.any()
        for request, (length,) in enumerate(seq_lens.tolist()):
            pages = page_table[request, : -(-length // page_size)]
            k, v = (cache[pages].flatten(0, 1)[:length] for cache in (k_cache, v_cache))
            result, _ = fa3(q[request], k, v, length, sm_scale=q_scale / q.shape[-1] ** 0.5)
            output[request] = result if length else math.nan

    for member in BatchPrefillWithRaggedKVCacheWrapper, BatchPrefillWithPagedKVCacheWrapper, xqa:
        setattr(module, member.__name__, member)
    return module


@pytest.fixture
def h100_without_gluon():
    """Its kernels would outrank some of the wrappers."""
    h100 = builtin_platform("h100")
    return attrs.evolve(h100, runtime_features=h100.runtime_features - {"lib:gluon"})


@pytest.fixture
def flashinfer(monkeypatch, h100_without_gluon):
    """The stand-in on a simulated H100, with nothing planned or loaded yet."""
    module = stand_in()
    monkeypatch.setitem(sys.modules, "flashinfer", module)
    monkeypatch.setattr(kernels, "_plans", plans.PlanStore())
    first_devices.clear()
    load_builtin_kernels()
    Platform.override(h100_without_gluon)
    yield module
    Platform.reset()
    first_devices.clear()


@pytest.fixture
def pointwise(flashinfer):
    """The same, with stand-ins for the norms, activations and rotary embeddings."""
    double = Pointwise()
    vars(flashinfer).update(double.functions())
    return double


@pytest.fixture
def simulate(monkeypatch):
    """`simulate(100)` makes the GPU an sm100, with stand-ins for DeepEP and FlashInfer. It returns FlashInfer's."""

    def start(arch):
        double = FlashInfer(arch)
        for name, module in (double.modules() | {"deep_ep": deepep_double}).items():
            monkeypatch.setitem(sys.modules, name, module)
        monkeypatch.setattr(deepep, "_buffers", {})
        first_devices.clear()
        load_builtin_kernels()
        nearest = builtin_platform("h100" if arch < 100 else "b200")
        Platform.override(attrs.evolve(nearest, arch_version=ArchVersion(*divmod(arch, 10))))
        return double

    yield start
    Platform.reset()
    first_devices.clear()


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """The real FlashInfer. Tests read its signatures and call its PyTorch helpers, which build nothing."""
    aside = Path(sys.prefix, "flashinfer")
    is_aside = "flashinfer" not in installed_libraries()
    if is_aside and not aside.is_dir():
        pytest.skip(f"needs FlashInfer: uv pip install --no-deps --target {aside} --group flashinfer")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLASHINFER_NO_DOWNLOAD", "1")
        # An installed copy keeps this folder for the process, and on a GPU other tests use what it has built.
        if is_aside or not torch.cuda.is_available():
            patch.setenv("FLASHINFER_WORKSPACE_BASE", str(tmp_path_factory.mktemp("flashinfer")))
        if is_aside:
            patch.setattr(sys, "path", [*sys.path, str(aside)])
        module = importlib.import_module("flashinfer")
    if is_aside:
        # Platform detection would find it here, and select its kernels.
        for name in [name for name in sys.modules if name.partition(".")[0] == "flashinfer"]:
            del sys.modules[name]
    return module
