"""One registration of a kernel, and who made it."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

import attrs

from tokenspeed_kernel.registry.spec import KernelSpec


@attrs.frozen(eq=False)
class Origin:
    """One execution of a module's body. Each import and each reload has a ModuleSpec of its own."""

    module: str
    execution: ModuleSpec

    @classmethod
    def of_caller(cls) -> Origin | None:
        """The innermost module that this thread is importing. A kernel's ``__module__`` would not say that."""
        frame = inspect.currentframe()
        while frame is not None:
            if frame.f_code.co_name == "<module>":
                name, execution = frame.f_globals.get("__name__"), frame.f_globals.get("__spec__")
                if isinstance(name, str) and name != "__main__" and execution is not None:
                    return cls(name, execution)
            frame = frame.f_back
        return None

    def is_live(self) -> bool:
        """False once the import has failed, or the module has been executed again."""
        return getattr(sys.modules.get(self.module), "__spec__", None) is self.execution


@attrs.frozen(eq=False)
class Registration:
    spec: KernelSpec
    impl: Callable[..., Any]
    origin: Origin | None

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.spec, KernelSpec):
            raise TypeError(f"spec must be a KernelSpec; got {self.spec!r}")
        if not callable(self.impl):
            raise TypeError(f"the implementation of kernel {self.spec.name!r} must be callable; got {self.impl!r}")

    @property
    def module(self) -> str | None:
        return None if self.origin is None else self.origin.module

    def displaces(self, old: Registration) -> bool:
        """Whether taking the name of ``old`` loses a kernel, rather than renewing the same one."""
        if (self.spec.family, self.spec.mode) != (old.spec.family, old.spec.mode):
            return True
        if (
            self.origin
            and old.origin
            and self.module == old.module
            and self.origin.execution is not old.origin.execution
        ):
            return False
        return self.impl != old.impl or not self.spec.format_signatures >= old.spec.format_signatures

    def replacement_warning(self, old: Registration) -> str:
        return (
            f"Kernel name {self.spec.name!r} was already registered: {self} replaces {old}. "
            "To keep both, give each its own name="
        )

    def __str__(self) -> str:
        place = f" from {self.module}" if self.module else ""
        return f"{callable_name(self.impl)} ({self.spec.family}.{self.spec.mode}{place})"


def callable_name(function: Callable[..., Any]) -> str:
    """The name of a function, of the function inside a partial, or of a callable object's class."""
    named = function if hasattr(function, "__name__") else getattr(function, "func", function)
    return str(getattr(named, "__name__", type(named).__name__))
