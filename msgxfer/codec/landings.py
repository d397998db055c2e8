"""Host memory that a payload is filling. Nothing here ever has to wait.

A queued message is charged little more than its bytes, so a landing keeps a view of its memory
only while it is filling it.
"""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from msgxfer.arrays.strided import (
    Array,
    StridedSource,
    copy_items,
    pieces,
    scratch_for,
    shaped_like,
)
from msgxfer.codec import blobs
from msgxfer.payload import Part, Target

if TYPE_CHECKING:
    from msgxfer.codec.plans import BasePlan, SinglePlan, TreePlan

Memory: TypeAlias = Array | bytes | bytearray
"""Flat memory that a landing allocated."""


def view_of(memory: Memory) -> memoryview:
    if isinstance(memory, np.ndarray):
        return memory.data.cast("B")
    return blobs.writable_view(memory)


class HostLanding:
    __slots__ = ("_filled", "_out", "_plan")

    _plan: "BasePlan"
    _out: object | None
    _filled: int

    def settled(self) -> bool:
        return True

    def notify(self, callback: Callable[[], None]) -> None:
        callback()

    def serves(self, target: Target) -> bool:
        return target.out is self._out and self._plan.fits_host(target)

    def close(self) -> None:
        """Memory is written only through `window` and `advance`, so there is nothing to stop."""


class FlatLanding(HostLanding):
    """Fills one C-contiguous array or blob.

    `result` is the message, if it is known already. Otherwise the plan makes it from the memory.
    """

    __slots__ = ("_memory", "_result", "_view")

    _plan: "SinglePlan"

    def __init__(
        self, plan: "SinglePlan", memory: Memory, result: object | None, out: object | None = None
    ) -> None:
        self._plan = plan
        self._memory = memory
        self._result = result
        self._out = out
        self._filled = 0
        self._view: memoryview | None = None

    def window(self) -> memoryview:
        if self._view is None:
            self._view = view_of(self._memory)
        return self._view[self._filled :]

    def advance(self, count: int) -> None:
        self._filled += count
        if self._filled == self._plan.nbytes:
            self._view = None

    def contents(self) -> list[Part]:
        return [view_of(self._memory)[: self._filled]] if self._filled else []

    def build(self, allow_pickle: bool) -> object:
        if self._result is not None:
            return self._result
        return self._plan.assemble([self._memory], allow_pickle)


class StridedLanding(HostLanding):
    """Fills a non-empty array of any layout in C order, a piece at a time."""

    __slots__ = ("_array", "_piece", "_piece_count", "_pieces", "_scratch")

    def __init__(self, plan: "SinglePlan", array: Array, out: object) -> None:
        self._plan = plan
        self._array = array
        self._out = out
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
        return self._out


class TreeLanding(HostLanding):
    """Fills a list of memories, one for each of the plan's segments."""

    __slots__ = ("_index", "_memories", "_view")

    _plan: "TreePlan"

    def __init__(self, plan: "TreePlan", memories: list[Any]) -> None:
        self._plan = plan
        self._memories = memories
        self._out = None
        self._index = 0
        self._filled = 0
        self._view: memoryview | None = None

    def window(self) -> memoryview:
        if self._view is None:
            while not len(self._memories[self._index]):
                self._index += 1
            self._view = view_of(self._memories[self._index])
        return self._view[self._filled :]

    def advance(self, count: int) -> None:
        self._filled += count
        if self._view is not None and self._filled == len(self._view):
            self._view = None
            self._index += 1
            self._filled = 0

    def contents(self) -> list[Part]:
        parts: list[Part] = [view_of(full) for full in self._memories[: self._index] if len(full)]
        if self._filled:
            parts.append(view_of(self._memories[self._index])[: self._filled])
        return parts

    def build(self, allow_pickle: bool) -> object:
        return self._plan.assemble(self._memories, allow_pickle)
