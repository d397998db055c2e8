"""Polls all the busy rings of one reactor, so that their peers needn't ring a doorbell.

A ring that is used by itself is left to its own calls' spins, unless a task that makes no such call
expects a reply. When several are, each turn of the reactor looks at them all, and one spin serves
them all. A ring that stays empty is armed again.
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
        # Whether to poll it even by itself, the next time that it is offered.
        self.expects_reply = False
        self.is_polled = self.is_listed = False
        # Whether it has been left to the doorbell since it was last disarmed.
        self.is_armed = True
        self.empty_turns = 0


class RingPoller:
    def __init__(self, scheduler: Scheduler, spin: float) -> None:
        self._scheduler = scheduler
        self._policy = SpinPolicy(spin, None)
        # Released rings are taken out together, after a poll.
        self._rings: list[PolledRing] = []
        self._polled_count = 0
        self._next_poll = self._poll
        self._found_several = False
        self._last_id = 0
        self._last_at = self._other_at = 0.0

    def adopt(self, ring: PolledRing, reading: bool, writing: bool) -> bool:
        """Offer a ring that would be armed, and return whether it will be polled instead."""
        expects_reply, ring.expects_reply = ring.expects_reply, False
        if not (self._has_company(ring) or expects_reply):
            self.release(ring)
            ring.is_armed = True
            return False
        ring.reading, ring.writing, ring.empty_turns = reading, writing, 0
        if not ring.is_listed:
            self._rings.append(ring)
        self._polled_count += not ring.is_polled
        ring.is_polled = ring.is_listed = True
        self._scheduler.start_polling(self._next_poll)
        return True

    def release(self, ring: PolledRing) -> None:
        if ring.is_polled:
            ring.is_polled = False
            self._polled_count -= 1
            if not self._polled_count:
                self._scheduler.stop_polling()
                self._forget_released()

    def _has_company(self, ring: PolledRing) -> bool:
        if self._found_several or self._polled_count > (1 if ring.is_polled else 0):
            return True
        now = monotonic()
        if identity(ring) != self._last_id:
            self._last_id, self._other_at = identity(ring), self._last_at
        self._last_at = now
        return now - self._other_at < _COMPANY_FACTOR * ring.spin

    def _poll(self) -> None:
        has_other_work = self._scheduler.has_other_work()
        ready = self._ready_rings()
        if ready:
            self._policy.skipped_wait(monotonic())
        elif not has_other_work:
            ready = self._spin()
        ready += self._arm_idle(_MOST_EMPTY_TURNS if ready or has_other_work else 0)
        self._found_several = len(ready) > 1
        for ring in ready:
            ring.on_ready()
        # Those that were served go to the back, or the same would always be looked at too soon.
        if self._polled_count < len(self._rings):
            self._forget_released()

    def _arm_idle(self, most_empty_turns: int) -> list[PolledRing]:
        """Returns those that turn out to be ready after all."""
        ready = []
        for ring in self._rings:
            ring.empty_turns += 1
            if ring.is_polled and ring.empty_turns > most_empty_turns:
                ring.is_armed = True
                must_wait = ring.stream.arm(ring.reading, ring.writing)
                self.release(ring)
                if not must_wait:
                    ready.append(ring)
        return ready

    def _forget_released(self) -> None:
        kept = []
        for ring in self._rings:
            ring.is_listed = ring.is_polled
            if ring.is_polled:
                kept.append(ring)
        self._rings = kept

    def _ready_rings(self) -> list[PolledRing]:
        ready = []
        for ring in self._rings:
            if ring.is_polled and ring.look(ring.reading, ring.writing, 0.0):
                ring.empty_turns = 0
                ready.append(ring)
        return ready

    def _spin(self) -> list[PolledRing]:
        now = monotonic()
        budget = self._policy.budget(now, False)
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
