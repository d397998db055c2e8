"""The asyncio face of a connection: waiting, cancelling and closing."""

import asyncio
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from msgxfer.errors import BufferMismatch, EndpointClosed
from msgxfer.frames import host_target, make_target
from msgxfer.options import Options, Peer
from msgxfer.protocol.inbox import MessageInfo
from msgxfer.protocol.operation import Operation
from msgxfer.runtime.asyncio_reactor import running_reactor
from msgxfer.runtime.closing import Closer
from msgxfer.runtime.driver import Driver
from msgxfer.runtime.receiver import ANY_TAG, NOT_YET, Receiver
from msgxfer.runtime.sender import Sender
from msgxfer.tags import Tag, encode_tag
from msgxfer.transports.stream import Stream
from msgxfer.transports.tls import TlsStream

_Out = TypeVar("_Out")

_ANYWHERE = host_target(None)


@dataclass(frozen=True)
class Stats:
    """A snapshot of an endpoint's traffic. The counts are of whole messages and their payloads."""

    messages_sent: int
    messages_received: int
    bytes_sent: int
    bytes_received: int
    bytes_buffered: int
    bytes_by_channel: Mapping[str, int]


class Endpoint:
    """One end of a connection, made by `connect` or by a `Listener`.

    Any number of tasks may send and receive at once, on the loop that made the endpoint.
    """

    def __init__(
        self, stream: Stream, options: Options, peer: Peer, local_address: str, peer_address: str
    ) -> None:
        self._options = options
        self._local_address = local_address
        self._closer: Closer | None = None
        # After this, `close` has nothing more to report.
        self._has_closed = False
        reactor = running_reactor()
        self._loop = reactor.loop
        self._driver = Driver(reactor, stream, peer_address, options, peer)
        may_send_pickle = options.allow_pickle and peer.allow_pickle
        self._sender = Sender(self._driver, may_send_pickle, peer.max_message_size)
        self._receiver = Receiver(self._driver, options.allow_pickle)
        self._session = self._driver.session

    @property
    def transport(self) -> str:
        """One of "shm", "tcp", "unix", "tls" and "ucx"."""
        return self._driver.stream.name

    @property
    def local_address(self) -> str:
        return self._local_address

    @property
    def peer_address(self) -> str:
        return self._session.peer

    @property
    def peer_certificate(self) -> dict[str, Any] | None:
        """As `SSLSocket.getpeercert()`: empty if it wasn't verified, and None if there is none."""
        stream = self._driver.stream
        return stream.peer_certificate if isinstance(stream, TlsStream) else None

    @property
    def cipher(self) -> tuple[str, str, int] | None:
        """As `SSLSocket.cipher()`: its name, TLS version and secret bits. None without TLS."""
        stream = self._driver.stream
        return stream.cipher if isinstance(stream, TlsStream) else None

    @property
    def closed(self) -> bool:
        """Whether sending is impossible. Messages may still be left to read."""
        return self._session.send_ending is not None or self._driver.is_inherited

    @property
    def stats(self) -> Stats:
        writer, inbox = self._session.writer, self._session.inbox
        by_channel = {
            channel.name: channel.nbytes
            for channel in self._session.channels
            if channel.nbytes or channel.name == self.transport
        }
        on_wire = writer.bytes_sent + inbox.bytes_received - sum(by_channel.values())
        # A transport that is named for its channel has a TCP socket as its wire.
        by_channel = {
            "tcp" if self.transport in by_channel else self.transport: on_wire
        } | by_channel
        return Stats(
            messages_sent=writer.messages_sent,
            messages_received=inbox.messages_received,
            bytes_sent=writer.bytes_sent,
            bytes_received=inbox.bytes_received,
            bytes_buffered=inbox.buffered,
            bytes_by_channel=by_channel,
        )

    async def send(self, obj: object, tag: Tag = None, *, move: bool = False) -> None:
        """Send a message, and return when all of it has left this process.

        Once the call returns or raises, `obj` is never read again. If it is cancelled, the peer
        gets the whole message or none of it.

        With `move=True` on shared memory, arrays from `shared_empty` are handed over without a
        copy, and the sender must not touch them afterwards.
        """
        rest = self._sender.start(obj, tag, move)
        if rest is not None:
            await rest

    async def recv(self, tag: Tag = None, *, device: str | None = None) -> Any:
        """Return the next message with this tag. Cancelling the call loses nothing."""
        target = _ANYWHERE if device is None else host_target(device)
        message = self._receiver.receive_now(tag, target)
        if message is NOT_YET:
            return await self._receiver.receive(encode_tag(tag), make_target(None, device))
        return message

    async def recv_any(self, *, device: str | None = None) -> tuple[Any, Any]:
        """Return `(tag, message)` for the message of any tag that first began to arrive."""
        tagged: tuple[Any, Any] = self._receiver.receive_now(ANY_TAG, host_target(device))
        if tagged is NOT_YET:
            tagged = await self._receiver.receive(None, make_target(None, device))
        return tagged

    async def recv_into(self, out: _Out, tag: Tag = None) -> _Out:
        """Fill `out` with the next message with this tag, and return it.

        If the call is cancelled, the message passes to the next receive. The contents of `out`
        are then unspecified, and it is never written again.
        """
        if out is None:
            raise BufferMismatch("out is None: give an array or a writable buffer, or use recv")
        target = make_target(out, None)
        if self._receiver.receive_now(tag, target) is NOT_YET:
            await self._receiver.receive(encode_tag(tag), target)
        return out

    async def probe(self, tag: Tag = None) -> MessageInfo:
        """Wait for a message with this tag and describe it, without reserving it."""
        return await self._receiver.probe(encode_tag(tag))

    async def close(self) -> None:
        """Finish the sends that have started, and end the connection.

        Returns once the peer's kernel or ring holds every byte. Cancelling the call aborts.
        """
        driver = self._driver
        if driver.is_inherited or self._has_closed:
            return
        try:
            if not self._session.over:
                driver.check_caller()
                await self._finish_closing()
        finally:
            self._has_closed = self._session.over
        if driver.loss is not None:
            raise driver.loss.error()

    def abort(self) -> None:
        """End the connection at once. Both ends get ConnectionLost."""
        driver = self._driver
        if self._loop.is_running() and asyncio._get_running_loop() is not self._loop:
            self._soon(driver.abort)
        else:
            driver.abort()
        self._has_closed = True

    async def wait_closed(self) -> None:
        """Wait until the connection has ended, in whatever way."""
        driver = self._driver
        if self._session.over or driver.is_inherited:
            return
        driver.check_caller()
        waiter = Operation()
        driver.end_waiters[waiter] = None
        try:
            await driver.sleep(waiter)
        finally:
            del driver.end_waiters[waiter]

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            return await self.recv()
        except EndpointClosed:
            raise StopAsyncIteration from None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            await self.close()
        else:
            self.abort()

    def __repr__(self) -> str:
        state = "closed" if self.closed else "open"
        return f"<Endpoint {self.local_address} to {self.peer_address}, {self.transport}, {state}>"

    def __del__(self) -> None:
        if not hasattr(self, "_session") or self._driver.is_inherited:
            return
        if self._session.over:
            # The session is in a reference cycle, and these can be large.
            self._session.inbox.drop_unread()
            return
        # A collection can happen in any thread, and in the middle of the loop's own work.
        self._soon(self._driver.abort_and_forget)
        if not self._session.peer_closing:
            warnings.warn(f"unclosed {self!r}", ResourceWarning, stacklevel=1, source=self)

    def _soon(self, ending: Callable[[], None]) -> None:
        if self._driver.is_inherited:
            return
        try:
            self._loop.call_soon_threadsafe(ending)
        except RuntimeError:  # The loop has closed.
            ending()

    async def _finish_closing(self) -> None:
        if self._closer is None:
            self._closer = Closer(self._driver, self._options.close_timeout)
        try:
            await self.wait_closed()
        except BaseException:
            self.abort()
            raise
        finally:
            self._closer.stop()
