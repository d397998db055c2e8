"""Makes the runtime's calls from a thread that blocks."""

import numbers
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

from msgxfer.frames import host_target, make_target
from msgxfer.payload import Target
from msgxfer.protocol.operation import NEVER
from msgxfer.runtime.driver import Driver, TimedOut
from msgxfer.runtime.receiver import ANY_TAG, NOT_YET, Receiver
from msgxfer.runtime.sender import Sender
from msgxfer.runtime.thread_reactor import ThreadReactor
from msgxfer.system.intrinsics import monotonic
from msgxfer.system.waker import Waker
from msgxfer.tags import encode_tag

_T = TypeVar("_T")

Outlook = tuple[bool, dict[int, int], float]
"""For `wait`: whether something is ready, and if not, what to poll for and until when."""

_ANYWHERE = host_target(None)
_LONGEST_WAIT_SECONDS = 1e9


def deadline_of(timeout: Any) -> float:
    """A timeout below 0 counts as 0, since it is usually what was left of another."""
    if timeout is None:
        return NEVER
    is_plain = type(timeout) is float or type(timeout) is int
    if not is_plain and (isinstance(timeout, bool) or not isinstance(timeout, numbers.Real)):
        raise TypeError(f"timeout must be a number of seconds or None, not {timeout!r}")
    if timeout != timeout:
        raise ValueError("timeout must be a number of seconds or None, not NaN")
    return monotonic() + float(timeout)


def seconds_until(deadline: float) -> float:
    """As a timeout for the `threading` module."""
    return min(max(deadline - monotonic(), 0.0), _LONGEST_WAIT_SECONDS)


class Calls:
    def __init__(
        self, reactor: ThreadReactor, driver: Driver, sender: Sender, receiver: Receiver
    ) -> None:
        self._reactor = reactor
        self._driver = driver
        self._sender = sender
        self._receiver = receiver
        # Ctrl-C can land only in Python code, and only `run` holds it back. These wires have some.
        self._always_runs = driver.stream.name in ("tls", "ucx")

    def send(self, obj: object, tag: object, may_move: bool, timeout: float | None) -> None:
        deadline = deadline_of(timeout)
        self._enter()
        try:
            if self._driver.is_overdue():
                self._turn()
            if self._always_runs:
                rest: Awaitable[None] | None = self._send_in_full(obj, tag, may_move, deadline)
            else:
                rest = self._sender.start(obj, tag, may_move, deadline)
            if rest is not None:
                self._run(rest)
        except TimedOut:
            why = f"{self._driver.session.peer} isn't taking it, and nothing was delivered"
            raise _timed_out(f"send with tag {tag!r}", timeout, why) from None
        finally:
            self._leave()

    def receive(
        self, tag: object, into: Target | None, device: str | None, timeout: float | None
    ) -> Any:
        deadline = deadline_of(timeout)
        target = into
        if into is None:
            target = _ANYWHERE if device is None else host_target(device)
        self._enter()
        try:
            message = self._receive_now(tag, target, deadline)
            if message is not NOT_YET:
                return message
            key = None if tag is ANY_TAG else encode_tag(tag)
            # Later, a signal that is pending would cost the message.
            choose = partial(make_target, None, device) if into is None else None
            target = self._reactor.admit_signals(choose) or into
            assert target is not None
            return self._run(self._receiver.receive(key, target, deadline))
        except TimedOut:
            call = "recv" if into is None else "recv_into"
            call = "recv_any" if tag is ANY_TAG else f"{call} with tag {tag!r}"
            why = f"no whole message came from {self._driver.session.peer}, and none was lost"
            raise _timed_out(call, timeout, why) from None
        finally:
            self._leave()

    def run(
        self, name: str, call: Callable[[float], Coroutine[Any, Any, _T]], timeout: float | None
    ) -> _T:
        """Any call that isn't a send or a receive. It is given its deadline."""
        deadline = deadline_of(timeout)
        self._enter()
        try:
            self._turn()
            return self._run(call(deadline))  # type: ignore[no-any-return]
        except TimedOut:
            raise _timed_out(name, timeout, f"the peer is {self._driver.session.peer}") from None
        finally:
            self._leave()

    def catch_up(self) -> None:
        """Take in what has come, without waiting."""
        self._enter()
        try:
            self._turn()
        finally:
            self._leave()

    def abort(self) -> None:
        if not self._driver.is_inherited:
            self._enter()
            try:
                self._driver.abort()
            finally:
                self._leave()

    def observe(self, waker: Waker, has_events: bool) -> Outlook:
        """From now until `ignore`, the waker rings if another thread outdates the outlook."""
        reactor = self._reactor
        self._enter()
        try:
            reactor.observers.pop(waker, None)
            if has_events or reactor.backlog:
                reactor.run(self._look(has_events))
            if self._is_readable():
                return True, {}, NEVER
            reactor.observers[waker] = self._is_readable
            return False, reactor.watched(), reactor.next_due()
        finally:
            self._leave()

    def ignore(self, waker: Waker) -> None:
        self._reactor.observers.pop(waker, None)

    async def _send_in_full(self, obj: Any, tag: object, may_move: bool, deadline: float) -> None:
        rest = self._sender.start(obj, tag, may_move, deadline)
        if rest is not None:
            await rest

    async def _look(self, has_events: bool) -> None:
        if has_events:
            self._reactor.look()
        self._reactor.run_ready()

    def _turn(self) -> None:
        self._reactor.run(self._reactor.turn())

    def _is_readable(self) -> bool:
        inbox = self._driver.session.inbox
        return inbox.ended or inbox.has_unclaimed()

    def _receive_now(self, tag: object, target: Target | None, deadline: float) -> Any:
        """A thread that is alone needn't hold its place in line, even while it sleeps."""
        driver, reactor = self._driver, self._reactor
        if driver.is_overdue():
            if reactor.is_alone():
                self._doze(0.0)
            else:
                self._turn()
        if target is None or not target.is_on_host or self._always_runs:
            return NOT_YET
        while True:
            message = self._receiver.receive_now(tag, target, deadline)
            if message is not NOT_YET or not (driver.is_starved and reactor.is_alone()):
                return message
            if monotonic() >= deadline or not self._doze(deadline):
                return NOT_YET

    def _doze(self, deadline: float) -> bool:
        """Returns whether it is worth trying `receive_now` again."""
        self._reactor.admit_signals()
        try:
            if not deadline:
                self._driver.begin_doze(False)
                self._reactor.look()
            elif self._driver.begin_doze(True):
                self._reactor.doze(deadline)
            else:
                return False
            return True
        finally:
            self._driver.end_doze()

    def _run(self, call: Any) -> Any:
        try:
            return self._reactor.run(call)
        except BaseException:
            # The peer should hear of a withdrawal now, and not in the next call.
            self._driver.flush()
            raise

    def _enter(self) -> None:
        # Another thread may have held the lock when the process forked.
        if self._driver.is_inherited:
            self._driver.check_caller()
        self._reactor.enter()

    def _leave(self) -> None:
        if self._driver.session.over:
            self._reactor.release_descriptors()
        self._reactor.leave()


def _timed_out(call: str, timeout: float | None, why: str) -> TimeoutError:
    return TimeoutError(f"{call} timed out after {max(float(timeout or 0), 0):g} s: {why}")
