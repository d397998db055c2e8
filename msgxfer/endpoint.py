"""The asyncio face of a connection: waiting, cancelling and closing."""

import asyncio
import numbers
from collections.abc import Callable
from functools import partial
from typing import Any, Self, TypeVar, overload

from msgxfer.codec.targets import target_in, target_on
from msgxfer.errors import EndpointClosed, Error, name_call
from msgxfer.protocol.inbox import MessageInfo
from msgxfer.runtime.asyncio_items import AnswerStream
from msgxfer.runtime.asyncio_reactor import running_reactor
from msgxfer.runtime.asyncio_receiving import Receiving
from msgxfer.runtime.asyncio_server import AsyncioServer
from msgxfer.runtime.calls import ANY_TAG, Calls
from msgxfer.runtime.face import Container, Face, abort_and_forget
from msgxfer.system.reactor import Reactor
from msgxfer.tags import Tag, encode_tag

_Out = TypeVar("_Out")

_ANYWHERE = target_on(None)


class Endpoint(Face):
    """One end of a connection, made by `connect` or by a `Listener`.

    Any number of tasks may send and receive at once, on the loop that made the endpoint.
    """

    stays_on_loop = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        parts = self._driver, self._sender, self._receiver, self._requester
        self._calls = Calls(*parts, self._options.allow_pickle)

    async def send(self, obj: object, tag: Tag = None, *, move: bool = False) -> None:
        """Send a message, and return when all of it has left this process.

        Once the call returns or raises, `obj` is never read again. If it is cancelled, the peer
        gets the whole message or none of it.

        With `move=True` on shared memory, arrays from `shared_empty` are handed over without a
        copy, and the sender must not touch them afterwards.
        """
        try:
            rest = self._calls.send(obj, tag, move)
            if rest is not None:
                await rest
        except Error as error:
            name_call(error, "send", tag)
            raise

    async def recv(self, tag: Tag = None, *, device: str | None = None) -> Any:
        """Return the next message with this tag. Cancelling the call loses nothing."""
        try:
            target = _ANYWHERE if device is None else target_on(device)
            message = self._calls.receive(tag, target)
            if type(message) is Receiving:
                await message
                return self._calls.received(message, tag)
            return message
        except Error as error:
            name_call(error, "recv", tag)
            raise

    async def recv_any(self, *, device: str | None = None) -> tuple[Any, Any]:
        """Return `(tag, message)` for the message of any tag that first began to arrive."""
        try:
            target = _ANYWHERE if device is None else target_on(device)
            tagged: Any = self._calls.receive(ANY_TAG, target)
            if type(tagged) is Receiving:
                await tagged
                tagged = self._calls.received(tagged, ANY_TAG)
            return tagged  # type: ignore[no-any-return]
        except Error as error:
            name_call(error, "recv_any")
            raise

    @overload
    async def recv_into(self, out: Container, tag: Tag = None) -> Any: ...
    @overload
    async def recv_into(self, out: _Out, tag: Tag = None) -> _Out: ...
    async def recv_into(self, out: Any, tag: Tag = None) -> Any:
        """Fill `out` with the next message with this tag, and return it.

        `out` may also be dicts, lists and tuples of arrays. Each is then filled from the array at
        the same path, and the message is returned with those arrays in it.

        If the call is cancelled, the message passes to the next receive. `out` is then as it
        was, or holds the whole message. If a stalled sender prevents that, it raises BufferTorn.
        """
        try:
            target = target_in(out)
            message = self._calls.receive(tag, target)
            if type(message) is Receiving:
                await message
                message = self._calls.received(message, tag)
            return message
        except Error as error:
            name_call(error, "recv_into", tag)
            raise

    async def probe(self, tag: Tag = None) -> MessageInfo:
        """Wait for a message with this tag and describe it, without reserving it."""
        try:
            return await self._receiver.probe(encode_tag(tag))
        except Error as error:
            name_call(error, "probe", tag)
            raise

    async def request(
        self, obj: object, tag: Tag = None, *, device: str | None = None, into: Any = None
    ) -> Any:
        """Send `obj` to the peer's `serve` for this tag, and return the answer.

        Any number may be under way. Cancelling the call cancels the peer's function, if that is
        async. `into` is filled as by `recv_into`. Raises RemoteError if the function fails.
        """
        try:
            return await self._calls.request(obj, tag, device, into)
        except Error as error:
            name_call(error, "request", tag)
            raise

    def stream(self, obj: object, tag: Tag = None, *, device: str | None = None) -> AnswerStream:
        """Send `obj` to the peer's generator for this tag, and iterate over what that yields.

        `obj` is sent as it is now. Leaving the loop closes the generator.
        """
        return AnswerStream(self._begin_stream(obj, tag, device), tag, self._soon)

    async def serve(
        self,
        function: Callable[[Any], Any],
        tag: Tag = None,
        *,
        concurrency: int = 64,
        device: str | None = None,
        tracebacks: bool = False,
    ) -> None:
        """Answer calls with `function(obj)`, until the connection is closed.

        It may be plain or async, and a generator if it is to answer `stream`. At most `concurrency`
        calls run at a time. However this ends, it cancels those, and their callers get an error.
        With `tracebacks`, a caller is told where its call failed.
        """
        if isinstance(concurrency, bool) or not isinstance(concurrency, numbers.Integral):
            raise TypeError(f"concurrency must be a whole number, not {concurrency!r}")
        if concurrency < 1:
            raise ValueError(f"concurrency must be at least 1, not {concurrency}")
        try:
            options = device, concurrency, tracebacks
            await self._new_server(AsyncioServer, function, tag, *options).serve()
        except EndpointClosed:
            pass
        except Error as error:
            name_call(error, "serve", tag)
            raise

    async def close(self) -> None:
        """Finish the sends that have started, and end the connection.

        Returns once the peer's kernel or ring holds every byte. Cancelling the call aborts.
        """
        await self._close()

    def abort(self) -> None:
        """End the connection at once. Both ends get ConnectionLost."""
        self._abort(delivers=False)

    async def wait_closed(self) -> None:
        """Wait until the connection has ended, in whatever way."""
        await self._wait_closed()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            message = self._calls.receive(None, _ANYWHERE)
            if type(message) is Receiving:
                await message
                return self._calls.received(message, None)
            return message
        except EndpointClosed:
            raise StopAsyncIteration from None
        except Error as error:
            name_call(error, "async for")
            raise

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            await self.close()
        else:
            self._abort()

    def _abort(self, delivers: bool = True) -> None:
        loop = self._reactor.loop
        if loop.is_running() and asyncio._get_running_loop() is not loop:
            self._soon(partial(self._driver.abort, delivers))
        else:
            self._driver.abort(delivers)
        self._has_closed = True

    @staticmethod
    def _new_reactor() -> Reactor:
        return running_reactor()

    def _forget(self) -> None:
        if self._session.over:
            self._session.inbox.drop_unread()
        else:
            # A collection can happen in any thread, and in the middle of the loop's own work.
            self._soon(partial(abort_and_forget, self._driver))

    def _soon(self, ending: Callable[[], None]) -> None:
        if self._driver.is_inherited:
            return
        try:
            self._reactor.loop.call_soon_threadsafe(ending)
        except RuntimeError:  # The loop has closed.
            ending()
