"""One message that is being received: how far it has come, and the memory that it is filling."""

from collections.abc import Callable

from msgxfer.errors import BufferMismatch, DeviceError, ProtocolError
from msgxfer.protocol import records
from msgxfer.sink import Copy, Plan, Region, SharedFrames, Sink, Target

# Up to this much is moved at once when a receive comes for a message that is half there.
_REDIRECT_BYTES = 4 * 2**20
# Made in advance, since a lack of memory is the usual reason to drop a payload.
# Not a memoryview, whose slices share a count that isn't safe between threads without a GIL.
_DISCARD = bytearray(65536)
_UNWANTED = LookupError("nobody wanted it")


class Incoming:
    plan: Plan
    """Set once the header is whole, before the inbox sees the message."""

    def __init__(
        self,
        number: int,
        tag: bytes,
        label: int,
        header_size: int,
        payload_size: int,
        shared: SharedFrames | None,
    ) -> None:
        self.number = number
        self.tag = tag
        self.label = label
        self.shared = shared
        size = header_size + payload_size
        self.cost = records.cost_of(size + shared.nbytes + shared.surcharge if shared else size)
        self.is_credit_owed = True
        self.header_left = header_size
        self.payload_size = payload_size
        self.filled = 0
        self.sink: Sink | None = None
        # Whether the sink is a caller's `out`.
        self.is_in_out = False
        # Whether a channel is bringing the next bytes, so that the wire may not.
        self.is_in_channel = False
        # Stops what is writing the sink from other threads.
        self.stop_writers: Callable[[], None] | None = None
        # For a channel that has carried some of it.
        self.on_whole: Callable[[], None] | None = None
        # Whether it can't go on before a `retry`.
        self.stalled = False
        self.complete = False
        self.cancelled_copies = 0
        # Why the payload couldn't be kept. The rest of it is read and dropped.
        self.failure: Exception | None = None
        self._header: bytearray | None = None

    def check_room(self, size: int) -> None:
        """Check that its next `size` bytes may come now."""
        if size and self.is_in_channel:
            raise ProtocolError("a record continues a message before its channel has answered")
        if size > self.header_left + self.payload_size - self.filled:
            raise ProtocolError("a record is longer than the rest of its message")

    def add_to_header(self, part: bytes) -> bytes | None:
        """Return the header, once it is whole."""
        self.header_left -= len(part)
        if self._header is None and not self.header_left:
            return part
        self._header = gathered = self._header or bytearray()
        gathered += part
        if self.header_left:
            return None
        self._header = None
        return bytes(gathered)

    def set_whole(self, sink: Sink) -> None:
        self.plan, self.sink, self.header_left = sink.plan, sink, 0
        self.is_in_out = sink.target is not None and sink.target.out is not None
        self.filled, self.complete = self.payload_size, True

    def set_plan(self, plan: Plan) -> None:
        self.plan = plan
        self.header_left = 0
        if self.shared is not None and self.failure is None:
            try:
                self.sink = self.shared.new_sink(plan)
            except (MemoryError, OSError) as error:
                self.fail(error)

    def is_whole(self) -> bool:
        return self.filled == self.payload_size and not (self.header_left or self.is_in_channel)

    def is_for(self, target: Target) -> bool:
        return self.sink is not None and self.sink.serves(target)

    def direct_to(self, target: Target) -> Exception | None:
        """Go where `target` wants it, if that is cheap. Returns why it can never be done."""
        if self.failure is not None or self.complete or self.filled > _REDIRECT_BYTES:
            return None
        if self.shared is not None or not target.may_fill_early or self.is_for(target):
            return None
        try:
            new = self.plan.new_sink(target)
            if self.sink is not None and self.filled:
                copy = Copy(self.sink.contents(), new)
                is_done = copy.run()
                copy.close()
                if not is_done:
                    new.close()
                    return None
        except (BufferMismatch, DeviceError) as error:
            return error
        except MemoryError:
            return None
        self._replace(new, target.out is not None)
        return None

    def ensure_sink(self) -> None:
        if self.sink is None and self.failure is None:
            try:
                self.sink = self.plan.new_sink(None)
            except MemoryError as error:
                self.fail(error)

    def get_buffer(self, retry: Callable[[], None]) -> memoryview | None:
        """The place for the next bytes. None means that `retry` must be awaited."""
        self.ensure_sink()
        sink = self.sink
        if sink is not None:
            try:
                buffer = sink.get_buffer()
                if buffer is None:
                    sink.notify(retry)
                return buffer
            except Exception as error:
                self.fail(error)
        return memoryview(_DISCARD)

    def next_region(self) -> Region | None:
        """Where the next bytes go, unless they are to be dropped."""
        self.ensure_sink()
        return None if self.sink is None else self.sink.next_region()

    def flat_buffers(self) -> list[memoryview]:
        """Where the next bytes stay. A strided array or a GPU has no such place."""
        self.ensure_sink()
        return [] if self.sink is None else self.sink.flat_buffers()

    def advance(self, count: int) -> None:
        """Note that `count` more bytes have come, into the sink's last buffer."""
        if self.sink is not None:
            try:
                self.sink.advance(count)
            except Exception as error:
                self.fail(error)
        self.filled += count

    def leave_out(self) -> None:
        """Save what has come into a caller's `out`, which must not be touched again."""
        if not self.is_in_out or self.sink is None:
            return
        try:
            new = self.plan.new_sink(None)
            Copy(self.sink.contents(), new).finish_blocking()
        except (MemoryError, DeviceError) as error:
            self.fail(error)
        else:
            self._replace(new, False)

    def fail(self, error: Exception) -> None:
        self.failure = error
        self.discard()

    def drop(self) -> None:
        """Nobody wants it, so the rest is read and thrown away."""
        self.fail(_UNWANTED)

    def discard(self) -> None:
        self._replace(None, False)

    def _replace(self, sink: Sink | None, is_in_out: bool) -> None:
        if self.stop_writers is not None:
            self.stop_writers()
        if self.sink is not None:
            self.sink.close()
        self.sink = sink
        self.is_in_out = is_in_out
