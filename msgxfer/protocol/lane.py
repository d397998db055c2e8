"""Payloads that travel by a channel beside the wire, while their records stay on it.

The sender gives the channel a copy of each chunk and announces it. The receiver acknowledges the
chunks that it has taken. Only then does the sender commit the message, so a send that returns
leaves nothing in the channel, and until then it can be withdrawn at once. The reader never waits
for a chunk before it reads on, so a slow channel hides no control record and no death.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

from msgxfer.errors import ProtocolError
from msgxfer.protocol import records
from msgxfer.protocol.controls import Controls
from msgxfer.protocol.wire import Contiguous

# A smaller payload stays on the wire, where it can leave even while the peer is busy.
LANE_FROM_BYTES = 256 * 1024
MAX_UNACKNOWLEDGED = 4


class Channel(Protocol):
    """Moves whole chunks in order, and never blocks. One that has failed just stops moving."""

    def has_room(self, retry: Callable[[], None]) -> bool:
        """Whether `send` may be called. If not, `retry` is called when it may."""

    def send(self, buffers: Sequence[Contiguous], size: int) -> None:
        """Send a copy of these bytes as one chunk."""

    def expect(self) -> None:
        """Note that the peer has announced one more chunk."""

    def begin(self, size: int, place: memoryview | None) -> bool:
        """Begin to fetch the next chunk if it has come, into `place` or the channel's memory."""

    def fetched(self) -> memoryview | None:
        """The chunk that was begun, once it is whole. It is valid until `release`."""

    def release(self) -> None:
        """Be done with the fetched chunk."""


class LaneSender:
    def __init__(self, channel: Channel, retry: Callable[[], None]) -> None:
        self.nbytes = 0
        self._channel = channel
        self._retry = retry
        self._sent = 0
        self._acknowledged = 0

    def has_room(self) -> bool:
        is_open = self._sent - self._acknowledged < MAX_UNACKNOWLEDGED
        return is_open and self._channel.has_room(self._retry)

    def send(self, buffers: Sequence[Contiguous], size: int) -> bytes:
        """Return the record that announces the chunk."""
        self._channel.send(buffers, size)
        self._sent += 1
        return records.control(records.LANE_CHUNK, b"", size)

    def is_drained(self) -> bool:
        return self._acknowledged == self._sent

    def commit(self, nbytes: int) -> bytes:
        """Return the record that ends the message."""
        self.nbytes += nbytes
        return records.control(records.LANE_COMMIT)

    def on_acknowledgement(self, count: int) -> None:
        if not self._acknowledged < count <= self._sent:
            raise ProtocolError(f"it acknowledged chunk {count}, which isn't under way")
        self._acknowledged = count


class LaneReceiver:
    def __init__(self, channel: Channel, controls: Controls) -> None:
        self.nbytes = 0
        # The sizes of the chunks that are announced and not yet taken.
        self.awaited: deque[int] = deque()
        # How many of those, from the first, belong to messages that were withdrawn.
        self.unwanted = 0
        # How much of the current message has been announced.
        self.announced = 0
        self._channel = channel
        self._controls = controls
        self._taken = 0
        self._has_begun = False
        self._begun_in: object | None = None
        self._copied = 0

    def on_announcement(self, size: int, nbytes: int) -> None:
        if not 0 < size <= min(nbytes - self.announced, records.MAX_BODY_BYTES):
            raise ProtocolError(f"it announced a chunk of {size} bytes, which can't be")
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

    def read_into(self, window: memoryview, landing: object | None) -> int:
        """Fill what it can of `window` from the first chunk, and return how much.

        A fetch can't be stopped, so it goes straight to the window only if `landing` is given:
        the owner of memory that stays the library's whatever happens to the receive.
        """
        size = self.awaited[0]
        if not self._has_begun and len(window) < size:
            landing = None
        chunk = self._fetch(None if landing is None else window[:size], landing)
        if chunk is None:
            return 0
        start = self._copied
        count = min(len(window), size - start)
        if landing is None or landing is not self._begun_in:
            window[:count] = chunk[start : start + count]
        self._copied += count
        if self._copied == size:
            self._take()
        return count

    def drop(self) -> bool:
        """Take an unwanted chunk, which frees the sender's copy. Returns whether it could."""
        if self._fetch(None, None) is None:
            return False
        self.unwanted -= 1
        self._take()
        return True

    def _fetch(self, place: memoryview | None, landing: object | None) -> memoryview | None:
        if not self._has_begun:
            if not self._channel.begin(self.awaited[0], place):
                return None
            self._has_begun = True
            self._begun_in = landing
        return self._channel.fetched()

    def _take(self) -> None:
        self._channel.release()
        self.awaited.popleft()
        self._has_begun = False
        self._begun_in = None
        self._copied = 0
        self._taken += 1
        self._controls.add(records.LANE_ACK, b"", self._taken)
