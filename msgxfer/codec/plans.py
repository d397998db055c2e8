"""Checked headers: what a message is made of, and how it is built once its payload has landed."""

from typing import Any

import numpy as np

from msgxfer.arrays.base import LARGE_FRAME, Array
from msgxfer.arrays.blobs import BlobLibrary
from msgxfer.arrays.memory import fill, shape_of, size_of
from msgxfer.codec import fitting
from msgxfer.codec.decoder import decode
from msgxfer.codec.libraries import library_of
from msgxfer.codec.paths import grafted
from msgxfer.codec.placement import Placement, block_of, sink_for_numbers
from msgxfer.codec.regions import BORROWED, IN_OUT, STAGED, SharedRegion, empty_region, full_region
from msgxfer.codec.targets import Destination
from msgxfer.errors import DeviceError, ProtocolError, SerializationError
from msgxfer.header import Frame, Reader, Shape, Tree, is_single, unreadable
from msgxfer.payload import Part, block_on
from msgxfer.refusal import cannot_rebuild
from msgxfer.sink import Codec, Copy, Plan, Sink, new_sink
from msgxfer.system.intrinsics import has_at

_SHORT_HEADER = 256
_NO_REGIONS: list[Any] = []


class PlanReader(Codec):
    """One for each connection. It remembers what recent headers had in common."""

    def __init__(self) -> None:
        self._headers = Reader()
        # A stream of arrays mostly repeats its shape, and a plan holds nothing of its message.
        self._last: MessagePlan | None = None

    def read_plan(self, header: bytes) -> "MessagePlan":
        plan = self._last
        if plan is not None and header == plan.header:
            return plan
        plan = MessagePlan.__new__(MessagePlan)  # Compiled, this takes half the time of a call.
        plan.header = header
        if is_single(header):
            frame = self._headers.read_single(header)
            plan._single, plan._tree, plan.nbytes = frame, None, frame.nbytes
            plan.foreign_device = None if frame.form.is_on_host else frame.form.device
            if len(header) <= _SHORT_HEADER:
                self._last = plan
        else:
            tree = self._headers.read_tree(header)
            plan._single, plan._tree, plan.nbytes = None, tree, tree.nbytes
            plan.foreign_device = tree.foreign_device
        return plan

    def plan_in(self, data: bytes, start: int, stop: int) -> Plan:
        plan = self._last
        if (
            plan is not None
            and len(plan.header) == stop - start
            and has_at(data, plan.header, start)
        ):
            return plan
        return self.read_plan(data[start:stop])

    def is_single(self, header: bytes) -> bool:
        return is_single(header)


