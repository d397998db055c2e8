"""Checked headers: where a payload lands, and how it becomes the message."""

from collections import Counter
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from operator import is_
from typing import Any, NoReturn

import numpy as np

from msgxfer.arrays import dtypes
from msgxfer.arrays.base import (
    BYTE,
    COPY_BUDGET,
    LARGE_FRAME,
    MEDIUM_FRAME,
    Array,
    Exported,
    Memory,
    is_flat,
)
from msgxfer.arrays.blobs import BlobLibrary
from msgxfer.arrays.dtypes import MAX_NUMPY_DIMENSIONS
from msgxfer.arrays.memory import array_in, empty, is_fillable, shape_of, size_of
from msgxfer.codec.decoder import decode
from msgxfer.codec.libraries import library_of
from msgxfer.codec.paths import Outline, mismatch
from msgxfer.codec.placement import Placement, sink_in
from msgxfer.codec.sinks import (
    BytesSink,
    SharedFrame,
    StridedSink,
    bytes_sink,
    flat_contents,
    flat_sink,
    placed_sink,
)
from msgxfer.codec.targets import Destination, make_target
from msgxfer.codec.tree_sink import Leaf, TreeSink
from msgxfer.errors import (
    BufferMismatch,
    DeviceError,
    ProtocolError,
    SerializationError,
    quote_peer,
)
from msgxfer.gpu.at_once import MOST_AT_ONCE
from msgxfer.header import (
    MOST_TWINS,
    DtypeSpec,
    Frame,
    Shape,
    Tree,
    check_size,
    count_items,
    is_single,
    malformed,
    read_single,
    read_tree,
    unreadable,
)
from msgxfer.payload import Plan, Sink
from msgxfer.refusal import cannot_rebuild
from msgxfer.system.buffers import ALIGNED_FROM, allocate, take_block

# Runs are kept short so that each can be freed as soon as its frames are copied out.
_RUN_BYTES = 2**20
_SHORT_HEADER = 256


# A stream of arrays mostly repeats its shape, and a plan holds nothing of its message.
_last_plan: "BasePlan | None" = None


def read_plan(header: bytes) -> "BasePlan":
    """Check a header from outside. Raises ProtocolError and nothing else."""
    global _last_plan
    plan: BasePlan | None = _last_plan
    if plan is not None and header == plan.header:
        return plan
    is_one_frame = is_single(header)
    # Compiled, this takes half the time of calling the class.
    plan = SinglePlan.__new__(SinglePlan) if is_one_frame else TreePlan.__new__(TreePlan)
    plan.header = header
    plan._read(header)
    if is_one_frame and len(header) <= _SHORT_HEADER:
        _last_plan = plan
    return plan


def _raise_named(error: Exception) -> NoReturn:
    """Blame the header for whatever NumPy, msgpack or a built-in type rejects."""
    if isinstance(error, (SerializationError, ProtocolError, DeviceError)):
        raise error
    if isinstance(error, (MemoryError, RecursionError)):
        raise cannot_rebuild(f"it raised {type(error).__name__}") from error
    raise unreadable(error) from error


