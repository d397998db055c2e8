"""`serve` on an event loop. A call that has to wait, in its function or its answer, gets a task."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from contextvars import copy_context
from typing import Any

from msgxfer.codec.targets import host_target, make_target
from msgxfer.errors import DeviceError, SerializationError
from msgxfer.protocol.operation import NEVER, Operation
from msgxfer.protocol.outgoing import Outgoing
from msgxfer.runtime.answerer import Answerer
from msgxfer.runtime.driver import Driver
from msgxfer.runtime.receiver import NOT_YET, Receiver


class Server:
    def __init__(
        self, driver: Driver, receiver: Receiver, answerer: Answerer, concurrency: int
    ) -> None:
        self._driver = driver
        self._receiver = receiver
        self._answerer = answerer
        self._concurrency = concurrency
        self._create_task = asyncio.get_running_loop().create_task
        # By request: its task, and what that awaits.
        self._calls: dict[int, tuple[asyncio.Task[None], object]] = {}
        self._waiter = Operation()

    async def run(self, function: Callable[[Any], Any], device: str | None) -> None:
        """Raises what ended the connection."""
        driver, receiver, key = self._driver, self._receiver, self._answerer.key
        session, on_host = driver.session, host_target(device)
        driver.end_waiters[self._waiter] = None
        try:
            while session.send_ending is None:
                if len(self._calls) >= self._concurrency:
                    await driver.sleep(self._waiter)
                    continue
                if driver.is_long_overdue():
                    # Behind a slow function, word of who has given up must pass their requests.
                    driver.take_in()
                try:
                    request = receiver.take_now(key, on_host, NEVER)
                    if request is NOT_YET:
                        request = (
                            await _boxed(receiver.receive(key, make_target(None, device)))
                        ).pop()
                except (SerializationError, DeviceError) as error:
                    self._see_through(*self._answerer.refuse(error))
                except ConnectionError:
                    break
                else:
                    number = self._answerer.accept()
                    encoded = self._call(number, function, request)
                    request = None
                    if encoded is not None:
                        self._see_through(number, self._answerer.answer(number, encoded, False))
                        encoded = None
            # A close still finishes the answers that have begun.
            while not session.over:
                await driver.sleep(self._waiter)
            raise session.send_ending.error()  # type: ignore[union-attr]
        finally:
            del driver.end_waiters[self._waiter]
            await self._cancel_calls()

    def _call(self, number: int, function: Callable[[Any], Any], request: object) -> Any:
        """Return the encoded answer, if the function gives one at once."""
        answerer = self._answerer
        if not answerer.is_wanted(number):
            return None
        context = copy_context()
        try:
            result = context.run(function, request)
        except (Exception, asyncio.CancelledError) as error:
            self._see_through(number, answerer.fail(number, error))
            return None
        except BaseException:
            answerer.cancel(number)
            raise
        if not hasattr(type(result), "__await__"):
            return answerer.encode(result)
        task = self._create_task(self._await(number, result), context=context)
        self._calls[number] = task, result
        return None

    def _see_through(self, number: int, outgoing: Outgoing | None) -> None:
        if outgoing is not None:
            self._calls[number] = self._create_task(self._finish(number, outgoing)), None

    async def _await(self, number: int, running: Awaitable[Any]) -> None:
        try:
            if not self._answerer.is_wanted(number) and inspect.iscoroutine(running):
                running.close()
                return
            try:
                encoded = self._answerer.encode((await _boxed(running)).pop())
            except (Exception, asyncio.CancelledError) as error:
                # A cancellation that `serve` didn't make is as much a failure as any other.
                if number not in self._calls and not isinstance(error, Exception):
                    raise
                outgoing = self._answerer.fail(number, error)
            else:
                outgoing = self._answerer.answer(number, encoded, False)
                del encoded
            if outgoing is not None:
                await self._answerer.finish(number, outgoing)
        finally:
            self._free(number)

    async def _finish(self, number: int, outgoing: Outgoing) -> None:
        try:
            await self._answerer.finish(number, outgoing)
        finally:
            self._free(number)

    def _free(self, number: int) -> None:
        if len(self._calls) >= self._concurrency:
            self._waiter.wake()
        if self._calls.pop(number, None) is not None and self._answerer.is_wanted(number):
            self._answerer.cancel(number)

    async def _cancel_calls(self) -> None:
        calls, self._calls = self._calls, {}
        for number, (task, _) in calls.items():
            task.cancel()
            self._answerer.cancel(number)
        if calls:
            await asyncio.wait([task for task, _ in calls.values()])
        # A task that is cancelled before it starts awaits nothing.
        for _, running in calls.values():
            if inspect.iscoroutine(running):
                running.close()
            elif isinstance(running, asyncio.Future):
                running.cancel()


async def _boxed(awaitable: Awaitable[Any]) -> list[Any]:
    """A compiled coroutine holds what it awaited until it next waits, which would force a copy."""
    return [await awaitable]
