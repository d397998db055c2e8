"""A socket and a UCX channel as one stream. The socket alone tells of the peer's death."""

from collections.abc import Callable
from functools import partial
from time import monotonic

from msgxfer.protocol.channel import Channel, ChannelContext
from msgxfer.system.reactor import Reactor, Timer
from msgxfer.transports.sockets import SocketStream
from msgxfer.transports.ucx.channel import UcxChannel
from msgxfer.transports.ucx.chunks import Chunks
from msgxfer.transports.ucx.worker import Worker

# UCX also fails when the peer ends on purpose. Its last words get this long to come by socket.
_LAST_WORDS_SECONDS = 1.0


class UcxStream:
    name = "ucx"

    def __init__(self, socket: SocketStream, worker: Worker) -> None:
        self._chunks = Chunks(worker)
        self.chunk_bytes = socket.chunk_bytes
        # Bound here, so that small messages cost what they cost on the socket.
        self.write, self.read, self.read_into = socket.write, socket.read, socket.read_into
        self.disarm, self.use_reserve = socket.disarm, socket.use_reserve
        self.is_flushed, self.confirmed = socket.is_flushed, socket.confirmed
        self.is_unanswered = socket.is_unanswered
        self._socket = socket
        self._worker = worker
        self._ending: Timer | None = None

    @property
    def wire(self) -> "UcxStream":
        return self

    @property
    def written(self) -> int:
        return self._socket.written

    def spin(self, reading: bool, writing: bool, seconds: float) -> bool:
        if not self._chunks.is_busy():
            return self._socket.spin(reading, writing, seconds)
        deadline = monotonic() + seconds
        while not (self._worker.progress() or self._socket.spin(reading, writing, 0)):
            if monotonic() > deadline:
                return False
        self._chunks.collect()
        return True

    def open_channels(self, context: ChannelContext) -> list[Channel]:
        return [UcxChannel(context, self._chunks)]

    def attach(self, reactor: Reactor, on_ready: Callable[[], None]) -> None:
        def on_progress() -> None:
            self._chunks.collect()
            if self._chunks.has_news():
                on_ready()

        def on_failure(reason: str) -> None:
            break_off = partial(self._socket.break_off, reason)
            self._ending = reactor.call_later(_LAST_WORDS_SECONDS, break_off)

        self._socket.attach(reactor, on_ready)
        self._worker.move_to(reactor)
        self._worker.on_progress = on_progress
        self._worker.on_failure = on_failure
        if self._worker.failure is not None:
            on_failure(self._worker.failure)

    def arm(self, reading: bool, writing: bool) -> bool:
        self._worker.rest()
        self._chunks.collect()
        return self._socket.arm(reading, writing) and not (reading and self._chunks.has_news())

    def close(self, delivers: bool = False) -> None:
        if self._ending is not None:
            self._ending.cancel()
        self._socket.close(delivers)
        self._chunks.close()
