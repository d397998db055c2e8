"""Listening for connections, and running a handler for each."""

import asyncio
import errno
import inspect
import logging
import ssl
import warnings
from collections import deque
from collections.abc import Awaitable, Callable, Generator
from functools import partial
from typing import Any, Self, TypeAlias, Unpack

from msgxfer.connection.acceptor import Acceptor
from msgxfer.connection.address import parse_address
from msgxfer.connection.binding import Binding, listen_error
from msgxfer.connection.establish import transports_for
from msgxfer.endpoint import Endpoint
from msgxfer.errors import ConnectError, ConnectionLost, EndpointClosed, Error
from msgxfer.options import OptionArguments, Options, parse_options
from msgxfer.system import forks

logger = logging.getLogger("msgxfer")

Handler: TypeAlias = Callable[[Endpoint], Awaitable[object]]

# Connections that `accept` hasn't taken yet. Further clients wait in the kernel's backlog.
_MAX_UNACCEPTED = 4096


def listen(
    address: str, handler: Handler | None = None, **options: Unpack[OptionArguments]
) -> "Listener":
    """Bind `address` now, and return a Listener. Await it, or use it with `async with`.

    `handler(endpoint)` runs as one task per connection. The endpoint is closed when the handler
    returns or lets EndpointClosed out. Any other exception is logged, and aborts the endpoint.
    """
    parsed = parse_address(address)
    settings = parse_options(options, is_listener=True)
    if handler is not None and not callable(handler):
        raise TypeError(f"handler must be an async function, not {type(handler).__name__}")
    try:
        transports_for(parsed, settings)
    except ConnectError as error:
        raise listen_error(parsed, error.errno, str(error)) from None
    binding = Binding(parsed)
    try:
        _check_exposure(binding, settings)
    except BaseException:
        binding.close()
        raise
    return Listener(binding, handler, settings)


def _check_exposure(binding: Binding, options: Options) -> None:
    if binding.is_loopback() or options.token is not None:
        return
    if options.ssl is None:
        danger = "anyone who can reach it can connect; set token= or ssl="
        if options.allow_pickle:
            cause = f"allow_pickle would let strangers run code, since {danger}"
            raise listen_error(binding.address, errno.EACCES, cause)
        logger.warning("%s has no authentication: %s", binding.address, danger)
    elif options.allow_pickle and options.ssl.verify_mode != ssl.CERT_REQUIRED:
        logger.warning(
            "%s has allow_pickle, so anyone who can reach it can run code: "
            "require client certificates, or set token=",
            binding.address,
        )


class Listener:
    """A bound address that takes connections. Made by `listen`."""

    def __init__(self, binding: Binding, handler: Handler | None, options: Options) -> None:
        self._binding = binding
        self._handler = handler
        self._options = options
        self._acceptor: Acceptor | None = None
        self._handlers: set[asyncio.Task[None]] = set()
        self._unaccepted: deque[Endpoint] = deque()
        self._changed = asyncio.Event()
        self._stopped = asyncio.Event()
        self._is_inherited = False
        forks.in_child(self, Listener._disown)
        if asyncio._get_running_loop() is not None:
            self._start()

    @property
    def address(self) -> str:
        """What `connect` takes: the address as it was given, with the real port."""
        return str(self._binding.address)

    @property
    def port(self) -> int | None:
        """None for a Unix socket."""
        address = self._binding.address
        return None if address.scheme == "unix" else address.port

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
        if self._binding.sockets and not self._is_inherited:
            self._binding.close()
            warnings.warn(f"unclosed {self!r}", ResourceWarning, stacklevel=1, source=self)

    def _start(self) -> None:
        if self._is_inherited:
            raise RuntimeError("this listener belongs to the parent process: listen after a fork")
        if self._acceptor is not None:
            self._check_loop(self._acceptor)
        elif not self._stopped.is_set():
            self._acceptor = Acceptor(self._binding, self._options, self._take, self._has_room)

    def _check_loop(self, acceptor: Acceptor) -> None:
        if asyncio._get_running_loop() is not acceptor.loop:
            raise RuntimeError(
                "this listener belongs to another event loop: from other threads, use "
                "call_soon_threadsafe or run_coroutine_threadsafe with the loop that made it"
            )

    def _disown(self) -> None:
        self._is_inherited = True

    def _has_room(self) -> bool:
        return len(self._unaccepted) < _MAX_UNACCEPTED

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
        endpoint.abort()


async def _run_handler(handler: Handler, endpoint: Endpoint) -> None:
    try:
        try:
            running = handler(endpoint)
            if not inspect.isawaitable(running):
                raise TypeError("the handler must be an async function")
            await running
        except EndpointClosed:
            pass
    except (Exception, asyncio.CancelledError) as error:
        # A cancellation that wasn't aimed at the handler is as much a failure as any other.
        if isinstance(error, asyncio.CancelledError) and _is_being_cancelled():
            raise
        # A peer that dies is no fault of the handler's, so its traceback would be noise.
        is_peer_gone = isinstance(error, ConnectionLost) and endpoint.closed
        logger.error(
            "the handler for %s failed: %s",
            endpoint.peer_address,
            str(error) or type(error).__name__,
            exc_info=None if is_peer_gone else error,
        )
        return
    try:
        await endpoint.close()
    except Error as error:
        logger.warning("after its handler returned: %s", error)


def _is_being_cancelled() -> bool:
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0
