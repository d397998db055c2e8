"""Checked headers: where a payload lands, and how it becomes the message."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec

import numpy as np

from msgxfer.arrays import dtypes
from msgxfer.arrays.base import Exported
from msgxfer.arrays.strided import BYTE, Array, address_of, aligned_copy, aligned_empty, is_flat
from msgxfer.buffers import ALIGNED_FROM, ALIGNMENT, allocate
from msgxfer.codec import blobs, decoder, libraries
from msgxfer.codec.landings import FlatLanding, Memory, StridedLanding, TreeLanding, view_of
from msgxfer.codec.moved import SharedFrame
from msgxfer.codec.placement import Placement, landing_in
from msgxfer.errors import (
    BufferMismatch,
    DeviceError,
    ProtocolError,
    SerializationError,
    quote_peer,
)
from msgxfer.gpu.layout import DeviceArray
from msgxfer.header import (
    SINGLE_PREFIX,
    DtypeSpec,
    Form,
    Shape,
    Table,
    Tree,
    malformed,
    read_single,
    unreadable,
)
from msgxfer.payload import Landing
from msgxfer.refusal import cannot_rebuild

LARGE_FRAME = 64 * 2**10
"""From this size up, a frame lands in its final memory. Smaller ones are copied out of a run."""

MEDIUM_FRAME = 16 * 2**10
COPY_BUDGET = 8 * 2**20
"""Small frames are all copied in one step. Past this many bytes, medium ones count as large."""

_RUN_BYTES = 2**20
_CACHED_PLANS = 512
_CACHED_HEADER_BYTES = 256
_NUMPY_DIMENSIONS = 32 if np.__version__.startswith("1.") else 64

_Arguments = ParamSpec("_Arguments")


def _with_named_errors(make: Callable[_Arguments, object]) -> Callable[_Arguments, object]:
    """Blame the header for whatever NumPy, msgpack or a built-in type rejects."""

    @functools.wraps(make)
    def checked(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> object:
        try:
            return make(*args, **kwargs)
        except (SerializationError, ProtocolError, DeviceError):
            raise
        except (MemoryError, RecursionError) as error:
            raise cannot_rebuild(f"it raised {type(error).__name__}") from error
        except Exception as error:
            raise unreadable(error) from error

    return checked


def _allocate_frame(library: str | None, nbytes: int) -> Memory:
    if library is None and nbytes < LARGE_FRAME:
        return np.empty(nbytes, BYTE)
    if nbytes >= MEDIUM_FRAME and library in blobs.BINARY:
        return blobs.allocate(library, nbytes)
    if ALIGNED_FROM <= nbytes < LARGE_FRAME:
        return aligned_empty(nbytes)
    return allocate((nbytes,), BYTE)


def _rebuild(form: Form, shape: Shape, memory: Any) -> object:
    if form.library in blobs.LIBRARIES:
        return blobs.rebuild(form.library, memory)
    if len(shape) > _NUMPY_DIMENSIONS:
        raise cannot_rebuild(f"this version of NumPy has no arrays of {len(shape)} dimensions")
    return libraries.rebuild(form, shape, memory)


def _rebuild_in_place(form: Form, shape: Shape, frame: memoryview | SharedFrame) -> object:
    """Like `_rebuild`, in a caller's frame unless that is read-only or misaligned."""
    if isinstance(frame, SharedFrame):
        return frame.rebuild(form, shape)
    if form.library in blobs.LIBRARIES:
        return blobs.rebuild(form.library, frame)
    alignment = ALIGNMENT
    if len(frame) < ALIGNED_FROM:
        alignment = libraries.library_of(form).storage_dtype(form.dtype).alignment
    if frame.readonly or not frame or address_of(frame) % alignment:
        return _rebuild(form, shape, aligned_copy(frame))
    return _rebuild(form, shape, np.frombuffer(frame, BYTE))


def _check_frames(sizes: Sequence[int], frames: Sequence[memoryview]) -> None:
    if len(frames) != len(sizes):
        raise ProtocolError(f"the header describes {len(sizes)} frames, but {len(frames)} came")
    for index, (size, frame) in enumerate(zip(sizes, frames, strict=True)):
        if len(frame) != size:
            raise ProtocolError(f"frame {index} has {len(frame)} bytes, but should have {size}")