class MessagePlan(Plan):
    """A message is one frame and nothing else, or else a tree of values that refers to frames."""

    _single: Frame | None
    _tree: Tree | None

    # Describing.

    def frames(self, with_shapes: bool) -> list[Any]:
        return [self._single] if self._tree is None else self._tree.frames(with_shapes)

    def describe(self) -> tuple[Shape | None, Any, str | None]:
        """The dtype is that of what would arrive, or just its name if it can't be made here."""
        frame = self._single
        if frame is None or isinstance(library_of(frame.form), BlobLibrary):
            return None, None, None
        try:
            dtype = library_of(frame.form).public_dtype(frame.form.dtype)
        except (SerializationError, ProtocolError):
            dtype = fitting.dtype_name(frame.form.dtype)
        return frame.shape, dtype, frame.form.device

    def fills_as_it_is(self, target: Any) -> bool:
        into: Destination = target
        memory, frame = into.memory, self._single
        if memory is None or frame is None or not into.is_simple:
            return False
        form = frame.form
        if form.is_fortran or not 0 < self.nbytes == size_of(memory.data):
            return False
        if form.library == "bytes" or form.library == "bytearray":
            return True
        is_same_dtype = form.library != "str" and form.dtype == memory.dtype
        return is_same_dtype and frame.shape == shape_of(memory.data)

    # Allocating.

    def new_sink(self, target: Any) -> Sink:
        into: Destination | None = target
        if into is None or (into.out is None and self.fits_host(into)):
            return self._host_sink()
        if into.out is None:
            return self._gpu_sink(into)
        if self._tree is not None:
            return fitting.sink_in_container(self, self._tree, into)
        assert self._single is not None
        if not self.fills_as_it_is(into):
            return fitting.sink_in_array(self, self._single, into)
        assert into.memory is not None
        return new_sink(self, into, [empty_region(into.memory.data, IN_OUT)])

    def full_sink(self, data: bytes, start: int, target: Any) -> Sink:
        into: Destination | None = target
        sink = new_sink(self, into, _NO_REGIONS)
        sink.data, sink.start = data, start
        if into is not None and into.memory is not None:
            fill(into.memory.data, data, start)
        return sink

    def sink_around(self, shared: dict[int, Array]) -> Sink:
        frames = self.frames(False)
        placement = Placement(self, frames, None)
        for index, items in shared.items():
            if index >= len(frames) or frames[index].nbytes != items.nbytes:
                raise ProtocolError("a reference doesn't fit its frame")
            placement.use_region(index, SharedRegion(items))
        return placement.finish()

    def sink_of(self, buffers: list[memoryview], target: Destination) -> Sink:
        """A settled sink over a caller's frames. It blocks while they are copied to a GPU."""
        frames = self.frames(True)
        _check_lengths(frames, buffers)
        placement = Placement(self, frames, target)
        if not self.fits_host(target):
            placement.allocate_on_gpu()
        uploads: list[Part] = []
        for index, data in enumerate(buffers):
            if not placement.is_on_gpu(index):
                placement.use_region(index, full_region(data, 0, BORROWED))
            elif data:
                uploads.append(data)
        sink = placement.finish()
        try:
            Copy(uploads, sink).finish_blocking()
            while not sink.settled():
                block_on(sink.notify)
        finally:
            sink.close()
        return sink

    def _host_sink(self) -> Sink:
        if self._single is not None:
            if (sink := sink_for_numbers(self, self._single)) is not None:
                return sink
        elif 0 < self.nbytes < LARGE_FRAME:
            return new_sink(self, None, [block_of(self.nbytes)])
        return Placement(self, self.frames(False), None).finish()

    def _gpu_sink(self, target: Destination) -> Sink:
        try:
            placement = Placement(self, self.frames(True), target)
            placement.allocate_on_gpu()
        except (SerializationError, ProtocolError):
            # It can't be built anywhere, which `build` goes on to report.
            placement = Placement(self, self.frames(False), target)
        return placement.finish()

    # Building.

    def build(self, sink: Sink, allow_pickle: bool) -> object:
        try:
            if self._tree is None:
                return _only_value(self._single, sink)
            message = decode(self._tree, _values_of(self._tree.frames(True), sink), allow_pickle)
            return grafted(message, sink.grafts) if sink.grafts else message
        except (SerializationError, ProtocolError, DeviceError):
            raise
        except (MemoryError, RecursionError) as error:
            raise cannot_rebuild(f"it raised {type(error).__name__}") from error
        except Warning as error:  # This process's filters made it an error.
            raise cannot_rebuild(f"it raised {error!a:.300}") from error
        except Exception as error:
            # The header is to blame for whatever NumPy, msgpack or a built-in type rejects.
            raise unreadable(error) from error

    def serialized(self, sink: Sink) -> tuple[bytes, list[Any]]:
        buffers = [np.empty(frame.nbytes, np.uint8) for frame in self.frames(False)]
        regions: list[Any] = [empty_region(each, STAGED) for each in buffers if len(each)]
        Copy(sink.contents(), new_sink(self, None, regions)).finish_blocking()
        return self.header, buffers


def _only_value(frame: Any, sink: Sink) -> object:
    if sink.target is not None and sink.target.out is not None:
        return sink.target.out
    if sink.data is not None:
        return _copy_of(frame, sink.data, sink.start)
    if sink.values is None and frame.nbytes:
        region = sink.regions[0]
        return region.value_of(frame, 0)
    return _values_of([frame], sink)[0]


def _values_of(frames: list[Any], sink: Sink) -> list[Any]:
    """Replace each frame by its value. Those that have bytes follow each other in the sink."""
    made, region = sink.values, None
    position, start, end = 0, sink.start, 0
    for index in range(len(frames)):
        frame = frames[index]
        if frame.nbytes and start == end and sink.data is None:
            region = sink.regions[position]
            position, start, end = position + 1, 0, region.nbytes
        if made is not None and index in made:
            frames[index] = made[index]
        elif frame.nbytes and region is not None:
            frames[index] = region.value_of(frame, start)
        elif frame.nbytes:
            frames[index] = _copy_of(frame, sink.data, start)
        else:
            frames[index] = _copy_of(frame, b"", 0)
        start += frame.nbytes
    return frames


def _copy_of(frame: Frame, data: Any, start: int) -> object:
    return library_of(frame.form).copy(frame, data, start)


def _check_lengths(frames: list[Frame], buffers: list[memoryview]) -> None:
    if len(buffers) != len(frames):
        raise ProtocolError(f"the header describes {len(frames)} frames, but {len(buffers)} came")
    for index, (frame, data) in enumerate(zip(frames, buffers, strict=True)):
        if len(data) != frame.nbytes:
            raise ProtocolError(
                f"frame {index} has {len(data)} bytes, but should have {frame.nbytes}"
            )
