"""Switching profiling and shape capture on from outside the program."""

from __future__ import annotations

import atexit
import os
import warnings

from tokenspeed_kernel.platform import env_flag
from tokenspeed_kernel.profiling.capture import finish_capture, start_shape_capture
from tokenspeed_kernel.profiling.session import ProfilingConfig, defer_profiling, stop_profiling
from tokenspeed_kernel.profiling.switch import instrumentation

_bootstrapped = False


def bootstrap_profiling_from_env() -> None:
    """Obey the environment's switches, and write any open profile or capture at exit. Acts once."""
    global _bootstrapped
    if _bootstrapped:
        return
    _bootstrapped = True
    atexit.register(stop_profiling)
    atexit.register(_write_shapes)
    if env_flag("TOKENSPEED_KERNEL_PROFILE"):
        defer_profiling(_config())
    if env_flag("TOKENSPEED_KERNEL_CAPTURE_SHAPES"):
        start_shape_capture()
    if instrumentation.active:
        _write_at_worker_exit()


def _setting(name: str) -> str:
    return os.environ.get(f"TOKENSPEED_KERNEL_{name}", "").strip()


def _config() -> ProfilingConfig:
    default = ProfilingConfig()
    hook = _setting("PROFILE_HOOK").lower() or default.hook
    return ProfilingConfig(
        output=_setting("PROFILE_OUTPUT") or default.output,
        data=_setting("PROFILE_DATA").lower() or default.data,
        backend=_setting("PROFILE_BACKEND").lower() or default.backend,
        mode=_setting("PROFILE_MODE") or default.mode,
        hook=None if hook == "none" else hook,
        output_format=_setting("PROFILE_OUTPUT_FORMAT").lower() or default.output_format,
    )


def _write_shapes() -> None:
    try:
        finish_capture(_setting("CAPTURE_SHAPES_OUTPUT") or "shapes.json", replace_earlier_run=False)
    except OSError as error:
        message = f"The captured shapes were not written ({error}). Check TOKENSPEED_KERNEL_CAPTURE_SHAPES_OUTPUT."
        warnings.warn(message, stacklevel=1)


def _write_at_worker_exit() -> None:
    """multiprocessing's forked workers skip atexit handlers, and run its own finalizers instead."""
    from multiprocessing import util

    def add_finalizers(_: object) -> None:
        for handler in (stop_profiling, _write_shapes):
            util.Finalize(None, handler, exitpriority=0)

    add_finalizers(None)  # This process may already be such a worker.
    util.register_after_fork(bootstrap_profiling_from_env, add_finalizers)
