"""Makes the runtime's calls from a thread that blocks: lock, do at once what can be, then wait."""

import numbers
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from msgxfer.codec.targets import target_on
from msgxfer.errors import Error, call_name, name_call
from msgxfer.protocol.call_tags import request_tag
from msgxfer.protocol.operation import NEVER
from msgxfer.runtime.calls import ANY_TAG
from msgxfer.runtime.delivery import Delivery
from msgxfer.runtime.driver import Driver, TimedOut
from msgxfer.runtime.items import Items
from msgxfer.runtime.receiver import Receiver
from msgxfer.runtime.requester import Requester, target_for
from msgxfer.runtime.sender import Sender
from msgxfer.runtime.thread_reactor import ThreadReactor
from msgxfer.sink import Target
from msgxfer.sync.polls import Overtime
from msgxfer.system.intrinsics import monotonic
from msgxfer.system.waker import Waker
from msgxfer.tags import encode_tag

_T = TypeVar("_T")

Outlook = tuple[bool, dict[int, int], float]
"""For `wait`: whether something is ready, and if not, what to poll for and until when."""

# With no more time than this, `recv_into` is polling, and leaves `out` alone until all has come.
_POLLING_SECONDS = 1.0


def deadline_of(timeout: Any) -> float:
    """A timeout below 0 counts as 0, since it is usually what was left of another."""
    if timeout is None:
        return NEVER
    is_builtin = type(timeout) is float or type(timeout) is int
    if not is_builtin and (isinstance(timeout, bool) or not isinstance(timeout, numbers.Real)):
        raise TypeError(f"timeout must be a number of seconds or None, not {timeout!r}")
    if timeout != timeout:
        raise ValueError("timeout must be a number of seconds or None, not NaN")
    return monotonic() + float(timeout)


