"""A payload as it is sent: parts that are read in order.

The protocol sees a message as an opaque header and one run of payload bytes, and moves that run in
pieces without knowing about strides, dtypes or devices. Nothing here waits: a call that can't go
on yet returns None or False, and `notify` says when to retry. `sink.py` is the receiving half.
"""

import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeAlias

MAX_HEADER_BYTES = 256 * 2**20
MAX_PAYLOAD_BYTES = 2**62
MAX_DIMENSIONS = 64

FLAT, STRIDED, GPU, SHARED = range(4)
"""The kinds of memory that a frame can be in. A channel claims the kinds that it can carry."""


class Source(Protocol):
    """Payload bytes that aren't one flat host buffer, such as a strided or a GPU array."""

    kind: int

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
        if count == len(self._last_first[-1]):  # type: ignore[arg-type]
            self._last_first.pop()
        else:
            self._last_first[-1] = self.first()[count:]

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


def block_on(notify: Callable[[Callable[[], None]], None]) -> None:
    possible = threading.Event()
    notify(possible.set)
    possible.wait()
