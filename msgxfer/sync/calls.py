"""Makes the runtime's calls from a thread that blocks."""

import numbers
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

from msgxfer.errors import Error, call_name, name_call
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
        self.always_runs = driver.stream.name in ("tls", "ucx")

    def send(self, obj: object, tag: object, may_move: bool, timeout: float | None) -> None:
        deadline = deadline_of(timeout)
        self.enter()
        try:
            self.turn_if_overdue()
            if self.always_runs:
                rest: Awaitable[None] | None = self._send_in_full(obj, tag, may_move, deadline)
            else:
                rest = self._sender.start(obj, tag, may_move, deadline)
            if rest is not None:
                self.see_through(rest)
        except TimedOut:
            why = f"{self._driver.session.peer} isn't taking it, and nothing was delivered"
            raise timed_out(call_name("send", tag), timeout, why) from None
        except Error as error:
            name_call(error, "send", tag)
            raise
        finally:
            self.leave()

    def receive(
        self, tag: object, into: Target | None, device: str | None, timeout: float | None
    ) -> Any:
        deadline = deadline_of(timeout)
        self.enter()
        try:
            return self.take(None if tag is ANY_TAG else encode_tag(tag), into, device, deadline)
        except (TimedOut, Error) as error:
            call = "recv" if into is None else "recv_into"
            call = "recv_any" if tag is ANY_TAG else call_name(call, tag)
            if isinstance(error, Error):
                name_call(error, call)
                raise
            why = f"no whole message came from {self._driver.session.peer}, and none was lost"
            raise timed_out(call, timeout, why) from None
        finally:
            self.leave()

    def run(
        self, name: str, call: Callable[[float], Coroutine[Any, Any, _T]], timeout: float | None
    ) -> _T:
        """Any other call that waits. It is given its deadline."""
        deadline = deadline_of(timeout)
        self.enter()
        try:
            self._turn()
            return self.see_through(call(deadline))  # type: ignore[no-any-return]
        except TimedOut:
            raise timed_out(name, timeout, f"the peer is {self._driver.session.peer}") from None
        except Error as error:
            name_call(error, name)
            raise
        finally:
            self.leave()

    def do(self, work: Callable[[], _T]) -> _T:
        """Anything that never waits."""
        self.enter()
        try:
            return self._reactor.run(at_once(work))
        finally:
            self.leave()

    def catch_up(self) -> None:
        """Take in what has come, without waiting."""
        self.enter()
        try:
            self._turn()
        finally:
            self.leave()

    def abort(self, delivers: bool = False) -> None:
        if not self._driver.is_inherited:
            self.do(partial(self._driver.abort, delivers))

    def observe(self, waker: Waker, has_events: bool) -> Outlook:
        """From now until `ignore`, the waker rings if another thread outdates the outlook."""
        reactor = self._reactor
        self.enter()
        try:
            reactor.observers.pop(waker, None)
            if has_events or reactor.backlog:
                reactor.run(at_once(partial(self._look, has_events)))
            if self._is_readable():
                return True, {}, NEVER
            reactor.observers[waker] = self._is_readable
            return False, reactor.watched(), reactor.next_due()
        finally:
            self.leave()

    def ignore(self, waker: Waker) -> None:
        self._reactor.observers.pop(waker, None)

    async def _send_in_full(self, obj: Any, tag: object, may_move: bool, deadline: float) -> None:
        rest = self._sender.start(obj, tag, may_move, deadline)
        if rest is not None:
            await rest

    def _look(self, has_events: bool) -> None:
        if has_events:
            self._reactor.look()
        self._reactor.run_ready()

    def turn_if_overdue(self) -> None:
        if self._driver.is_overdue():
            self._turn()

    def _turn(self) -> None:
        self._reactor.run(self._reactor.turn())

    def _is_readable(self) -> bool:
        inbox = self._driver.session.inbox
        return inbox.ended or inbox.has_unclaimed()

    def take(
        self, key: bytes | None, into: Target | None, device: str | None, deadline: float
    ) -> Any:
        target = into
        if into is None:
            target = _ANYWHERE if device is None else host_target(device)
        message = self._take_now(key, target, deadline)
        if message is not NOT_YET:
            return message
        # Later, a signal that is pending would cost the message.
        choose = partial(make_target, None, device) if into is None else None
        target = self._reactor.admit_signals(choose) or into
        assert target is not None
        return self.see_through(self._receiver.receive(key, target, deadline))

    def _take_now(self, key: bytes | None, target: Target | None, deadline: float) -> Any:
        """A thread that is alone needn't hold its place in line, even while it sleeps."""
        driver, reactor = self._driver, self._reactor
        if driver.is_overdue():
            if reactor.is_alone() and not self.always_runs:
                self._doze(0.0)
            else:
                self._turn()
        if target is None or not (target.is_on_host and target.is_plain) or self.always_runs:
            return NOT_YET
        while True:
            message = self._receiver.take_now(key, target, deadline)
            if message is not NOT_YET or not (driver.is_starved and reactor.is_alone()):
                return message
            if monotonic() >= deadline or not self._doze(deadline):
                return NOT_YET

    def _doze(self, deadline: float) -> bool:
        """Returns whether it is worth trying `take_now` again."""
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

    def see_through(self, call: Any) -> Any:
        try:
            return self._reactor.run(call)
        except BaseException:
            self.flush()
            raise

    def flush(self) -> None:
        """The peer should hear of a withdrawal now, and not in the next call."""
        if self.always_runs:
            self._reactor.run(at_once(self._driver.flush))
        else:
            self._driver.flush()

    def enter(self) -> None:
        # Another thread may have held the lock when the process forked.
        if self._driver.is_inherited:
            self._driver.check_caller()
        self._reactor.enter()

    def leave(self) -> None:
        if self._driver.session.over:
            self._reactor.release_descriptors()
        if self.always_runs and not self._reactor.is_alone():
            self._reactor.leave_undisturbed()
        else:
            self._reactor.leave()


async def at_once(work: Callable[[], _T]) -> _T:
    return work()


def timed_out(call: str, timeout: float | None, why: str) -> TimeoutError:
    return TimeoutError(f"{call} timed out after {max(float(timeout or 0), 0):g} s: {why}")