class BasePlan(Plan):
    """A large frame lands in memory of its own. Small ones land in runs, and are copied out."""

    header: bytes
    _large_from: int

    def new_sink(self, target: Any) -> Sink:
        if target is not None:
            if target.out is not None:
                return self._sink_in(target)
            if not self.fits_host(target) and (sink := self._gpu_sink(target)):
                return sink
        return self._host_sink()

    def full_sink(self, data: bytes, start: int) -> Sink:
        return bytes_sink(self, data, start)

    def place_at_once(self, filled: Sink, target: Any, seconds: float) -> Sink | None:
        if target.out is not None:
            return self._copy_to_out(filled, target)
        is_short = 0 < self.nbytes <= MOST_AT_ONCE
        if not (seconds and is_short) or self.fits_host(target):
            return None
        data = flat_contents(filled)
        if data is None:
            return None
        try:
            frames = self._frames(True)
            for frame in frames:
                if frame.form.is_twin:
                    return None
            placement = Placement(make_target(None, None) if target.is_open else target, frames)
            is_placed = placement.upload_at_once(frames, data, seconds)
        except Exception:
            return None
        return placed_sink(self, data, placement.values) if is_placed else None

    def sink_around(self, shared: dict[int, Array]) -> Sink:
        frames = self._frames(False)
        for index, items in shared.items():
            if index >= len(frames) or frames[index].nbytes != items.nbytes:
                raise ProtocolError("a reference doesn't fit its frame")
        return flat_sink(self, self._allocate(frames, shared), None, None)

    def assemble(self, memories: list[Memory], allow_pickle: bool) -> object:
        try:
            return self._join(self._take_values(memories), allow_pickle)
        except Exception as error:
            _raise_named(error)

    def from_bytes(self, data: bytes, start: int, allow_pickle: bool) -> object:
        try:
            return self._copy_from(data, start, allow_pickle)
        except Exception as error:
            _raise_named(error)

    def from_placed(self, data: bytes, placed: dict[int, object], allow_pickle: bool) -> object:
        values: list[Any] = self._frames(True)
        start = 0
        try:
            for index in range(len(values)):
                frame = values[index]
                if index in placed:
                    values[index] = placed[index]
                else:
                    values[index] = library_of(frame.form).copy(frame, data, start)
                start += frame.nbytes
            return self._join(values, allow_pickle)
        except Exception as error:
            _raise_named(error)

    def from_frames(
        self, buffers: Sequence[memoryview], target: Destination, allow_pickle: bool
    ) -> object:
        frames = self._frames(True)
        if len(buffers) != len(frames):
            raise ProtocolError(
                f"the header describes {len(frames)} frames, but {len(buffers)} came"
            )
        for index, (frame, data) in enumerate(zip(frames, buffers, strict=True)):
            if len(data) != frame.nbytes:
                raise ProtocolError(
                    f"frame {index} has {len(data)} bytes, but should have {frame.nbytes}"
                )
        placed: dict[int, object] = {}
        if not self.fits_host(target):
            placement = Placement(target, frames)
            placement.upload(buffers)
            placed = placement.values
        return self._join_placed(frames, placed, buffers, False, allow_pickle)

    def _copy_to_out(self, filled: Any, target: Destination) -> Sink | None:
        if not (target.is_on_host and type(filled) is BytesSink):
            return None
        whole: BytesSink = filled
        try:
            sink = self._sink_in(target)
            whole.copy_to(sink)
        except (BufferMismatch, MemoryError):
            return None
        return sink

    def _allocate(self, frames: list[Frame], shared: dict[int, Array]) -> list[Memory]:
        memories: list[Memory] = []
        run = 0
        for index, frame in enumerate(frames):
            is_small = frame.nbytes < self._large_from and index not in shared
            if run and (not is_small or run >= _RUN_BYTES):
                memories.append(_allocate_run(run))
                run = 0
            if is_small:
                run += frame.nbytes
            elif index in shared:
                memories.append(SharedFrame(shared[index]))
            else:
                memories.append(library_of(frame.form).allocate(frame.nbytes))
        if run:
            memories.append(_allocate_run(run))
        return memories

    def _take_values(self, memories: list[Memory]) -> list[object]:
        values: list[object] = []
        memories.reverse()
        memory: Memory = b""
        start = end = 0
        for frame in self._frames(True):
            library = library_of(frame.form)
            if start == end and frame.nbytes:
                memory = memories.pop()
                start = end = 0
                if type(memory) is SharedFrame:
                    values.append(memory.rebuild(library, frame))
                    continue
                if frame.nbytes >= self._large_from:
                    values.append(library.adopt(frame, memory))
                    continue
                end = len(memory)
            values.append(library.copy(frame, memory if frame.nbytes else b"", start))
            start += frame.nbytes
        return values

    def _gpu_sink(self, target: Destination) -> Sink | None:
        """None if the message can't be rebuilt anywhere, which a host sink goes on to report."""
        try:
            frames = self._frames(True)
            placement = Placement(target, frames)
        except (SerializationError, ProtocolError):
            return None
        host = {
            index: library_of(frame.form).allocate(frame.nbytes)
            for index, frame in enumerate(frames)
            if index not in placement.values
        }
        build = partial(self._join_placed, frames, placement.values, host, True)
        return placement.sink(host, build)

    def _join_placed(
        self,
        frames: list[Frame],
        placed: dict[int, object],
        host: Any,
        is_own: bool,
        allow_pickle: bool,
    ) -> object:
        """`host` has the memory of each frame that isn't `placed`: its library's, or a caller's."""
        values: list[object] = []
        try:
            for index, frame in enumerate(frames):
                library = library_of(frame.form)
                if index in placed:
                    values.append(placed[index])
                elif is_own:
                    values.append(library.adopt(frame, host[index]))
                else:
                    values.append(library.share(frame, host[index]))
            return self._join(values, allow_pickle)
        except Exception as error:
            _raise_named(error)

    def _read(self, header: bytes) -> None:
        raise NotImplementedError

    def _frames(self, with_shapes: bool) -> list[Frame]:
        raise NotImplementedError

    def _copy_from(self, data: bytes, start: int, allow_pickle: bool) -> object:
        raise NotImplementedError

    def _host_sink(self) -> Sink:
        raise NotImplementedError

    def _sink_in(self, target: Destination) -> Sink:
        raise NotImplementedError

    def _join(self, values: list[object], allow_pickle: bool) -> object:
        """Make the message from each frame's value."""
        raise NotImplementedError


