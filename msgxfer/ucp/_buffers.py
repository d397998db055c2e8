"""Any contiguous buffer as flat bytes, since ucx-py ignores dtypes and shapes."""

import math
import sys
from pickle import PickleBuffer
from typing import Any

import numpy as np

from msgxfer.gpu.layout import flat_array

_BYTE = np.dtype(np.uint8)
_NOT_CONTIGUOUS = (
    "Array must be C or F contiguous: copy it, or use msgxfer's own send and recv_into"
)
_READ_ONLY = "writing to readonly buffer: receive into a writable one, such as a bytearray"


class _DeviceBytes:
    def __init__(self, owner: object, interface: dict[str, Any], nbytes: int) -> None:
        self._owner = owner
        self.nbytes = nbytes
        self.__cuda_array_interface__ = {
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": interface["data"],
            "stream": interface.get("stream"),
            "version": 3,
        }


def flat_bytes(buffer: Any, *, writable: bool = False) -> Any:
    """Return a one-dimensional uint8 array, on the host or a GPU, in the buffer's own memory."""
    if isinstance(buffer, np.ndarray):
        flat = _of_array(buffer)
    elif (interface := getattr(buffer, "__cuda_array_interface__", None)) is not None:
        return _of_device_array(buffer, interface, writable)
    else:
        flat = _of_buffer(buffer)
    if writable and not flat.flags.writeable:
        raise ValueError(_READ_ONLY)
    return flat


def _of_array(array: Any) -> Any:
    if array.dtype.hasobject:
        raise TypeError(f"an array of dtype {array.dtype} holds pointers: serialize it first")
    if not array.flags.forc:
        raise ValueError(_NOT_CONTIGUOUS)
    return np.asarray(array).ravel("A").view(_BYTE)


def _of_buffer(buffer: Any) -> Any:
    try:
        view = memoryview(buffer)
    except TypeError:
        raise TypeError(
            f"a {type(buffer).__name__} has neither the buffer protocol nor "
            "__cuda_array_interface__: serialize it first, or use msgxfer's own send"
        ) from None
    if view.format == "O":
        raise TypeError("the buffer holds pointers: serialize it first")
    if not view.contiguous:
        raise ValueError(_NOT_CONTIGUOUS)
    return np.frombuffer(PickleBuffer(view).raw(), _BYTE)


def _of_device_array(array: Any, interface: dict[str, Any], writable: bool) -> Any:
    if interface.get("mask") is not None:
        raise ValueError("a masked device array isn't plain bytes: pass its data and mask apart")
    if writable and interface["data"][1]:
        raise ValueError(_READ_ONLY)
    itemsize, shape = np.dtype(interface["typestr"]).itemsize, interface["shape"]
    nbytes = math.prod(shape) * itemsize
    if nbytes and (strides := interface.get("strides")) is not None:
        axes = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size > 1]
        if not (_is_packed(axes, itemsize) or _is_packed(axes[::-1], itemsize)):
            raise ValueError(_NOT_CONTIGUOUS)
    # CuPy's interface names the stream of the current GPU and not the array's, and PyTorch's none.
    address, cupy, torch = interface["data"][0], sys.modules.get("cupy"), sys.modules.get("torch")
    if cupy is not None and isinstance(array, cupy.ndarray):
        device = array.data.device_id
        return flat_array(address, nbytes, device, array, cupy.cuda.get_current_stream(device).ptr)
    if torch is not None and isinstance(array, torch.Tensor):
        stream = torch.cuda.current_stream(array.device).cuda_stream
        return flat_array(address, nbytes, array.device.index, array, stream, True)
    return _DeviceBytes(array, interface, nbytes)


def _is_packed(axes: list[tuple[int, int]], step: int) -> bool:
    for size, stride in axes:
        if stride != step:
            return False
        step *= size
    return True
