"""A receive from start to end: waiting for its message, moving it to its target, building it."""

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

from msgxfer.driver import Driver
from msgxfer.errors import ProtocolError, SerializationError, describe_os_error
from msgxfer.payload import Landing, Target
from msgxfer.protocol.inbox import MessageInfo, Receive
from msgxfer.protocol.incoming import Incoming
from msgxfer.protocol.operation import Operation
from msgxfer.tags import decode_tag, encode_tag
from msgxfer.transfer import Transfer

# How long to copy a message to its target between two turns of the loop.
_FIRST_RUN_SECONDS = 500e-6

NOT_YET = object()
ANY_TAG = object()


class Receiver:
    def __init__(self, driver: Driver, allow_pickle: bool) -> None:
        self._driver = driver
        self._session = driver.session
        self._allow_pickle = allow_pickle

    def receive_now(self, tag: object, target: Target | None) -> Any:
        """Like `receive`, without the event loop. NOT_YET means that `receive` has to go on."""
        key = None if tag is ANY_TAG else encode_tag(tag)
        if target is None or not target.is_on_host:
            return NOT_YET
        landing = self._driver.take_next(key, target)
        return NOT_YET if landing is None else self._result(key, self._session.reader.tag, landing)

    async def receive(self, key: bytes | None, target: Target) -> Any:
        """Return the next message with this tag, or if `key` is None, any tag and its message."""
        driver, session = self._driver, self._session
        driver.check_caller()
        driver.activate()
        inbox = session.inbox
        receive = inbox.post(key, target)
        try:
            if receive.message is not None and driver.is_overdue():
                await asyncio.sleep(0)
            while not inbox.is_ready(receive):
                if not driver.work_for(receive):
                    await driver.pause(receive)
            message = receive.message
            if message is None:
                raise self._ending()
            if receive.refusal is not None:
                raise receive.refusal
            landing = message.landing
            if landing is not None and not (message.is_for(target) and landing.settled()):
                landing = await self._deliver(receive, message, landing)
        except BaseException:
            session.cancel_receive(receive)
            receive.refusal = None
            driver.nudge()
            raise
        inbox.take(receive)
        if session.controls.pending:
            driver.activate()
            driver.flush()
        if landing is None:
            dropped = SerializationError(
                f"a message of {message.plan.nbytes} bytes from {session.peer} "
                f"had to be dropped: {_describe(message.failure)}"
            )
            dropped.tag = decode_tag(message.tag)
            raise dropped from message.failure
        return self._result(key, message.tag, landing)

    async def probe(self, key: bytes) -> MessageInfo:
        driver, inbox = self._driver, self._session.inbox
        driver.check_caller()
        driver.activate()
        if driver.is_overdue():
            await asyncio.sleep(0)
        probe = inbox.probe(key)
        try:
            while probe.info is None:
                if inbox.ended:
                    raise self._ending()
                if not driver.work_for(probe):
                    await driver.pause(probe)
            return probe.info
        finally:
            inbox.end_probe(probe)
            driver.nudge()

    async def _deliver(self, receive: Receive, message: Incoming, landed: Landing) -> Landing:
        """Bring a whole message to the receive's target. It stays queued until that is done."""
        receive.committed = True
        if message.is_for(receive.target):
            await self._settle(landed)
            return landed
        landing = message.plan.land(receive.target)
        # Each try starts over, so without longer runs a short timeout would cancel them all.
        run_seconds = _FIRST_RUN_SECONDS * 4 ** min(message.cancelled_copies, 10)
        try:
            with Transfer(landed.contents(), landing) as transfer:
                run_end = monotonic() + run_seconds
                while not transfer.done:
                    if not transfer.step():
                        await self._notified(transfer.notify)
                    elif monotonic() > run_end and not transfer.done:
                        await asyncio.sleep(0)
                        run_end = monotonic() + run_seconds
            await self._settle(landing)
        except BaseException:
            message.cancelled_copies += 1
            landing.close()
            raise
        message.discard()
        return landing

    async def _settle(self, landing: Landing) -> None:
        while not landing.settled():
            await self._notified(landing.notify)

    async def _notified(self, notify: Callable[[Callable[[], None]], None]) -> None:
        waiter = Operation()
        sleeper = self._driver.sleep(waiter)
        notify(partial(_wake_from_any_thread, self._driver.loop, waiter))
        await sleeper

    def _result(self, key: bytes | None, tag: bytes, landing: Landing) -> Any:
        try:
            obj = landing.build(self._allow_pickle)
        except SerializationError as error:
            error.tag = decode_tag(tag)
            raise
        except ProtocolError as error:
            self._driver.fail(error)
            raise
        finally:
            landing.close()
        return (decode_tag(tag), obj) if key is None else obj

    def _ending(self) -> Exception:
        assert self._session.receive_ending is not None
        return self._session.receive_ending.error()


def _describe(failure: Exception | None) -> str:
    return describe_os_error(failure) if isinstance(failure, OSError) else repr(failure)


def _wake_from_any_thread(loop: asyncio.AbstractEventLoop, waiter: Operation) -> None:
    with contextlib.suppress(RuntimeError):  # The loop has closed.
        loop.call_soon_threadsafe(waiter.wake)
