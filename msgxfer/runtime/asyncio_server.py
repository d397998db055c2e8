"""What `serve` has only on an event loop: async functions and generators, each in a task."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Iterator
from contextvars import Context
from typing import Any

from msgxfer.protocol.operation import NEVER, Operation
from msgxfer.protocol.requests import FIRST_LIMIT, Running
from msgxfer.runtime.answerer import Answer, failure
from msgxfer.runtime.server import SLICE_ITEMS, SLICE_SECONDS, Generating, Server
from msgxfer.system.intrinsics import monotonic


class _Call(Running):
    """When it is given up, it cancels its function. Otherwise a wake ends its pause."""

    server: "AsyncioServer"
    task: Any
    coroutine: Any
    """The task's, which is `answer`."""
    running: Any
    """What the function returned."""
    is_in_function: bool
    pause: Operation | None

    def wake(self) -> None:
        if self.server.answerer.is_wanted(self.number) or not self.is_in_function:
            if self.pause is not None:
                self.pause.wake()
        elif self.task is None or self.coroutine.cr_running:
            # Cancelled now, it might get as far as its cleaning up before it noticed.
            self.server.loop.call_soon(_wake, self)
        else:
            self.is_in_function = False
            self.task.cancel()

    async def answer(self, context: Context) -> None:
        server, number, running = self.server, self.number, self.running
        answerer, self.running = server.answerer, None
        server.requests.running[number] = self
        outcome: Answer | Generating | None
        try:
            if not hasattr(type(running), "__await__"):
                outcome = await server.send_items(self, running)
            elif answerer.is_wanted(number):
                self.is_in_function = True
                outcome = await self._outcome(running, context)
                if type(outcome) is Generating:
                    # The loop may be waiting for a request, and would not step it.
                    outcome = await server.send_items(self, _each_of(outcome.items))
            else:
                _give_up(running)
                outcome = answerer.encode(None)
        except (Exception, asyncio.CancelledError) as error:
            # A cancellation that `serve` didn't make is as much a failure as any other.
            outcome = failure(error, "the function")
        except BaseException as error:
            self.is_in_function = False
            answerer.cancel(number, type(error).__name__, f"the peer's {answerer.name} has ended")
            server.calls.discard(number)
            raise
        finally:
            server.tasks.discard(self.task)
            self.task, self.coroutine, self.is_in_function = None, None, False
            if server.requests.running.get(number) is self:
                del server.requests.running[number]
        del running
        server.act_on(number, outcome)
        server.driver.expect_reply()

    async def _outcome(self, running: Any, context: Context) -> Answer | Generating | None:
        """Compiled, a coroutine holds what it awaited until it ends, which would force a copy."""
        return self.server.outcome_of(self.number, await running, context)


class AsyncioServer(Server):
    async def serve(self) -> None:
        """Raises what ended the connection."""
        self.loop = asyncio.get_running_loop()
        self.tasks: set[asyncio.Task[None]] = set()
        try:
            await self.run(NEVER)
        finally:
            # Each has been woken, and so cancels its function or never starts it.
            while self.tasks:
                done, _ = await asyncio.wait(self.tasks)
                self.tasks -= done

    def start_async(self, number: int, running: Any, context: Context) -> None:
        call = _Call.__new__(_Call)  # Compiled, this is much quicker than calling the class.
        call.number, call.sent, call.limit = number, 0, FIRST_LIMIT
        call.server, call.running, call.is_in_function = self, running, False
        call.task = call.pause = None
        coroutine = call.answer(context)
        task = self.loop.create_task(coroutine, context=context)
        if not task.done():  # An eager one may be.
            call.task, call.coroutine = task, coroutine
            self.tasks.add(task)

    async def send_items(self, call: _Call, items: AsyncIterator[Any]) -> Answer:
        answerer = self.answerer
        try:
            while await self._wait_for_reader(call):
                left, end, may_go_on = SLICE_ITEMS, monotonic() + SLICE_SECONDS, True
                while may_go_on and ((left > 0 and monotonic() < end) or self._may_keep_the_loop()):
                    left -= 1
                    call.is_in_function = True
                    answer = answerer.encode(await items.__anext__())
                    call.is_in_function = False
                    may_go_on = answerer.send_item(call, answer)
                    self.driver.expect_reply()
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


def _wake(call: _Call) -> None:
    call.wake()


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
