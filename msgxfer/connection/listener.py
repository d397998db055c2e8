"""Listening for connections, and running a handler for each."""

import asyncio
import inspect
import warnings
from collections.abc import Awaitable, Callable, Generator
from functools import partial
from typing import Any, Self, TypeAlias, Unpack

from msgxfer.connection.acceptor import Acceptor
from msgxfer.connection.address import AddressLike
from msgxfer.connection.listening import (
    Listening,
    check_drain,
    draining,
    log_failure,
    logging_loss,
    until_closed,
)
from msgxfer.endpoint import Endpoint
from msgxfer.errors import EndpointClosed
from msgxfer.options import ListenArguments

Handler: TypeAlias = Callable[[Endpoint], Awaitable[object]]


def listen(
    address: AddressLike, handler: Handler | None = None, **options: Unpack[ListenArguments]
) -> "Listener":
    """Bind `address` now, and return a Listener. Await it, or use it with `async with`.

    `handler(endpoint)` runs as one task per connection. The endpoint is closed when the handler
    returns or lets EndpointClosed out. Any other exception is logged, and aborts the endpoint.
    """
    return Listener(address, handler, options)


class Listener(Listening[Endpoint]):
    """A bound address that takes connections. Made by `listen`."""

    def __init__(
        self, address: AddressLike, handler: Handler | None, options: ListenArguments
    ) -> None:
        super().__init__(address, handler, options)
        self._acceptor: Acceptor | None = None
        self._handlers: dict[asyncio.Task[None], Endpoint] = {}
        self._changed = asyncio.Event()
        if asyncio._get_running_loop() is not None:
            self._start()

    async def accept(self) -> Endpoint:
        """Return the next connection, which is the caller's to close."""
        self._check_may_accept()
        await self._wait(self._can_accept)
        return self._accept_now()

    async def serve_forever(self) -> None:
        """Return once the listener has stopped. Cancelling the call closes the listener."""
        try:
            await self._wait(self._has_finished)
        except asyncio.CancelledError:
            await self.close()
            raise

    def stop(self) -> None:
        """Stop accepting. Connections that a handler or `accept` has are left alone."""
        if self._is_stopped or self._is_inherited:
            return
        if self._acceptor is not None:
            if self._acceptor.loop.is_running():
                self._check_loop(self._acceptor)
            self._acceptor.stop()
        self._finish_stopping()

    async def close(self, drain: float = 0) -> None:
        """Stop, and cancel the handlers and wait for them, which aborts their endpoints.

        First their calls in progress get up to `drain` seconds to finish. Others get Unavailable.
        """
        check_drain(drain)
        self.stop()
        if self._acceptor is None or self._is_inherited:
            return
        handlers = self._handlers.keys() - {asyncio.current_task()}
        try:
            with self._holding_serve_forever():
                for seconds in draining([self._handlers[task] for task in handlers], drain):
                    await asyncio.sleep(seconds)
        finally:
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

    def __del__(self) -> None:
        # A running loop holds on to an open listener, so no loop is using this one.
        if hasattr(self, "_binding") and self._binding.sockets and not self._is_inherited:
            self._binding.close()
            warnings.warn(f"unclosed {self!r}", ResourceWarning, stacklevel=1, source=self)

    def _start(self) -> None:
        self._check_process()
        if self._acceptor is not None:
            self._check_loop(self._acceptor)
        elif not self._is_stopped:
            self._acceptor = self._new_acceptor(Endpoint)

    def _check_loop(self, acceptor: Acceptor) -> None:
        if asyncio._get_running_loop() is not acceptor.loop:
            raise RuntimeError(
                "this listener belongs to another event loop: use it only in the loop that made "
                "it. For threads and blocking code, listen with msgxfer.sync instead"
            )

    async def _wait(self, condition: Callable[[], bool]) -> None:
        self._start()
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    def _notify(self) -> None:
        self._changed.set()

    def _start_handler(self, endpoint: Endpoint) -> None:
        name = f"msgxfer handler for {endpoint.peer_address}"
        task = asyncio.create_task(_run_handler(self._handler, endpoint), name=name)
        self._handlers[task] = endpoint
        task.add_done_callback(partial(self._forget, endpoint))

    def _forget(self, endpoint: Endpoint, task: asyncio.Task[None]) -> None:
        del self._handlers[task]
        # Here, since a task that is cancelled before it starts runs none of its code.
        endpoint._abort()


async def _run_handler(handler: Handler, endpoint: Endpoint) -> None:
    try:
        with until_closed():
            running = handler(endpoint)
            if not inspect.isawaitable(running):
                raise TypeError("the handler must be an async function")
            await running
    except (Exception, asyncio.CancelledError) as error:
        # A cancellation that wasn't aimed at the handler is as much a failure as any other.
        if isinstance(error, asyncio.CancelledError) and _is_being_cancelled():
            raise
        log_failure(endpoint, error)
        return
    with logging_loss():
        await endpoint.close()


def _is_being_cancelled() -> bool:
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0
