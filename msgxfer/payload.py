"""What the protocol needs from the codec.

The protocol sees a message as an opaque header and one run of payload bytes. These interfaces
let it move that run in pieces, without knowing about strides, dtypes or devices. None of their
methods waits: one that can't go on yet returns None or False, and `notify` says when to retry.
"""

import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol, Self, TypeAlias

MAX_HEADER_BYTES = 256 * 2**20
MAX_PAYLOAD_BYTES = 2**62
MAX_DIMENSIONS = 64

_STEP_BYTES = 2**20


class Source(Protocol):
    """Payload bytes that aren't one flat host buffer, such as a strided or a GPU array."""

    @property
    def owners(self) -> list[object]:
        """What keeps its memory valid."""

    def ready(self) -> bool:
        """Whether the data exists yet. Even then, `read` may have to wait briefly for a copy."""

    def read(self) -> memoryview | None:
        """Return the next flat piece, which is valid until the next `read` or `close`.

        An empty piece is the end. Making one piece takes about a millisecond at most.
        """

    def notify(self, callback: Callable[[], None]) -> None:
        """Call back once, from any thread, when a `read` is worth retrying."""

    def snapshot(self) -> "Part":
        """Before any `read`: the same bytes, safe from later changes to the array."""

    def close(self) -> None:
        """Stop reading the array for good. Can be repeated."""


Part: TypeAlias = bytes | memoryview | Source
"""A run of payload bytes, never an empty one. A memoryview is flat, and of format "B"."""


class PartQueue:
    """What is left of some parts. A source is read a piece at a time, as it comes to the front."""

    def __init__(self, parts: list[Part]) -> None:
        self._last_first = parts[::-1]

    def is_empty(self) -> bool:
        return not self._last_first

    def first(self) -> Any:
        """A memoryview or a Source."""
        part = self._last_first[-1]
        return memoryview(part) if type(part) is bytes else part

    def leading_flat(self) -> Iterator[memoryview]:
        """The parts before the first source."""
        for part in reversed(self._last_first):
            if not isinstance(part, (bytes, memoryview)):
                return
            yield memoryview(part)

    def skip(self, count: int) -> None:
        """Drop the start of the first part, which is flat."""
        rest = self.first()[count:]
        self._last_first[-1:] = [rest] if rest else []

    def remaining(self) -> list[Part]:
        return self._last_first[::-1]

    def replace(self, replacement: Callable[[Any], Part]) -> None:
        self._last_first = [replacement(part) for part in self._last_first]

    def read_source(self) -> bool:
        """Put the first part's next piece ahead of it. False means: `notify`, then try again."""
        piece = self.first().read()
        if piece:
            self._last_first.append(piece)
        elif piece is not None:
            self.first().close()
            self._last_first.pop()
        return piece is not None

    def close(self) -> None:
        parts, self._last_first = self._last_first, []
        for part in parts:
            if not isinstance(part, (bytes, memoryview)):
                part.close()


class Target:
    """Where one receive wants its message, as of the start of the call."""

    out: object | None
    """The caller's own buffer, for `recv_into`."""
    device: str | None
    """None leaves each array on its kind of device."""
    is_on_host: bool
    """False if `out` or `device` is on a GPU, or may lead to one, as a container does."""
    is_plain: bool
    """False if writing to `out` runs Python code, in which Ctrl-C could land."""
    is_open: bool
    """Whether its GPU and stream are still to be asked for, which holds until the call waits."""

    def check_unmoved(self) -> None:
        """Raises BufferMismatch if `out` has been resized since the call began."""


class Sink:
    """The memory that one message's payload is filling, front to back."""

    def window(self) -> memoryview | None:
        """Return the flat, writable, non-empty place for the next bytes."""
        raise NotImplementedError

    def room(self) -> list[memoryview]:
        """The windows to come, as far as they are final places that can be filled in any order."""
        return []

    def advance(self, count: int) -> None:
        """Note that the first `count` bytes of the last window, or the room's next, were filled."""
        raise NotImplementedError

    def settled(self) -> bool:
        """After the last byte: whether all of it is in place, so that `build` may be called."""
        return True

    def notify(self, callback: Callable[[], None]) -> None:
        """Call back once, from any thread, when `window` or `settled` may succeed."""
        callback()

    def serves(self, target: Target) -> bool:
        """Whether `build` gives what `target` asks for, with no further copy."""
        raise NotImplementedError

    def contents(self) -> list[Part]:
        """Return exactly the bytes that have come so far, leaving them in place."""
        raise NotImplementedError

    def build(self, allow_pickle: bool) -> object:
        """Return the message, or `out`. Raises SerializationError or ProtocolError."""
        raise NotImplementedError

    def close(self) -> None:
        """Stop writing the memory for good. Can be repeated."""


