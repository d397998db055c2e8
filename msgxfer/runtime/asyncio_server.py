"""What `serve` has only on an event loop: async functions, each call in a task of its own."""

import asyncio
import inspect
from collections.abc import Awaitable
from contextvars import Context
from typing import Any

from msgxfer.protocol.operation import NEVER
from msgxfer.runtime.answerer import failure
from msgxfer.runtime.server import Server


class AsyncioServer(Server):
    async def serve(self) -> None:
        """Raises what ended the connection."""
        self._create_task = asyncio.get_running_loop().create_task
        # By request: its task, and what that awaits.
        self._tasks: dict[int, tuple[asyncio.Task[None], object]] = {}
        try:
            await self.run(NEVER)
        finally:
            await self._cancel_tasks()

    def await_result(self, number: int, running: Any, context: Context) -> None:
        task = self._create_task(self._await(number, running), context=context)
        if not task.done():  # An eager one may be.
            self._tasks[number] = task, running

    async def _await(self, number: int, running: Awaitable[Any]) -> None:
        answerer = self.answerer
        try:
            if not answerer.is_wanted(number) and inspect.iscoroutine(running):
                running.close()
                answer = answerer.encode(None)
            else:
                answer = answerer.encode(await running)
        except (Exception, asyncio.CancelledError) as error:
            # A cancellation that `serve` didn't make is as much a failure as any other.
            if number not in self.calls and not isinstance(error, Exception):
                raise
            answer = failure(error, "the function")
        except BaseException as error:
            self.calls.discard(number)
            answerer.cancel(number, error)
            raise
        finally:
            self._tasks.pop(number, None)
        del running
        answerer.send(number, answer)

    async def _cancel_tasks(self) -> None:
        calls = list(self._tasks.values())
        for task, _ in calls:
            task.cancel()
        if calls:
            await asyncio.wait([task for task, _ in calls])
        # A task that is cancelled before it starts awaits nothing.
        for _, running in calls:
            if inspect.iscoroutine(running):
                running.close()
            elif isinstance(running, asyncio.Future):
                running.cancel()
