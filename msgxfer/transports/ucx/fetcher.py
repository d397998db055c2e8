"""From announced chunks to their message's sink.

A fetch can't be stopped, so it never goes to a caller's own memory. It goes straight to a sink
that is the library's, to a buffer on the sink's GPU, or else to a spare block.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from msgxfer.arrays.strided import EMPTY
from msgxfer.errors import DeviceError
from msgxfer.gpu.gate import Gate
from msgxfer.gpu.layout import run_of
from msgxfer.gpu.source import DeviceSource
from msgxfer.payload import FLAT, GPU
from msgxfer.protocol.incoming import Incoming
from msgxfer.sink import Sink
from msgxfer.transports.ucx.chunks import Chunks, Flat


class Fetcher:
    def __init__(
        self, chunks: Chunks, retry: Callable[[], None], on_taken: Callable[[], None]
    ) -> None:
        # How many of the awaited chunks, from the first, belong to messages that were withdrawn.
        self._unwanted = 0
        self._chunks = chunks
        self._retry = retry
        self._on_taken = on_taken
        # The sink that gave the place for the first chunk, if one did.
        self._begun_for: Sink | None = None
        # For a chunk that was fetched elsewhere than where it belongs.
        self._copied = 0
        self._piece = EMPTY
        self._source: DeviceSource | None = None

    def drop_awaited(self) -> None:
        self._unwanted = len(self._chunks.awaited)
        self._stop_copying()

    def step(self, message: Incoming | None) -> bool:
        """Work on the first chunk, and return whether anything changed."""
        chunks = self._chunks
        if self._unwanted or message is None:
            message = None
        elif message.stalled:
            return False
        size = chunks.awaited[0]
        if not chunks.has_begun() and chunks.has_come():
            if message is None:
                chunks.begin(None)
            elif not self._begin_on_device(message, size):
                self._begin_on_host(message, size)
        if (chunk := chunks.fetched()) is None:
            return False
        if message is None:
            self._unwanted -= 1  # Taking it frees the sender's copy.
        elif self._begun_for is None or self._begun_for is not message.sink:
            return self._copy(chunk, message)
        else:
            message.advance(size)
        self._take()
        return True

    def _begin_on_device(self, message: Incoming, size: int) -> bool:
        """Return whether the chunk is for a GPU, even if that must be waited for."""
        region: Any = message.next_region()
        is_possible = self._chunks.takes_device_memory and region is not None
        if not (is_possible and region.kind == GPU and region.nbytes - region.filled >= size):
            return False
        # On a full device the chunk takes the way through the host, which loses nothing.
        with contextlib.suppress(DeviceError):
            if (buffer := region.get_device_buffer(size)) is not None:
                self._begin(buffer, message.sink)
            else:
                region.notify(self._retry)
                message.stalled = True
            return True
        return False

    def _begin_on_host(self, message: Incoming, size: int) -> None:
        buffer = message.get_buffer(self._retry)
        region = message.next_region()
        if buffer is None:
            message.stalled = True
        # A late write must harm nothing, even once the sink is closed.
        elif len(buffer) < size or region is None or region.kind != FLAT or region.is_in_out:
            self._begin(None, None)
        else:
            self._begin(buffer[:size], message.sink)

    def _begin(self, place: Flat | None, sink: Sink | None) -> None:
        self._chunks.begin(place)
        self._begun_for = sink

    def _copy(self, chunk: Flat, message: Incoming) -> bool:
        left = self._chunks.awaited[0] - self._copied
        try:
            piece = self._piece = self._piece or self._next_piece(chunk)
        except DeviceError as error:
            message.fail(error)
            count = left
        else:
            buffer = message.get_buffer(self._retry) if piece else None
            if buffer is None:
                message.stalled = True
                return False
            count = min(len(buffer), len(piece))
            buffer[:count] = piece[:count]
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
            self._source = DeviceSource(run_of(chunk), Gate([]), chunk.nbytes)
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
        self._on_taken()
