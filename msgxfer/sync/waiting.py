"""Waits that belong to no one endpoint: for the first of several, or for something else."""

import contextlib
import select
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Generic, Protocol, TypeVar

from msgxfer.runtime import neighbours
from msgxfer.runtime.neighbours import PATIENCE_SECONDS, Minder
from msgxfer.runtime.thread_reactor import milliseconds_until
from msgxfer.sync.calls import Outlook, deadline_of
from msgxfer.system.deadlines import seconds_until
from msgxfer.system.signals import Guard
from msgxfer.system.waker import Waker


class Waitable(Protocol):
    def _observe(self, waker: Waker, has_events: bool) -> Outlook: ...

    def _ignore(self, waker: Waker) -> None: ...

    def _keep_up(self, deadline: float) -> bool: ...


_W = TypeVar("_W", bound=Waitable)

# How long `wait_elsewhere` leaves the endpoints alone while they are busy, and while they are idle.
_BUSY_NAP, _IDLE_NAP = 200e-6, 0.1
# An idle nap is longer by this many looks, so that no number of endpoints costs much CPU.
_LOOKS_PER_NAP = 200


def wait(endpoints: Iterable[_W], timeout: float | None = None) -> list[_W]:
    """Return the endpoints or pipe ends that have a message or have ended; none on a timeout."""
    deadline = deadline_of(timeout)
    candidates = list(dict.fromkeys(endpoints))
    for each in candidates:
        if not hasattr(each, "_observe"):
            raise TypeError(
                f"wait takes msgxfer.sync's endpoints and pipe ends, not {each!r}: to mix pipe "
                "ends with sentinels or sockets, use multiprocessing.connection.wait"
            )
    if not candidates and timeout is None:
        raise ValueError("wait has no endpoints and no timeout, so it would never return")
    with contextlib.closing(Waker()) as waker:
        waiting = _Waiting(candidates, waker)
        try:
            return waiting.until(deadline)
        finally:
            waiting.stop()


def wait_elsewhere(wait_once: Callable[[float], bool], deadline: float) -> bool:
    """Wait for something that has no descriptor, and move the idle endpoints between naps.

    `wait_once` takes seconds. Like this function, it returns whether the thing has happened.
    """
    nap = _IDLE_NAP
    while not wait_once(min(seconds_until(deadline), nap)):
        if (began := monotonic()) >= deadline:
            return False
        if not neighbours.reactors or neighbours.has_chief():
            nap = _IDLE_NAP
            continue
        with Guard():
            is_busy = neighbours.move_once()
        longest = _IDLE_NAP + _LOOKS_PER_NAP * (monotonic() - began)
        nap = _BUSY_NAP if is_busy else min(8 * nap, longest)
    return True


class _Waiting(Generic[_W]):
    def __init__(self, candidates: list[_W], waker: Waker) -> None:
        self._candidates = candidates
        self._waker = waker
        self._guard = Guard()
        self._outlooks: dict[_W, Outlook] = {}
        self._minder: Minder | None = None

    def until(self, deadline: float) -> list[_W]:
        self._observe(self._candidates, False)
        patience_ends = monotonic() + PATIENCE_SECONDS
        while True:
            has_neighbours = bool(neighbours.reactors) and self._minder is None
            self._poll(min(deadline, patience_ends) if has_neighbours else deadline)
            if ready := self._ready():
                return ready
            if monotonic() >= deadline:
                self._observe([each for each in self._candidates if each._keep_up(deadline)], True)
                return self._ready()
            if has_neighbours and monotonic() >= patience_ends:
                self._minder = Minder(None)

    def stop(self) -> None:
        with self._guard if self._minder else contextlib.nullcontext():
            if self._minder is not None:
                self._minder.stop()
            for each in self._candidates:
                each._ignore(self._waker)

    def _ready(self) -> list[_W]:
        return [each for each, (is_ready, _, _) in self._outlooks.items() if is_ready]

    def _observe(self, candidates: list[_W], has_events: bool) -> None:
        for each in candidates:
            self._outlooks[each] = each._observe(self._waker, has_events)

    def _poll(self, deadline: float) -> None:
        waker, minder, poller = self._waker, self._minder, select.poll()
        outlooks = list(self._outlooks.values())
        if minder is not None:
            with self._guard:
                minder.prepare(waker)
            outlooks.insert(0, (False, minder.watched, minder.due))
        for is_ready, watched, due in outlooks:
            deadline = 0.0 if is_ready else min(deadline, due)
            for descriptor, events in watched.items():
                poller.register(descriptor, events)
        poller.register(waker.descriptor, select.POLLIN)
        ready = {descriptor for descriptor, _ in poller.poll(milliseconds_until(deadline))}
        if is_rung := waker.descriptor in ready:
            waker.clear()
        if minder is not None:
            with self._guard:
                minder.work(ready)
        now = monotonic()
        changed = [
            each
            for each, (_, watched, due) in self._outlooks.items()
            if is_rung or due <= now or not ready.isdisjoint(watched)
        ]
        self._observe(changed, True)
