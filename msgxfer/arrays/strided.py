"""Host arrays as flat bytes: in place where the layout allows, otherwise piece by piece.

A record's padding counts as a gap in the layout. In a view such as `table[["x", "z"]]` it is
the fields that were left out, so it is never read and never written.
"""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from msgxfer.arrays.base import BYTE, Array, is_flat
from msgxfer.arrays.dtypes import has_padding
from msgxfer.arrays.memory import flat_view
from msgxfer.payload import STRIDED

# A strided array is packed or unpacked this much at a time, so it needs no whole copy.
PIECE_BYTES = 256 * 2**10
EMPTY = memoryview(b"")

_OVERLAP_WORK = 10**6


def flat_copy(array: Array) -> memoryview:
    """The array's bytes in C order, in new memory."""
    if not array.nbytes:
        return memoryview(b"")
    memory = np.zeros(array.nbytes, BYTE)
    copy_items(shaped_like(array, memory), array)
    return memory.data


def shaped_like(array: Array, memory: Array) -> Array:
    return np.ndarray(array.shape, array.dtype, memory)


def copy_items(destination: Array, source: Array) -> None:
    """Copy between arrays of one shape and dtype, leaving the destination's padding alone."""
    if has_padding(source.dtype):
        for name in source.dtype.names or ():
            copy_items(destination[name], source[name])
    else:
        destination[...] = source


def pieces(array: Array) -> Iterator[Array]:
    """Cut a non-empty array into views that follow each other in C order."""
    axis, row_bytes = array.ndim, array.itemsize
    while axis and row_bytes * array.shape[axis - 1] <= PIECE_BYTES:
        axis -= 1
        row_bytes *= array.shape[axis]
    if not axis:
        yield array
        return
    step = max(1, PIECE_BYTES // row_bytes)
    for index in itertools.product(*map(range, array.shape[: axis - 1])):
        rows = array[index]
        for start in range(0, len(rows), step):
            yield rows[start : start + step]


def scratch_for(array: Array) -> Array:
    """Zeroed memory that can hold any of the array's pieces."""
    return np.zeros(min(array.nbytes, max(PIECE_BYTES, array.itemsize)), BYTE)


def overlaps_itself(array: Array) -> bool:
    """Whether two items may share memory. It is exact, unless that is too hard to work out."""
    if array.flags.forc:
        return False
    extent = array.itemsize
    for stride, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if length > 1 and stride < extent:
            break
        extent += stride * (length - 1)
    else:
        return False
    # Any two items that overlap can be shifted until they first differ at an index of 0.
    for axis in range(array.ndim):
        rows = array[(0,) * axis]
        try:
            if np.shares_memory(rows[:1], rows[1:], max_work=_OVERLAP_WORK):  # type: ignore[arg-type]
                return True
        except np.exceptions.TooHardError:
            return True
    return False


class StridedSource:
    """Reads a non-empty host array in C order, or only its first `piece_count` pieces."""

    kind = STRIDED
    __slots__ = ("_array", "_pieces", "_scratch")

    def __init__(self, array: Array, piece_count: int | None = None) -> None:
        self._array: Array | None = array
        self._pieces: Iterator[Array] = itertools.islice(pieces(array), piece_count)
        self._scratch: Array | None = None

    @property
    def owners(self) -> list[object]:
        return [self._array]

    def ready(self) -> bool:
        return True

    def read(self) -> memoryview:
        piece = next(self._pieces, None)
        if piece is None or self._array is None:
            self.close()
            return EMPTY
        if is_flat(piece):
            return flat_view(piece)
        if self._scratch is None:
            self._scratch = scratch_for(self._array)
        copy_items(shaped_like(piece, self._scratch), piece)
        return self._scratch.data[: piece.nbytes]

    def notify(self, callback: Callable[[], None]) -> None:
        callback()

    def snapshot(self) -> memoryview:
        assert self._array is not None
        copy = flat_copy(self._array)
        self.close()
        return copy

    def close(self) -> None:
        self._array = self._scratch = None
        self._pieces = iter(())
