"""Rewrites the Gluon attention kernels' barriers into a form that `racecheck` can follow.

In Gluon a partition's threads meet at a barrier of their own, and one of them then arrives at the mbarrier. `racecheck`
does not chain the two, and reports each access of the others. Here every thread arrives for itself, with its share of a
count of 128. A step that is missing or out of order is still reported.
"""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

_INIT = re.compile(r"(mbarrier\.init\.\S+ \[.*?\], )(\d+);")
_ARRIVE = re.compile(r"@(%p\d+) mbarrier\.arrive\.shared::cta\.b64 _, (\[.*?\]);")
_EXPECT = re.compile(r"@(%p\d+) mbarrier\.arrive\.expect_tx\.shared\S* _, (\[.*?\]), (\d+);")
_ANY_ARRIVAL = re.compile(r"(?<!async\.)mbarrier\.arrive")
# The partitions of one warp lie in a program's last 128 threads. Only they ever arrive under a condition.
_EACH_ARRIVES = (
    r"{ .reg .pred group, go; .reg .u32 t, n; mov.u32 t, %tid.x; mov.u32 n, %ntid.x; sub.u32 n, n, 128;"
    r" setp.lt.u32 group, t, n; vote.sync.any.pred go, \1, -1; or.pred go, go, group; selp.u32 n, 1, 4, group;"
    r" @go mbarrier.arrive.shared::cta.b64 _, \2, n; }"
)


def rewritten(ptx: str) -> str:
    if _ANY_ARRIVAL.search(_EXPECT.sub("", _ARRIVE.sub("", ptx))):  # It would hang.
        raise ValueError("this Triton spells an arrival in a way that cannot be rewritten; use Triton 3.6")
    ptx = _ARRIVE.sub(_EACH_ARRIVES, _INIT.sub(lambda found: f"{found[1]}{128 * int(found[2])};", ptx))
    return _EXPECT.sub(r"@\1 mbarrier.expect_tx.shared::cta.b64 \2, \3; " + _EACH_ARRIVES, ptx)


@contextlib.contextmanager
def in_force() -> Iterator[None]:
    """These binaries get a compile cache of their own."""
    from triton.backends.nvidia.compiler import CUDABackend

    assemble = CUDABackend.make_cubin

    def make_cubin(backend: Any, ptx: str, *arguments: Any) -> Any:
        return assemble(backend, rewritten(ptx), *arguments)

    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, TRITON_CACHE_DIR=cache),
        mock.patch.object(CUDABackend, "make_cubin", make_cubin),
    ):
        yield
