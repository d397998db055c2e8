"""NumPy arrays to and from frames. The adapters of other libraries build on these."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
from numpy import ndarray

from msgxfer.arrays import dtypes
from msgxfer.arrays.dtypes import MAX_NUMPY_DIMENSIONS, NUMERIC_NAMES, Dtype
from msgxfer.arrays.memory import (
    address_of,
    array_in,
    dtype_of,
    empty,
    fill,
    is_contiguous,
    numeric_code,
)
from msgxfer.header import NUMERIC, DtypeSpec, Frame, Order, check_size, malformed
from msgxfer.refusal import cannot_rebuild
from msgxfer.system import buffers
from msgxfer.system.buffers import ALIGNED_FROM, ALIGNMENT

Array: TypeAlias = npt.NDArray[Any]
Memory: TypeAlias = Any
"""Flat memory, in the sense of `arrays.memory`."""

BYTE = np.dtype(np.uint8)
LIBRARY_OF: dict[type, str] = {np.ndarray: "numpy", np.memmap: "numpy", np.recarray: "recarray"}

LARGE_FRAME = 64 * 2**10
"""From this size up, a frame lands in its final memory. Smaller ones may be copied there."""
MEDIUM_FRAME = 16 * 2**10
COPY_BUDGET = 8 * 2**20
"""Small frames are all copied in one step. Past this many bytes, medium ones count as large."""


class Exported:
    """A library's array, in the header's terms."""

    library: str
    dtype: DtypeSpec
    device: str
    data: Any
    """An ndarray or a DeviceArray of the same memory, shape and strides.

    Its dtype may just be one of the same width.
    """
    on_write: Callable[[], None] | None
    """Tells the library that the memory was written behind its back."""
    hold: Callable[[], object] | None
    """Keeps the memory valid while its result lives. Raises BufferMismatch if it has moved."""


def exported(library: str, dtype: DtypeSpec, device: str, data: Any) -> Exported:
    made = Exported.__new__(Exported)  # Compiled, this is much quicker than calling the class.
    made.library, made.dtype, made.device, made.data = library, dtype, device, data
    made.on_write = made.hold = None
    return made


def export(array: Array, library: str) -> Exported:
    """`array` holds no objects."""
    dtype = dtype_of(array)
    spec = NUMERIC_NAMES.get(numeric_code(dtype)) or dtypes.describe(dtype)
    return exported(library, spec, "cpu", array if type(array) is ndarray else np.asarray(array))


def order_of(array: Array) -> Order:
    return "C" if is_contiguous(array) or not array.flags.f_contiguous else "F"


def is_flat(array: Array) -> bool:
    """Whether the array's memory is exactly its bytes on the wire."""
    dtype = dtype_of(array)
    return is_contiguous(array) and (numeric_code(dtype) >= 0 or not dtypes.has_padding(dtype))


def aligned_empty(nbytes: int) -> Array:
    """Quicker than the pool for many short frames."""
    if nbytes < ALIGNED_FROM:
        return empty((nbytes,), BYTE)
    block = empty((nbytes + ALIGNMENT - 1,), BYTE)
    return array_in(block, ALIGNMENT - 1 - (address_of(block) - 1) % ALIGNMENT, (nbytes,), BYTE)


class Library:
    """Turns received frames into one library's values. This class makes plain NumPy arrays.

    All but `allocate` raise SerializationError when the library or the dtype is missing here.
    """

    def storage_dtype(self, spec: DtypeSpec) -> Dtype:
        """The NumPy dtype of the array that `wrap` takes."""
        if (dtype := NUMERIC.get(spec)) is not None:
            return dtype
        dtype = dtypes.resolve(spec)
        if dtype.hasobject or dtype.subdtype is not None:
            raise malformed("a frame's dtype holds objects, or is a bare subarray")
        return dtype

    def public_dtype(self, spec: DtypeSpec) -> Any:
        """The `dtype` attribute of what `wrap` returns."""
        return self.storage_dtype(spec)

    def wrap(self, array: Array, spec: DtypeSpec) -> object:
        """Return the library's array, in the same memory."""
        return array

    def allocate(self, nbytes: int) -> Memory:
        """Memory for one frame to land in, which then goes to `adopt`."""
        return aligned_empty(nbytes) if nbytes < LARGE_FRAME else buffers.allocate((nbytes,), BYTE)

    def adopt(self, frame: Frame, memory: Memory) -> object:
        return self.view(frame, memory)

    def copy(self, frame: Frame, source: Memory, start: int) -> object:
        """The value of a frame whose bytes are in `source`, in memory of its own."""
        form = frame.form
        if form.numeric is None or form.is_fortran or frame.nbytes >= ALIGNED_FROM:
            memory = aligned_empty(frame.nbytes)
            fill(memory, source, start)
            return self.view(frame, memory)
        _check(frame, form.itemsize)
        array = empty(frame.shape, form.numeric)
        fill(array, source, start)
        return array

    def share(self, frame: Frame, data: memoryview) -> object:
        """The value of a frame in a caller's own memory, unless that is read-only or misaligned."""
        alignment = ALIGNMENT
        if len(data) < ALIGNED_FROM:
            alignment = self.storage_dtype(frame.form.dtype).alignment
        if data.readonly or not data or address_of(data) % alignment:
            return self.copy(frame, data, 0)
        return self.view(frame, np.frombuffer(data, BYTE))

    def view(self, frame: Frame, memory: Array) -> object:
        """The value of a frame in `memory`, which is its bytes, writable and aligned."""
        form = frame.form
        dtype = self.storage_dtype(form.dtype) if form.numeric is None else form.numeric
        _check(frame, dtype.itemsize)
        return self.wrap(np.ndarray(frame.shape, dtype, memory, 0, None, form.order), form.dtype)


class RecordLibrary(Library):
    def wrap(self, array: Array, spec: DtypeSpec) -> object:
        return array.view(np.recarray)


def _check(frame: Frame, itemsize: int) -> None:
    check_size(frame, itemsize)
    if len(frame.shape) > MAX_NUMPY_DIMENSIONS:
        raise cannot_rebuild(
            f"this version of NumPy has no arrays of {len(frame.shape)} dimensions"
        )
