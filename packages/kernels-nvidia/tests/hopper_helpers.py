"""What the tests of the Gluon kernels share: a small Hopper or its stand-in, inputs, and comparisons."""

import attrs
import pytest
import torch

from tokenspeed_kernel.numerics.check import case_misfits, check_kernel, definition_of
from tokenspeed_kernel.ops.attention.gluon_sm90 import (
    decode_kernel,
    kv_scheduler,
    mla_kernel,
    prefill_kernel,
    producers,
    softmax,
    tile_scheduler,
)
from tokenspeed_kernel.ops.gemm.gluon_sm90 import dequant, kernel, mainloop, mixed_kernel, mixed_mainloop, skinny_kernel
from tokenspeed_kernel.ops.moe.gluon_sm90 import grouped_gemm, mixed_gemm
from tokenspeed_kernel.ops.sm90 import language, pipeline, work_queue
from tokenspeed_kernel.ops.triton_support import gluon
from tokenspeed_kernel.platform import Platform, builtin_platform, platform_for_device
from tokenspeed_kernel.registry import KernelRegistry, load_builtin_kernels

from . import hopper_double

FP8, BF16 = torch.float8_e4m3fn, torch.bfloat16
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Few SMs, so that each program has several tiles and its rings go round.
SMALL_HOPPER = attrs.evolve(builtin_platform("h100"), sm_count=3)
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter, which is off on a GPU")


def spec_of(name):
    load_builtin_kernels()
    return KernelRegistry.get().get_by_name(name)


@pytest.fixture(name="hopper")
def hopper_fixture(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(gluon, "INTERPRETED", False)
        attention = mla_kernel, decode_kernel, kv_scheduler, prefill_kernel, producers, softmax, tile_scheduler
        gemm = kernel, skinny_kernel, mainloop, mixed_kernel, mixed_mainloop, dequant, grouped_gemm, mixed_gemm
        hopper_double.interpret(monkeypatch, work_queue, language, pipeline, *gemm, *attention)
    elif not platform_for_device(DEVICE).is_hopper:
        pytest.skip("needs Hopper, or no GPU")
    Platform.override(SMALL_HOPPER)
    yield
    Platform.reset()


def normal(*shape, dtype=BF16):
    return torch.randn(*shape, dtype=dtype, device=DEVICE)


def integers(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def cases_of(name, signature, least=11):
    """Those of its definition that are sized for the interpreter."""
    spec = spec_of(name)
    Platform.reset()
    cases = definition_of(spec).cases(spec, signature, platform_for_device("cpu"))
    Platform.override(SMALL_HOPPER)
    cases = [case for case in cases if not case_misfits(spec, signature, case, SMALL_HOPPER)]
    assert len(cases) >= least
    return cases


def assert_meets(name, signature, case):
    result = check_kernel(spec_of(name), signature, case, device="cpu")
    assert result.status == "passed", (case.label, result.reason)


def paged(lengths, page_size, heads, *shapes):
    """Caches whose unwritten slots hold NaN, and the keywords of a call on them."""
    torch.manual_seed(0)
    pages = -(-max(lengths) // page_size)
    table = torch.randperm(len(lengths) * pages, device=DEVICE).view(len(lengths), pages)
    caches = [normal(table.numel(), page_size, *shape) for shape in shapes]
    unwritten = torch.arange(pages * page_size, device=DEVICE) >= integers(lengths)[:, None]
    for cache in caches:
        cache[table] = cache[table].masked_fill(unwritten.view(*table.shape, page_size, 1, 1), torch.nan)
    call = {"page_table": table.int(), "cache_seqlens": integers(lengths), "max_seqlen_k": max(lengths)}
    return caches, call | {"softmax_scale": 0.07, "sinks": normal(heads).float(), "return_lse": True}


def assert_as_the_reference(op, name, *operands, **call):
    got = op(*operands, **call, override=name)
    Platform.reset()
    torch.testing.assert_close(got, op(*operands, **call, solution="reference"), rtol=0.01, atol=0.02)


def ignore(*_):
    return None