def _allocate_run(nbytes: int) -> Array:
    return empty((nbytes,), BYTE) if nbytes < LARGE_FRAME else allocate((nbytes,), BYTE)


class SinglePlan(BasePlan):
    """A message that is one array, or one bytes object."""

    def _read(self, header: bytes) -> None:
        self._adopt(read_single(header))

    def _adopt(self, frame: Frame) -> None:
        self._frame = frame
        self._large_from = 1
        self.nbytes = frame.nbytes
        self.foreign_device = None if frame.form.is_on_host else frame.form.device

    def describe(self) -> tuple[Shape | None, Any, str | None]:
        """The dtype is that of what would arrive, or just its name if it can't be made here."""
        form = self._frame.form
        library = library_of(form)
        if isinstance(library, BlobLibrary):
            return None, None, None
        try:
            dtype = library.public_dtype(form.dtype)
        except (SerializationError, ProtocolError):
            dtype = _dtype_name(form.dtype)
        return self._frame.shape, dtype, form.device

    def fits_plainly(self, target: Any) -> bool:
        into: Destination = target
        memory, form = into.memory, self._frame.form
        if memory is None or form.is_fortran or self.nbytes != size_of(memory.data):
            return False
        if form.library == "bytes" or form.library == "bytearray":
            return True
        is_same_dtype = form.library != "str" and form.dtype == memory.dtype
        return is_same_dtype and self._frame.shape == shape_of(memory.data)

    def _frames(self, with_shapes: bool) -> list[Frame]:
        return [self._frame]

    def _join(self, values: list[object], allow_pickle: bool) -> object:
        return values[0]

    def _copy_from(self, data: bytes, start: int, allow_pickle: bool) -> object:
        return library_of(self._frame.form).copy(self._frame, data, start)

    def _host_sink(self) -> Sink:
        frame = self._frame
        form = frame.form
        if not frame.nbytes:
            return flat_sink(self, [], None, None)
        if form.numeric is None or len(frame.shape) > MAX_NUMPY_DIMENSIONS:
            return flat_sink(self, [library_of(form).allocate(frame.nbytes)], None, None)
        shape = frame.shape[::-1] if form.is_fortran else frame.shape
        if frame.nbytes >= ALIGNED_FROM:
            block, offset = take_block(frame.nbytes)
            flat = array_in(block, offset, shape, form.numeric)
        else:
            flat = empty(shape, form.numeric)
        return flat_sink(self, [flat], flat.T if form.is_fortran else flat, None)

    def _sink_in(self, target: Destination) -> Sink:
        if target.memory is None:
            raise _mismatch("one array or bytes", f"is a {type(target.out).__name__}")
        array = self._fitted(target.memory)
        target.begin_writing()
        if not target.is_on_host:
            return sink_in(target, array)
        if not self.nbytes:
            return flat_sink(self, [], target.out, target)
        if is_flat(array):
            return flat_sink(self, [array], target.out, target)
        return StridedSink(self, array, target)

    def _fitted(self, memory: Exported) -> Any:
        """`out`, seen so that its C order is the order on the wire. Raises BufferMismatch."""
        frame, array = self._frame, memory.data
        form = frame.form
        if form.library == "bytes" or form.library == "bytearray":
            if array.nbytes != self.nbytes:
                raise _mismatch(f"{self.nbytes} bytes", f"has {array.nbytes} bytes")
            if not is_fillable(array) and dtypes.has_padding(array.dtype):
                raise _mismatch("plain bytes", "is a record array with padding")
            return array
        if form.library == "str":
            message = "a string"
        elif (
            frame.shape == array.shape
            and self.nbytes == array.nbytes
            and (form.dtype == memory.dtype or _are_same(form.dtype, memory.dtype))
        ):
            return array.T if form.is_fortran else array
        else:
            message = f"an array of shape {frame.shape} and dtype {_dtype_name(form.dtype)}"
        raise _mismatch(message, f"has shape {array.shape} and dtype {_dtype_name(memory.dtype)}")