class BasePlan:
    __slots__ = ("foreign_device", "nbytes")

    nbytes: int
    foreign_device: str | None
    """A device other than the host on which one of the frames left."""

    def fits_host(self, target: Any) -> bool:
        """Whether `target` leaves every frame on the host, unless it has an `out` for it."""
        if target.device is None:
            return self.foreign_device is None or target.out is not None
        return bool(target.device == "cpu")

    @_with_named_errors
    def from_frames(self, frames: Sequence[memoryview], target: Any, allow_pickle: bool) -> object:
        forms, shapes, sizes = self._frame_table()
        _check_frames(sizes, frames)
        if self.fits_host(target):
            return self._join(list(map(_rebuild_in_place, forms, shapes, frames)), allow_pickle)
        placement = Placement(target, forms, shapes, sizes)
        placement.upload(frames)
        placed = placement.values
        values = [
            placed[index] if index in placed else _rebuild_in_place(*frame)
            for index, frame in enumerate(zip(forms, shapes, frames, strict=True))
        ]
        return self._join(values, allow_pickle)

    def frame_sizes(self) -> Sequence[int]:
        return self._frame_table()[2]

    def _land_on_gpu(self, target: Any) -> Landing | None:
        """None if the message can't be rebuilt anywhere, which a host landing goes on to report."""
        try:
            forms, shapes, sizes = self._frame_table()
            placement = Placement(target, forms, shapes, sizes)
        except (SerializationError, ProtocolError):
            return None
        placed = placement.values
        host = {
            index: _allocate_frame(form.library, sizes[index])
            for index, form in enumerate(forms)
            if index not in placed
        }

        @_with_named_errors
        def build(allow_pickle: bool) -> object:
            values = [
                placed[index] if index in placed else _rebuild(form, shapes[index], host[index])
                for index, form in enumerate(forms)
            ]
            return self._join(values, allow_pickle)

        views = {index: view_of(memory) for index, memory in host.items() if sizes[index]}
        return placement.landing(views, build)

    def _frame_table(self) -> tuple[Sequence[Form], Sequence[Shape], Sequence[int]]:
        raise NotImplementedError

    def _join(self, values: list[object], allow_pickle: bool) -> object:
        """Make the message from each frame's value."""
        raise NotImplementedError


class SinglePlan(BasePlan):
    """A message that is one array, or one bytes object."""

    __slots__ = ("_form", "_numeric", "_shape", "plain")

    def __init__(self, header: bytes) -> None:
        form, shape, self.nbytes = read_single(header)
        self._form = form
        self._shape = shape
        self._numeric = form.numeric if len(shape) <= _NUMPY_DIMENSIONS else None
        if form.device == "cpu":
            self.foreign_device = None
            self.plain = self._numeric is not None and form.order == "C"
        else:
            self.foreign_device = form.device
            self.plain = False

    @property
    def shape(self) -> Shape | None:
        return None if self._form.library in blobs.LIBRARIES else self._shape

    @property
    def device(self) -> str | None:
        return None if self._form.library in blobs.LIBRARIES else self._form.device

    @property
    def dtype(self) -> Any:
        """The dtype of what would arrive, or just its name if it can't be made here."""
        form = self._form
        if form.numeric is not None or form.library in blobs.LIBRARIES:
            return form.numeric
        try:
            return libraries.library_of(form).public_dtype(form.dtype)
        except (SerializationError, ProtocolError):
            return _dtype_name(form.dtype)

    def land(self, target: Any) -> Landing:
        if target is not None:
            if target.out is not None:
                return self._land_in(target)
            if not self.fits_host(target) and (landing := self._land_on_gpu(target)):
                return landing
        if self._numeric is None:
            return FlatLanding(self, _allocate_frame(self._form.library, self.nbytes), None)
        if self._form.order == "C":
            array = allocate(self._shape, self._numeric)
            return FlatLanding(self, array, array)
        array = allocate(self._shape, self._numeric, "F")
        return FlatLanding(self, array.T, array)

    def adopt(self, array: Array) -> Landing:
        return FlatLanding(self, array, array)

    @_with_named_errors
    def assemble(self, memories: list[Memory], allow_pickle: bool) -> object:
        return _rebuild(self._form, self._shape, memories[0])

    def _frame_table(self) -> tuple[Sequence[Form], Sequence[Shape], Sequence[int]]:
        return [self._form], [self._shape], [self.nbytes]

    def _join(self, values: list[object], allow_pickle: bool) -> object:
        return values[0]

    def _land_in(self, target: Any) -> Landing:
        out = target.out
        memory: Exported = target.memory
        array = memory.data
        if self._form.library in blobs.BINARY:
            if array.nbytes != self.nbytes:
                raise _mismatch(f"{self.nbytes} bytes", f"has {array.nbytes} bytes")
            if dtypes.has_padding(array.dtype):
                raise _mismatch("plain bytes", "is a record array with padding")
        elif self.shape != array.shape or self.nbytes != array.nbytes or not self._same(memory):
            raise _mismatch(
                self._summary(), f"has shape {array.shape} and dtype {_dtype_name(memory.dtype)}"
            )
        elif self._form.order == "F":
            array = array.T
        if isinstance(array, DeviceArray):
            return landing_in(target, array)
        if not self.nbytes:
            return FlatLanding(self, array, out, out)
        if is_flat(array):
            return FlatLanding(self, np.frombuffer(array, BYTE), out, out)
        return StridedLanding(self, array, out)

    def _same(self, memory: Exported) -> bool:
        if memory.dtype == self._form.dtype:
            return True
        try:
            return dtypes.resolve(self._form.dtype) == dtypes.resolve(memory.dtype)
        except (SerializationError, ProtocolError):
            return False

    def _summary(self) -> str:
        if self.shape is None:
            return "a string"
        return f"an array of shape {self._shape} and dtype {_dtype_name(self._form.dtype)}"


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


