"""What the protocol needs from the codec.

The protocol sees a message as an opaque header and one run of payload bytes. These interfaces
let it move that run in pieces, without knowing about strides, dtypes or devices. None of their
methods waits: one that can't go on yet returns None or False, and `notify` says when to retry.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import numpy as np
import numpy.typing as npt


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


Part: TypeAlias = memoryview | Source
"""A run of payload bytes. A memoryview is flat, of format "B", and not empty."""


class Target(Protocol):
    """Where one receive wants its message: `out` or a device, as of the start of the call."""

    @property
    def out(self) -> object | None:
        """The caller's own buffer, for `recv_into`."""


class Landing(Protocol):
    """The memory that one message's payload is filling, front to back."""

    def window(self) -> memoryview | None:
        """Return the flat, writable, non-empty place for the next bytes."""

    def advance(self, count: int) -> None:
        """Note that the first `count` bytes of the last window were filled."""

    def settled(self) -> bool:
        """After the last byte: whether all of it is in place, so that `build` may be called."""

    def notify(self, callback: Callable[[], None]) -> None:
        """Call back once, without the loop's help, when `window` or `settled` may succeed."""

    def serves(self, target: Target) -> bool:
        """Whether `build` gives what `target` asks for, with no further copy."""

    def contents(self) -> list[Part]:
        """Return exactly the bytes that have landed so far, leaving them in place."""

    def build(self, allow_pickle: bool) -> object:
        """Return the message, or `out`. Raises SerializationError or ProtocolError."""

    def close(self) -> None:
        """Stop writing the memory for good. Can be repeated."""


class Plan(Protocol):
    """A checked header. It is immutable, so messages with equal headers share one."""

    @property
    def nbytes(self) -> int:
        """The length of the payload."""

    @property
    def shape(self) -> tuple[int, ...] | None:
        """None unless the message is a single array, as are `dtype` and `device`."""

    @property
    def dtype(self) -> Any: ...

    @property
    def device(self) -> str | None: ...

    @property
    def plain(self) -> bool:
        """Whether the message is just a C-ordered `numpy.ndarray` of a built-in numeric dtype."""

    def land(self, target: Target | None) -> Landing:
        """Allocate for the payload. None means host memory, for a message nobody has asked for.

        Raises BufferMismatch, DeviceError or MemoryError.
        """

    def adopt(self, array: npt.NDArray[np.generic]) -> Landing:
        """For a `plain` message: like `land(None)`, in an array that is already allocated."""
