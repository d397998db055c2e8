"""Host memory that a payload is filling. Nothing here ever has to wait.

A queued message is charged little more than its bytes, so a sink keeps no views.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from msgxfer.arrays.base import BYTE, Array, Library, Memory
from msgxfer.arrays.memory import fill, flat_view
from msgxfer.arrays.strided import StridedSource, copy_items, pieces, scratch_for, shaped_like
from msgxfer.codec.targets import Destination
from msgxfer.errors import ProtocolError
from msgxfer.header import Frame
from msgxfer.payload import Part, Plan, Sink, Target


class SharedFrame:
    """A frame's items where they lie in a shared segment, as opaque values."""

    def __init__(self, items: Array) -> None:
        self._items = items

    def part(self) -> Part:
        items = self._items
        return flat_view(items) if items.flags.c_contiguous else StridedSource(items)

    def rebuild(self, library: Library, frame: Frame) -> object:
        items, form = self._items, frame.form
        if items.flags.c_contiguous:
            return library.view(frame, np.frombuffer(items, BYTE))
        dtype = library.storage_dtype(form.dtype)
        if (frame.shape, form.order, dtype.itemsize) != (items.shape, "C", items.itemsize):
            raise ProtocolError("a reference doesn't fit its frame")
        return library.wrap(items.view(dtype), form.dtype)


class HostSink(Sink):
    """`into` is set if the memory is that receive's `out`."""

    _plan: Plan
    _into: Destination | None

    def serves(self, target: Target) -> bool:
        out = None if self._into is None else self._into.out
        return target.out is out and self._plan.fits_host(target)

    def close(self) -> None:
        """Memory is written only through `window` and `advance`, so there is nothing to stop."""
        if self._into is not None:
            self._into.end_writing()


class BytesSink(HostSink):
    """A short payload that came whole, as the end of `data`."""

    _data: bytes
    _start: int

    def contents(self) -> list[Part]:
        return [self._data[self._start :]] if self._plan.nbytes else []

    def build(self, allow_pickle: bool) -> object:
        return self._plan.from_bytes(self._data, self._start, allow_pickle)

    def copy_to(self, sink: Any) -> None:
        """Fill another host sink of the same plan."""
        start = self._start
        while start < len(self._data):
            window = sink.window()
            fill(window, self._data, start)
            sink.advance(len(window))
            start += len(window)


class PlacedSink(Sink):
    """A short payload, of which the frames in `placed` are on their GPU already."""

    _plan: Any
    _data: bytes
    _placed: dict[int, object]

    def build(self, allow_pickle: bool) -> object:
        return self._plan.from_placed(self._data, self._placed, allow_pickle)

    def close(self) -> None:
        pass


# Compiled, these three take half the time of calling a class.
def bytes_sink(plan: Plan, data: bytes, start: int) -> BytesSink:
    sink = BytesSink.__new__(BytesSink)
    sink._plan, sink._data, sink._start, sink._into = plan, data, start, None
    return sink


def placed_sink(plan: Plan, data: bytes, placed: dict[int, object]) -> PlacedSink:
    sink = PlacedSink.__new__(PlacedSink)
    sink._plan, sink._data, sink._placed = plan, data, placed
    return sink


def flat_sink(
    plan: Plan, memories: list[Memory], result: object, into: Destination | None
) -> "FlatSink":
    sink = FlatSink.__new__(FlatSink)
    sink._plan, sink._memories, sink._result, sink._into = plan, memories, result, into
    sink._index = sink._filled = sink._size = 0
    sink._pass_shared()
    return sink


class FlatSink(HostSink):
    """Fills non-empty, flat memories in turn, and passes over the shared frames between them.

    `result` is the message, if it is known already. Otherwise the plan makes it from the memories.
    """

    _memories: list[Memory]
    _result: object
    _index: int
    _filled: int
    _size: int

    def window(self) -> memoryview:
        view = flat_view(self._memories[self._index])
        self._size = len(view)
        return view[self._filled :] if self._filled else view

    def room(self) -> list[memoryview]:
        later = self._memories[self._index + 1 :]
        return [
            self.window(),
            *[flat_view(each) for each in later if type(each) is not SharedFrame],
        ]

    def advance(self, count: int) -> None:
        if not self._size:
            self.window()
        self._filled += count
        if self._filled == self._size:
            self._index += 1
            self._filled = self._size = 0
            self._pass_shared()

    def contents(self) -> list[Part]:
        parts = [
            memory.part() if type(memory) is SharedFrame else flat_view(memory)
            for memory in self._memories[: self._index]
        ]
        if self._filled:
            parts.append(flat_view(self._memories[self._index])[: self._filled])
        return parts

    def build(self, allow_pickle: bool) -> object:
        if self._result is not None:
            return self._result
        return self._plan.assemble(self._memories, allow_pickle)

    def close(self) -> None:
        self._memories, self._result = [], None
        HostSink.close(self)

    def _pass_shared(self) -> None:
        memories = self._memories
        while self._index < len(memories) and type(memories[self._index]) is SharedFrame:
            self._index += 1


def flat_contents(sink: Sink) -> bytes | None:
    """A full sink's payload, if all of it is in flat host memory."""
    if isinstance(sink, BytesSink):
        whole: BytesSink = sink
        return whole._data[whole._start :]
    if not isinstance(sink, FlatSink):
        return None
    parts: list[Any] = sink.contents()
    return b"".join(parts) if set(map(type, parts)) == {memoryview} else None


class StridedSink(HostSink):
    """Fills a non-empty array of any layout in C order, a piece at a time."""

    def __init__(self, plan: Plan, array: Array, into: Destination) -> None:
        self._plan = plan
        self._array = array
        self._into = into
        self._scratch = scratch_for(array)
        self._pieces: Iterator[Array] = pieces(array)
        self._piece = next(self._pieces)
        self._piece_count = 0
        self._filled = 0

    def window(self) -> memoryview:
        return self._scratch.data[self._filled : self._piece.nbytes]

    def advance(self, count: int) -> None:
        self._filled += count
        piece = self._piece
        if self._filled == piece.nbytes:
            copy_items(piece, shaped_like(piece, self._scratch))
            self._piece = next(self._pieces, piece)
            self._piece_count += 1
            self._filled = 0

    def contents(self) -> list[Part]:
        parts: list[Part] = []
        if self._piece_count:
            parts.append(StridedSource(self._array, self._piece_count))
        if self._filled:
            parts.append(self._scratch.data[: self._filled])
        return parts

    def build(self, allow_pickle: bool) -> object:
        assert self._into is not None
        return self._into.out