class BlockingCalls:
    def __init__(
        self,
        reactor: ThreadReactor,
        driver: Driver,
        sender: Sender,
        receiver: Receiver,
        requester: Requester,
        allow_pickle: bool,
    ) -> None:
        self._reactor = reactor
        self._driver = driver
        self._sender = sender
        self._receiver = receiver
        self._requester = requester
        self._allow_pickle = allow_pickle
        self._overtime = Overtime(driver)
        if driver.stream.name in ("tls", "ucx"):
            reactor.always_holds_signals = True

    def send(self, obj: object, tag: object, may_move: bool, timeout: float | None) -> None:
        deadline = deadline_of(timeout)
        try:
            key, encoded = encode_tag(tag), self._sender.encode(obj, may_move)
            self._enter()
            try:
                self._turn_if_overdue()
                rest = self._sender.start(encoded, key, may_move, deadline)
                if rest is not None:
                    self._see_through(rest)
            finally:
                self._leave()
        except TimedOut:
            why = f"{self._driver.session.peer} isn't taking it, and nothing was delivered"
            raise timed_out(call_name("send", tag), timeout, why) from None
        except Error as error:
            name_call(error, "send", tag)
            raise

    def receive(
        self, tag: object, into: Target | None, device: str | None, timeout: float | None
    ) -> Delivery:
        """The caller commits what this returns."""
        deadline = deadline_of(timeout)
        delivery = None
        try:
            key = None if tag is ANY_TAG else encode_tag(tag)
            target = target_on(device) if into is None else into
            _note_polling(target, deadline)
            self._enter()
            try:
                self._turn_if_overdue()
                delivery = self._receiver.take_now(key, target, deadline)
                if delivery is None:
                    try:
                        delivery = self._take(key, target, deadline)
                    except TimedOut:
                        if not self._work_overtime(deadline):
                            raise
                    if delivery is None:
                        delivery = self._take(key, target, deadline)
            finally:
                self._leave()
            return delivery.build(self._allow_pickle, key is None)
        except BaseException as error:
            if delivery is not None:
                delivery.put_back()
            call = "recv" if into is None else "recv_into"
            call = "recv_any" if tag is ANY_TAG else call_name(call, tag)
            if type(error) is TimedOut:
                why = f"no whole message came from {self._driver.session.peer}, and none was lost"
                raise timed_out(call, timeout, why) from None
            if isinstance(error, Error):
                name_call(error, call)
            raise

    def request(
        self, obj: object, tag: object, device: str | None, into: object, timeout: float | None
    ) -> Any:
        deadline, requester = deadline_of(timeout), self._requester
        try:
            key, target = request_tag(encode_tag(tag)), target_for(device, into)
            _note_polling(target, deadline)
            encoded = requester.encode(obj)
            self._enter()
            try:
                self._turn_if_overdue()
                delivery = self._see_through(requester.exchange(encoded, key, target, deadline))
            finally:
                self._leave()
            return requester.result_of(delivery)
        except TimedOut:
            why = f"no answer came from {self._driver.session.peer}"
            raise timed_out(call_name("request", tag), timeout, why) from None
        except Error as error:
            name_call(error, "request", tag)
            raise

    def next_item(self, items: Items, tag: object, timeout: float | None) -> Delivery:
        """The caller commits what this returns. Raises StopIteration."""
        deadline = deadline_of(timeout)
        delivery = None
        try:
            self._enter()
            try:
                self._turn_if_overdue()
                delivery = items.take_now(deadline)
                if delivery is None:
                    try:
                        delivery = self._see_through(items.take(deadline))
                    except TimedOut:
                        if not self._work_overtime(deadline):
                            raise
                        delivery = self._see_through(items.take(deadline))
            finally:
                self._leave()
            item = items.unpack(delivery)
        except BaseException as error:
            if delivery is not None:
                delivery.put_back()
            if type(error) is TimedOut:
                why = f"no item came from {self._driver.session.peer}, and none was lost"
                raise timed_out(call_name("stream", tag), timeout, why) from None
            if isinstance(error, Error):
                name_call(error, "stream", tag)
            raise
        if item is None:
            raise StopIteration
        return item

    def run(
        self,
        name: str,
        call: Callable[[float], Coroutine[Any, Any, _T]],
        timeout: float | None,
        why: str = "the peer is {}",
    ) -> _T:
        """Any other call that waits. It is given its deadline."""
        deadline = deadline_of(timeout)
        self._enter()
        try:
            self._reactor.take_turn()
            return self._see_through(call(deadline))  # type: ignore[no-any-return]
        except TimedOut:
            raise timed_out(name, timeout, why.format(self._driver.session.peer)) from None
        except Error as error:
            name_call(error, name)
            raise
        finally:
            self._leave()

    def do(self, work: Callable[[], _T]) -> _T:
        """Anything that never waits."""
        self._enter()
        try:
            self._reactor.hold_signals()
            return work()
        finally:
            self._leave()

    def do_soon(self, work: Callable[[], None]) -> None:
        """Like `do`, but also for a finalizer, which may run in the middle of a call."""
        try:
            self.do(work)
        except RuntimeError:
            self._reactor.call_soon(work)

    def keep_up(self, deadline: float) -> bool:
        """For a poll whose time is up. Returns whether a message that was arriving is whole."""
        if self._driver.session.reader.current is None:
            return False
        self._enter()
        try:
            return self._work_overtime(deadline)
        finally:
            self._leave()

    def observe(self, waker: Waker, has_events: bool) -> Outlook:
        """From now until `ignore`, the waker rings if another thread outdates the outlook."""
        reactor = self._reactor
        self._enter()
        try:
            reactor.observers.pop(waker, None)
            if has_events or reactor.backlog:
                reactor.hold_signals()
                reactor.run_ready()
                if has_events:
                    reactor.look()
            if self._is_readable():
                return True, {}, NEVER
            reactor.observers[waker] = self._is_readable
            return False, reactor.watched(), reactor.next_due()
        finally:
            self._leave()

    def ignore(self, waker: Waker) -> None:
        self._reactor.remove_observer(waker)

    def _take(self, key: bytes | None, target: Target, deadline: float) -> Delivery:
        receive = self._receiver.new_receive(key, target, deadline)
        return self._see_through(self._receiver.take(receive))  # type: ignore[no-any-return]

    def _work_overtime(self, deadline: float) -> bool:
        if self._driver.session.reader.current is None:
            return False
        self._reactor.hold_signals()
        return self._see_through(self._overtime.take_in(deadline))  # type: ignore[no-any-return]

    def _is_readable(self) -> bool:
        inbox = self._driver.session.inbox
        return inbox.ended or inbox.has_unclaimed()

    def _turn_if_overdue(self) -> None:
        if self._driver.is_overdue():
            self._reactor.take_turn()

    def _see_through(self, call: Awaitable[Any]) -> Any:
        try:
            return self._reactor.run(call)
        except BaseException:
            self._driver.flush()  # The peer should hear of a withdrawal now, not in the next call.
            raise

    def _enter(self) -> None:
        driver, reactor = self._driver, self._reactor
        if driver.is_inherited:  # Another thread may have held the lock when the process forked.
            driver.check_caller()
        reactor.enter()
        # A call that a signal handler has interrupted can't go on before the handler's own has.
        driver.session.inbox.may_pause = not reactor.nested_calls
        if reactor.nested_calls and driver.unposted is not None and len(reactor.sleepers) == 1:
            receive, driver.unposted = driver.unposted, None
            receive.wake()

    def _leave(self) -> None:
        try:
            if self._driver.session.over:
                self._reactor.release_descriptors()
        finally:
            self._reactor.leave()


def _note_polling(target: Target, deadline: float) -> None:
    if target.out is not None and deadline != NEVER:
        target.may_fill_early = deadline - monotonic() > _POLLING_SECONDS


def timed_out(call: str, timeout: float | None, why: str) -> TimeoutError:
    return TimeoutError(f"{call} timed out after {max(float(timeout or 0), 0):g} s: {why}")
