"""Copying a payload from where it landed to where it is wanted, a bounded piece at a time."""

from collections import deque
from collections.abc import Callable

from msgxfer.payload import Landing, Part, Source, sliceable

_STEP_BYTES = 2**20


def queue_piece(parts: deque[memoryview | Source], source: Source, piece: memoryview) -> None:
    """Put a piece ahead of its source, which is the first part. An empty one ends the source."""
    if piece:
        parts.appendleft(piece)
    else:
        parts.popleft()
        source.close()


class Transfer:
    def __init__(self, parts: list[Part], landing: Landing) -> None:
        self._parts = deque(sliceable(parts))
        self._landing = landing
        self._holdup: Source | Landing = landing

    def __enter__(self) -> "Transfer":
        return self

    def __exit__(self, *exc_info: object) -> None:
        for part in self._parts:
            if not isinstance(part, memoryview):
                part.close()

    @property
    def done(self) -> bool:
        return not self._parts

    def step(self) -> bool:
        """Copy one piece. False means that it must wait: see `notify`."""
        part = self._parts[0]
        if not isinstance(part, memoryview):
            return self._read(part)
        window = self._landing.window()
        if window is None:
            self._holdup = self._landing
            return False
        count = min(len(part), len(window), _STEP_BYTES)
        window[:count] = part[:count]
        self._landing.advance(count)
        if count == len(part):
            self._parts.popleft()
        else:
            self._parts[0] = part[count:]
        return True

    def notify(self, callback: Callable[[], None]) -> None:
        self._holdup.notify(callback)

    def _read(self, source: Source) -> bool:
        piece = source.read()
        if piece is None:
            self._holdup = source
            return False
        queue_piece(self._parts, source, piece)
        return True
