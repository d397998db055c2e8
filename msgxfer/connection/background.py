"""An event loop in a thread, for blocking handshakes, publishers and subscribers.

The caller's own thread won't do: it may be running a loop already, or be busy when a client comes.
"""

import asyncio
import concurrent.futures
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")

_threads: set[threading.Thread] = set()
os.register_at_fork(after_in_child=_threads.clear)


class Background(Generic[_T]):
    def __init__(self, name: str, work: Callable[[], Coroutine[Any, Any, _T]]) -> None:
        self.done = threading.Event()
        self._ended: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._loop = asyncio.SelectorEventLoop()
        self.task = self._loop.create_task(work())
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def call_soon(self, callback: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(callback)

    def when_done(self, callback: Callable[[], None]) -> None:
        """Call back once, from any thread."""
        self._ended.add_done_callback(lambda _: callback())

    def cancel(self) -> None:
        self.call_soon(self.task.cancel)

    def finish(self) -> None:
        """Cancel the work if it is still going, and wait for the thread."""
        self.cancel()
        self._thread.join()

    def _run(self) -> None:
        _threads.add(self._thread)
        try:
            # Unlike asyncio.run, this doesn't wait for a name lookup that has been given up.
            with contextlib.closing(self._loop):
                self._loop.run_until_complete(asyncio.wait([self.task]))
        finally:
            _threads.discard(self._thread)
            self.done.set()
            self._ended.set_result(None)


def check_has_real_threads() -> None:
    monkey = sys.modules.get("gevent.monkey")
    if monkey is not None and any(map(monkey.is_module_patched, ("socket", "threading"))):
        raise RuntimeError(
            "msgxfer.sync needs Python's own threads and sockets, and gevent has patched them. "
            "Use it in a process that doesn't call gevent.monkey.patch_all()"
        )


def has_other_threads() -> bool:
    """Whether the program has any thread but the caller's. These ones aren't the program's."""
    return threading.active_count() > 1 + len(_threads)


async def forever() -> None:
    await asyncio.Future()
