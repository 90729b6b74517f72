"""FP4 x FP4 products through FlashInfer's `mm_fp4`, on Blackwell."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from tokenspeed_kernel.ops.core.vendor import calling, dense, is_dense
from tokenspeed_kernel.ops.evidence import wrapper_evidence
from tokenspeed_kernel.ops.gemm import formats
from tokenspeed_kernel.ops.nvidia_libraries import requiring
from tokenspeed_kernel.ops.quantization.microscaling import FORMATS
from tokenspeed_kernel.ops.tensors import as_factor
from tokenspeed_kernel.registry import Priority, register_kernel

Kernel = TypeVar("Kernel", bound=Callable[..., Any])
_BLACKWELL = requiring((10, 0), (12, 1), "flashinfer_fp4")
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


def _register(name: str, k_step: int) -> Callable[[Kernel], Kernel]:
    return register_kernel(
        "gemm",
        "mm",
        name=f"flashinfer_mm_{name}",
        solution="flashinfer",
        features={"out"},
        capability=_BLACKWELL,
        evidence=wrapper_evidence(_BLACKWELL),
        signatures=[formats.microscaled(name)],
        traits={
            "block_scale_layout": {"swizzled"},
            "n_align_64": {True},  # CUTLASS needs 32, which `mm` does not ask about.
            f"k_align_{k_step}": {True},
            "out_dtype": {torch.bfloat16, torch.float16},
        },
        priority=Priority.SPECIALIZED,
        tags={"throughput"},
    )


def _product(name: str, backend: str) -> Callable[..., torch.Tensor]:
    def flashinfer_mm_fp4(
        A: torch.Tensor,
        B: torch.Tensor,
        A_scales: torch.Tensor,
        B_scales: torch.Tensor,
        out_dtype: torch.dtype,
        *,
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

    return flashinfer_mm_fp4


flashinfer_mm_nvfp4 = _register("nvfp4", k_step=32)(_product("nvfp4", "cutlass"))
# Only cuDNN takes MXFP4 on every Blackwell. At this step the scales need no padding along K.
flashinfer_mm_mxfp4 = _register("mxfp4", k_step=128)(_product("mxfp4", "cudnn"))
