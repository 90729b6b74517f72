"""Watching one call of a launcher: its allocations, views and launches, and whether it did anything else."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from tokenspeed_kernel.ops.internals import Operator, watching_operators
from tokenspeed_kernel.ops.triton_support.library import triton
from tokenspeed_kernel.ops.triton_support.replay.host import Host
from tokenspeed_kernel.ops.triton_support.watching import watcher

_ALLOCATING = frozenset(
    f"aten::{name}" for name in ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
)


class UnrepeatableError(Exception):
    """A replay would not do what the call did."""


class Launch(NamedTuple):
    kernel: Any
    compiled: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Recording:
    """`roots` has the tensor arguments and the allocations, by their names in the replay."""

    def __init__(self, host: Host, arguments: Mapping[str, torch.Tensor]) -> None:
        self.host, self.roots = host, dict(arguments)
        self.allocations: list[str] = []
        self.launches: list[Launch] = []
        # Arguments may share a storage, so a view is known by its descent and not by its address.
        self._descent = {id(tensor): (name, tensor) for name, tensor in arguments.items()}
        self._stream = host.current_stream(host.device)
        self._launch_count = 0
        self._faults: list[str] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        """While Triton has this hook, no call is replayed. So a launcher inside this one shows its launches too."""
        hooks = triton.knobs.runtime.launch_enter_hook
        hooks.add(self._count)
        watcher.notify = self._launched
        try:
            with watching_operators(self._ran):
                yield
        finally:
            watcher.notify = None
            hooks.remove(self._count)

    def check(self) -> None:
        if self._faults:
            raise UnrepeatableError(self._faults[0])
        if self._launch_count != len(self.launches):
            raise UnrepeatableError("it launched a kernel that is not defined with this library's `jit`")
        if not self.launches:
            raise UnrepeatableError("it launched no kernel")
        if not all(self.host.gpu.holds(x, self.host.device) and x.numel() for x in self.roots.values()):
            raise UnrepeatableError("a tensor is empty, or not on the current device")

    def locate(self, tensor: object) -> tuple[str, int]:
        """The root that this is a view of, and how many bytes after the root it starts."""
        if id(tensor) not in self._descent:
            raise UnrepeatableError(f"it used a {type(tensor).__name__} that it was not given and did not allocate")
        name, view = self._descent[id(tensor)]
        if not view.numel():
            raise UnrepeatableError("it used an empty view")
        return name, view.data_ptr() - self.roots[name].data_ptr()

    def _ran(self, operator: Operator, args: tuple[Any, ...], result: Any) -> None:
        if operator.name in _ALLOCATING and operator.overload in ("", "default", "memory_format"):
            self._check_stream()
            name = f"t{len(self.allocations)}"
            self.allocations.append(name)
            self.roots[name], self._descent[id(result)] = result, (name, result)
        # `as_strided` counts its offset from the start of the storage, which the checks of a replay do not see.
        elif not (operator.is_view and operator.name != "aten::as_strided" and self._viewed(args, result)):
            self._faults.append(f"it called {operator.name}")

    def _viewed(self, args: tuple[Any, ...], result: Any) -> bool:
        """Operators such as `reshape` and `to` count as views even when they copy."""
        if id(args[0]) not in self._descent or any(isinstance(x, torch.Tensor) for x in args[1:]):
            return False
        name, base = self._descent[id(args[0])]
        for view in result if isinstance(result, list | tuple) else [result]:
            if view.untyped_storage().data_ptr() != base.untyped_storage().data_ptr():
                return False
            self._descent.setdefault(id(view), (name, view))
        return True

    def _count(self, metadata: object) -> None:
        if watcher.notify is not None:  # Other threads launch too.
            self._launch_count += 1

    def _launched(self, kernel: Any, compiled: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._check_stream()
        if getattr(kernel, "pre_run_hooks", None):
            self._faults.append("a kernel has a hook")
        if not kwargs["warmup"]:
            self.launches.append(Launch(kernel, compiled, args, kwargs))

    def _check_stream(self) -> None:
        host = self.host
        if host.gpu.shortcuts.current_device() != host.device or host.current_stream(host.device) != self._stream:
            self._faults.append("it changed the device or the stream")
