"""A sink that is made of one for each frame, for a message that fills several arrays or has twins.

The payload lands once. Wherever else its bytes are wanted, they are copied to while it settles.
"""

from collections import deque
from collections.abc import Callable
from itertools import chain, takewhile
from time import monotonic
from typing import Any, NamedTuple

from msgxfer.codec.paths import Path, grafted
from msgxfer.codec.targets import Destination
from msgxfer.gpu.layout import DeviceArray
from msgxfer.payload import Part, PayloadCopy, Plan, Sink, Target, block_on

# A GPU's sink holds staging memory until it has settled.
_MOST_UNSETTLED = 8
_COPYING_SECONDS = 1e-3


class Leaf(NamedTuple):
    """An array of `out`, and the frame at its path."""

    path: Path
    target: Destination
    frame: int
    is_its_value: bool
    """False if the frame also occurs outside `out`, and so needs a value of its own."""


class TreeSink(Sink):
    def __init__(
        self,
        plans: list[Plan],
        originals: list[int],
        leaves: list[Leaf],
        rest: Destination | None,
        serves: Callable[[Target], bool],
        join: Callable[[list[object], bool], object],
    ) -> None:
        """`originals` has each frame's own index, or for a twin, that of the one with its bytes."""
        self._plans, self._originals, self._leaves, self._rest = plans, originals, leaves, rest
        self._serves, self._join = serves, join
        # What gives the value of each frame that isn't an array of `out`.
        self._makers: dict[int, Sink] = {}
        self._landings: dict[int, Sink] = {}
        self._all: list[tuple[Sink, Destination | None]] = []
        # The frame to copy, and where to: an array of `out`, or the twin to allocate for.
        self._to_copy: deque[tuple[int, Destination | int]] = deque()
        self._copy: tuple[PayloadCopy, Sink] | None = None
        self._unsettled: deque[Sink] = deque()
        self._is_copy_stalled = False
        self._arrange()
        self._order = [index for index in self._landings if plans[index].nbytes]
        self._position = self._filled = 0

    def window(self) -> memoryview | None:
        if not self._filled and not self._has_settled(_MOST_UNSETTLED):
            return None
        return self._landings[self._order[self._position]].window()

    def room(self) -> list[memoryview]:
        rooms = (self._landings[index].room() for index in self._order[self._position :])
        return list(chain.from_iterable(takewhile(bool, rooms)))

    def advance(self, count: int) -> None:
        index = self._order[self._position]
        self._landings[index].advance(count)
        self._filled += count
        if self._filled == self._plans[index].nbytes:
            self._unsettled.append(self._landings[index])
            self._position, self._filled = self._position + 1, 0

    def settled(self) -> bool:
        deadline = monotonic() + _COPYING_SECONDS
        self._is_copy_stalled = False
        while self._has_settled(0) and monotonic() < deadline:
            if self._copy is None:
                if not self._to_copy:
                    return True
                self._begin_copy()
            elif self._copy[0].done:
                self._unsettled.append(self._copy[1])
                self._copy = None
            elif not self._copy[0].step():
                self._is_copy_stalled = True
                break
        return False

    def notify(self, callback: Callable[[], None]) -> None:
        if self._unsettled:
            self._unsettled[0].notify(callback)
        elif self._position < len(self._order):
            self._landings[self._order[self._position]].notify(callback)
        elif self._copy is not None and self._is_copy_stalled:
            self._copy[0].notify(callback)
        else:
            callback()

    def serves(self, target: Target) -> bool:
        # One whose copy to a GPU has failed no longer serves even its own.
        return self._serves(target) and all(own is None or s.serves(own) for s, own in self._all)

    def contents(self) -> list[Part]:
        begun = self._order[: self._position + bool(self._filled)]
        return [part for index in begun for part in self._landings[index].contents()]

    def build(self, allow_pickle: bool) -> object:
        while not self.settled():  # Only a short message comes here unsettled.
            block_on(self.notify)
        values: list[object] = [None] * len(self._plans)
        for index, sink in self._makers.items():
            values[index] = sink.build(allow_pickle)
        for leaf in self._leaves:
            if leaf.is_its_value:
                values[leaf.frame] = leaf.target.out
        message = self._join(values, allow_pickle)
        for leaf in self._leaves:
            leaf.target.note_write()
            if values[leaf.frame] is not leaf.target.out:
                message = grafted(message, leaf.path, leaf.target.out)
        return message

    def close(self) -> None:
        if self._copy is not None:
            self._copy[0].__exit__()
        self._copy = None
        self._to_copy.clear()
        for sink, _ in self._all:
            sink.close()

    def _arrange(self) -> None:
        wanted: dict[int, dict[object, Destination]] = {}
        for leaf in self._leaves:
            # Arrays that are tied in the message and in `out` alike are filled once.
            wanted.setdefault(self._originals[leaf.frame], {})[_view_of(leaf.target)] = leaf.target
        contested = _overlapping([each for targets in wanted.values() for each in targets.values()])
        in_out = {leaf.frame for leaf in self._leaves if leaf.is_its_value}
        for index, original in enumerate(self._originals):
            if original != index:
                if index not in in_out:
                    self._to_copy.append((original, index))
                continue
            targets = list(wanted.get(index, {}).values())
            if index not in in_out:
                self._landings[index] = self._makers[index] = self._open(index, self._rest)
            elif id(targets[0]) in contested:
                # A cancelled receive hands on what has landed, so nothing may overwrite that.
                self._landings[index] = self._open(index, None)
            else:
                self._landings[index] = self._open(index, targets.pop(0))
            self._to_copy += [(index, target) for target in targets]

    def _open(self, index: int, target: Destination | None) -> Sink:
        sink = self._plans[index].new_sink(target)
        self._all.append((sink, target))
        return sink

    def _begin_copy(self) -> None:
        index, place = self._to_copy[0]
        if isinstance(place, int):
            sink = self._makers[place] = self._open(index, self._rest)
        else:
            sink = self._open(index, place)
        self._copy = PayloadCopy(self._landings[index].contents(), sink), sink
        self._to_copy.popleft()

    def _has_settled(self, but: int) -> bool:
        while self._unsettled and self._unsettled[0].settled():
            self._unsettled.popleft()
        return len(self._unsettled) <= but


def _data_of(target: Destination) -> Any:
    assert target.memory is not None
    return target.memory.data


def _view_of(target: Destination) -> object:
    data = _data_of(target)
    return _extent(data), data.shape, data.strides


def _extent(data: Any) -> tuple[int, int, int]:
    """The device, and the addresses between which the items lie."""
    is_on_gpu = type(data) is DeviceArray
    first = data.address if is_on_gpu else data.__array_interface__["data"][0]
    reaches = [(length - 1) * step for length, step in zip(data.shape, data.strides, strict=True)]
    low = first + sum(min(reach, 0) for reach in reaches)
    return data.device if is_on_gpu else -1, low, low + sum(map(abs, reaches)) + data.dtype.itemsize


def _overlapping(targets: list[Destination]) -> set[int]:
    """The ids of those that may share memory with another."""
    spans = [(*_extent(_data_of(each)), id(each)) for each in targets if _data_of(each).nbytes]
    found: set[int] = set()
    reach, reacher = (-2, 0), 0
    for device, low, high, number in sorted(spans):
        if (device, low) < reach:
            found |= {number, reacher}
        if (device, high) > reach:
            reach, reacher = (device, high), number
    return found
