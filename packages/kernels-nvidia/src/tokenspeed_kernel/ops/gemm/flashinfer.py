"""FP4 x FP4 GEMMs through FlashInfer's `mm_fp4`, on Blackwell."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

from tokenspeed_kernel.ops.core.vendor import calling, dense, is_dense
from tokenspeed_kernel.ops.gemm import formats
from tokenspeed_kernel.ops.nvidia_libraries import flashinfer_kernel, requiring
from tokenspeed_kernel.ops.quantization.microscaling import FORMATS
from tokenspeed_kernel.ops.tensors import as_factor
from tokenspeed_kernel.registry import Priority

_GETTERS = ("_get_cache_buf", "_get_stream_cache_buf")
_getters_lock = threading.Lock()


def _new_workspace(name: str, size: int, device: torch.device, zero_init: bool = False) -> torch.Tensor:
    return (torch.zeros if zero_init else torch.empty)(size, dtype=torch.uint8, device=device)


@contextmanager
def _own_workspace() -> Iterator[None]:
    """Have `mm_fp4` take its workspace from torch's allocator, which orders its reuse by stream and by graph.

    It has no argument for one. FlashInfer 0.6.13 keeps one for each device, and 0.7.8 one for each stream, which all
    graphs captured there share.
    """
    names = getattr(sys.modules.get("flashinfer.gemm.gemm_base"), "__dict__", {})
    with _getters_lock:
        kept = {name: names[name] for name in _GETTERS if name in names}
        names.update(dict.fromkeys(kept, _new_workspace))
        try:
            yield
        finally:
            names.update(kept)


def flashinfer_mm_fp4(
    A: torch.Tensor,
    B: torch.Tensor,
    A_scales: torch.Tensor,
    B_scales: torch.Tensor,
    out_dtype: torch.dtype,
    *,
    name: str,
    backend: str,
    alpha: torch.Tensor | None = None,
    block_size: list[int] | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    result = out if out is not None and is_dense(out) else A.new_empty((len(A), len(B)), dtype=out_dtype)
    with calling("flashinfer_fp4", (name, out_dtype), A) as gemm, _own_workspace():
        gemm.mm_fp4(
            a=dense(A),
            b=dense(B).T,
            a_descale=dense(A_scales),
            b_descale=dense(B_scales).T,
            # The signature makes alpha optional, but the CUTLASS binding does not.
            alpha=as_factor(1.0 if alpha is None else alpha.detach(), A.device),
            out_dtype=out_dtype,
            out=result,
            block_size=FORMATS[name].block,
            backend=backend,
            use_nvfp4=name == "nvfp4",
        )
    return result if out is None or out is result else out.copy_(result)


# Only cuDNN takes MXFP4 on every Blackwell. At its step along K the scales need no padding.
for _name, _backend, _k_step in ("nvfp4", "cutlass", 32), ("mxfp4", "cudnn", 128):
    flashinfer_kernel(
        "gemm.mm",
        name=f"flashinfer_mm_{_name}",
        on=requiring((10, 0), (12, 1), "flashinfer_fp4"),
        formats=formats.microscaled(_name),
        features={"out"},
        traits={
            "block_scale_layout": {"swizzled"},
            "n_align_64": {True},  # CUTLASS needs 32, which `mm` does not ask about.
            f"k_align_{_k_step}": {True},
            "out_dtype": {torch.bfloat16, torch.float16},
        },
        priority=Priority.SPECIALIZED,
        tags={"throughput"},
    )(partial(flashinfer_mm_fp4, name=_name, backend=_backend))
