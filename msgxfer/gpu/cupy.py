"""CuPy arrays, and any other GPU array that speaks DLPack or `__cuda_array_interface__`.

They all arrive as CuPy arrays. CuPy is imported only when there is such an array.
"""

import math
import operator
import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from msgxfer.arrays import dtypes
from msgxfer.arrays.base import Exported, exported
from msgxfer.arrays.dtypes import Dtype
from msgxfer.gpu import cuda, dlpack
from msgxfer.gpu.layout import DeviceArray, packed_strides
from msgxfer.header import Form, Shape
from msgxfer.refusal import Unsupported, type_name

_LEGACY_DEFAULT_STREAM = 1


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
        raise Unsupported(f"it is on a GPU, and {cuda.why_no_cupy()}") from error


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
        return _from_dlpack(obj, device, writable) if kind in dlpack.CUDA_DEVICES else None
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


def _from_dlpack(obj: Any, device: int, writable: bool) -> DeviceArray:
    is_writable = partial(_interface_is_writable, obj) if writable else None
    array, stream = dlpack.take(require_cupy(), obj, device, is_writable)
    return replace(_from_cupy(array, stream.ptr), owner=(array, stream))


def _interface_is_writable(obj: Any) -> bool:
    interface = _interface_of(obj)
    return interface is not None and not interface["data"][1]


def _from_interface(obj: Any, interface: Mapping[str, Any], writable: bool) -> DeviceArray:
    """`cupy.asarray` would block until the array's stream is done."""
    api = require_cupy().cuda
    if interface.get("mask") is not None:
        raise Unsupported("it is a GPU array with a mask")
    address, read_only = interface["data"]
    if writable and read_only:
        raise Unsupported("it is read-only")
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
    # Numba says None, "nothing to wait for", of arrays that its default stream is still writing.
    stream = stream or _LEGACY_DEFAULT_STREAM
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