class Plan:
    """A checked header."""

    nbytes: int
    """The length of the payload."""
    foreign_device: str | None
    """A device other than the host on which one of the frames left."""

    def fits_host(self, target: Target) -> bool:
        """Whether the whole message goes to host memory for this target."""
        is_asked_for = target.device is not None or target.out is not None
        return target.is_on_host and (is_asked_for or self.foreign_device is None)

    def fits_plainly(self, target: Target) -> bool:
        """Whether it goes into a plain `out` as it is, which takes no Python code."""
        return False

    def describe(self) -> tuple[tuple[int, ...] | None, Any, str | None]:
        """The shape, dtype and device, which are None unless the message is a single array."""
        return None, None, None

    def new_sink(self, target: Target | None) -> Sink:
        """Allocate for the payload. None means host memory, for a message nobody has asked for.

        Raises BufferMismatch, DeviceError or MemoryError.
        """
        raise NotImplementedError

    def full_sink(self, data: bytes, start: int) -> Sink:
        """A full sink in host memory, for a payload that is the end of `data`."""
        raise NotImplementedError

    def place_at_once(self, filled: Sink, target: Target, seconds: float) -> Sink | None:
        """A sink that only builds, if `out`, or a GPU that is polled, takes a short `filled`.

        On any failure it returns None, and leaves the error for `new_sink` or its copies to find.
        """
        raise NotImplementedError

    def sink_around(self, shared: dict[int, Any]) -> Sink:
        """Like `new_sink(None)`, when these frames, by index, are arrays of opaque items already.

        The payload then leaves them out, and `contents` is valid only once the sink is full.
        """
        raise NotImplementedError

    def assemble(self, memories: list[Any], allow_pickle: bool) -> object:
        """Make the message from what came, which empties `memories`."""
        raise NotImplementedError

    def from_bytes(self, data: bytes, start: int, allow_pickle: bool) -> object:
        """Make the message from a payload that is the end of `data`."""
        raise NotImplementedError


class Codec(Protocol):
    def read_plan(self, header: bytes) -> Plan:
        """Check a header from outside. Raises ProtocolError and nothing else."""

    def is_single(self, header: bytes) -> bool:
        """Whether it describes one frame and nothing else, and so is short."""


class SharedFrames:
    """Frames that a channel passes by reference, so that their message's payload omits them."""

    nbytes: int
    surcharge: int
    """What they add to the size that the message is charged for."""
    channel: Any
    """Its `nbytes` counts them, once the message is whole."""

    def new_sink(self, plan: Plan) -> Sink:
        """For the receiver. Raises MemoryError, OSError or ProtocolError."""
        raise NotImplementedError


class PayloadCopy:
    """Copies a payload from where it is to where it is wanted, a bounded piece at a time."""

    def __init__(self, parts: list[Part], sink: Sink) -> None:
        self._parts = PartQueue(parts)
        self._sink = sink

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._parts.close()

    @property
    def done(self) -> bool:
        return self._parts.is_empty()

    def step(self) -> bool:
        """Copy one piece. False means: `notify`, then try again."""
        part = self._parts.first()
        if not isinstance(part, memoryview):
            return self._parts.read_source()
        window = self._sink.window()
        if window is None:
            return False
        count = min(len(part), len(window), _STEP_BYTES)
        window[:count] = part[:count]
        self._sink.advance(count)
        self._parts.skip(count)
        return True

    def notify(self, callback: Callable[[], None]) -> None:
        part = self._parts.first()
        (self._sink if isinstance(part, memoryview) else part).notify(callback)

    def finish_blocking(self) -> None:
        while not self.done:
            if not self.step():
                block_on(self.notify)


def block_on(notify: Callable[[Callable[[], None]], None]) -> None:
    possible = threading.Event()
    notify(possible.set)
    possible.wait()
