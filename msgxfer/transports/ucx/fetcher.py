"""From announced chunks to their message's sink.

A fetch can't be stopped, so it never goes to a caller's own memory. It goes straight to a sink
that is the library's, to a buffer on the sink's GPU, or else to a spare block.
"""

import contextlib
from collections import deque
from collections.abc import Callable

from msgxfer.arrays.strided import EMPTY
from msgxfer.errors import DeviceError, ProtocolError
from msgxfer.gpu.gate import Gate
from msgxfer.gpu.layout import Run, flat_array
from msgxfer.gpu.sink import DeviceSink
from msgxfer.gpu.source import DeviceSource
from msgxfer.payload import Sink
from msgxfer.protocol.incoming import Incoming
from msgxfer.transports.ucx.chunks import MAX_UNACKNOWLEDGED, Chunks, Flat


class Fetcher:
    def __init__(
        self, chunks: Chunks, retry: Callable[[], None], on_taken: Callable[[], None]
    ) -> None:
        # The sizes of the chunks that are announced and not yet taken.
        self.awaited: deque[int] = deque()
        # How many of those, from the first, belong to messages that were withdrawn.
        self._unwanted = 0
        self._chunks = chunks
        self._retry = retry
        self._on_taken = on_taken
        self._has_begun = False
        # The sink that gave the place for the first chunk, if one did.
        self._begun_for: Sink | None = None
        # For a chunk that was fetched elsewhere than where it belongs.
        self._copied = 0
        self._piece = EMPTY
        self._source: DeviceSource | None = None

    def expect(self, size: int) -> None:
        if len(self.awaited) >= MAX_UNACKNOWLEDGED:
            raise ProtocolError("it announced more chunks than may be under way")
        self.awaited.append(size)
        self._chunks.expect()

    def drop_awaited(self) -> None:
        self._unwanted = len(self.awaited)
        self._stop_copying()

    def step(self, message: Incoming | None) -> bool:
        """Work on the first chunk, and return whether anything changed."""
        if self._unwanted or message is None:
            return self._drop()
        size = self.awaited[0]
        if message.stalled or not (self._has_begun or self._chunks.has_come(size)):
            return False
        if not self._has_begun:
            self._begin_on_device(message, size)
        if not (self._has_begun or message.stalled):
            self._begin_on_host(message, size)
        if message.stalled or (chunk := self._chunks.fetched()) is None:
            return False
        if self._begun_for is None or self._begun_for is not message.sink:
            return self._copy(chunk, message)
        message.advance(size)
        self._take()
        return True

    def _drop(self) -> bool:
        """Take an unwanted chunk, which frees the sender's copy."""
        if not self._has_begun and self._chunks.has_come(self.awaited[0]):
            self._begin(None, None)
        if not self._has_begun or self._chunks.fetched() is None:
            return False
        self._unwanted -= 1
        self._take()
        return True

    def _begin_on_device(self, message: Incoming, size: int) -> None:
        sink = message.sink
        if not (isinstance(sink, DeviceSink) and self._chunks.takes_device_memory):
            return
        # On a full device the chunk takes the way through the host, which loses nothing.
        with contextlib.suppress(DeviceError):
            if sink.device_bytes_ahead < size:
                return
            if (window := sink.device_window(size, in_place=False)) is not None:
                self._begin(window, sink)
            else:
                sink.notify(self._retry)
                message.stalled = True

    def _begin_on_host(self, message: Incoming, size: int) -> None:
        window = message.window(self._retry)
        sink = message.sink
        if window is None:
            message.stalled = True
        # A late write must harm nothing, even once the sink is closed.
        elif len(window) < size or sink is None or message.is_in_out or type(sink) is DeviceSink:
            self._begin(None, None)
        else:
            self._begin(window[:size], sink)

    def _begin(self, place: Flat | None, sink: Sink | None) -> None:
        self._chunks.begin(self.awaited[0], place)
        self._has_begun = True
        self._begun_for = sink

    def _copy(self, chunk: Flat, message: Incoming) -> bool:
        left = self.awaited[0] - self._copied
        try:
            piece = self._piece = self._piece or self._next_piece(chunk)
        except DeviceError as error:
            message.fail(error)
            count = left
        else:
            window = message.window(self._retry) if piece else None
            if window is None:
                message.stalled = True
                return False
            count = min(len(window), len(piece))
            window[:count] = piece[:count]
            self._piece = piece[count:]
        message.advance(count)
        self._copied += count
        if count == left:
            self._take()
        return True

    def _next_piece(self, chunk: Flat) -> memoryview:
        """Empty means that `retry` must be awaited."""
        if isinstance(chunk, memoryview):
            return chunk
        # The receive that it was fetched to a GPU for has been cancelled.
        if self._source is None:
            array = flat_array(chunk.data.ptr, chunk.nbytes, chunk.device.id, chunk)
            self._source = DeviceSource(Run([array]), Gate([]), chunk.nbytes)
        piece = self._source.read()
        if piece is None:
            self._source.notify(self._retry)
        return piece or EMPTY

    def _stop_copying(self) -> None:
        if self._source is not None:
            self._source.close()
        self._begun_for = self._source = None
        self._copied = 0
        self._piece = EMPTY

    def _take(self) -> None:
        self._stop_copying()
        self._chunks.release()
        self.awaited.popleft()
        self._has_begun = False
        self._on_taken()
