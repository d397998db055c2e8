"""CuPy arrays, and any other GPU array that speaks DLPack or `__cuda_array_interface__`.

They all arrive as CuPy arrays. CuPy is imported only when there is such an array.
"""

import ctypes
import math
import operator
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from msgxfer.arrays import dtypes
from msgxfer.arrays.base import Exported, exported
from msgxfer.arrays.dtypes import Dtype
from msgxfer.gpu import cuda
from msgxfer.gpu.layout import DeviceArray, packed_strides
from msgxfer.header import Form, Shape
from msgxfer.refusal import Unsupported, type_name

_DLPACK_CUDA_DEVICES = (2, 13)
_DLPACK_VERSIONED = b"dltensor_versioned"
_DLPACK_FLAGS_OFFSET = 8 + 2 * ctypes.sizeof(ctypes.c_void_p)
_DLPACK_READ_ONLY_OR_COPIED = 0b11

_capsule_is = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def export(obj: Any, *, writable: bool) -> Exported | None:
    """Returns None if it is no GPU array. Nothing is waited for."""
    try:
        array = _describe(obj, writable)
    except Unsupported:
        raise
    except Exception as error:
        name = type_name(type(obj))
        raise Unsupported(f"this {name} failed to export its memory ({error!r})") from error
    if array is None:
        return None
    return exported("cupy", dtypes.describe(array.dtype), f"cuda:{array.device}", array)


def require_cupy() -> Any:
    try:
        return cuda.cupy()
    except ImportError as error:
        reason = f"it is on a GPU, and CuPy can't be imported. {cuda.INSTALL_CUPY}"
        raise Unsupported(reason) from error


def empty(form: Form, shape: Shape, dtype: Dtype, place: cuda.Place) -> tuple[object, DeviceArray]:
    """An uninitialised array from CuPy's current allocator."""
    cupy = cuda.cupy()
    stream = place.stream or cupy.cuda.Stream.null
    with cuda.using(cupy.cuda.Device(place.device).id, stream):
        memory = None
        if form.library == "cupy" and dtype.isnative:
            # It left from a GPU, so let CuPy hold it even if it can't compute with the dtype.
            memory = cupy.cuda.alloc(math.prod(shape) * dtype.itemsize)
        array = cupy.ndarray(shape, dtype, memory, None, form.order)
    return array, _from_cupy(array, stream.ptr)


def _describe(obj: Any, writable: bool) -> DeviceArray | None:
    cupy: Any = sys.modules.get("cupy")
    if hasattr(cupy, "ndarray") and isinstance(obj, cupy.ndarray):
        if type(obj) is not cupy.ndarray and not writable:
            raise Unsupported(f"{type_name(type(obj))} is a subclass of cupy.ndarray")
        return _from_cupy(obj, cupy.cuda.get_current_stream(obj.data.device_id).ptr)
    if isinstance(obj, type):
        return None
    # DLPack comes first, since it can name dtypes such as bfloat16.
    if hasattr(type(obj), "__dlpack__") and hasattr(type(obj), "__dlpack_device__"):
        kind, device = obj.__dlpack_device__()
        return _from_dlpack(obj, device, writable) if kind in _DLPACK_CUDA_DEVICES else None
    interface = _interface_of(obj)
    return _from_interface(obj, interface, writable) if isinstance(interface, Mapping) else None


def _interface_of(obj: object) -> Any:
    """Skips `__getattr__`, with which a dict of settings may raise anything, or add a key."""
    try:
        return type(obj).__getattribute__(obj, "__cuda_array_interface__")
    except AttributeError:
        return None


def _from_cupy(array: Any, stream: int) -> DeviceArray:
    data = array.data
    return DeviceArray(
        data.ptr, array.shape, array.strides, array.dtype, data.device_id, stream, array
    )


def _read_only() -> Unsupported:
    return Unsupported("it is read-only")


def _from_dlpack(obj: Any, device: int, writable: bool) -> DeviceArray:
    cupy = require_cupy()
    with cupy.cuda.Device(device):
        # The producer makes this stream wait for its work. `cupy.from_dlpack(obj)` would name
        # the current stream, and tie that to the producer's.
        stream = cupy.cuda.Stream(non_blocking=True)
        try:
            capsule = obj.__dlpack__(stream=stream.ptr, max_version=(1, 0))
        except TypeError:
            capsule = obj.__dlpack__(stream=stream.ptr)
        if writable and not _may_be_written(obj, capsule):
            raise _read_only()
        array = cupy.from_dlpack(capsule)
    if array.data.device_id != device:  # Managed memory is always said to be on device 0.
        with cupy.cuda.Device(device):
            ready = stream.record()
        with cupy.cuda.Device(array.data.device_id):
            stream = cupy.cuda.Stream(non_blocking=True)
            cupy.cuda.runtime.streamWaitEvent(stream.ptr, ready.ptr)
    return replace(_from_cupy(array, stream.ptr), owner=(array, stream))


def _may_be_written(obj: Any, capsule: object) -> bool:
    """CuPy itself ignores DLPack's flags, and the first version of DLPack has none."""
    if not _capsule_is(capsule, _DLPACK_VERSIONED):
        interface = _interface_of(obj)
        return interface is None or not interface["data"][1]
    tensor = _capsule_pointer(capsule, _DLPACK_VERSIONED)
    flags = ctypes.c_uint64.from_address(tensor + _DLPACK_FLAGS_OFFSET).value
    return not flags & _DLPACK_READ_ONLY_OR_COPIED


def _from_interface(obj: Any, interface: Mapping[str, Any], writable: bool) -> DeviceArray:
    """`cupy.asarray` would block until the array's stream is done."""
    api = require_cupy().cuda
    if interface.get("mask") is not None:
        raise Unsupported("it is a GPU array with a mask")
    address, read_only = interface["data"]
    if writable and read_only:
        raise _read_only()
    dtype = _interface_dtype(interface)
    shape = tuple(map(operator.index, interface["shape"]))
    given = interface.get("strides")
    strides = packed_strides(shape, dtype.itemsize) if given is None else given
    strides = tuple(map(operator.index, strides))
    if len(strides) != len(shape) or min(shape, default=0) < 0:
        raise Unsupported("its __cuda_array_interface__ has an impossible shape or strides")
    if not math.prod(shape):
        return DeviceArray(0, shape, strides, dtype, api.Device().id, None, obj)
    device = api.UnownedMemory(address, 0, obj).device_id if address else -1
    if device < 0:
        raise Unsupported("its __cuda_array_interface__ points at memory that CUDA doesn't know")
    # Before version 3 there was no way to name a stream, so the current one is the best guess.
    stream = interface.get("stream", api.get_current_stream(device).ptr)
    return DeviceArray(operator.index(address), shape, strides, dtype, device, stream, obj)


def _interface_dtype(interface: Mapping[str, Any]) -> Dtype:
    dtype: Dtype = np.dtype(interface["typestr"])
    fields = interface.get("descr") or []
    if dtype.kind == "V" and any(field[0] for field in fields):
        record: Dtype = np.lib.format.descr_to_dtype(fields)
        if record.itemsize != dtype.itemsize:
            raise Unsupported("its __cuda_array_interface__ has a descr that doesn't fit typestr")
        dtype = record
    if dtype.hasobject:
        raise Unsupported("it is a GPU array of pointers")
    return dtype
