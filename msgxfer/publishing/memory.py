"""What a publisher shares with the subscribers on its host: slots with values, and a page each.

The publisher names its newest slot on every page. A subscriber claims that slot on its own page
before it reads, and the publisher rewrites only slots that are neither newest nor claimed.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from msgxfer.transports.shm import segments
from msgxfer.transports.shm.segments import Segment

NO_SLOT = 0

# The words at the head of a slot. Its version is 0 while it holds no whole value.
_VERSION, _HEADER_SIZE, _SIZE = range(3)
HEAD_BYTES = 64

# The words of a page.
_NEWEST, _CLAIM, _BELL = range(3)

_LEAST_CAPACITY = 2**16
# A slot serves values down to about this fraction of the largest that it has held.
_MOST_SHRINKAGE = 4
_MOST_SPARES = 3
# A spare slot is freed once so many values have done without it.
_MOST_IDLE_VERSIONS = 16


@dataclass(frozen=True, eq=False)
class Value:
    """A published value: a message's header, and then its payload."""

    version: int
    header_size: int
    size: int
    data: Any
    """An array of `size` bytes, or None if that is over the subscriber's limit."""
    segment: Segment | None = None

    def is_intact(self) -> bool:
        """A publisher heeds no claims of a connection that has ended, so a reader checks."""
        return self.segment is None or self.segment.load(_VERSION) == self.version


def value_in(segment: Segment) -> Value | None:
    version, header_size, size = map(segment.load, (_VERSION, _HEADER_SIZE, _SIZE))
    if not version or size > segment.size - HEAD_BYTES:
        return None
    return Value(version, header_size, size, _bytes_of(segment)[HEAD_BYTES:][:size], segment)


class Page:
    """It is also the subscriber's `Bell`, which the publisher rings."""

    def __init__(self, segment: Segment) -> None:
        self.segment = segment

    def announce(self, slot: int) -> None:
        self.segment.store(_NEWEST, slot)

    def claimed(self) -> int:
        return self.segment.load(_CLAIM)

    def newest(self) -> int:
        return self.segment.load(_NEWEST)

    def claim_newest(self) -> int:
        """If it is still the newest after the claim was made, the publisher will see the claim."""
        while True:
            slot = self.newest()
            self.segment.store(_CLAIM, slot)
            if self.newest() == slot:
                return slot

    def release(self) -> None:
        self.segment.store(_CLAIM, NO_SLOT)

    def rings(self) -> int:
        return self.segment.rings(_BELL)

    def ring(self) -> None:
        self.segment.ring(_BELL)

    def wait(self, rings: int, seconds: float) -> None:
        self.segment.wait(_BELL, rings, seconds)


def new_page() -> Page | None:
    segment = segments.segment_of(segments.shared_empty(HEAD_BYTES, np.uint8))
    return None if segment is None else Page(segment)


def handle_of(segment: Segment) -> Any:
    """Moving this gives the peer the whole segment. If it is copied instead, that costs little."""
    return _bytes_of(segment)[:HEAD_BYTES]


def segment_behind(handle: object, is_read_only: bool) -> Segment | None:
    """None if the handle was copied, or its segment can't be used."""
    segment = segments.segment_of(handle)
    if segment is None or segment.size < HEAD_BYTES or segment.is_private != is_read_only:
        return None
    segment.stop_moving()
    if is_read_only:
        try:
            segment.only_watch()
        except OSError:
            return None
    return segment


class Slot:
    """The publisher's memory for one value at a time. It is shared where that is possible."""

    def __init__(self, number: int, size: int) -> None:
        self.number = number
        # The room to grow costs nothing until it is written.
        capacity = HEAD_BYTES + max(size + size // 4, _LEAST_CAPACITY)
        # NumPy fails where the memory couldn't be had, which a mapping doesn't.
        ordinary = np.empty(capacity, np.uint8)
        self.segment = segments.read_only_segment(capacity)
        self.memory = (ordinary if self.segment is None else _bytes_of(self.segment))[HEAD_BYTES:]
        self.value: Value | None = None
        self.last_version = 0
        # The calls that are filling it, and the connections that are sending it.
        self.users: set[object] = set()
        self._written = 0

    def suits(self, size: int) -> bool:
        is_wasteful = self._written > _MOST_SHRINKAGE * max(size, _LEAST_CAPACITY)
        return size <= len(self.memory) and not is_wasteful

    def open(self, size: int) -> None:
        self.value, self._written = None, max(self._written, size)
        if self.segment is not None:
            self.segment.store(_VERSION, 0)

    def seal(self, version: int, header_size: int, size: int) -> None:
        self.value = Value(version, header_size, size, self.memory[:size])
        self.last_version = version
        if self.segment is not None:
            self.segment.store(_HEADER_SIZE, header_size)
            self.segment.store(_SIZE, size)
            self.segment.store(_VERSION, version)

    def free(self) -> None:
        """A stopped subscriber keeps its mapping, so dropping this side's wouldn't do."""
        if self.segment is not None:
            self.segment.store(_VERSION, 0)
            self.segment.stop_moving()
            self.segment.remove_pages()


class Slots:
    """All of one publisher's. Its lock guards them."""

    def __init__(self) -> None:
        self.by_number: dict[int, Slot] = {}
        self.pages: set[Page] = set()
        self.newest: Slot | None = None
        self.version = 0
        self._count = 0

    def take(self, size: int, user: object) -> Slot:
        spares = self._spares()
        slot = next((each for each in spares if each.suits(size)), None)
        if slot is None:
            self._free([each for each in spares if len(each.memory) < size])
            self._count += 1
            slot = self.by_number[self._count] = Slot(self._count, size)
        slot.users.add(user)
        slot.open(size)
        return slot

    def announce(self, slot: Slot, header_size: int, size: int) -> None:
        self.version += 1
        slot.seal(self.version, header_size, size)
        self.newest = slot
        for page in self.pages:
            page.announce(slot.number)

    def trim(self, most_spares: int = _MOST_SPARES) -> None:
        spares, oldest = self._spares(), self.version - _MOST_IDLE_VERSIONS
        kept = [each for each in spares[:most_spares] if each.last_version >= oldest]
        self._free([each for each in spares if each not in kept])

    def _spares(self) -> list[Slot]:
        """The one that was used last comes first, since a cache may still hold it."""
        claimed = {page.claimed() for page in self.pages}
        spares = [
            slot
            for number, slot in self.by_number.items()
            if not (slot is self.newest or slot.users or number in claimed)
        ]
        return sorted(spares, key=lambda slot: -slot.last_version)

    def _free(self, slots: list[Slot]) -> None:
        for slot in slots:
            del self.by_number[slot.number]
            slot.free()


def _bytes_of(segment: Segment) -> Any:
    return np.ndarray(segment.size, np.uint8, segment)  # type: ignore[arg-type]
