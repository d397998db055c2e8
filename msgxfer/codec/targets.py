"""Where a receive wants its message: in the caller's `out`, or on a device."""

import re

import numpy as np

from .. import arrays
from ..arrays import numpy as numpy_arrays
from ..arrays.base import Exported
from ..errors import BufferMismatch, DeviceError
from .refusal import Unsupported, type_name
from .strided import BYTE, overlaps_itself

_DEVICE = re.compile(r"cpu|cuda(:(0|[1-9][0-9]{0,3}))?")


class Target:
    """`memory` is set when `out` is. A `device` of None leaves each array on its kind of device."""

    __slots__ = ("device", "memory", "out")

    def __init__(self, out: object | None, memory: Exported | None, device: str | None) -> None:
        self.out = out
        self.memory = memory
        self.device = device


_ANYWHERE = Target(None, None, None)
_HOST = Target(None, None, "cpu")


def make_target(out: object | None, device: str | None) -> Target:
    """Check a receive's arguments. Raises BufferMismatch, ValueError or DeviceError."""
    if device is not None:
        _check_device(device)
    if out is None:
        return _ANYWHERE if device is None else _HOST
    memory = _export(out)
    if not memory.data.flags.writeable:
        raise _unusable("it is read-only. Pass a writable array, such as a copy")
    if overlaps_itself(memory.data):
        raise _unusable("its items overlap in memory, as a broadcast array's do. Pass a copy")
    return Target(out, memory, device)


def _check_device(device: object) -> None:
    if not isinstance(device, str) or not _DEVICE.fullmatch(device):
        raise ValueError(f'device must be None, "cpu", "cuda" or "cuda:N", not {device!r}')
    if device != "cpu":
        raise missing_device(device)


def missing_device(device: str) -> DeviceError:
    return DeviceError(f'the device {device!a} is not available here. Receive with device="cpu"')


def _unusable(reason: str) -> BufferMismatch:
    return BufferMismatch(f"can't receive into out: {reason}")


def _export(out: object) -> Exported:
    try:
        if isinstance(out, np.ndarray):
            if out.dtype.hasobject:
                raise _unusable(f"its dtype {out.dtype} holds references. Use recv instead")
            if isinstance(out, np.ma.MaskedArray):
                raise _unusable("it is a masked array. Pass out.data, or use recv instead")
            return numpy_arrays.export(out)
        if isinstance(out, (bytes, bytearray)):
            return numpy_arrays.export(np.frombuffer(out, BYTE))
        memory = arrays.export(out, writable=True)
    except Unsupported as reason:
        raise _unusable(str(reason)) from None
    if memory is None:
        raise _unusable(
            f"a {type_name(type(out))} is not a buffer. Pass an array, a tensor or a bytearray"
        )
    return memory
