"""One connection's protocol: both directions, and how they end."""

from msgxfer.errors import EndpointClosed, Error, ProtocolError
from msgxfer.protocol import records
from msgxfer.protocol.channel import Channel, ChannelContext
from msgxfer.protocol.inbox import Inbox, Receive
from msgxfer.protocol.outbox import Outbox
from msgxfer.protocol.outgoing import Outgoing
from msgxfer.protocol.reader import Reader
from msgxfer.protocol.requests import Requests
from msgxfer.protocol.wire import CHUNK_BYTES, Wire
from msgxfer.protocol.writer import Writer
from msgxfer.sink import Codec


class Ending:
    """Why sending or receiving is over. Each caller gets an exception of its own."""

    def __init__(self, kind: type[Error], reason: str) -> None:
        self.kind = kind
        self.reason = reason

    def error(self) -> Error:
        return self.kind(self.reason)


class Session:
    def __init__(
        self,
        wire: Wire,
        codec: Codec,
        context: ChannelContext,
        channels: list[Channel],
        *,
        max_buffered: int,
        max_message_size: int,
        peer_max_buffered: int,
        chunk_bytes: int = CHUNK_BYTES,
    ) -> None:
        self.peer, self.controls, retry = context.peer, context.controls, context.retry
        self.channels = channels
        self.inbox = Inbox(max_buffered, self.controls)
        self.outbox = Outbox(peer_max_buffered, codec, self.controls, retry)
        self.writer = Writer(wire, channels, self.outbox, self.controls, retry, chunk_bytes)
        inbox = self.inbox
        self.requests = Requests(inbox, self.writer, self.controls)
        self.reader = Reader(
            wire, channels, codec, inbox, self.requests, max_message_size, self._on_control, retry
        )
        self.send_ending: Ending | None = None
        self.receive_ending: Ending | None = None
        self.closing = False
        self.peer_closing = False
        self.over = False
        self.awaited_sends: set[Outgoing] = set()
        self._end_queued = False

    def cancel_receive(self, receive: Receive) -> None:
        self.inbox.cancel(receive)
        # The sink that the reader was waiting for may be gone.
        self.reader.resume()

    def is_sending(self) -> bool:
        is_under_way = self.writer.current is not None or self.writer.nested is not None
        return is_under_way or bool(self.outbox.queues.by_tag)

    def waiting_sends(self) -> list[Outgoing]:
        return self.writer.under_way() + self.outbox.queues.entries()

    def has_writing_to_do(self) -> bool:
        """Whether `write` could do something that isn't waiting for room on the wire."""
        if self.over:
            return False
        if self.send_ending is not None and not self._end_queued and not self.is_sending():
            self._end_queued = True
            self.controls.add(records.END)
            self.controls.muted = self.closing
        return self.writer.has_work()

    def write(self) -> bool:
        if self.has_writing_to_do() or self.writer.backlog:
            return self.writer.step()
        return False

    def read(self) -> bool:
        return not self.over and not self.inbox.is_reading_paused() and self.reader.step()

    def resume(self) -> None:
        for outgoing in self.writer.under_way():
            outgoing.stalled = False
        self.reader.resume()
        for channel in self.channels:
            channel.resume()
        self.outbox.resume()

    def close(self) -> None:
        """Refuse new messages, and say END after the sends that have started."""
        if not self.closing and not self.over:
            self.closing = True
            self.controls.add(records.REFUSE)
            if self.send_ending is None:
                self.send_ending = self.closed_here()

    def has_said_everything(self) -> bool:
        return self._end_queued and self.writer.idle()

    def closed_here(self) -> Ending:
        return Ending(EndpointClosed, f"the connection to {self.peer} was closed on this side")

    def end(self, ending: Ending) -> None:
        """The wire is gone. Messages that arrived whole stay readable."""
        if self.over:
            return
        self.over = True
        self.send_ending = ending
        self.outbox.drop_all(ending.error)
        self._end_receiving(ending)
        self.writer.end(ending.error)
        self.requests.open.clear()
        for channel in self.channels:
            channel.close()
        # An interrupt can leave a send in neither the outbox nor the writer.
        for outgoing in self.awaited_sends:
            if not outgoing.done:
                outgoing.finish(ending.error())
            outgoing.wake()

    def _end_receiving(self, ending: Ending) -> None:
        self.receive_ending = ending
        self.reader.withdraw_all()
        self.inbox.end()

    def _on_control(self, kind: int, tag: bytes, value: int) -> None:
        if kind == records.ABANDON:
            self.requests.on_abandon(value)
        elif kind == records.ALLOW:
            self.requests.on_allow(tag, value)
        elif kind == records.CREDIT:
            self.outbox.on_credit(value)
        elif kind == records.PULL:
            self.outbox.on_pull(tag, value)
        elif kind == records.ASK:
            self.outbox.on_ask(tag)
        elif kind == records.ASK_ANY:
            self.outbox.on_ask_any()
        elif kind == records.RETRACT:
            self.inbox.on_retract(tag)
        elif kind == records.CLEAR:
            self.inbox.peer_blocked = False
        elif kind == records.REFUSE:
            self._on_refuse()
        else:
            self._on_end()

    def _on_refuse(self) -> None:
        ending = Ending(EndpointClosed, f"{self.peer} closed the connection")
        self.peer_closing = True
        if self.send_ending is None:
            self.send_ending = ending
        self.outbox.drop_all(ending.error)
        # A last record can't be taken back, so that send is left to finish.
        for outgoing in self.writer.under_way():
            if not outgoing.is_all_queued():
                self.writer.give_up(outgoing, ending.error())

    def _on_end(self) -> None:
        if self.send_ending is None or self.reader.innermost() is not None or self.inbox.ended:
            raise ProtocolError("END came before any REFUSE, inside a message, or twice")
        self._end_receiving(self.send_ending)
