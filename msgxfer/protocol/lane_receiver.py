"""The receiving half of a lane: from announced chunks to their message's landing.

A fetch can't be stopped, so it never goes to a caller's own memory. It goes straight to a landing
that is the library's, to a buffer on the landing's GPU, or else to the channel's memory.
"""

import contextlib
from collections import deque
from collections.abc import Callable

from msgxfer.arrays.strided import EMPTY
from msgxfer.errors import DeviceError, ProtocolError
from msgxfer.gpu.gate import Gate
from msgxfer.gpu.landing import DeviceLanding
from msgxfer.gpu.layout import Run, flat_array
from msgxfer.gpu.source import DeviceSource
from msgxfer.payload import Landing
from msgxfer.protocol import records
from msgxfer.protocol.controls import Controls
from msgxfer.protocol.incoming import Incoming
from msgxfer.protocol.lane import MAX_UNACKNOWLEDGED, Channel, Flat


class LaneReceiver:
    def __init__(self, channel: Channel, controls: Controls, retry: Callable[[], None]) -> None:
        self.nbytes = 0
        # The sizes of the chunks that are announced and not yet taken.
        self.awaited: deque[int] = deque()
        # How many of those, from the first, belong to messages that were withdrawn.
        self.unwanted = 0
        # How much of the current message has been announced.
        self.announced = 0
        self._channel = channel
        self._controls = controls
        self._retry = retry
        self._taken = 0
        self._has_begun = False
        # The landing that gave the place for the first chunk, if one did.
        self._begun_for: Landing | None = None
        # For a chunk that was fetched elsewhere than where it belongs.
        self._copied = 0
        self._piece = EMPTY
        self._source: DeviceSource | None = None

    def on_announcement(self, size: int, nbytes: int) -> None:
        if not 0 < size <= min(nbytes - self.announced, records.MAX_BODY_BYTES):
            raise ProtocolError(f"it announced a chunk of the impossible size {size}")
        if len(self.awaited) >= MAX_UNACKNOWLEDGED:
            raise ProtocolError("it announced more chunks than may be under way")
        self.announced += size
        self.awaited.append(size)
        self._channel.expect()

    def on_commit(self, filled: int, nbytes: int) -> None:
        if not self.announced == filled == nbytes:
            raise ProtocolError("it committed a message before all of its chunks were taken")
        self.nbytes += nbytes
        self.announced = 0

    def on_withdrawal(self) -> None:
        self.unwanted = len(self.awaited)
        self.announced = 0
        self._stop_landing()

    def fill(self, message: Incoming) -> bool | None:
        """Work on the first chunk. Returns whether anything changed, or None to await `retry`."""
        size = self.awaited[0]
        if not self._has_begun:
            if not self._channel.has_come(size):
                return False
            if not (self._begin_on_device(message, size) and self._begin_on_host(message, size)):
                return None
        chunk = self._channel.fetched()
        if chunk is None:
            return False
        if self._begun_for is None or self._begun_for is not message.landing:
            return self._copy(chunk, message)
        message.advance(size, on_device=not isinstance(chunk, memoryview))
        self._take()
        return True

    def drop(self) -> bool:
        """Take an unwanted chunk, which frees the sender's copy. Returns whether it could."""
        if not self._has_begun and self._channel.has_come(self.awaited[0]):
            self._begin(None, None)
        if not self._has_begun or self._channel.fetched() is None:
            return False
        self.unwanted -= 1
        self._take()
        return True

    def _begin_on_device(self, message: Incoming, size: int) -> bool:
        """Begin there if it can be done. False means that the landing must be waited for."""
        landing = message.landing
        if not (isinstance(landing, DeviceLanding) and self._channel.takes_device_memory):
            return True
        # On a full device the chunk takes the way through the host, which loses nothing.
        with contextlib.suppress(DeviceError):
            if landing.device_bytes_ahead >= size:
                window = landing.device_window(size, in_place=False)
                if window is None:
                    landing.notify(self._retry)
                    return False
                self._begin(window, landing)
        return True

    def _begin_on_host(self, message: Incoming, size: int) -> bool:
        if not self._has_begun:
            window = message.window(self._retry)
            if window is None:
                return False
            landing = message.lasting_landing() if len(window) >= size else None
            self._begin(None if landing is None else window[:size], landing)
        return True

    def _begin(self, place: Flat | None, landing: Landing | None) -> None:
        self._channel.begin(self.awaited[0], place)
        self._has_begun = True
        self._begun_for = landing

    def _copy(self, chunk: Flat, message: Incoming) -> bool | None:
        left = self.awaited[0] - self._copied
        try:
            piece = self._piece = self._piece or self._next_piece(chunk)
        except DeviceError as error:
            message.fail(error)
            count = left
        else:
            window = message.window(self._retry) if piece else None
            if window is None:
                return None
            count = min(len(window), len(piece))
            window[:count] = piece[:count]
            self._piece = piece[count:]
        message.advance(count, on_device=False)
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

    def _stop_landing(self) -> None:
        if self._source is not None:
            self._source.close()
        self._begun_for = self._source = None
        self._copied = 0
        self._piece = EMPTY

    def _take(self) -> None:
        self._stop_landing()
        self._channel.release()
        self.awaited.popleft()
        self._has_begun = False
        self._taken += 1
        self._controls.add(records.LANE_ACK, b"", self._taken)
