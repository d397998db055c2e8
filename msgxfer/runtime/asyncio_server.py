"""What `serve` has only on an event loop: async functions and generators, each in a task."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Iterator
from contextvars import Context
from functools import partial
from typing import Any

from msgxfer.protocol.operation import NEVER, Operation
from msgxfer.protocol.requests import Running
from msgxfer.runtime.answerer import Answer, failure
from msgxfer.runtime.server import SLICE_SECONDS, Generating, Server
from msgxfer.system.intrinsics import monotonic


class _Call(Running):
    def __init__(self, number: int) -> None:
        Running.__init__(self, number)
        self.task: Any = asyncio.current_task()
        self.is_in_function = False
        self.pause: Operation | None = None


class AsyncioServer(Server):
    async def serve(self) -> None:
        """Raises what ended the connection."""
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        try:
            await self.run(NEVER)
        finally:
            # Each has been woken, and so cancels its function or never starts it.
            while self._tasks:
                await asyncio.wait(self._tasks)

    def start_async(self, number: int, running: Any, context: Context) -> None:
        task = self._loop.create_task(self._answer(number, running, context), context=context)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _answer(self, number: int, running: Any, context: Context) -> None:
        answerer, call = self.answerer, _Call(number)
        call.on_wake = partial(self._on_wake, call)
        self.requests.running[number] = call
        outcome: Answer | Generating | None
        try:
            if not hasattr(type(running), "__await__"):
                outcome = await self._send_items(call, running)
            elif answerer.is_wanted(number):
                call.is_in_function = True
                outcome = self.outcome_of(number, await running, context)
                if isinstance(outcome, Generating):
                    # The loop may be waiting for a request, and would not step it.
                    outcome = await self._send_items(call, _each_of(outcome.items))
            else:
                _give_up(running)
                outcome = answerer.encode(None)
        except (Exception, asyncio.CancelledError) as error:
            # A cancellation that `serve` didn't make is as much a failure as any other.
            outcome = failure(error, "the function")
        except BaseException as error:
            answerer.cancel(number, type(error).__name__, f"the peer's {answerer.name} has ended")
            self.calls.discard(number)
            raise
        finally:
            call.on_wake, call.is_in_function = None, False
            if self.requests.running.get(number) is call:
                del self.requests.running[number]
        del running
        self.act_on(number, outcome)

    async def _send_items(self, call: _Call, items: AsyncIterator[Any]) -> Answer:
        answerer = self.answerer
        try:
            while await self._wait_for_reader(call):
                end = monotonic() + SLICE_SECONDS
                may_go_on = True
                while may_go_on and (monotonic() < end or self._may_keep_the_loop()):
                    call.is_in_function = True
                    answer = answerer.encode(await items.__anext__())
                    call.is_in_function = False
                    may_go_on = answerer.send_item(call, answer)
                if may_go_on:
                    await asyncio.sleep(0)
        except StopAsyncIteration:
            pass
        finally:
            call.is_in_function = False
            if hasattr(items, "aclose"):
                await items.aclose()
        return answerer.encode(None)

    def _may_keep_the_loop(self) -> bool:
        """A generator that runs by itself gets as long as a loop of sends would."""
        return not (self.is_shared() or self.driver.is_overdue())

    async def _wait_for_reader(self, call: _Call) -> bool:
        """Returns whether it still wants items."""
        number = call.number
        while not ((may_send := self.answerer.may_send_item(call)) and self.has_place_for(number)):
            if not self.answerer.is_wanted(number):
                return False
            call.pause = Operation()
            if may_send:
                self.resuming[call.pause] = None
            else:
                self.note_paused(number, True)
            try:
                await self.driver.sleep(call.pause)
            finally:
                self.resuming.pop(call.pause, None)
        self.note_paused(call.number, False)
        return True

    def _on_wake(self, call: _Call) -> None:
        if self.answerer.is_wanted(call.number) or not call.is_in_function:
            if call.pause is not None:
                call.pause.wake()
        elif call.task is asyncio.current_task(self._loop):
            # Cancelled now, it might get as far as its cleaning up before it noticed.
            self._loop.call_soon(call.wake)
        else:
            call.is_in_function = False
            call.task.cancel()


async def _each_of(items: Iterator[Any]) -> AsyncIterator[Any]:
    try:
        for item in items:
            yield item
    finally:
        if hasattr(items, "close"):
            items.close()


def _give_up(running: object) -> None:
    if inspect.iscoroutine(running):
        running.close()
    elif isinstance(running, asyncio.Future):
        running.cancel()
