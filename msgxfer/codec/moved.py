"""Landing a message that has some of its frames in shared segments."""

from typing import TYPE_CHECKING, Any

import numpy as np

from msgxfer.arrays.strided import BYTE, Array, StridedSource, flat_view
from msgxfer.buffers import allocate
from msgxfer.codec import libraries
from msgxfer.codec.landings import HostLanding
from msgxfer.codec.targets import make_target
from msgxfer.errors import ProtocolError
from msgxfer.header import Form, Shape
from msgxfer.payload import Part

if TYPE_CHECKING:
    from msgxfer.codec.plans import SinglePlan, TreePlan

# Smaller frames land together, so that a queued message keeps no object for each.
_OWN_MEMORY_FROM = 64 * 2**10
_HOST = make_target(None, "cpu")


class SharedFrame:
    """A frame's items where they lie in a segment, as opaque values."""

    __slots__ = ("items",)

    def __init__(self, items: Array) -> None:
        self.items = items

    def __len__(self) -> int:
        return self.items.nbytes

    def part(self) -> Part:
        items = self.items
        return flat_view(items) if items.flags.c_contiguous else StridedSource(items)

    def rebuild(self, form: Form, shape: Shape) -> object:
        items = self.items
        if items.flags.c_contiguous:
            return libraries.rebuild(form, shape, np.frombuffer(items, BYTE))
        library = libraries.library_of(form)
        dtype = library.storage_dtype(form.dtype)
        if (shape, form.order, dtype.itemsize) != (items.shape, "C", items.itemsize):
            raise ProtocolError("a reference doesn't fit its frame")
        return library.wrap(items.view(dtype), form.dtype)


class MovedLanding(HostLanding):
    """Fills the frames that weren't moved. `contents` is valid only once it is full."""

    __slots__ = ("_index", "_pieces")

    _plan: "SinglePlan | TreePlan"

    def __init__(self, plan: Any, shared: dict[int, SharedFrame]) -> None:
        sizes = plan.frame_sizes()
        for index, frame in shared.items():
            if index >= len(sizes) or sizes[index] != len(frame):
                raise ProtocolError("a reference doesn't fit its frame")
        self._plan = plan
        self._out = None
        self._index = self._filled = 0
        # In the order of the payload: shared frames, large frames, and runs of small ones.
        self._pieces: list[SharedFrame | Array] = []
        run = 0
        for index, size in enumerate(sizes):
            if index not in shared and size < _OWN_MEMORY_FROM:
                run += size
                continue
            self._add_run(run)
            run = 0
            self._pieces.append(shared[index] if index in shared else allocate((size,), BYTE))
        self._add_run(run)

    def window(self) -> memoryview:
        piece = self._pieces[self._index]
        while isinstance(piece, SharedFrame) or self._filled == len(piece):
            self._index += 1
            self._filled = 0
            piece = self._pieces[self._index]
        return piece.data[self._filled :]

    def advance(self, count: int) -> None:
        self._filled += count

    def contents(self) -> list[Part]:
        return [p.part() if isinstance(p, SharedFrame) else p.data for p in self._pieces]

    def build(self, allow_pickle: bool) -> object:
        frames: list[Any] = []
        pieces = iter(self._pieces)
        rest = memoryview(b"")
        for size in self._plan.frame_sizes():
            if size and not rest:
                piece = next(pieces)
                if isinstance(piece, SharedFrame):
                    frames.append(piece)
                    continue
                rest = piece.data
            # A read-only frame is copied, so that a small array doesn't keep its run alive.
            frames.append(rest[:size] if size >= _OWN_MEMORY_FROM else rest[:size].toreadonly())
            rest = rest[size:]
        return self._plan.from_frames(frames, _HOST, allow_pickle)

    def _add_run(self, nbytes: int) -> None:
        if nbytes:
            self._pieces.append(np.empty(nbytes, BYTE))
