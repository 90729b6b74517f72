"""Naming a kernel call in the profile."""

from __future__ import annotations

import importlib
import math
import numbers
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext

from tokenspeed_kernel.profiling.session import ProfilingState, Session, running_session
from tokenspeed_kernel.profiling.switch import instrumentation

_NOOP_SCOPE = nullcontext()


def kernel_scope(
    family: str, mode: str, dtype: object, *, kernel_name: str = "", **metrics: object
) -> AbstractContextManager[None]:
    """A Proton scope called ``family.mode[kernel_name]`` while profiling, and otherwise one that does nothing."""
    if not instrumentation.active or (session := running_session()) is None:
        return _NOOP_SCOPE
    name = f"{family}.{mode}[{kernel_name}]" if kernel_name else f"{family}.{mode}"
    recorded = _proton_metrics(session, {**metrics, "dtype": str(dtype)}) if _takes_metrics(session) else {}
    return _scope(session, name, recorded)


def _has_metric_kernels(session: Session) -> bool:
    """Since Triton 3.7, Proton can record a metric with a kernel of its own, and so takes only numbers."""
    return hasattr(session.proton, "metric")


def _takes_metrics(session: Session) -> bool:
    """Proton would add a kernel for each to a CUDA graph, and raises if the interpreter has replaced those kernels."""
    if not _has_metric_kernels(session):
        return True
    import torch

    capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return not (capturing or importlib.import_module("triton").knobs.runtime.interpret)


@contextmanager
def _scope(session: Session, name: str, metrics: dict[str, float | str]) -> Iterator[None]:
    scope = session.proton.scope(name, metrics=metrics)
    scope.__enter__()
    try:
        yield
    finally:
        try:
            scope.__exit__(None, None, None)
        except RuntimeError:
            # Another thread restarted profiling meanwhile, and the new session never saw this scope open.
            if session is ProfilingState.get()._session:
                raise


def _proton_metrics(session: Session, metrics: Mapping[str, object]) -> dict[str, float | str]:
    """Proton raises if a metric changes its C++ type, and to it 1, -1 and 1.5 are three types.

    Where it takes no text, a metric called ``name=text`` counts the calls.
    """
    converted: dict[str, float | str] = {}
    for name, value in metrics.items():
        if value is not None:
            plain: float | str = (
                float(value) if isinstance(value, numbers.Real) and math.isfinite(value) else str(value)
            )
            if isinstance(plain, str) and _has_metric_kernels(session):
                name, plain = f"{name}={plain}", 1.0
            same_type = session.metric_types.setdefault(name, type(plain)) is type(plain)
            converted[name if same_type else f"{name}_{type(plain).__name__}"] = plain
    return converted
