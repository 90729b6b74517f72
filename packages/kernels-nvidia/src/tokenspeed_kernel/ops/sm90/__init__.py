"""What the Gluon kernels for Hopper share. Of these modules, only `layouts` does not load Gluon."""

from functools import partial

from tokenspeed_kernel.ops.core.kernel import COMPILED, kernel
from tokenspeed_kernel.ops.nvidia_libraries import requiring
from tokenspeed_kernel.registry import Priority

sm90_kernel = partial(
    kernel,
    solution="gluon",
    on=requiring((9, 0), (9, 0), "triton", "gluon"),  # wgmma exists on 9.0 alone.
    shown=COMPILED,
    priority=Priority.SPECIALIZED + 2,
)
"""Tag such a kernel `MAY_HANG`: its warps wait on one another, so a compiler's change could make it hang."""
