"""Giving each contender of a row its turn, so that whatever it does wrong costs no other.

A contender is a peer, "selected", or one of our own kernels.
"""

from __future__ import annotations

import random
import statistics
from collections.abc import Callable, Mapping
from typing import TypeVar

import attrs
import torch

from scoreboard.peers.loader import PeerMissing
from scoreboard.results import Score
from scoreboard.worker import WorkerLost, announce
from tokenspeed_kernel.benchmark.timing import Timer
from tokenspeed_kernel.selection.files import without_home

Result = TypeVar("Result")


@attrs.frozen
class Options:
    samples: int = 36
    verify: bool = True
    peers: bool = True
    own: bool = False
    sweep: bool = False
    skip: frozenset[str] = frozenset()  # own kernels to leave out


@attrs.define
class History:
    """What earlier work on a row has shown. It outlives the process that found it."""

    verified: set[str] = attrs.Factory(set)  # the labels of the launches that agree with the reference
    fatal: dict[str, str] = attrs.Factory(dict)  # the contenders that took their process down, and how


class Disqualified(Exception):
    """The message says why a contender's time does not count."""


def describe(error: Exception) -> str:
    """A compiler's error is a page of source, with the cause at its end."""
    text = " ".join(without_home(str(error)).split())
    return f"{type(error).__name__}: {text if len(text) <= 500 else f'{text[:200]} ... {text[-300:]}'}"


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def require_working_device(error: Exception) -> None:
    """After an illegal access, every later CUDA call of the process fails."""
    try:
        synchronize()
    except RuntimeError:
        raise WorkerLost(f"it left the device unusable: {describe(error)}") from None


def time_side_by_side(timers: Mapping[str, Timer], samples: int) -> dict[str, float]:
    """Median microseconds. The contenders take turns, so clock and heat drift hit all alike.

    At its power limit a card runs slower after a hungry kernel, so each round has an order of its own.
    """
    names, shuffler = list(timers), random.Random(0)
    times: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(samples):
        shuffler.shuffle(names)
        for name in names:
            announce(name)
            times[name].append(timers[name].sample())
    announce("")
    return {name: statistics.median(values) for name, values in times.items()}


@attrs.define
class Contest:
    score: Score
    options: Options
    history: History = attrs.Factory(History)
    faults: dict[str, str] = attrs.Factory(dict)  # the contenders that are out, and why
    missing: set[str] = attrs.Factory(set)  # the peers that are not installed

    def turn(self, name: str, action: Callable[[], Result]) -> Result | None:
        """What the action gives, or None if that contender is out, or goes out now."""
        if name in self.history.fatal:
            self.faults[name] = f"failed: {self.history.fatal[name]}"
        if name in self.faults or name in self.missing:
            return None
        announce(name)
        try:
            result: Result | None = action()
            synchronize()
        except Exception as error:
            require_working_device(error)
            result = None
            if isinstance(error, PeerMissing):
                self.missing.add(name)
            else:
                self.faults[name] = str(error) if isinstance(error, Disqualified) else f"failed: {describe(error)}"
        announce("")
        return result

    def settle(self, times: Mapping[str, float], peers: Mapping[str, object]) -> None:
        """Write into the score the times of "selected" and the peers, and all that went wrong."""
        score = self.score
        score.missing_peers = [name for name in peers if name in self.missing]
        for name, fault in self.faults.items():
            if name in peers:
                score.failed_peers[name] = f"{fault} (it took {times[name]:.1f} us)" if name in times else fault
            else:
                score.fault(f"{name} {fault}", name)
        score.us |= {name: times[name] for name in ("selected", *peers) if name in times.keys() - score.failed_peers}
        score.judge()
