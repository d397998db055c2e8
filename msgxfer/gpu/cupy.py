"""CuPy arrays, and any other GPU array that speaks DLPack or `__cuda_array_interface__`.

They all arrive as CuPy arrays. CuPy is imported only when there is such an array.
"""

import math
import operator
import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from msgxfer.arrays import dtypes
from msgxfer.arrays.base import Exported, exported
from msgxfer.arrays.dtypes import NUMERIC_NAMES, Dtype
from msgxfer.arrays.memory import numeric_code
from msgxfer.gpu import cuda, dlpack, driver
from msgxfer.gpu.layout import DeviceArray, flat_array, packed_strides
from msgxfer.header import Frame
from msgxfer.refusal import Unsupported, type_name

_modules: dict[str, Any] = sys.modules
_plain_class: Any = None


def is_cupy_array(obj: object) -> bool:
    """Whether it is of exactly CuPy's own class, once `export` has seen that."""
    return type(obj) is _plain_class


def export(obj: Any, writable: bool) -> Exported | None:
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
    dtype = NUMERIC_NAMES.get(numeric_code(array.dtype)) or dtypes.describe(array.dtype)
    return exported("cupy", dtype, f"cuda:{array.device}", array)


def require_cupy() -> Any:
    try:
        return cuda.cupy()
    except ImportError as error:
        raise Unsupported(f"it is on a GPU, and {cuda.why_no_cupy()}") from error


def empty(frame: Frame, dtype: Dtype, place: cuda.Place) -> tuple[object, DeviceArray]:
    """An uninitialised array from CuPy's current allocator, and its bytes."""
    try:
        api = cuda.api()
    except ImportError as error:
        raise RuntimeError(cuda.why_no_cupy()) from error
    current = api.getDevice()
    device = current if place.device is None else place.device
    stream = place.stream or api.null_stream
    handle = stream.ptr
    if device == current and api.get_current_stream().ptr == handle:
        array = _empty_here(api, frame, dtype, place.allocate or api.alloc)
    else:
        with cuda.using(device, stream):
            array = _empty_here(api, frame, dtype, place.allocate or api.alloc)
    data = array.data
    return array, flat_array(data.ptr, frame.nbytes, data.device_id, array, handle)


def _empty_here(api: cuda.Api, frame: Frame, dtype: Dtype, allocate: Any) -> Any:
    memory = None
    if frame.form.library == "cupy" and dtype.isnative:
        # It left from a GPU, so let CuPy hold it even if it can't compute with the dtype.
        memory = allocate(frame.nbytes)
    return api.ndarray(frame.shape, dtype, memory, None, frame.form.order)


def _describe(obj: Any, writable: bool) -> DeviceArray | None:
    global _plain_class
    cupy: Any = _modules.get("cupy")
    _plain_class = getattr(cupy, "ndarray", None)
    if _plain_class is not None and isinstance(obj, _plain_class):
        if type(obj) is not _plain_class and not writable:
            raise Unsupported(f"{type_name(type(obj))} is a subclass of cupy.ndarray")
        return _from_cupy(obj, cuda.api().get_current_stream(obj.data.device_id).ptr, obj)
    if isinstance(obj, type):
        return None
    if type(obj) is DeviceArray:
        return obj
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


def _from_cupy(array: Any, stream: int, owner: object) -> DeviceArray:
    data = array.data
    return DeviceArray(
        data.ptr, array.shape, array.strides, array.dtype, data.device_id, stream, owner
    )


def _from_dlpack(obj: Any, device: int, writable: bool) -> DeviceArray:
    is_writable = partial(_interface_is_writable, obj) if writable else None
    array, stream = dlpack.take(require_cupy(), obj, device, is_writable)
    return _from_cupy(
        array, driver.LEGACY_STREAM if stream is None else stream.ptr, (array, stream)
    )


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
    device = driver.started().device_holding(address) if address else None
    if device is None:
        raise Unsupported("its __cuda_array_interface__ points at memory that CUDA doesn't know")
    # Before version 3 there was no way to name a stream, so the current one is the best guess.
    stream = interface.get("stream", api.get_current_stream(device).ptr)
    # Numba says None, "nothing to wait for", of arrays that its default stream is still writing.
    stream = stream or driver.LEGACY_STREAM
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