class _Segment(NamedTuple):
    """One large frame, or a run of small ones, which has no library."""

    nbytes: int
    frame_count: int
    library: str | None


def _segments(table: Table) -> list[_Segment]:
    forms, sizes, nbytes = table.forms, table.sizes, table.nbytes
    if nbytes < LARGE_FRAME or (nbytes <= _RUN_BYTES and max(sizes) < LARGE_FRAME):
        return [_Segment(nbytes, len(sizes), None)] if sizes else []
    large = LARGE_FRAME
    if nbytes > COPY_BUDGET and sum(size for size in sizes if size < large) > COPY_BUDGET:
        large = MEDIUM_FRAME
    segments = []
    run_bytes = run_count = 0
    for form, size in zip(forms, sizes, strict=True):
        # Runs are kept short so that each can be freed as soon as its frames are copied out.
        if run_count and (size >= large or run_bytes >= _RUN_BYTES):
            segments.append(_Segment(run_bytes, run_count, None))
            run_bytes = run_count = 0
        if size >= large:
            segments.append(_Segment(size, 1, form.library))
        else:
            run_bytes += size
            run_count += 1
    if run_count:
        segments.append(_Segment(run_bytes, run_count, None))
    return segments


def _copy_out(
    run: memoryview, forms: Sequence[Form], shapes: Sequence[Shape], sizes: Sequence[int]
) -> list[object]:
    """Give each frame of a run its own memory."""
    values: list[object] = []
    ndarray = np.ndarray
    start = 0
    for form, shape, size in zip(forms, shapes, sizes, strict=True):
        dtype = form.numeric
        if dtype is not None and form.order == "C" and len(shape) <= _NUMPY_DIMENSIONS:
            array: Array = ndarray(shape, dtype, run, start)
            if array.nbytes != size:
                raise malformed(f"a shape doesn't fit its frame of {size} bytes")
            if size < ALIGNED_FROM:
                values.append(array.copy())
            else:
                values.append(ndarray(shape, dtype, aligned_copy(run[start : start + size])))
        elif form.library in blobs.LIBRARIES:
            values.append(blobs.rebuild(form.library, run[start : start + size]))
        else:
            values.append(_rebuild(form, shape, aligned_copy(run[start : start + size])))
        start += size
    return values


class TreePlan(BasePlan):
    """Any other message: a structure, and the frames that it refers to."""

    __slots__ = ("_segments", "_tree")

    shape = dtype = device = None
    plain = False

    def __init__(self, header: bytes) -> None:
        self._tree = Tree(header)
        table = self._tree.table()
        self._segments = tuple(_segments(table))
        self.nbytes = table.nbytes
        self.foreign_device = table.foreign_device

    def land(self, target: Any) -> Landing:
        if target is not None:
            if target.out is not None:
                raise BufferMismatch(
                    "the message is not a single plain array or bytes, so it can't fill out. "
                    "It stays queued: take it with recv"
                )
            if not self.fits_host(target) and (landing := self._land_on_gpu(target)):
                return landing
        memories = [_allocate_frame(library, nbytes) for nbytes, _, library in self._segments]
        return TreeLanding(self, memories)

    def adopt(self, array: Array) -> Landing:
        raise TypeError("only a plain message can adopt an array")

    @_with_named_errors
    def assemble(self, memories: list[Any], allow_pickle: bool) -> object:
        """Make the message from what landed, which empties `memories`."""
        values: list[object] = []
        if memories:
            table = self._tree.table_with_shapes()
            forms, shapes, sizes = table.forms, table.shapes, table.sizes
            memories.reverse()
            for _, frame_count, library in self._segments:
                first = len(values)
                if library is None:
                    run = slice(first, first + frame_count)
                    values += _copy_out(memories.pop().data, forms[run], shapes[run], sizes[run])
                else:
                    values.append(_rebuild(forms[first], shapes[first], memories.pop()))
        return self._join(values, allow_pickle)

    def _frame_table(self) -> tuple[Sequence[Form], Sequence[Shape], Sequence[int]]:
        table = self._tree.table_with_shapes()
        return table.forms, table.shapes, table.sizes

    def _join(self, values: list[object], allow_pickle: bool) -> object:
        return decoder.decode(self._tree.structure, values, allow_pickle)


_plans: dict[bytes, SinglePlan | TreePlan] = {}


def read_plan(header: bytes) -> SinglePlan | TreePlan:
    """Check a header from outside. Raises ProtocolError and nothing else."""
    if len(header) > _CACHED_HEADER_BYTES:
        return SinglePlan(header) if header[:3] == SINGLE_PREFIX else TreePlan(header)
    plan = _plans.get(header)
    if plan is None:
        plan = SinglePlan(header) if header[:3] == SINGLE_PREFIX else TreePlan(header)
        if len(_plans) >= _CACHED_PLANS:
            _plans.clear()
        _plans[header] = plan
    return plan
