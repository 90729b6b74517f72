"""The process's one Proton session, and the scopes that ops open in it."""

from __future__ import annotations

import importlib
import math
import numbers
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, ClassVar

import attrs

from tokenspeed_kernel.platform.detection import gpu_available
from tokenspeed_kernel.profiling import outputs
from tokenspeed_kernel.profiling.switch import instrumentation
from tokenspeed_kernel.selection import is_capturing

# Default first. Given any other pair, Proton writes an empty file or fails when the work is already done.
_FORMATS = {"tree": ("hatchet", "hatchet_msgpack"), "trace": ("chrome_trace",)}


@attrs.define
class ProfilingConfig:
    """Arguments for Proton. ``output`` has no extension: Proton adds the format's name."""

    output: str = "profile"
    data: str = "tree"
    backend: str | None = None
    mode: str | None = None
    hook: str | None = "triton"
    output_format: str = ""


@attrs.define(eq=False)
class Session:
    proton: Any
    id: int
    config: ProfilingConfig
    file: Path | None
    # The `with profiling()` blocks that keep it open; None if it runs until stop_profiling().
    blocks: int | None = None
    metric_types: dict[str, type] = attrs.Factory(dict)


class ProfilingState:
    """Whether profiling has been asked for (``enabled``), and whether Proton is running (``active``)."""

    _instance: ClassVar[ProfilingState | None] = None

    def __init__(self) -> None:
        self._session: Session | None = None
        self._deferred: ProfilingConfig | None = None

    @classmethod
    def get(cls) -> ProfilingState:
        if (instance := cls._instance) is None:
            with instrumentation.lock:
                instance = cls._instance = cls._instance or cls()
        return instance

    @classmethod
    def reset(cls) -> None:
        """Forget the session without finishing it. ``stop_profiling()`` is what writes a profile."""
        with instrumentation.lock:
            session = cls.get()._session
            cls.get()._set(None, None)
            cls._instance = None
            if session is not None and session.file is not None:
                outputs.settle(session.file)

    @property
    def enabled(self) -> bool:
        return self._session is not None or self._deferred is not None

    @property
    def active(self) -> bool:
        return self._session is not None

    def _set(self, session: Session | None, deferred: ProfilingConfig | None) -> None:
        self._session, self._deferred = session, deferred
        instrumentation.set("proton", self.enabled)


def start_profiling(config: ProfilingConfig | None = None) -> int | None:
    """Start Proton and return its session id, or the running one's. Without Proton or a GPU: warn, return None."""
    with instrumentation.lock:
        session, _ = _join_or_start(config)
        if session is None:
            return None
        session.blocks = None
        return session.id


def stop_profiling() -> Path | None:
    """End the session and write its profile. Returns the file, if there is one."""
    with instrumentation.lock:
        state = ProfilingState.get()
        session = state._session
        state._set(None, None)
        if session is None:
            return None
        try:
            session.proton.finalize(session.id, session.config.output_format)
        finally:
            if session.file is not None:
                outputs.settle(session.file)
        return session.file if session.file is not None and session.file.exists() else None


@contextmanager
def profiling(config: ProfilingConfig | None = None) -> Iterator[int | None]:
    """Profile a block, and yield the session id. A block inside a running session joins it and leaves it running."""
    with instrumentation.lock:
        session, is_new = _join_or_start(config)
        if session is not None and (is_new or session.blocks is not None):
            session.blocks = (session.blocks or 0) + 1
    try:
        yield None if session is None else session.id
    finally:
        with instrumentation.lock:
            if session is not None and session.blocks is not None:
                session.blocks -= 1
                if session.blocks == 0 and session is ProfilingState.get()._session:
                    stop_profiling()


def defer_profiling(config: ProfilingConfig) -> None:
    """Start Proton at the first kernel call. Starting it initialises CUDA, after which a process cannot fork."""
    with instrumentation.lock:
        state = ProfilingState.get()
        if not state.enabled:
            state._set(None, config)


def running_session() -> Session | None:
    """The session, after starting a deferred one."""
    state = ProfilingState.get()
    if state._deferred is not None:
        with instrumentation.lock:
            if (config := state._deferred) is not None:
                session = None
                try:
                    session = _start(config, replace_earlier_run=False)
                except (OSError, RuntimeError, ValueError) as error:  # The op that got here did nothing wrong.
                    warnings.warn(f"TOKENSPEED_KERNEL_PROFILE is ignored: {error}", stacklevel=2)
                finally:
                    state._set(session, None)
    return state._session


def _join_or_start(config: ProfilingConfig | None) -> tuple[Session | None, bool]:
    if config is not None and not isinstance(config, ProfilingConfig):
        raise TypeError(f"expected a ProfilingConfig, such as ProfilingConfig(output='run1'), got {config!r}")
    if (session := running_session()) is not None:
        if config is not None and config != session.config:
            message = f"Already profiling to {session.config.output!r}, so {config} is not used"
            warnings.warn(message, stacklevel=3)
        return session, False
    session = _start(attrs.evolve(config) if config else ProfilingConfig(), replace_earlier_run=True)
    ProfilingState.get()._set(session, None)
    return session, True


def _start(config: ProfilingConfig, *, replace_earlier_run: bool) -> Session | None:
    extension = _extension(config)
    try:
        proton = importlib.import_module("triton.profiler")
    except ImportError as error:
        warnings.warn(f"Proton not installed, so nothing is profiled. It comes with Triton ({error}).", stacklevel=2)
        return None
    if extension == "hatchet_msgpack" and importlib.import_module("triton").__version__.startswith("3.6."):
        raise ValueError("Triton 3.6 cannot write 'hatchet_msgpack': use 'hatchet', or a later Triton")

    file, output = None, config.output
    if output != "-":  # Proton's name for stdout.
        wanted = outputs.expand(output)
        file = outputs.claim(Path(f"{wanted}.{extension}"), replace_earlier_run=replace_earlier_run)
        output = str(file.with_suffix(""))
    session_id = None
    try:
        session_id = proton.start(output, data=config.data, backend=config.backend, mode=config.mode, hook=config.hook)
        problem = "Proton is disabled by TRITON_PROTON_DISABLE, or is already run by the `proton` command"
    except (RuntimeError, ValueError) as error:
        if gpu_available():
            raise RuntimeError(f"Proton could not start with {config}: {error}") from error
        problem = "Proton needs an NVIDIA or AMD GPU"
    finally:
        if session_id is None and file is not None:
            outputs.settle(file)
    if session_id is None:
        warnings.warn(f"{problem}, so nothing is profiled.", stacklevel=2)
        return None
    return Session(proton, session_id, config, file)


def _extension(config: ProfilingConfig) -> str:
    """Check what Proton would not, and name the file type that it will write."""
    if config.data not in _FORMATS:
        raise ValueError(f"Profiling data must be 'tree' or 'trace', not {config.data!r}")
    if config.hook not in (None, "triton"):
        raise ValueError(f"The profiling hook must be 'triton' or None, not {config.hook!r}")
    formats = _FORMATS[config.data]
    if config.output_format and config.output_format not in formats:
        raise ValueError(f"{config.data!r} data is written as {' or '.join(formats)}, not {config.output_format!r}")
    return config.output_format or formats[0]


def _leave_parents_session() -> None:
    state = ProfilingState._instance
    if state is not None and state.active:
        state._set(None, None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_parents_session)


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
    return not (is_capturing() or importlib.import_module("triton").knobs.runtime.interpret)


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
