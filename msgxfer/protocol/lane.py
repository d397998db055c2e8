"""Payloads that travel by a channel beside the wire, while their records stay on it.

The sender gives the channel a copy of each chunk and announces it. The receiver acknowledges the
chunks that it has taken. Only then does the sender commit the message, so a send that returns
leaves nothing in the channel, and until then it can be withdrawn at once. The reader never waits
for a chunk before it reads on, so a slow channel hides no control record and no death.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias, TypeGuard

from msgxfer.errors import ProtocolError
from msgxfer.gpu.source import DeviceSource
from msgxfer.payload import Part
from msgxfer.protocol import records
from msgxfer.protocol.wire import CHUNK_BYTES, Contiguous

# A smaller payload stays on the wire, where it can leave even while the peer is busy.
LANE_FROM_BYTES = 256 * 1024
MAX_UNACKNOWLEDGED = 4
_FEWEST_LARGE_CHUNKS = 16

Flat: TypeAlias = Any
"""A memoryview of bytes, or a flat uint8 CuPy array."""


class Channel(Protocol):
    """Moves whole chunks in order, and never blocks. One that has failed just stops moving."""

    @property
    def takes_device_memory(self) -> bool: ...

    def has_room(self, retry: Callable[[], None]) -> bool:
        """Whether a chunk may be sent. If not, `retry` is called when one may."""

    def send_copy(self, buffers: Sequence[Contiguous], size: int) -> None:
        """Send a copy of these bytes as one chunk."""

    def send_own(self, chunk: Flat) -> None:
        """Send memory that nothing else will touch again."""

    def expect(self) -> None:
        """Note that the peer has announced one more chunk."""

    def has_come(self, size: int) -> bool:
        """Whether the next chunk can be fetched. Raises ProtocolError if its size is another."""

    def begin(self, size: int, place: Flat | None) -> None:
        """Begin to fetch it, into `place` or the channel's own memory. It can't be stopped."""

    def fetched(self) -> Flat | None:
        """The chunk that was begun, once it is whole. It is valid until `release`."""

    def release(self) -> None:
        """Be done with the fetched chunk."""


def chunk_limit(nbytes: int) -> int:
    """Large chunks cost less each, but the peer is idle while the first one is copied."""
    return min(max(nbytes // _FEWEST_LARGE_CHUNKS, CHUNK_BYTES), records.MAX_BODY_BYTES)


class LaneSender:
    def __init__(self, channel: Channel, retry: Callable[[], None]) -> None:
        self.nbytes = 0
        self._channel = channel
        self._retry = retry
        self._sent = 0
        self._acknowledged = 0
        self._source: DeviceSource | None = None
        self._source_left = 0

    def has_room(self) -> bool:
        is_open = self._sent - self._acknowledged < MAX_UNACKNOWLEDGED
        return is_open and self._channel.has_room(self._retry)

    def is_drained(self) -> bool:
        return self._acknowledged == self._sent

    def send(self, buffers: Sequence[Contiguous], size: int) -> None:
        self._channel.send_copy(buffers, size)
        self._sent += 1

    def takes_from_device(self, part: Part) -> TypeGuard[DeviceSource]:
        """Whether the part has bytes left that the channel can send with no host staging."""
        if not (isinstance(part, DeviceSource) and self._channel.takes_device_memory):
            return False
        if part is not self._source:
            self._source, self._source_left = part, part.nbytes
        return self._source_left > 0

    def send_from_device(self, source: DeviceSource) -> int:
        """Return the size of the chunk, or 0 if `retry` must be awaited. Raises DeviceError."""
        size = min(self._source_left, records.MAX_BODY_BYTES)
        chunk = source.read_device(size, in_place=False)
        if chunk is None:
            source.notify(self._retry)
            return 0
        self._channel.send_own(chunk)
        self._sent += 1
        self._source_left -= size
        return size

    def on_acknowledgement(self, count: int) -> None:
        if not self._acknowledged < count <= self._sent:
            raise ProtocolError(f"it acknowledged chunk {count}, which isn't under way")
        self._acknowledged = count
