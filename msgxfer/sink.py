"""A payload as it is received: described by a plan, placed in regions, and filled by a sink.

Nothing here waits: a call that can't go on yet returns None or False, and `notify` says when to
retry. The codec makes the plans and regions, and the protocol and its channels fill them.
"""

from collections.abc import Callable
from typing import Any

from msgxfer.payload import FLAT, Part, PartQueue, block_on
from msgxfer.system.intrinsics import monotonic

_IS_COMPILED = not __file__.endswith(".py")
_STEP_BYTES = 2**20
_COPYING_SECONDS = 1e-3


class Target:
    """Where one receive wants its message, as of the start of the call."""

    out: object | None
    """The caller's own buffer, for `recv_into`."""
    device: str | None
    """None leaves each array on its kind of device."""
    is_on_host: bool
    """False if `out` or `device` is on a GPU, or may lead to one, as a container does."""
    is_simple: bool
    """True without `out`, or if that is flat memory whose library needn't be told of a write."""
    may_fill_early: bool
    """Whether `out` may be written before the whole message has come."""
    is_torn: bool
    """Whether `out` was left with only a part of a message in it."""

    def is_like(self, other: Any) -> bool:
        """Whether memory that was chosen for this target will do for the other."""
        raise NotImplementedError

    def check_unmoved(self) -> None:
        """Raises BufferMismatch if `out` has been resized since the call began."""

    def end_writing(self) -> None:
        """`out` will not be written again for this message."""


class Region:
    """A non-empty stretch of a payload, of one or more frames, and the memory that it lands in."""

    kind: int
    nbytes: int
    filled: int
    is_in_out: bool

    def get_buffer(self) -> memoryview | None:
        """Return the flat, writable, non-empty place for the next bytes."""
        raise NotImplementedError

    def advance(self, count: int) -> None:
        """Note that the first `count` bytes of the last buffer were filled."""
        self.filled += count

    def notify(self, callback: Callable[[], None]) -> None:
        """Call back once, from any thread, when `get_buffer` may succeed."""
        callback()

    def contents(self) -> list[Part]:
        """Return exactly the bytes that have come so far, leaving them in place."""
        raise NotImplementedError

    def has_written(self) -> bool:
        return self.filled > 0

    def value_of(self, frame: Any, start: int) -> object:
        """The value of the frame that lies at `start`. Asking leaves the region as it is."""
        raise NotImplementedError


class Staging:
    """The copies that are on their way from the host to a sink's GPU regions."""

    def settled(self) -> bool:
        """Whether all have arrived. Raises DeviceError if one has failed."""
        raise NotImplementedError

    def has_failed(self) -> bool:
        raise NotImplementedError

    def notify(self, callback: Callable[[], None]) -> None:
        raise NotImplementedError

    def stop(self) -> None:
        raise NotImplementedError


class Plan:
    """A checked header."""

    header: bytes
    nbytes: int
    """The length of the payload."""
    foreign_device: str | None
    """A device other than the host on which one of the frames left."""

    def fits_host(self, target: Target) -> bool:
        """Whether the whole message goes to host memory for this target."""
        is_asked_for = target.device is not None or target.out is not None
        return target.is_on_host and (is_asked_for or self.foreign_device is None)

    def fills_as_it_is(self, target: Target) -> bool:
        """Whether the payload is exactly the bytes of a simple `out`."""
        raise NotImplementedError

    def describe(self) -> tuple[tuple[int, ...] | None, Any, str | None]:
        """The shape, dtype and device, which are None unless the message is a single array."""
        raise NotImplementedError

    def new_sink(self, target: Target | None) -> "Sink":
        """Allocate for the payload. None means host memory, for a message nobody has asked for.

        Raises BufferMismatch, DeviceError or MemoryError.
        """
        raise NotImplementedError

    def full_sink(self, data: bytes, start: int, target: Target | None) -> "Sink":
        """For a payload that has come already, as the end of `data`.

        A target is filled at once. It must be one that the payload `fills_as_it_is`.
        """
        raise NotImplementedError

    def sink_around(self, shared: dict[int, Any]) -> "Sink":
        """Like `new_sink(None)`, when these frames, by index, are arrays of opaque items already.

        The payload then leaves them out, and `contents` is valid only once the sink is full.
        """
        raise NotImplementedError

    def build(self, sink: "Sink", allow_pickle: bool) -> object:
        """Make the message from a settled sink, which can be repeated.

        Raises SerializationError or ProtocolError.
        """
        raise NotImplementedError

    def serialized(self, sink: "Sink") -> tuple[bytes, list[Any]]:
        """A copy of the message, as `serialize` gives it. Raises MemoryError or DeviceError."""
        raise NotImplementedError


