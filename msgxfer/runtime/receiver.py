"""A receive from start to end: waiting for its message, moving it to its target, building it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from msgxfer.errors import ProtocolError, SerializationError, describe_os_error
from msgxfer.payload import PayloadCopy, Sink, Target
from msgxfer.protocol.call_tags import NO_LABEL, users_tag
from msgxfer.protocol.inbox import MessageInfo, Probe, Receive
from msgxfer.protocol.incoming import Incoming
from msgxfer.protocol.operation import NEVER, Operation
from msgxfer.runtime.driver import Driver
from msgxfer.system.interrupts import raise_if_from_handler
from msgxfer.system.intrinsics import monotonic
from msgxfer.tags import encode_tag

# How long to copy a message to its target between two turns of the reactor.
_FIRST_RUN_SECONDS = 500e-6

NOT_YET = object()
ANY_TAG = object()


class Receiver:
    def __init__(self, driver: Driver, allow_pickle: bool) -> None:
        # How many messages have been consumed, even by a call that then raised.
        self.taken = 0
        # Of the message that the last call to end was given.
        self.label = NO_LABEL
        self._driver = driver
        self._session = driver.session
        self._allow_pickle = allow_pickle

    def receive_now(self, tag: object, target: Target | None, deadline: float = NEVER) -> Any:
        """Like `receive`, without waiting. NOT_YET means that `receive` has to go on."""
        return self.take_now(None if tag is ANY_TAG else encode_tag(tag), target, deadline)

    def take_now(self, key: bytes | None, target: Target | None, deadline: float) -> Any:
        if target is None or not target.is_on_host:
            return NOT_YET
        sink = self._driver.take_next(key, target, deadline)
        if sink is None:
            return NOT_YET
        reader = self._session.reader
        return self._result(key, reader.tag, reader.label, sink)

    async def receive(
        self, key: bytes | None, target: Target, deadline: float = NEVER, sleeps_first: bool = False
    ) -> Any:
        """Return the next message with this tag, or if `key` is None, any tag and its message."""
        driver, session = self._driver, self._session
        driver.check_caller_quickly()
        inbox = session.inbox
        receive = Receive(key, target)
        receive.deadline = deadline
        if not sleeps_first and driver.park(receive):
            try:
                await driver.sleep(receive)
            except BaseException:
                self._cancel(receive)
                raise
            if driver.parked is receive:
                driver.parked = None
                if (obj := self.take_now(key, target, deadline)) is not NOT_YET:
                    return obj
        try:
            driver.activate()
            if not receive.is_posted:
                inbox.post(receive)
            if receive.message is not None and driver.is_overdue():
                await self._driver.reactor.turn()
            elif sleeps_first and receive.message is None and not inbox.ended:
                await driver.sleep(receive)
            while not inbox.is_ready(receive):
                if not driver.work_for(receive):
                    await driver.pause(receive)
            message = receive.message
            if message is None:
                raise self._ending()
            if receive.refusal is not None:
                raise receive.refusal
            sink = message.sink
            if sink is not None and not (message.is_for(target) and sink.settled()):
                placed = message.plan.place_at_once(sink, target, driver.spin.poll_seconds)
                if placed is None:
                    sink = await self._deliver(receive, message, sink)
                else:
                    sink = placed
                    message.discard()
            elif target.out is not None:
                target.check_unmoved()
        except BaseException:
            self._cancel(receive)
            raise
        inbox.take(receive)
        if session.controls.pending:
            driver.activate()
            driver.flush()
        if sink is None:
            self.taken, self.label = self.taken + 1, message.label
            failure = message.failure
            cause = describe_os_error(failure) if isinstance(failure, OSError) else repr(failure)
            dropped = SerializationError(
                f"a message of {message.plan.nbytes} bytes from {session.peer} "
                f"had to be dropped: {cause}"
            )
            dropped.tag = users_tag(message.tag)
            raise dropped from failure
        return self._result(key, message.tag, message.label, sink)

    async def probe(self, key: bytes, deadline: float = NEVER) -> MessageInfo:
        driver, inbox = self._driver, self._session.inbox
        driver.check_caller()
        driver.activate()
        if driver.is_overdue():
            await self._driver.reactor.turn()
        probe = Probe(key)
        probe.deadline = deadline
        try:
            inbox.probe(probe)
            while probe.info is None:
                if inbox.ended:
                    raise self._ending()
                if not driver.work_for(probe):
                    await driver.pause(probe)
            return probe.info
        finally:
            inbox.end_probe(probe)
            driver.nudge()

    def _cancel(self, receive: Receive) -> None:
        if self._driver.parked is receive:
            self._driver.parked = None
        else:
            self.label = NO_LABEL if receive.message is None else receive.message.label
            self._session.cancel_receive(receive)
        receive.refusal = None
        self._driver.nudge()

    async def _deliver(self, receive: Receive, message: Incoming, filled: Sink) -> Sink:
        """Bring a whole message to the receive's target. It stays queued until that is done."""
        receive.committed = True
        if message.is_for(receive.target):
            await self._settle(filled)
            receive.target.check_unmoved()
            return filled
        sink = message.plan.new_sink(receive.target)
        # Each try starts over, so without longer runs a short timeout would cancel them all.
        run_seconds = _FIRST_RUN_SECONDS * 4 ** min(message.cancelled_copies, 10)
        try:
            with PayloadCopy(filled.contents(), sink) as copy:
                run_end = monotonic() + run_seconds
                while not copy.done:
                    if not copy.step():
                        await self._notified(copy.notify)
                    elif monotonic() > run_end and not copy.done:
                        await self._driver.reactor.turn()
                        run_end = monotonic() + run_seconds
            await self._settle(sink)
            receive.target.check_unmoved()
        except BaseException:
            message.cancelled_copies += 1
            sink.close()
            raise
        message.discard()
        return sink

    async def _settle(self, sink: Sink) -> None:
        while not self._driver.spin.poll(sink.settled):
            await self._notified(sink.notify)

    async def _notified(self, notify: Callable[[Callable[[], None]], None]) -> None:
        waiter = Operation()
        sleeper = self._driver.sleep(waiter)
        notify(partial(self._driver.reactor.call_from_any_thread, waiter.wake))
        await sleeper

    def _result(self, key: bytes | None, tag: bytes, label: int, sink: Sink) -> Any:
        self.taken, self.label = self.taken + 1, label
        try:
            obj = sink.build(self._allow_pickle)
        except SerializationError as error:
            raise_if_from_handler(error)
            error.tag = users_tag(tag)
            raise
        except ProtocolError as error:
            raise_if_from_handler(error)
            self._driver.fail(error)
            raise
        finally:
            sink.close()
        return (users_tag(tag), obj) if key is None else obj

    def _ending(self) -> Exception:
        assert self._session.receive_ending is not None
        return self._session.receive_ending.error()
