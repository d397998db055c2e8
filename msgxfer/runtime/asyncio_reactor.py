"""An asyncio event loop as a `Reactor`."""

import asyncio
import contextlib
import weakref
from collections.abc import Awaitable, Callable, Collection, Sized
from typing import Any

from msgxfer.runtime.asyncio_sleep import Wakeups
from msgxfer.system.reactor import Callback, Timer


class AsyncioReactor:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.cancellation = asyncio.CancelledError
        self._wakeups = Wakeups(loop)
        self.woken: Sized = self._wakeups.woken
        # The standard loop's run queue. Other loops don't show theirs.
        self.backlog: Collection[object] = getattr(loop, "_ready", ())

    def check_caller(self) -> None:
        if asyncio._get_running_loop() is not self.loop:
            raise RuntimeError(
                "this endpoint belongs to another event loop: use it only in the loop that made "
                "it. For threads and blocking code, connect with msgxfer.sync instead"
            )

    def watch_reads(self, descriptor: int, callback: Callback | None) -> None:
        if callback is not None:
            self.loop.add_reader(descriptor, callback)
        elif not self.loop.is_closed():
            self.loop.remove_reader(descriptor)

    def watch_writes(self, descriptor: int, callback: Callback | None) -> None:
        if callback is not None:
            self.loop.add_writer(descriptor, callback)
        elif not self.loop.is_closed():
            self.loop.remove_writer(descriptor)

    def call_later(self, seconds: float, callback: Callback) -> Timer:
        return self.loop.call_later(seconds, callback)

    def call_soon(self, callback: Callback) -> object:
        if self.loop.is_closed():
            return None
        handle = self.loop.call_soon(callback)
        return handle if self.backlog else None

    def call_from_any_thread(self, callback: Callback) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self.loop.call_soon_threadsafe(callback)

    def sleep(self) -> Any:
        return self._wakeups.new_sleep()

    def turn(self) -> Awaitable[None]:
        return asyncio.sleep(0)

    def release_descriptors(self) -> None:
        pass

    def hold_signals(self) -> None:
        pass

    def call_unlocked(self, function: Callable[[Any], Any], argument: object) -> Any:
        return function(argument)

    def call_locked(self, callback: Callback) -> None:
        callback()


_reactors: weakref.WeakValueDictionary[int, AsyncioReactor] = weakref.WeakValueDictionary()


def running_reactor() -> AsyncioReactor:
    """The same one for all connections of the running loop."""
    loop = asyncio.get_running_loop()
    return _reactors.setdefault(id(loop), AsyncioReactor(loop))
