"""One message that is being sent, and how far it has come."""

from collections.abc import Callable

from msgxfer.payload import Part, PartQueue, Source
from msgxfer.protocol import records
from msgxfer.protocol.call_tags import is_free
from msgxfer.protocol.operation import Operation
from msgxfer.protocol.wire import MAX_BUFFERS, Contiguous
from msgxfer.sink import SharedFrames

# A payload of 1 MiB, and room for its header. Such a message may go inside another.
SMALL_BYTES = 2**20 + 2**16


class Outgoing(Operation):
    def __init__(
        self,
        tag: bytes,
        label: int,
        header: bytes,
        parts: list[Part],
        nbytes: int,
        shared: SharedFrames | None,
    ) -> None:
        Operation.__init__(self)
        self.tag = tag
        self.label = label
        self.header = header
        self.nbytes = nbytes
        self.set_parts(parts, shared)
        self.number = self.turn = 0
        self.pulled = is_free(tag, label)
        self.may_overdraw = False
        # Whether it must be possible to withdraw it for as long as its send waits.
        self.is_revocable = False
        # Whether its payload is left to a channel, which has yet to commit it.
        self.is_in_channel = False
        # Whether it can't go on before a `retry`, or a channel's answer.
        self.stalled = False
        # What reading its memory raised.
        self.failure: Exception | None = None
        # Raises if the memory that it is yet to read is no longer the message's.
        self.check_memory: Callable[[], None] | None = None
        # For a channel that has carried some of it.
        self.on_whole: Callable[[], None] | None = None
        self.done = self.has_left = False
        self.error: BaseException | None = None

    def set_parts(self, parts: list[Part], shared: SharedFrames | None) -> None:
        """Before it begins. The parts leave out the shared frames."""
        self.shared = shared
        self.parts = PartQueue([self.header, *parts])
        sources = [part for part in parts if not isinstance(part, (bytes, memoryview))]
        self.first_source: Source | None = sources[0] if sources else None
        self.payload_size = self.nbytes - (shared.nbytes if shared else 0)
        # How much of the header and the payload is in no record or channel yet.
        self.left = len(self.header) + self.payload_size
        surcharge = shared.surcharge if shared else 0
        size = len(self.header) + self.nbytes + surcharge
        self.cost = 0 if is_free(self.tag, self.label) else records.cost_of(size)
        self.is_small = self.left <= SMALL_BYTES

    def header_left(self) -> int:
        return max(self.left - self.payload_size, 0)

    def is_all_queued(self) -> bool:
        return not (self.left or self.is_in_channel)

    def take(self, limit: int, retry: Callable[[], None]) -> list[Contiguous]:
        """Its next bytes, at most `limit`. They are valid until the next call."""
        pieces: list[Contiguous] = []
        while self.left and limit > 0 and len(pieces) < MAX_BUFFERS:
            part = self.parts.first()
            if isinstance(part, memoryview):
                pieces.append(piece := part[:limit])
                limit -= len(piece)
                self.skip(len(piece))
            # Reading a source again may overwrite a piece that is held.
            elif pieces or not self.read_source(retry):
                break
        return pieces

    def skip(self, count: int) -> None:
        """Note that this much of the first part, which is flat, is seen to."""
        self.parts.skip(count)
        self.left -= count

    def read_source(self, retry: Callable[[], None]) -> bool:
        """Get a piece from the first part. False means that it has stalled or failed."""
        try:
            if self.parts.read_source():
                return True
            self.parts.first().notify(retry)
            self.stalled = True
        except Exception as error:
            self.failure = error
        return False

    def take_error(self) -> BaseException:
        error, self.error = self.error, None
        assert error is not None
        return error

    def finish(self, error: BaseException | None) -> None:
        self.done = True
        self.error = error
        self.shared = self.failure = self.first_source = self.check_memory = None
        self.parts.close()
        self.wake()