def _are_same(spec: DtypeSpec, other: DtypeSpec) -> bool:
    try:
        return dtypes.resolve(spec) == dtypes.resolve(other)
    except (SerializationError, ProtocolError):
        return False


def _dtype_name(spec: DtypeSpec) -> str:
    try:
        return dtypes.extension_name(spec) or str(dtypes.resolve(spec))[:400]
    except (SerializationError, ProtocolError):
        return quote_peer(spec).strip("'")


def _mismatch(message: str, out: str) -> BufferMismatch:
    return BufferMismatch(
        f"the message is {message}, but out {out}. It stays queued: "
        "take it with recv, or with recv_into and a matching out"
    )


class TreePlan(BasePlan):
    """Any other message: a structure, and the frames that it refers to."""

    def _read(self, header: bytes) -> None:
        tree = self._tree = read_tree(header)
        self.nbytes = tree.nbytes
        self.foreign_device = tree.foreign_device
        self._large_from = LARGE_FRAME
        if tree.nbytes > COPY_BUDGET:
            sizes = [frame.nbytes for frame in tree.frames(False) if frame.nbytes < LARGE_FRAME]
            if sum(sizes) > COPY_BUDGET:
                self._large_from = MEDIUM_FRAME

    def _frames(self, with_shapes: bool) -> list[Frame]:
        return self._tree.frames(with_shapes)

    def _join(self, values: list[object], allow_pickle: bool) -> object:
        if self._tree.has_twins:
            for index, original in enumerate(_originals_of(self._frames(True))):
                if original != index:
                    values[index] = _own_copy(values[original])
        return decode(self._tree, values, allow_pickle)

    def _copy_from(self, data: bytes, start: int, allow_pickle: bool) -> object:
        values: list[Any] = self._tree.frames(True)
        for index in range(len(values)):
            frame = values[index]
            values[index] = library_of(frame.form).copy(frame, data, start)
            start += frame.nbytes
        return self._join(values, allow_pickle)

    def _host_sink(self) -> Sink:
        if self._tree.has_twins and (sink := self._sink_with_twins(None)) is not None:
            return sink
        if self.nbytes < self._large_from:
            return flat_sink(self, [_allocate_run(self.nbytes)] if self.nbytes else [], None, None)
        return flat_sink(self, self._allocate(self._frames(False), {}), None, None)

    def _sink_in(self, target: Destination) -> Sink:
        if target.leaves is None:
            raise BufferMismatch(
                "the message is not a single plain array or bytes, so it can't fill out. "
                "It stays queued: take it with recv, or give an out of the same structure"
            )
        try:
            plans, originals = self._plans_of_frames()
            outline = Outline(self._tree)
            frames = {path: outline.frame_at(path) for path in target.leaves}
            elsewhere = outline.occurrences - Counter(frames.values())
            leaves = [
                Leaf(path, leaf, frames[path], frames[path] not in elsewhere)
                for path, leaf in target.leaves.items()
            ]
            for leaf in leaves:
                _check_fit(plans[leaf.frame], leaf)
        except (BufferMismatch, MemoryError):
            raise
        except Exception as error:
            raise mismatch((), f"the message can't be read here ({error!a:.300})") from error
        return TreeSink(plans, originals, leaves, target.rest, partial(is_, target), self._joiner())

    def _gpu_sink(self, target: Destination) -> Sink | None:
        return self._sink_with_twins(target) or BasePlan._gpu_sink(self, target)

    def _sink_with_twins(self, target: Destination | None) -> Sink | None:
        """One that copies twins piece by piece. On the host, that pays only for large frames."""
        tree = self._tree
        is_small = tree.nbytes < max(_RUN_BYTES, tree.frame_count * MEDIUM_FRAME)
        if not tree.has_twins or (is_small and target is None):
            return None
        try:
            plans, originals = self._plans_of_frames()
        except (SerializationError, ProtocolError):
            return None  # An ordinary sink goes on to report it.
        serves = partial(_serves_alike, self, target)
        return TreeSink(plans, originals, [], target, serves, self._joiner())

    def _plans_of_frames(self) -> tuple[list[Plan], list[int]]:
        """Each frame as a message of its own, and the index of the frame that has its bytes."""
        frames = self._frames(True)
        originals = _originals_of(frames)
        return [_plan_of(frames[index]) for index in originals], originals

    def _joiner(self) -> Callable[[list[object], bool], object]:
        return partial(_join_values, self._tree)


