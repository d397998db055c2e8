"""The kinds of host memory that a stretch of a payload lands in. None of them ever has to wait.

A queued message is charged little more than its bytes, so a region keeps no views.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from msgxfer.arrays.base import BYTE, Array, Memory
from msgxfer.arrays.memory import flat_view, size_of
from msgxfer.arrays.strided import StridedSource, copy_items, pieces, scratch_for, shaped_like
from msgxfer.codec.libraries import library_of
from msgxfer.errors import ProtocolError
from msgxfer.header import Frame
from msgxfer.payload import FLAT, SHARED, STRIDED, Part
from msgxfer.sink import Region

# Whose flat memory it is, which decides how a frame in it becomes a value.
STAGED = 0
"""msgxfer's. It may have several frames, and each is copied out."""
ADOPTED = 1
"""Its one frame's library's, and the value takes it over."""
BORROWED = 2
"""A caller of `deserialize`'s, and the value shares it if it can."""
IN_OUT = 3
VALUE = 4
"""Its one frame's value itself."""


class FlatRegion(Region):
    _memory: Memory
    _start: int
    _use: int

    def get_buffer(self) -> memoryview:
        view = flat_view(self._memory)
        return view[self.filled :] if self.filled else view

    def contents(self) -> list[Part]:
        return [flat_view(self._memory)[self._start : self._start + self.filled]]

    def value_of(self, frame: Any, start: int) -> object:
        if self._use == VALUE:
            return self._memory
        checked: Frame = frame
        library = library_of(checked.form)
        if self._use == STAGED:
            return library.copy(checked, self._memory, self._start + start)
        if self._use == ADOPTED:
            return library.adopt(checked, self._memory)
        return library.share(checked, self._memory)


def empty_region(memory: Memory, use: int) -> FlatRegion:
    region = FlatRegion.__new__(FlatRegion)  # Compiled, this takes half the time of a call.
    region.kind, region.nbytes, region.filled = FLAT, size_of(memory), 0
    region._memory, region._start, region._use, region.is_in_out = memory, 0, use, use == IN_OUT
    return region


def full_region(memory: Memory, start: int, use: int) -> FlatRegion:
    """For bytes that have come already, from `start` on."""
    region = empty_region(memory, use)
    region._start = start
    region.nbytes = region.filled = region.nbytes - start
    return region


class StridedRegion(Region):
    """An array of `out` in any layout. It is filled in C order, a piece at a time."""

    def __init__(self, array: Array) -> None:
        self.kind, self.nbytes, self.filled, self.is_in_out = STRIDED, array.nbytes, 0, True
        self._array = array
        self._pieces: Iterator[Array] = pieces(array)
        self._piece = next(self._pieces)
        self._pieces_done = 0
        # Only while it is being filled, since a model may have many such arrays.
        self._scratch: Any = None
        self._in_scratch = 0

    def get_buffer(self) -> memoryview:
        if self._scratch is None:
            self._scratch = scratch_for(self._array)
        return self._scratch.data[self._in_scratch : self._piece.nbytes]  # type: ignore[no-any-return]

    def advance(self, count: int) -> None:
        self.filled += count
        self._in_scratch += count
        piece = self._piece
        if self._in_scratch == piece.nbytes:
            copy_items(piece, shaped_like(piece, self._scratch))
            self._piece = next(self._pieces, piece)
            self._pieces_done += 1
            self._in_scratch = 0
        if self.filled == self.nbytes:
            self._scratch = None

    def contents(self) -> list[Part]:
        parts: list[Part] = []
        if self._pieces_done:
            parts.append(StridedSource(self._array, self._pieces_done))
        if self._in_scratch:
            parts.append(self._scratch.data[: self._in_scratch])
        return parts

    def has_written(self) -> bool:
        return self._pieces_done > 0


class SharedRegion(Region):
    """A frame's items where they lie in a shared segment, as opaque values. It is born full."""

    def __init__(self, items: Array) -> None:
        self.kind, self.is_in_out = SHARED, False
        self.nbytes = self.filled = items.nbytes
        self._items = items

    def contents(self) -> list[Part]:
        items = self._items
        return [flat_view(items) if items.flags.c_contiguous else StridedSource(items)]

    def value_of(self, frame: Any, start: int) -> object:
        items, form = self._items, frame.form
        library = library_of(form)
        if items.flags.c_contiguous:
            return library.view(frame, np.frombuffer(items, BYTE))
        dtype = library.storage_dtype(form.dtype)
        if (frame.shape, form.order, dtype.itemsize) != (items.shape, "C", items.itemsize):
            raise ProtocolError("a reference doesn't fit its frame")
        return library.wrap(items.view(dtype), form.dtype)