class Codec:
    def read_plan(self, header: bytes) -> Plan:
        """Check a header from outside. Raises ProtocolError and nothing else."""
        raise NotImplementedError

    def plan_in(self, data: bytes, start: int, stop: int) -> Plan:
        """The same for `data[start:stop]`."""
        return self.read_plan(data[start:stop])

    def is_single(self, header: bytes) -> bool:
        """Whether it describes one frame and nothing else, and so is short."""
        raise NotImplementedError


class SharedFrames:
    """Frames that a channel passes by reference, so that their message's payload omits them."""

    nbytes: int
    surcharge: int
    """What they add to the size that the message is charged for."""
    channel: Any
    """Its `nbytes` counts them, once the message is whole."""

    def new_sink(self, plan: Plan) -> "Sink":
        """For the receiver. Raises MemoryError, OSError or ProtocolError."""
        raise NotImplementedError


class Sink:
    """Fills a message's regions in turn, and passes over those that are full already."""

    plan: Plan
    target: Target | None
    """None if it is all new host memory, which suits any receive that wants that."""
    regions: list[Region]
    data: bytes | None
    """In place of regions, for a payload that came in one piece: it is this from `start` on."""
    start: int
    staging: Staging | None
    values: dict[int, object] | None
    """By index, the frames whose value exists already: an array of `out`, or a new one."""
    repeats: list[tuple[Region, Region]] | None
    """Copies to make at the end, where a frame is wanted in several places."""
    grafts: list[tuple[tuple[Any, ...], object]] | None
    """Arrays of `out` that the message must be given after it is built, each with its path."""
    _position: int
    _repeated: int
    _copy: "Copy | None"

    def next_region(self) -> Region:
        return self.regions[self._position]

    def get_buffer(self) -> memoryview | None:
        return self.next_region().get_buffer()

    def flat_buffers(self) -> list[Any]:
        """The buffers to come, as far as they are final places that can be filled in any order."""
        buffers = []
        for region in self.regions[self._position :]:
            if region.filled < region.nbytes:
                if region.kind != FLAT:
                    break
                buffers.append(region.get_buffer())
        return buffers

    def advance(self, count: int) -> None:
        """Note that the first `count` bytes of the next buffer were filled."""
        self.next_region().advance(count)
        self._skip_full()

    def settled(self) -> bool:
        """After the last byte: whether all of it is in place. Raises DeviceError."""
        if self.staging is not None and not self.staging.settled():
            return False
        return self.repeats is None or self._repeat()

    def notify(self, callback: Callable[[], None]) -> None:
        """Call back once, from any thread, when `get_buffer` or `settled` may succeed."""
        if self._position < len(self.regions):
            self.next_region().notify(callback)
        elif self._copy is not None and not self._copy.is_done():
            self._copy.notify(callback)
        elif self.staging is not None and not self.staging.has_failed():
            self.staging.notify(callback)
        else:
            callback()

    def serves(self, target: Target) -> bool:
        """Whether it holds the message where `target` wants it."""
        if self.target is None:
            return target.out is None and self.plan.fits_host(target)
        # After a failed copy, the next receive starts afresh from `contents`.
        if self.staging is not None and self.staging.has_failed():
            return False
        return self.target is target or self.target.is_like(target)

    def contents(self) -> list[Part]:
        """Return exactly the bytes that have come so far, leaving them in place."""
        parts: list[Part] = []
        if self.data is not None and self.start < len(self.data):
            parts.append(memoryview(self.data)[self.start :])
        for region in self.regions[: self._position + 1]:
            if region.filled:
                parts += region.contents()
        return parts

    def progress(self) -> int:
        """A count of bytes that grows for as long as it is being filled."""
        return sum([region.filled for region in self._all_regions()])

    def is_tearing(self) -> bool:
        """Whether `out` now holds a part of the message."""
        return not self._is_whole() and self._has_written_out()

    def close(self) -> None:
        """Stop writing the memory for good. A settled sink can still be read and built."""
        target = self.target
        if target is None:
            return
        is_whole = self._is_whole()
        if self._copy is not None:
            self._copy.close()
        if self.staging is not None:
            self.staging.stop()
        if target.out is not None:
            if is_whole or self._has_written_out():
                target.is_torn = not is_whole
            target.end_writing()

    def _skip_full(self) -> None:
        while self._position < len(self.regions):
            region = self.next_region()
            if region.filled < region.nbytes:
                break
            self._position += 1

    def _repeat(self) -> bool:
        assert self.repeats is not None
        deadline = monotonic() + _COPYING_SECONDS
        while self._repeated < len(self.repeats):
            if self._copy is None:
                source, destination = self.repeats[self._repeated]
                self._copy = Copy(source.contents(), new_sink(self.plan, None, [destination]))
            if self._copy.is_done():
                self._copy, self._repeated = None, self._repeated + 1
            elif not self._copy.step() or monotonic() > deadline:
                return False
        return self.staging is None or self.staging.settled()

    def _is_whole(self) -> bool:
        if self._position < len(self.regions):
            return False
        if self.repeats is not None and self._repeated < len(self.repeats):
            return False
        return self.staging is None or (not self.staging.has_failed() and self.staging.settled())

    def _has_written_out(self) -> bool:
        return any(region.is_in_out and region.has_written() for region in self._all_regions())

    def _all_regions(self) -> list[Region]:
        return self.regions + [destination for _, destination in self.repeats or ()]


