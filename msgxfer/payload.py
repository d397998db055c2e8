"""What the protocol needs from the codec.

The protocol sees a message as an opaque header and one run of payload bytes. These interfaces
let it move that run in pieces, without knowing about strides, dtypes or devices. None of their
methods waits: one that can't go on yet returns None or False, and `notify` says when to retry.
"""

from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeAlias


class Source(Protocol):
    """Payload bytes that aren't one flat host buffer, such as a strided or a GPU array."""

    def ready(self) -> bool:
        """Whether the data exists yet. Even then, `read` may have to wait briefly for a copy."""

    def read(self) -> memoryview | None:
        """Return the next flat piece, which is valid until the next `read` or `close`.

        An empty piece is the end. Making one piece takes about a millisecond at most.
        """

    def notify(self, callback: Callable[[], None]) -> None:
        """Call back once, without the loop's help, when a `read` is worth retrying."""

    def close(self) -> None:
        """Stop reading the array for good. Can be repeated."""


Part: TypeAlias = bytes | memoryview | Source
"""A run of payload bytes, never an empty one. A memoryview is flat, and of format "B"."""


def sliceable(parts: Iterable[Part]) -> list[memoryview | Source]:
    return [memoryview(part) if isinstance(part, bytes) else part for part in parts]


class Target:
    """Where one receive wants its message, as of the start of the call."""

    out: object | None
    """The caller's own buffer, for `recv_into`."""
    device: str | None
    """None leaves each array on its kind of device."""
    is_on_host: bool
    """False if `out` is on a GPU, or `device` is one."""


class Landing:
    """The memory that one message's payload is filling, front to back."""

    def window(self) -> memoryview | None:
        """Return the flat, writable, non-empty place for the next bytes."""
        raise NotImplementedError

    def advance(self, count: int) -> None:
        """Note that the first `count` bytes of the last window were filled."""
        raise NotImplementedError

    def settled(self) -> bool:
        """After the last byte: whether all of it is in place, so that `build` may be called."""
        raise NotImplementedError

    def notify(self, callback: Callable[[], None]) -> None:
        """Call back once, without the loop's help, when `window` or `settled` may succeed."""
        raise NotImplementedError

    def serves(self, target: Target) -> bool:
        """Whether `build` gives what `target` asks for, with no further copy."""
        raise NotImplementedError

    def contents(self) -> list[Part]:
        """Return exactly the bytes that have landed so far, leaving them in place."""
        raise NotImplementedError

    def build(self, allow_pickle: bool) -> object:
        """Return the message, or `out`. Raises SerializationError or ProtocolError."""
        raise NotImplementedError

    def close(self) -> None:
        """Stop writing the memory for good. Can be repeated."""
        raise NotImplementedError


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

    def describe(self) -> tuple[tuple[int, ...] | None, Any, str | None]:
        """The shape, dtype and device, which are None unless the message is a single array."""
        return None, None, None

    def land(self, target: Target | None) -> Landing:
        """Allocate for the payload. None means host memory, for a message nobody has asked for.

        Raises BufferMismatch, DeviceError or MemoryError.
        """
        raise NotImplementedError

    def land_bytes(self, data: bytes, start: int) -> Landing:
        """A full landing in host memory, for a payload that is the end of `data`."""
        raise NotImplementedError

    def land_around(self, shared: dict[int, Any]) -> Landing:
        """Like `land(None)`, when these frames, by their index, are arrays of opaque items already.

        The payload then leaves them out, and `contents` is valid only once the landing is full.
        """
        raise NotImplementedError
