"""Chunks over a UCX worker.

UCX can't cancel a send, so it only ever sends copies. Copying one chunk overlaps with the peer's
fetching of those before it.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from msgxfer.errors import ProtocolError
from msgxfer.protocol.records import MAX_BODY_BYTES
from msgxfer.protocol.wire import Contiguous
from msgxfer.transports.chunk_counts import MAX_UNACKNOWLEDGED
from msgxfer.transports.ucx.worker import Request, Worker

Flat: TypeAlias = Any
"""A memoryview of bytes, or a flat DeviceArray."""

# UCX can hear that a chunk was taken later than the socket does.
_MAX_SENDING = 2 * MAX_UNACKNOWLEDGED
_HUGE_PAGE_BYTES = 2**21


class Chunks:
    """Moves whole chunks in order, and never blocks. Once UCX fails, it just stops moving."""

    def __init__(self, worker: Worker) -> None:
        assert worker.context is not None
        self.takes_device_memory = worker.context.has_cuda
        self._spare_blocks = worker.context.spare_blocks
        self._worker = worker
        self._sending: deque[tuple[Request, memoryview | None]] = deque()
        self._on_room: Callable[[], None] | None = None
        # The sizes of the chunks that the peer has announced, and that aren't yet released.
        self.awaited: deque[int] = deque()
        self._fetch: Request | None = None
        self._fetch_block: memoryview | None = None

    def is_busy(self) -> bool:
        return bool(self.awaited or self._sending)

    def has_news(self) -> bool:
        """Whether the receiving side could go on."""
        if self._fetch is not None:
            return self._worker.has_ended(self._fetch)
        return bool(self.awaited) and self._worker.next_size() is not None

    def collect(self) -> None:
        """Take back the copies that UCX is done with."""
        while self._sending and self._worker.has_ended(self._sending[0][0]):
            self._recycle(self._sending.popleft()[1])
            on_room, self._on_room = self._on_room, None
            if on_room is not None:
                on_room()

    def has_room(self, retry: Callable[[], None]) -> bool:
        """Whether a chunk may be sent. If not, `retry` is called when one may."""
        if self._sending:
            self._worker.progress()
            self.collect()
        if len(self._sending) < _MAX_SENDING:
            return True
        self._on_room = retry
        return False

    def send_copy(self, buffers: Sequence[Contiguous]) -> None:
        block = self._block()
        filled = 0
        for buffer in buffers:
            block[filled : filled + len(buffer)] = buffer
            filled += len(buffer)
        self._sending.append((self._worker.send(block[:filled]), block))

    def send_own(self, chunk: Flat) -> None:
        """Send memory that nothing else will touch again."""
        self._sending.append((self._worker.send(chunk), None))

    def has_begun(self) -> bool:
        return self._fetch is not None

    def has_come(self) -> bool:
        size = self.awaited[0]
        self._worker.progress()
        found = self._worker.next_size()
        if found is not None and found != size:
            raise ProtocolError(f"it announced a chunk of {size} bytes, and sent {found} by UCX")
        return found is not None

    def begin(self, place: Flat | None) -> None:
        """Begin to fetch the next chunk, into `place` or a spare block. It can't be stopped."""
        if place is None:
            self._fetch_block = self._block()
            place = self._fetch_block[: self.awaited[0]]
        self._fetch = self._worker.receive(place)

    def fetched(self) -> Flat | None:
        """The chunk that was begun, once it is whole. It is valid until `release`."""
        if self._fetch is None:
            return None
        self._worker.progress()
        return self._fetch.memory if self._worker.has_ended(self._fetch) else None

    def release(self) -> None:
        self._recycle(self._fetch_block)
        self._fetch = self._fetch_block = None
        self.awaited.popleft()

    def close(self) -> None:
        self._worker.close()
        self._sending.clear()
        self._fetch = self._fetch_block = self._on_room = None
        self.awaited.clear()
        self._spare_blocks = deque()

    def _block(self) -> memoryview:
        if self._spare_blocks:
            return self._spare_blocks.pop()
        # NumPy asks for huge pages at this size, which UCX is much quicker to pin.
        memory = np.empty(MAX_BODY_BYTES + _HUGE_PAGE_BYTES, np.uint8)
        return memory.data[-memory.ctypes.data % _HUGE_PAGE_BYTES :][:MAX_BODY_BYTES]

    def _recycle(self, block: memoryview | None) -> None:
        if block is not None:
            self._spare_blocks.append(block)
