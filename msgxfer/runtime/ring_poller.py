"""Polls all the busy rings of one reactor, so that their peers needn't ring a doorbell.

A ring that is used by itself is left to its own calls' spins. When several are, each turn of the
reactor looks at them all, and one spin serves them all. A ring that stays empty is armed again.
"""

import weakref
from collections.abc import Callable

from msgxfer.runtime.scheduler import Scheduler
from msgxfer.runtime.spinning import SpinPolicy
from msgxfer.system.intrinsics import identity, monotonic, yield_core
from msgxfer.transports.stream import Stream

# Rings that come to rest within this many spins of each other are in use together.
_COMPANY_FACTOR = 4
_MOST_EMPTY_TURNS = 64


class PolledRing:
    def __init__(self, stream: Stream, on_ready: Callable[[], None], spin: float) -> None:
        self.stream = stream
        self.look = stream.wire.spin
        self.on_ready = on_ready
        self.spin = spin
        self.reading = self.writing = False
        self.empty_turns = 0


class RingPoller:
    def __init__(self, scheduler: Scheduler, spin: float) -> None:
        self._scheduler = scheduler
        self._policy = SpinPolicy(spin, None)
        self._rings: dict[PolledRing, None] = {}
        self._next_poll = self._poll
        self._last_id = 0
        self._last_at = self._other_at = 0.0

    def adopt(self, ring: PolledRing, reading: bool, writing: bool) -> bool:
        """Offer a ring that would be armed, and return whether it will be polled instead."""
        now = monotonic()
        if identity(ring) != self._last_id:
            self._last_id, self._other_at = identity(ring), self._last_at
        self._last_at = now
        has_company = len(self._rings) > (1 if ring in self._rings else 0)
        if not (has_company or now - self._other_at < _COMPANY_FACTOR * ring.spin):
            self.release(ring)
            return False
        ring.reading, ring.writing, ring.empty_turns = reading, writing, 0
        self._rings[ring] = None
        self._scheduler.is_polling = True
        self._scheduler.at_next_turn(self._next_poll)
        return True

    def release(self, ring: PolledRing) -> bool:
        """Returns whether it was being polled."""
        if ring not in self._rings:
            return False
        del self._rings[ring]
        self._scheduler.is_polling = bool(self._rings)
        return True

    def _poll(self) -> None:
        has_other_work = self._scheduler.has_other_work()
        ready = self._ready_rings()
        if ready:
            self._policy.skipped_wait(monotonic())
        elif not has_other_work:
            ready = self._spin()
        ready += self._arm_idle(_MOST_EMPTY_TURNS if ready or has_other_work else 0)
        if self._rings:
            self._scheduler.at_next_turn(self._next_poll)
        for ring in ready:
            ring.on_ready()

    def _arm_idle(self, most_empty_turns: int) -> list[PolledRing]:
        """Returns those that turn out to be ready after all."""
        ready = []
        for ring in list(self._rings):
            ring.empty_turns += 1
            if ring.empty_turns > most_empty_turns:
                is_armed = ring.stream.arm(ring.reading, ring.writing)
                self.release(ring)
                if not is_armed:
                    ready.append(ring)
        return ready

    def _ready_rings(self) -> list[PolledRing]:
        ready = []
        for ring in self._rings:
            if ring.look(ring.reading, ring.writing, 0.0):
                ring.empty_turns = 0
                ready.append(ring)
        return ready

    def _spin(self) -> list[PolledRing]:
        now = monotonic()
        budget = self._policy.budget(now, False) if self._rings else 0.0
        ready: list[PolledRing] = []
        if budget:
            while not ready:
                yield_core()
                if monotonic() > now + budget:
                    break
                ready = self._ready_rings()
            self._policy.learn(bool(ready))
        return ready


_pollers: weakref.WeakValueDictionary[int, RingPoller] = weakref.WeakValueDictionary()


def poller_of(scheduler: Scheduler, spin: float) -> RingPoller:
    """It spins for as long as the connection says that needed it first."""
    return _pollers.setdefault(id(scheduler), RingPoller(scheduler, spin))
