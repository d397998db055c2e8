"""Lets a blocking call that waits move the process's other blocking connections, if they are idle.

Such a call has a `Minder`. One minder at a time is the chief, which takes every idle connection.
Any other is in a send, and takes only those that its own thread used last. A minder never waits
for a lock, and takes a connection only now and then while another thread keeps making calls on it.

Everything here runs with signal handlers held back.
"""

import os
import weakref
from threading import get_ident
from time import monotonic
from typing import Any

from msgxfer.protocol.operation import NEVER
from msgxfer.system.waker import Waker

PATIENCE_SECONDS = 2e-3
"""Most waits are shorter, and so pay nothing for other connections. A send has no patience."""
# Another thread's connection is idle once it has had no call for this long.
_QUIET_SECONDS = 0.01
# One that is never so quiet is still taken this often, since its calls may be ones that don't read.
_SWEEP_SECONDS = 0.05

reactors: dict[int, weakref.ref[Any]] = {}
"""The `ThreadReactor` of each connection that the program has been given, by its id."""

_chief: "Minder | None" = None


class Minder:
    def __init__(self, own: object) -> None:
        self.watched: dict[int, int] = {}
        self.due = NEVER
        self._own = own
        self._thread = get_ident()
        self.waker: Waker | None = None
        self.is_stale = True
        # Those that it moves, each with what to poll for and until when.
        self._outlooks: dict[Any, tuple[dict[int, int], float]] = {}
        # Those that will ring when the call on them ends.
        self._occupied: set[Any] = set()
        self._survey_due = NEVER
        self._sweep_due = monotonic() + _SWEEP_SECONDS

    def ring(self) -> None:
        """From any thread: something has changed."""
        self.is_stale = True
        if (waker := self.waker) is not None:  # Its own thread may be clearing it.
            waker.ring()

    def prepare(self, waker: Waker | None) -> None:
        """Bring `watched` and `due` up to date. The caller polls those, and the waker."""
        global _chief
        self.waker = waker
        chief = _chief
        # A call that a signal handler has interrupted can't go on before the handler's own has.
        if chief is None or (chief is not self and chief._thread == self._thread):
            _chief, self.is_stale = self, True
            if chief is not None:
                chief.ring()
        if self.is_stale or monotonic() >= self._survey_due:
            self.is_stale = False
            self._survey()

    def work(self, ready: set[int]) -> None:
        now, has_moved = monotonic(), False
        for reactor, (watched, due) in list(self._outlooks.items()):
            if due <= now or not ready.isdisjoint(watched):
                self._move(reactor)
                has_moved = True
        if has_moved:
            self._sum_up()

    def stop(self) -> None:
        global _chief
        self.waker = None
        for reactor in (*self._outlooks, *self._occupied):
            if reactor.minder is self:
                reactor.minder = None
        if _chief is self:
            _chief = None
        summon(self._own)

    def _survey(self) -> None:
        is_chief, now = _chief is self, monotonic()
        self._survey_due = NEVER
        if sweeps := now >= self._sweep_due:
            self._sweep_due = now + _SWEEP_SECONDS
        self._occupied = {each for each in self._occupied if each.minder is self}
        self._outlooks = {
            each: seen for each, seen in self._outlooks.items() if each.minder is self
        }
        for reference in list(reactors.values()):
            reactor = reference()
            if reactor is None or reactor is self._own or reactor.minder is self:
                continue
            if self.waker in reactor.observers:  # This call is a `wait` for it.
                continue
            if reactor.last_thread == self._thread:
                self._take(reactor)
            elif is_chief and reactor.minder is None:
                if (quiet_at := reactor.quiet_since(now) + _QUIET_SECONDS) <= now or sweeps:
                    self._take(reactor)
                else:
                    self._survey_due = min(self._survey_due, quiet_at)
        self._sum_up()

    def _take(self, reactor: Any) -> None:
        reactor.minder = self
        self._move(reactor)

    def _move(self, reactor: Any) -> None:
        self._outlooks.pop(reactor, None)
        if reactor.minder is self:
            self._occupied.add(reactor)
            if (outlook := reactor.move_if_idle()) is not None:
                self._occupied.discard(reactor)
                self._outlooks[reactor] = outlook

    def _sum_up(self) -> None:
        self.watched, self.due = {}, self._survey_due
        for events, due in self._outlooks.values():
            self.watched.update(events)
            self.due = min(self.due, due)


def has_chief() -> bool:
    return _chief is not None


def move_once() -> bool:
    """For a call that can't poll as it waits. Returns whether some connection had work."""
    before, minder = _events_seen(), Minder(None)
    try:
        minder.prepare(None)
        return minder.due <= monotonic() or _events_seen() != before
    finally:
        minder.stop()


def _events_seen() -> int:
    return sum(each.events_seen for found in list(reactors.values()) if (each := found()))


def add(reactor: Any) -> None:
    reactors[id(reactor)] = weakref.ref(reactor)
    summon(reactor)


def summon(other_than: object) -> None:
    """Have the chief look again, or else a call that is asleep take its place."""
    chief = _chief
    if chief is not None:
        chief.ring()
        return
    for reference in list(reactors.values()):
        reactor = reference()
        if reactor is not None and reactor is not other_than and reactor.summon_leader():
            return


def _after_fork() -> None:
    global _chief
    _chief = None
    reactors.clear()


os.register_at_fork(after_in_child=_after_fork)
