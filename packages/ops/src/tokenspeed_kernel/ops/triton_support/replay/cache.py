"""The decorator, and the replays that each launcher keeps."""

from __future__ import annotations

import functools
import logging
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import attrs
from torch.compiler import is_dynamo_compiling

from tokenspeed_kernel.ops.triton_support.replay.arguments import key_of, tensors_among
from tokenspeed_kernel.ops.triton_support.replay.host import Host, current_host, is_switched_off
from tokenspeed_kernel.ops.triton_support.replay.recording import Recording
from tokenspeed_kernel.ops.triton_support.replay.source import MISS, Replay
from tokenspeed_kernel.ops.triton_support.replay.writing import write_replay

Launcher = TypeVar("Launcher", bound=Callable[..., Any])

logger = logging.getLogger(__name__)

_PLAIN_CALLS = 7  # before a recording, which costs about as much as they did
_MOST_KEYS = 4096
_MOST_RECENT = 4
_MOST_VARIANTS = 8  # Calls with one key can still differ, as in which arguments alias, or in inference mode.

_one_recording = threading.Lock()
_caches: weakref.WeakSet[_Cache] = weakref.WeakSet()


@attrs.define
class _Entry:
    calls: int = 0
    is_closed: bool = False
    replays: tuple[Replay, ...] = ()


@attrs.define(eq=False)
class _Cache:
    """`recent` has the last replays for the shapes of two arguments, which are far quicker to read than a key.

    Each replay checks a call for itself, so a race between threads costs at most a slow call.
    """

    launcher: Callable[..., Any]
    entries: dict[Hashable, _Entry] = attrs.Factory(dict)
    recent: dict[Hashable, tuple[Replay, ...]] = attrs.Factory(dict)
    first: int = 0
    second: int = 0

    def clear(self) -> None:
        self.entries.clear()
        self.recent.clear()

    def call(self, values: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A call that `recent` did not serve."""
        if (host := current_host()) is None or (key := key_of(values)) is None:
            return self.launcher(*args, **kwargs)
        key = (key, tuple(kwargs), host.device, host.generation)
        if (entry := self.entries.get(key)) is None:
            if len(self.entries) >= _MOST_KEYS:
                self.clear()
            entry = self.entries[key] = _Entry()
        for replay in entry.replays:
            if (result := replay(values, kwargs)) is not MISS:
                self._remember(values, replay)
                return result
        entry.calls += 1
        is_due = entry.calls > _PLAIN_CALLS and not entry.is_closed and not is_switched_off()
        if not is_due or not _one_recording.acquire(blocking=False):
            return self.launcher(*args, **kwargs)
        try:
            return self._record(entry, host, values, args, kwargs)
        finally:
            _one_recording.release()

    def _record(
        self, entry: _Entry, host: Host, values: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        recording = Recording(host, {f"v{i}": tensor for i, tensor in tensors_among(values).items()})
        with recording.watching():
            result = self.launcher(*args, **kwargs)
        try:
            entry.replays += (write_replay(recording, values, kwargs, result),)
            entry.is_closed = len(entry.replays) >= _MOST_VARIANTS
        except Exception as error:  # The call itself has succeeded.
            entry.is_closed = True
            logger.debug("A call of %s is not replayed: %s", self.launcher, repr(error))
        return result

    def _remember(self, values: tuple[Any, ...], replay: Replay) -> None:
        places = list(tensors_among(values))[:2]
        self.first, self.second = places[0], places[-1]
        shapes = values[places[0]].shape, values[places[-1]].shape
        others = [each for each in self.recent.get(shapes, ()) if each is not replay]
        self.recent[shapes] = (replay, *others)[:_MOST_RECENT]


def replayed(*, unused: tuple[str, ...] = ()) -> Callable[[Launcher], Launcher]:
    """Once a launcher has seen a kind of call eight times, repeat its allocations and launches without running it.

    What it does must follow from its plain arguments, the platform, and its tensors' shapes, strides, dtypes, offsets
    from 16 bytes and equality of addresses. A call that uses PyTorch for more than `empty` tensors and views is never
    replayed. Keywords named in `unused` reach the launcher as None, so calls that differ in them are alike.
    """

    def decorate(launcher: Launcher) -> Launcher:
        cache = _Cache(launcher)
        _caches.add(cache)

        @functools.wraps(launcher)
        def launch(*args: Any, **kwargs: Any) -> Any:
            for name in unused:
                if name in kwargs:
                    kwargs[name] = None
            if is_dynamo_compiling():
                return launcher(*args, **kwargs)
            values = (*args, *kwargs.values())
            try:
                replays = cache.recent.get((values[cache.first].shape, values[cache.second].shape), ())
            except (AttributeError, IndexError, TypeError):
                replays = ()
            for replay in replays:
                if (result := replay(values, kwargs)) is not MISS:
                    return result
            return cache.call(values, args, kwargs)

        return cast(Launcher, launch)

    return decorate


def forget_replays() -> None:
    """For code that changes what a launcher does behind its arguments, such as a script that patches a tiling."""
    for cache in list(_caches):
        cache.clear()
