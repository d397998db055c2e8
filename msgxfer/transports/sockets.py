"""A TCP or Unix socket as a stream."""

import contextlib
import select
import socket
from collections.abc import Callable, Sequence
from time import monotonic

from msgxfer.protocol.channel import Channel, ChannelContext
from msgxfer.protocol.wire import CHUNK_BYTES, Contiguous, StreamEnded
from msgxfer.system.polling import is_ready, read_some
from msgxfer.system.reactor import Reactor
from msgxfer.transports import linger, tcp
from msgxfer.transports.bursts import Bursts

# One system call fetches many small records, and leaves most of a large one for its array.
_READ_AHEAD = 8192
# Fits in what `use_reserve` can add under the kernel's default limits.
_UNIX_CHUNK_BYTES = 132 * 1024
_UNANSWERED_SECONDS = 1.0
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


class SocketStream:
    def __init__(self, sock: socket.socket, peer_timeout: float) -> None:
        self.is_tcp = sock.family != socket.AF_UNIX
        self.name = "tcp" if self.is_tcp else "unix"
        self.chunk_bytes = CHUNK_BYTES if self.is_tcp else _UNIX_CHUNK_BYTES
        self.written = 0
        self._socket = sock
        self._descriptor = sock.fileno()
        self._ahead = b""
        self._ahead_start = 0
        # Whether the last read came up short. Only then can the reactor be relied on: uvloop
        # reports a reset once, however much is left to read.
        self._starved = False
        self._break: str | None = None
        self._reactor: Reactor | None = None
        self._on_ready: Callable[[], None] = _nothing
        self._reading = self._writing = False
        self._watchdog: tcp.Watchdog | None = None
        self._receipt: tcp.FinReceipt | None = None
        self._has_peer_ended = False
        if self.is_tcp and tcp.counts_unacknowledged(sock):
            self._watchdog = tcp.Watchdog(sock, peer_timeout, self.break_off)
        elif self.is_tcp:
            self._receipt = tcp.FinReceipt(sock, peer_timeout)
        if self.is_tcp:
            linger.hand_over_at_exit(sock)
        self._watched = 0
        self._bursts = Bursts(sock, tcp.shortest_round_trip(sock)) if self.is_tcp else None

    @property
    def wire(self) -> "SocketStream":
        return self

    @property
    def is_broken(self) -> bool:
        return self._break is not None

    @property
    def has_read_ahead(self) -> bool:
        return self._ahead_start < len(self._ahead)

    def write(self, buffers: Sequence[Contiguous]) -> int:
        return self._send(buffers)

    def read(self, count: int) -> bytes | None:
        start = self._ahead_start
        while len(self._ahead) - start < count:
            data = self._receive(_READ_AHEAD)
            self._starved = data is None
            if data is None:
                if self._bursts is not None:
                    self._bursts.starved()
                return None
            self._ahead = self._ahead[start:] + data
            start = self._ahead_start = 0
        self._ahead_start = start + count
        if self._bursts is not None:
            self._bursts.read()
        return self._ahead[start : start + count]

    def read_into(self, place: memoryview, start: int, stop: int) -> int:
        first = self._ahead_start
        if first < len(self._ahead):
            count = min(len(self._ahead) - first, stop - start)
            place[start : start + count] = self._ahead[first : first + count]
            self._ahead_start = first + count
        else:
            count = self._receive_into(place[start:stop])
        self._starved = not count
        if not count and self._bursts is not None:
            self._bursts.starved()
        return count

    def spin(self, reading: bool, writing: bool, seconds: float) -> bool:
        events = (select.POLLIN if reading else 0) | (select.POLLOUT if writing else 0)
        deadline = monotonic() + seconds
        while not is_ready(self._descriptor, events):
            if monotonic() > deadline:
                return False
        return True

    def open_channels(self, context: ChannelContext) -> list[Channel]:
        return []

    def attach(self, reactor: Reactor, on_ready: Callable[[], None]) -> None:
        if self._reactor is not reactor:
            self._detach()
        self._reactor = reactor
        self._on_ready = on_ready

    def arm(self, reading: bool, writing: bool) -> bool:
        if self._bursts is not None:
            self._bursts.end()
        self._watch(reading, writing and self._break is None)
        if self._watchdog is not None and self._watched != self.written:
            assert self._reactor is not None
            self._watched = self.written
            self._watchdog.start(self._reactor)
        return self._starved or not reading

    def disarm(self) -> None:
        pass

    def use_reserve(self) -> None:
        # The kernel doubles the value that is set.
        with contextlib.suppress(OSError):
            if not self.is_tcp:
                size = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, size)

    def is_flushed(self) -> bool:
        if self._receipt is not None:
            self._receipt.ask()
        return self.confirmed() == self.written

    def is_unanswered(self) -> bool:
        return self.is_tcp and tcp.is_silent(self._socket, _UNANSWERED_SECONDS)

    def confirmed(self) -> int:
        if self._receipt is not None:
            return self.written if self._receipt.answer() else 0
        # What is written to a Unix socket is in the peer's queue at once.
        return self.written - (tcp.unacknowledged(self._socket) if self.is_tcp else 0)

    def close(self, delivers: bool = False) -> None:
        if self._bursts is not None:
            self._bursts.end()
        self._detach()
        if delivers and self.is_tcp and not self.is_broken:
            linger.hand_over(self._socket)
        elif self.is_tcp:
            tcp.restore_patience(self._socket)
        linger.forget(self._socket)
        self._socket.close()

    def _detach(self) -> None:
        if self._watchdog is not None:
            self._watchdog.stop()
        if self._reactor is not None:
            self._watch(False, False)
        self._watched = 0
        self._on_ready = _nothing

    def _send(self, buffers: Sequence[Contiguous]) -> int:
        if self._receipt is not None and self._receipt.is_asked_for:
            # After this side's own end only credit can follow, and the peer needs none.
            return 0 if self._has_peer_ended else sum(map(len, buffers))
        try:
            count = self._socket.sendmsg(buffers, (), _NO_SIGPIPE)
        except BlockingIOError:
            return 0
        except OSError as error:
            self.break_off(_describe(error))
            return 0
        self.written += count
        if self._bursts is not None:
            self._bursts.wrote(count)
        return count

    def _receive(self, limit: int) -> bytes | None:
        try:
            data = read_some(self._socket.fileno(), limit)
        except OSError as error:
            raise self._ended(error) from None
        if data is not None and not data:
            self._end_once_settled()
        return data or None

    def _receive_into(self, view: memoryview) -> int:
        try:
            count = self._socket.recv_into(view)
        except BlockingIOError:
            return 0
        except OSError as error:
            raise self._ended(error) from None
        if not count:
            self._end_once_settled()
        return count

    def _end_once_settled(self) -> None:
        """Raise the stream's end, unless a round trip has yet to show what the peer got."""
        if self._receipt is not None:
            self._has_peer_ended = self._has_peer_ended or not self._receipt.is_asked_for
            self._receipt.ask()
            if self._receipt.answer() is None:
                return
        raise self._ended(None)

    def _ended(self, error: OSError | None) -> StreamEnded:
        if self._receipt is not None:
            self._receipt.fail()
        return StreamEnded(self._break or _describe(error))

    def break_off(self, reason: str) -> None:
        """Make reading end, after what has already arrived."""
        if self._break is None:
            self._break = reason
            self._starved = False
            if self._receipt is not None:
                self._receipt.fail()
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def _watch(self, reading: bool, writing: bool) -> None:
        assert self._reactor is not None
        if reading != self._reading:
            self._reactor.watch_reads(self._descriptor, self._on_event if reading else None)
        if writing != self._writing:
            self._reactor.watch_writes(self._descriptor, self._on_event if writing else None)
        self._reading, self._writing = reading, writing

    def _on_event(self) -> None:
        self._starved = False
        self._on_ready()


def _describe(error: OSError | None) -> str:
    if error is None or isinstance(error, (ConnectionResetError, BrokenPipeError)):
        return "it died or aborted"
    if isinstance(error, TimeoutError):
        return tcp.SILENT_HOST
    return error.strerror or str(error)


def _nothing() -> None:
    pass
