"""Stand-ins for the functions and classes of a backend that is not installed."""

from __future__ import annotations

from typing import Any, NoReturn


def error_fn(*args: Any, **kwargs: Any) -> NoReturn:
    """Takes the place of a missing backend's function, and fails when called."""
    raise RuntimeError(
        "Kernel implementation not found: its backend is not installed. Install it or use another kernel"
    )


class ErrorClass:
    """Takes the place of a missing backend's class, and fails when instantiated."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        error_fn()
