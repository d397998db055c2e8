"""The byte stream that the protocol runs over."""

from collections.abc import Sequence
from typing import Protocol, TypeAlias

READ_LIMIT = 8192
# A little over 1 MiB, so that a round payload and its header make one record.
CHUNK_BYTES = 2**20 + 4096
# Well under the kernel's limit on the buffers of one sendmsg.
MAX_BUFFERS = 256

Contiguous: TypeAlias = bytes | memoryview


class StreamEnded(Exception):
    """Every byte has been read and no more will come. The argument says why."""


class Wire(Protocol):
    """A reliable, ordered byte stream that never blocks."""

    @property
    def written(self) -> int:
        """How far the outgoing stream has come, in the transport's own bytes."""

    def write(self, buffers: Sequence[Contiguous]) -> int:
        """Return how many bytes left the process. The next write must start with the rest.

        A broken stream takes nothing. The reading side reports the break, after the bytes that
        arrived before it.
        """

    def read(self, count: int) -> bytes | None:
        """Return exactly `count` bytes, at most READ_LIMIT, or None if they aren't all there."""

    def read_into(self, place: memoryview, start: int, stop: int) -> int:
        """Fill what it can of `place[start:stop]`, from the front, and return how many bytes."""

    def spin(self, reading: bool, writing: bool, seconds: float) -> bool:
        """Poll for at most `seconds`, and return whether a read or a write can go on."""