def _originals_of(frames: list[Frame]) -> list[int]:
    originals = list(range(len(frames)))
    twins: Counter[int] = Counter()
    for index, frame in enumerate(frames):
        if frame.form.is_twin:
            original = frame.shape[0] if len(frame.shape) == 1 and not frame.nbytes else None
            if type(original) is not int or not 0 <= original < index:
                raise malformed("a twin names no earlier frame")
            twins[original] += 1
            if originals[original] != original or twins[original] > MOST_TWINS:
                raise malformed("a frame has too many twins")
            originals[index] = original
    return originals


def _own_copy(value: Any) -> object:
    if not isinstance(value, np.ndarray):
        return deepcopy(value)
    copy = allocate(value.shape, value.dtype, "F" if np.isfortran(value) else "C")
    copy[...] = value
    return copy.view(type(value))


def _plan_of(frame: Frame) -> Plan:
    if frame.form.numeric is None:
        count_items(frame.shape)
    else:
        check_size(frame, frame.form.itemsize)
    plan = SinglePlan.__new__(SinglePlan)
    plan._adopt(frame)
    return plan


def _check_fit(plan: Any, leaf: Leaf) -> None:
    assert leaf.target.memory is not None
    try:
        plan._fitted(leaf.target.memory)
    except BufferMismatch as error:
        reason = str(error).partition(". It stays")[0]
        raise mismatch(leaf.path, reason.replace("the message is", "the message has", 1)) from None


def _serves_alike(plan: Plan, own: Destination | None, other: Any) -> bool:
    if other.out is not None:
        return False
    if own is None:
        return plan.fits_host(other)
    return own.is_like(other)


def _join_values(tree: Tree, values: list[object], allow_pickle: bool) -> object:
    try:
        return decode(tree, values, allow_pickle)
    except Exception as error:
        _raise_named(error)
