"""Listening for connections, and running a handler for each."""

import asyncio
import inspect
import logging
import warnings
from collections import deque
from collections.abc import Awaitable, Callable, Generator
from functools import partial
from typing import Any, Self, TypeAlias, Unpack

from msgxfer.connection.acceptor import MAX_UNACCEPTED, Acceptor
from msgxfer.connection.address import AddressLike
from msgxfer.connection.listening import Bound, log_failure
from msgxfer.endpoint import Endpoint
from msgxfer.errors import EndpointClosed, Error
from msgxfer.options import ListenArguments

logger = logging.getLogger("msgxfer")

Handler: TypeAlias = Callable[[Endpoint], Awaitable[object]]


def listen(
    address: AddressLike, handler: Handler | None = None, **options: Unpack[ListenArguments]
) -> "Listener":
    """Bind `address` now, and return a Listener. Await it, or use it with `async with`.

    `handler(endpoint)` runs as one task per connection. The endpoint is closed when the handler
    returns or lets EndpointClosed out. Any other exception is logged, and aborts the endpoint.
    """
    if handler is not None and not callable(handler):
        raise TypeError(f"handler must be an async function, not {type(handler).__name__}")
    return Listener(address, handler, options)


class Listener(Bound):
    """A bound address that takes connections. Made by `listen`."""

    def __init__(
        self, address: AddressLike, handler: Handler | None, options: ListenArguments
    ) -> None:
        super().__init__(address, options)
        self._handler = handler
        self._acceptor: Acceptor | None = None
        self._handlers: set[asyncio.Task[None]] = set()
        self._unaccepted: deque[Endpoint] = deque()
        self._changed = asyncio.Event()
        self._stopped = asyncio.Event()
        if asyncio._get_running_loop() is not None:
            self._start()

    async def accept(self) -> Endpoint:
        """Return the next connection, which is the caller's to close."""
        if self._handler is not None:
            raise RuntimeError("this listener has a handler, which gets every connection")
        self._start()
        while not self._unaccepted:
            if self._stopped.is_set():
                raise EndpointClosed(f"the listener on {self.address} has stopped")
            self._changed.clear()
            await self._changed.wait()
        return self._unaccepted.popleft()

    async def serve_forever(self) -> None:
        """Return once the listener has stopped. Cancelling the call closes the listener."""
        self._start()
        try:
            await self._stopped.wait()
        except asyncio.CancelledError:
            await self.close()
            raise

    def stop(self) -> None:
        """Stop accepting. Connections that a handler or `accept` has are left alone."""
        if self._stopped.is_set() or self._is_inherited:
            return
        if self._acceptor is not None:
            if self._acceptor.loop.is_running():
                self._check_loop(self._acceptor)
            self._acceptor.stop()
        self._binding.close()
        while self._unaccepted:
            self._unaccepted.popleft().abort()
        self._stopped.set()
        self._changed.set()

    async def close(self) -> None:
        """Stop, and cancel the handlers and wait for them, which aborts their endpoints."""
        self.stop()
        if self._acceptor is None or self._is_inherited:
            return
        handlers = self._handlers - {asyncio.current_task()}
        for task in handlers:
            task.cancel()
        if tasks := handlers | self._acceptor.tasks:
            await asyncio.wait(tasks)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        self._start()
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        await self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Endpoint:
        try:
            return await self.accept()
        except EndpointClosed:
            raise StopAsyncIteration from None

    def __repr__(self) -> str:
        return f"<Listener {self.address}, {'stopped' if self._stopped.is_set() else 'open'}>"

    def __del__(self) -> None:
        # A running loop holds on to an open listener, so no loop is using this one.
        if hasattr(self, "_binding") and self._binding.sockets and not self._is_inherited:
            self._binding.close()
            warnings.warn(f"unclosed {self!r}", ResourceWarning, stacklevel=1, source=self)

    def _start(self) -> None:
        self._check_process()
        if self._acceptor is not None:
            self._check_loop(self._acceptor)
        elif not self._stopped.is_set():
            self._acceptor = Acceptor(
                self._binding, self._options, Endpoint, self._take, self._has_room
            )

    def _check_loop(self, acceptor: Acceptor) -> None:
        if asyncio._get_running_loop() is not acceptor.loop:
            raise RuntimeError(
                "this listener belongs to another event loop: use it only in the loop that made "
                "it. For threads and blocking code, listen with msgxfer.sync instead"
            )

    def _has_room(self) -> bool:
        return len(self._unaccepted) < MAX_UNACCEPTED

    def _take(self, endpoint: Endpoint) -> None:
        if self._handler is None:
            self._unaccepted.append(endpoint)
            self._changed.set()
            return
        name = f"msgxfer handler for {endpoint.peer_address}"
        task = asyncio.create_task(_run_handler(self._handler, endpoint), name=name)
        self._handlers.add(task)
        task.add_done_callback(partial(self._forget, endpoint))

    def _forget(self, endpoint: Endpoint, task: asyncio.Task[None]) -> None:
        self._handlers.discard(task)
        # Here, since a task that is cancelled before it starts runs none of its code.
        endpoint._abort()


async def _run_handler(handler: Handler, endpoint: Endpoint) -> None:
    try:
        try:
            running = handler(endpoint)
            if not inspect.isawaitable(running):
                raise TypeError("the handler must be an async function")
            await running
        except* EndpointClosed:
            pass
    except (Exception, asyncio.CancelledError) as error:
        # A cancellation that wasn't aimed at the handler is as much a failure as any other.
        if isinstance(error, asyncio.CancelledError) and _is_being_cancelled():
            raise
        log_failure(endpoint, error)
        return
    try:
        await endpoint.close()
    except Error as error:
        logger.warning("after its handler returned: %s", error)


def _is_being_cancelled() -> bool:
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0
