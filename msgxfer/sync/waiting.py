"""Waiting for the first of several endpoints."""

import contextlib
import select
from collections.abc import Iterable
from time import monotonic
from typing import Protocol, TypeVar

from msgxfer.runtime.thread_reactor import milliseconds_until
from msgxfer.sync.calls import Outlook, deadline_of
from msgxfer.system.waker import Waker


class Waitable(Protocol):
    def _observe(self, waker: Waker, has_events: bool) -> Outlook: ...

    def _ignore(self, waker: Waker) -> None: ...


_W = TypeVar("_W", bound=Waitable)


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
        try:
            outlooks = {each: each._observe(waker, False) for each in candidates}
            while True:
                for each in _poll(outlooks, waker, deadline):
                    outlooks[each] = each._observe(waker, True)
                ready = [each for each, (is_ready, _, _) in outlooks.items() if is_ready]
                if ready or monotonic() >= deadline:
                    return ready
        finally:
            for each in candidates:
                each._ignore(waker)


def _poll(outlooks: dict[_W, Outlook], waker: Waker, deadline: float) -> list[_W]:
    """Return those whose outlook may have changed."""
    poller = select.poll()
    poller.register(waker.descriptor, select.POLLIN)
    for is_ready, watched, due in outlooks.values():
        deadline = 0.0 if is_ready else min(deadline, due)
        for descriptor, events in watched.items():
            poller.register(descriptor, events)
    stirred = {descriptor for descriptor, _ in poller.poll(milliseconds_until(deadline))}
    if waker.descriptor in stirred:
        waker.clear()
        return list(outlooks)
    now = monotonic()
    return [
        each
        for each, (_, watched, due) in outlooks.items()
        if due <= now or not stirred.isdisjoint(watched)
    ]
