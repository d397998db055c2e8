"""Payloads that travel by UCX, while their records stay on the socket.

The sender gives UCX a copy of each chunk, and `chunk_counts.py` has the rest. The reader never
waits for a chunk before it reads on, so a slow UCX hides no control record and no death.
"""

from msgxfer.errors import ProtocolError
from msgxfer.gpu.source import DeviceSource
from msgxfer.payload import GPU
from msgxfer.protocol.channel import Channel, ChannelContext
from msgxfer.protocol.incoming import Incoming
from msgxfer.protocol.outgoing import Outgoing
from msgxfer.protocol.records import MAX_BODY_BYTES, Field, control
from msgxfer.protocol.wire import CHUNK_BYTES, Contiguous
from msgxfer.transports.chunk_counts import HeardChunks, SentChunks
from msgxfer.transports.ucx.chunks import Chunks
from msgxfer.transports.ucx.fetcher import Fetcher

UCX_CHUNK, UCX_ACK, UCX_COMMIT = 13, 14, 15

_FEWEST_LARGE_CHUNKS = 16


class UcxChannel(Channel):
    name = "ucx"
    kinds = dict.fromkeys((UCX_CHUNK, UCX_ACK), Field.VALUE) | {UCX_COMMIT: Field(0)}
    # A smaller payload stays on the socket, where it can leave even while the peer is busy.
    takes_from = 256 * 1024

    def __init__(self, context: ChannelContext, chunks: Chunks) -> None:
        self._context = context
        self._chunks = chunks
        self._fetcher = Fetcher(chunks, context.retry, self._acknowledge)
        self._outgoing: Outgoing | None = None
        self._sent = SentChunks(UCX_CHUNK)
        self._heard = HeardChunks(context.controls, UCX_ACK)
        self._source: DeviceSource | None = None
        self._source_left = 0
        # How much of the message being received has been announced.
        self._announced = 0

    def begin_send(self, outgoing: Outgoing, records: list[Contiguous]) -> None:
        if outgoing.nbytes >= self.takes_from:
            outgoing.is_in_channel, self._outgoing = True, outgoing

    def send_next(self, outgoing: Outgoing, records: list[Contiguous]) -> bool:
        if not outgoing.is_in_channel:
            return False
        if outgoing.left and self._sent.room() and self._chunks.has_room(self._context.retry):
            before = outgoing.left
            self._send_chunk(outgoing)
            if size := before - outgoing.left:
                self._sent.announce(records, size)
        elif outgoing.left or self.is_waiting_for_peer():
            outgoing.stalled = True
        else:
            records.append(control(UCX_COMMIT))
            outgoing.is_in_channel = False
            self.nbytes += outgoing.nbytes
            self.stop_send(outgoing)
        return True

    def stop_send(self, outgoing: Outgoing) -> None:
        self._outgoing = self._source = None

    def is_waiting_for_peer(self) -> bool:
        return self._sent.unacknowledged > 0

    def on_record(self, kind: int, value: int, body: bytes, message: Incoming | None) -> None:
        if kind == UCX_ACK:
            self._on_acknowledgement(value)
        elif message is None or message.header_left or message.filled > self._announced:
            raise ProtocolError("a UCX record belongs to no message that can go by UCX")
        elif kind == UCX_CHUNK:
            self._heard.on_chunk(value, min(message.payload_size - self._announced, MAX_BODY_BYTES))
            self._chunks.awaited.append(value)
            self._announced += value
            self.is_receiving = message.is_in_channel = True
        else:
            self._heard.on_commit()
            if not self._announced == message.filled == message.payload_size:
                raise ProtocolError("it committed a message before all of it was announced")
            self.nbytes += message.payload_size
            self._announced, message.is_in_channel = 0, False

    def receive(self, message: Incoming | None) -> bool:
        return self._fetcher.step(message)

    def stop_receive(self, message: Incoming) -> None:
        self._announced = 0
        self._fetcher.drop_awaited()

    def _send_chunk(self, outgoing: Outgoing) -> None:
        """Sends nothing if a source has to be seen to first."""
        part, retry = outgoing.parts.first(), self._context.retry
        if isinstance(part, memoryview):
            # Large chunks cost less each, but the peer is idle while the first one is copied.
            limit = max(outgoing.nbytes // _FEWEST_LARGE_CHUNKS, CHUNK_BYTES)
            self._chunks.send_copy(outgoing.take(min(limit, MAX_BODY_BYTES), retry))
            return
        if part.kind == GPU and self._chunks.takes_device_memory:
            if part is not self._source:
                self._source, self._source_left = part, part.nbytes
            if self._source_left:
                self._send_from_device(outgoing, part)
                return
        outgoing.read_source(retry)

    def _send_from_device(self, outgoing: Outgoing, source: DeviceSource) -> None:
        size = min(self._source_left, MAX_BODY_BYTES)
        try:
            chunk = source.read_device(size)
            if chunk is None:
                source.notify(self._context.retry)
                outgoing.stalled = True
                return
            self._chunks.send_own(chunk)
        except Exception as error:
            outgoing.failure = error
            return
        self._source_left -= size
        outgoing.left -= size

    def _on_acknowledgement(self, count: int) -> None:
        self._sent.on_acknowledgement(count)
        if self._outgoing is not None:
            self._outgoing.stalled = False

    def _acknowledge(self) -> None:
        self._heard.acknowledge()
        self.is_receiving = self._heard.unacknowledged > 0
