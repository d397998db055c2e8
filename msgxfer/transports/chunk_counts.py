"""Chunks that travel beside the wire, as the UCX and GPU channels count them.

The sender announces each chunk, and the receiver acknowledges those that it has taken. Only then
does the sender commit them. So a send that returns leaves nothing in the channel, and until then it
can be withdrawn at once. The counts run from the start of the connection, so the chunks of a
withdrawn message are acknowledged like any others.
"""

from msgxfer.errors import ProtocolError
from msgxfer.protocol.controls import Controls
from msgxfer.protocol.records import control
from msgxfer.protocol.wire import Contiguous

MAX_UNACKNOWLEDGED = 4


class SentChunks:
    def __init__(self, chunk_kind: int) -> None:
        self.unacknowledged = 0
        self._kind = chunk_kind
        self._count = 0

    def room(self) -> int:
        return MAX_UNACKNOWLEDGED - self.unacknowledged

    def announce(self, records: list[Contiguous], size: int, body: bytes = b"") -> None:
        self._count += 1
        self.unacknowledged += 1
        records.append(control(self._kind, b"", size, body))

    def on_acknowledgement(self, count: int) -> int:
        """Return how many more chunks have been taken."""
        taken = count - (self._count - self.unacknowledged)
        if not 0 < taken <= self.unacknowledged:
            raise ProtocolError(f"it acknowledged chunk {count}, which isn't under way")
        self.unacknowledged -= taken
        return taken


class HeardChunks:
    def __init__(self, controls: Controls, acknowledgement_kind: int) -> None:
        self.unacknowledged = 0
        self._controls = controls
        self._kind = acknowledgement_kind
        self._taken = 0

    def on_chunk(self, size: int, most: int) -> None:
        if not 0 < size <= most:
            raise ProtocolError(f"it announced a chunk of the impossible size {size}")
        if self.unacknowledged >= MAX_UNACKNOWLEDGED:
            raise ProtocolError("it announced more chunks than may be under way")
        self.unacknowledged += 1

    def acknowledge(self) -> None:
        self.unacknowledged -= 1
        self._taken += 1
        self._controls.add(self._kind, b"", self._taken)

    def on_commit(self) -> None:
        if self.unacknowledged:
            raise ProtocolError("it committed a message before all of its chunks were taken")
