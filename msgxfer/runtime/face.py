"""What the asyncio endpoint and the blocking one have in common: their state, and their end."""

import sys
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import Any, ClassVar, TypeVar

from msgxfer.codec.targets import target_on
from msgxfer.errors import Error, name_call
from msgxfer.options import Options, Peer
from msgxfer.protocol.call_tags import request_tag
from msgxfer.protocol.inbox import MessageInfo, Receive
from msgxfer.protocol.incoming import Incoming
from msgxfer.protocol.operation import NEVER, Operation
from msgxfer.runtime.answerer import Answerer
from msgxfer.runtime.closing import Closer
from msgxfer.runtime.driver import Driver, TimedOut
from msgxfer.runtime.items import Items
from msgxfer.runtime.receiver import Receiver
from msgxfer.runtime.requester import Requester
from msgxfer.runtime.sender import Sender
from msgxfer.runtime.server import Server
from msgxfer.runtime.symptoms import describe
from msgxfer.system.reactor import Reactor
from msgxfer.tags import Tag, encode_tag
from msgxfer.transports.stream import Stream
from msgxfer.transports.tls import TlsStream

Container = Mapping[Any, Any] | list[Any] | tuple[Any, ...]
"""An `out` for which `recv_into` returns the whole message, which may hold more than it did."""

_T = TypeVar("_T")
_Server = TypeVar("_Server", bound=Server)

# An end that has nothing to wait for still takes a few turns.
_LATE_TURNS = 4


@dataclass(frozen=True)
class Stats:
    """A snapshot of an endpoint's traffic. The counts are of whole messages and their payloads."""

    messages_sent: int
    messages_received: int
    bytes_sent: int
    bytes_received: int
    bytes_buffered: int
    bytes_by_channel: Mapping[str, int]
    sends_waiting: int = 0
    receives_waiting: int = 0
    send_credit: int = 0
    fallbacks: Mapping[str, str] = field(default_factory=dict)


