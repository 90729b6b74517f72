"""What an engine needs of tuning, and which calls of an op share a tuned choice."""

from __future__ import annotations

import re
from collections.abc import Mapping
from numbers import Integral

from tokenspeed_kernel.selection import (
    ShapeClass,
    agree_on_tuning,
    autotune_frozen,
    freeze_autotuning,
    load_tuning_file,
    unfreeze_autotuning,
)

__all__ = [
    "agree_on_tuning",
    "autotune_frozen",
    "freeze_autotuning",
    "load_tuning_file",
    "shape_class",
    "unfreeze_autotuning",
]

_BATCH_SIZES = frozenset({"M", "tokens", "batch", "seq_len", "q_len", "kv_len"})
# These follow from the sizes, or narrow the candidates and are not worth classes of their own.
_NO_OPTION = re.compile(
    r"[nk]_(align|min|max)_\d+|m_class|[mnk]|batch|\w+_stride_one|graph_capture|routing_mode|supports_deferred_finalize"
)


def shape_class(mode: str, shape: Mapping[str, int], traits: Mapping[str, object]) -> ShapeClass:
    """The class of a call with these sizes, as a shape capture names them, and these traits."""
    from tokenspeed_kernel.ops.core.op import declared_ops  # It imports torch.

    sizes = {name: size for name, size in shape.items() if isinstance(size, Integral) and int(size) >= 0}
    options = {name: value for name, value in traits.items() if not _NO_OPTION.fullmatch(name)}
    for op in declared_ops().values():
        if op.mode == mode:
            return op.shape_class(sizes, options)
    # A plugin's op has no declaration, so its sizes are told apart by their names.
    if "page_size" in sizes:
        # A paged cache's lengths are on the device. The host has only a bound, often the model's context limit.
        sizes.pop("kv_len", None)
    varying = _BATCH_SIZES - {"q_len"} if "decode" in mode else _BATCH_SIZES
    batch = {name: sizes.pop(name) for name in list(sizes) if name in varying}
    return ShapeClass(batch, sizes, options)