def new_sink(plan: Plan, target: Target | None, regions: list[Region]) -> Sink:
    sink = Sink.__new__(Sink)  # Compiled, this takes half the time of calling the class.
    sink.plan, sink.target, sink.regions = plan, target, regions
    if not _IS_COMPILED:  # Otherwise they are so already.
        sink.data = sink.staging = sink.values = sink.repeats = sink.grafts = sink._copy = None
        sink.start = sink._position = sink._repeated = 0
    if regions:
        sink._skip_full()
    return sink


class Copy:
    """Copies a payload from where it is to where it is wanted, a bounded piece at a time."""

    def __init__(self, parts: list[Part], sink: Sink) -> None:
        self.sink = sink
        self._parts = PartQueue(parts)

    def is_done(self) -> bool:
        return self._parts.is_empty()

    def step(self) -> bool:
        """Copy one piece. False means: `notify`, then try again."""
        part = self._parts.first()
        if type(part) is not memoryview:
            return self._parts.read_source()
        buffer = self.sink.get_buffer()
        if buffer is None:
            return False
        count = min(len(part), len(buffer), _STEP_BYTES)
        if count == len(part) == len(buffer):
            buffer[:] = part
        else:
            buffer[:count] = part[:count]
        self.sink.advance(count)
        self._parts.skip(count)
        return True

    def notify(self, callback: Callable[[], None]) -> None:
        part = self._parts.first()
        (self.sink if type(part) is memoryview else part).notify(callback)

    def run(self) -> bool:
        """Copy until that would have to wait, and return whether it is done."""
        while not self.is_done():
            if not self.step():
                return False
        return True

    def finish_blocking(self) -> None:
        try:
            while not self.run():
                block_on(self.notify)
        finally:
            self.close()

    def close(self) -> None:
        """Stop reading the parts."""
        self._parts.close()