class Face:
    stays_on_loop: ClassVar[bool]
    """Whether it is run by the event loop that made the connection."""

    def __init__(
        self,
        reactor: Any,
        stream: Stream,
        options: Options,
        peer: Peer,
        local_address: str,
        peer_address: str,
    ) -> None:
        self._reactor = reactor
        self._options = options
        self._local_address = local_address
        self._closer: Closer | None = None
        # After this, `close` has nothing more to report.
        self._has_closed = False
        self._driver = Driver(reactor, stream, peer_address, options, peer)
        may_send_pickle = options.allow_pickle and peer.allow_pickle
        self._sender = Sender(self._driver, may_send_pickle, peer.max_message_size)
        self._receiver = Receiver(self._driver)
        self._requester = Requester(
            self._driver, self._sender, self._receiver, options.allow_pickle
        )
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
            bytes_buffered=inbox.window.buffered,
            bytes_by_channel=by_channel,
            sends_waiting=len(self._session.waiting_sends()),
            receives_waiting=len(self._waiting_receives()),
            send_credit=self._session.outbox.credit,
            fallbacks={
                each.name: each.fallback for each in self._session.channels if each.fallback
            },
        )

    def discard(self, tag: Tag = None) -> None:
        """Throw away the next message with this tag, whether it has come or is yet to come."""
        self._driver.check_caller()
        self._driver.activate()
        self._session.inbox.discard(encode_tag(tag))
        self._driver.flush()

    def pending(self) -> list[MessageInfo]:
        """Describe the whole messages that no receive has taken, oldest first. It never waits."""
        self._driver.check_caller()
        self._driver.take_in()
        return self._session.inbox.pending()

    def __repr__(self) -> str:
        session = self._session
        is_open = session.send_ending is None and not self._driver.is_inherited
        facts = [self.transport, "open" if is_open else "closed"]
        if is_open:
            facts.append(f"credit {session.outbox.credit:,}")
        head = f"Endpoint {self.local_address} to {self.peer_address}, {', '.join(facts)}"
        return f"<{'; '.join([head, *describe(session, self._waiting_receives())])}>"

    def __del__(self, is_exiting: Any = sys.is_finalizing, warn: Any = warnings.warn) -> None:
        """The defaults outlive the modules, which may be gone at exit."""
        if not hasattr(self, "_session") or self._driver.is_inherited:
            return
        is_dangling = not (self._session.over or self._session.peer_closing)
        try:
            self._forget()
        except Exception:
            if not is_exiting():
                raise
        if is_dangling:
            what = f"<Endpoint {self.local_address} to {self.peer_address}, {self.transport}>"
            warn(f"unclosed {what}", ResourceWarning, stacklevel=1, source=self)

    @staticmethod
    def _new_reactor() -> Reactor:
        raise NotImplementedError

    def _abort(self, delivers: bool = True) -> None:
        raise NotImplementedError

    def _forget(self) -> None:
        """Call `abort_and_forget`, where it is safe to."""
        raise NotImplementedError

    def _waiting_receives(self) -> list[Receive]:
        unposted = self._driver.unposted
        return self._session.inbox.waiting_receives() + ([unposted] if unposted else [])

    def _new_server(
        self,
        kind: type[_Server],
        function: Any,
        tag: Tag,
        device: str | None,
        concurrency: int,
        tracebacks: bool,
    ) -> _Server:
        parts = self._driver, self._sender, self._receiver, self._options.allow_pickle
        return kind(*parts, function, tag, device, min(concurrency, sys.maxsize), tracebacks)

    def _begin_stream(self, obj: object, tag: Tag, device: str | None) -> Items:
        try:
            key, target = request_tag(encode_tag(tag)), target_on(device)
            encoded = self._requester.encode_for_stream(obj)
            begun = self._locked(partial(self._requester.begin_stream, encoded, key))
        except Error as error:
            name_call(error, "stream", tag)
            raise
        return Items(self._driver, self._receiver, self._requester, *begun, target)

    def _drain(self, is_last: bool) -> bool:
        """Refuse the calls that haven't begun, or else all. Returns whether any is left."""
        return not self._session.over and self._locked(partial(self._refuse_calls, is_last))

    def _refuse_calls(self, is_last: bool) -> bool:
        requests = self._session.requests
        requests.is_draining = True
        self._driver.take_in()
        answerer = Answerer(self._driver, self._sender, None, False, lambda _: None)
        for number, stage in list(requests.open.items()):
            if is_last or isinstance(stage, Incoming):
                answerer.refuse(number)
        self._driver.flush()
        return bool(requests.open)

    def _locked(self, work: Callable[[], _T]) -> _T:
        return work()

    async def _close(self, deadline: float = NEVER) -> None:
        driver = self._driver
        if driver.is_inherited or self._has_closed:
            return
        try:
            if not self._session.over:
                driver.check_caller()
                await self._finish_closing(deadline)
        finally:
            self._has_closed = self._session.over
        if driver.loss is not None:
            raise driver.loss.error()

    async def _finish_closing(self, deadline: float) -> None:
        if self._closer is None:
            self._closer = Closer(self._driver, self._options.close_timeout)
        try:
            await self._wait_closed(deadline)
        except BaseException:
            self._driver.abort()
            raise
        finally:
            self._closer.stop()

    async def _wait_closed(self, deadline: float = NEVER) -> None:
        driver = self._driver
        if self._session.over or driver.is_inherited:
            return
        driver.check_caller()
        waiter = Operation()
        waiter.deadline = deadline
        driver.end_waiters[waiter] = None
        try:
            while not self._session.over:
                if monotonic() < waiter.deadline:
                    await driver.sleep(waiter)
                elif waiter.late_turns < _LATE_TURNS:
                    waiter.late_turns += 1
                    await driver.reactor.turn()
                else:
                    raise TimedOut
        finally:
            del driver.end_waiters[waiter]


def abort_and_forget(driver: Driver) -> None:
    """What is unread can be large, and the session is in a cycle."""
    driver.abort()
    driver.session.inbox.drop_unread()
