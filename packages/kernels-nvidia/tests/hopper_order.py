"""What orders the partitions of a program on Hopper, and a check that it orders enough.

Partitions run one at a time, each until it has to wait. Vector clocks record what the barriers guarantee, so a race is
found although the order that would lose it never happens here. A partition counts as one thread: Gluon's compiler puts
the barriers between its warps.
"""

import math
import threading

import attrs


class Hazard(AssertionError):
    """On a GPU, the program could hang or read the wrong data."""


class _Abandoned(BaseException):
    """Another partition has failed."""


@attrs.define(eq=False)
class Event:
    """It is over for whoever's clock has reached `time` for `owner`. An infinite time is that of unfinished work."""

    owner: object
    time: float

    def precedes(self, clock):
        return clock.get(self.owner, 0) >= self.time


@attrs.define(eq=False)
class Access(Event):
    span: range
    writes: bool
    fenced: float = 0  # the time of the fence that an asynchronous unit needs after a plain write


def merge(clock, other):
    for owner, time in other.items():
        clock[owner] = max(clock.get(owner, 0), time)


class Partition:
    def __init__(self, clock, warps=4):
        self.warps = warps
        self.clock, self.ready = {**clock, self: 1}, lambda: True
        self.products, self.stores, self.unfenced = [], [], []
        self.copies, self.uncommitted = [], []
        self.follows_last_kernel, self.lane, self.above = False, None, None

    def now(self):
        return self.clock[self]

    def finish(self, groups, outstanding):
        """Wait until only the last so many of these groups of asynchronous accesses go on."""
        while len(groups) > outstanding:
            for access in groups.pop(0):
                access.time = self.now()

    def fence(self):
        while self.unfenced:
            self.unfenced.pop().fenced = self.now()

    def check_idle(self):
        if self.products or self.stores:
            raise Hazard("a partition ends while a wgmma or a TMA store still reads shared memory")


class Barrier:
    """`done` counts the finished phases. A phase ends when all have arrived and every expected byte has come."""

    def __init__(self, count):
        self.count = self.missing = count
        self.done = self.bytes = 0
        self.gathered, self.published, self.waits = {}, {}, []

    def arrive(self, partition, expecting=0, threads=1):
        if self.missing < threads:
            raise Hazard("more arrivals than the barrier counts")
        merge(self.gathered, partition.clock)
        partition.clock[partition] += 1
        self.missing -= threads
        self.deliver(-expecting)

    def deliver(self, size):
        self.bytes += size
        if self.missing or self.bytes:
            return
        if not all(wait.precedes(self.gathered) for wait in self.waits):
            raise Hazard("a phase can end before a wait for the phase before it, which would then miss its turn")
        self.done, self.missing, self.waits = self.done + 1, self.count, []
        self.published = self.gathered | {self: self.done}

    def passed(self, partition):
        if partition.clock.get(self, 0) < self.done - 1:
            raise Hazard("a wait can be satisfied two phases early")
        merge(partition.clock, self.published)
        self.waits.append(Event(partition, partition.now()))


class NamedBarrier(Barrier):
    """It counts threads, whoever's they are. So a partition that came twice would let itself through."""

    def __init__(self, count):
        super().__init__(count)
        self.joined = {}

    def join(self, partition):
        if partition.clock.get(self, 0) < self.joined.get(partition, 0):
            raise Hazard("a partition can arrive twice in one phase of a named barrier")
        self.joined[partition] = self.done + 1
        self.arrive(partition, threads=32 * partition.warps)


class Ledger:
    """The accesses to one allocation that a later one may conflict with."""

    def __init__(self):
        self.accesses = []

    def add(self, access, clock, by_async_unit):
        span = access.span
        for earlier in self.accesses:
            if earlier.span.start < span.stop and span.start < earlier.span.stop and (earlier.writes or access.writes):
                if not earlier.precedes(clock):
                    raise Hazard(f"a {'write' if access.writes else 'read'} races with an earlier access")
                if by_async_unit and clock.get(earlier.owner, 0) < earlier.fenced:
                    raise Hazard("wgmma or TMA follows a write to shared memory without a fence")
        if access.writes:
            self.accesses = [a for a in self.accesses if a.span.start < span.start or a.span.stop > span.stop]
        self.accesses.append(access)
        return access


class Program:
    """The partitions of the program that is running. An `early` one may start while the kernel `before` it runs."""

    def __init__(self, early=False, before=None):
        self.before, self.has_waited = before, False
        self.current, self.ledgers, self.named, self.early = Partition({}), [], {}, early
        self._alive, self._failure, self._turn = [self.current], None, threading.Condition()

    def read_async(self, ledger, span):
        return ledger.add(Access(self.current, math.inf, span, writes=False), self.current.clock, by_async_unit=True)

    def wait_until(self, ready):
        me = self.current
        if not ready():
            me.ready = ready
            self._pass_on()
            self._await_turn(me)

    def meet(self, name, threads, waits):
        """Arrive at a named barrier."""
        me, barrier = self.current, self.named.setdefault(name, NamedBarrier(threads))
        phase = barrier.done
        barrier.join(me)
        if waits:
            self.wait_until(lambda: barrier.done > phase)
            barrier.passed(me)

    def specialise(self, calls, warps):
        """Run each call as a partition, and go on when all have returned."""
        outer = self.current
        partitions = [Partition(outer.clock, count) for count in warps]
        self._alive, self.current = list(partitions), partitions[0]
        threads = [threading.Thread(target=self._run, args=pair) for pair in zip(partitions, calls, strict=True)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        if self._failure:
            raise self._failure
        self._alive, self.current = [outer], outer
        for partition in partitions:
            merge(outer.clock, partition.clock)

    def end(self):
        self.current.check_idle()
        if not all(access.precedes(self.current.clock) for ledger in self.ledgers for access in ledger.accesses):
            raise Hazard("the program ends while a TMA load is under way")

    def _run(self, partition, call):
        with self._turn:
            try:
                self._await_turn(partition)
                call()
                partition.check_idle()
                self._alive.remove(partition)
                if self._alive:
                    self._pass_on()
            except _Abandoned:
                pass
            except Exception as error:
                self._failure = error
                self._turn.notify_all()

    def _pass_on(self):
        self.current = next((partition for partition in self._alive if partition.ready()), None)
        if self.current is None:
            raise Hazard("deadlock: every partition waits")
        self._turn.notify_all()

    def _await_turn(self, partition):
        self._turn.wait_for(lambda: self._failure or self.current is partition)
        if self._failure:
            raise _Abandoned
