"""Where a receive wants its message: in the caller's `out`, or on a device."""

import re
import sys
from array import ArrayType
from typing import Any

import numpy as np

from msgxfer.arrays import base
from msgxfer.arrays.base import BYTE, Exported
from msgxfer.arrays.memory import is_contiguous, is_fillable
from msgxfer.arrays.strided import overlaps_itself
from msgxfer.codec import libraries
from msgxfer.codec.paths import Path, is_container, leaves_of, spell
from msgxfer.errors import BufferMismatch
from msgxfer.gpu import cuda, dlpack
from msgxfer.gpu.gate import Gate
from msgxfer.gpu.layout import DeviceArray
from msgxfer.payload import Target
from msgxfer.refusal import Unsupported, type_name

_UNUSABLE = "can't receive into out: "
_DEVICE = re.compile(r"cpu|cuda(:(0|[1-9][0-9]{0,3}))?")


class Destination(Target):
    """`memory` is set when `out` is, and `gate` when that is on a GPU.

    `current` says where a GPU array would be allocated. If `out` is a container, `leaves` has a
    destination for each array in it, and `rest` one for the message's other arrays.
    """

    memory: Exported | None
    gate: Gate | None
    current: cuda.Current
    leaves: "dict[Path, Destination] | None"
    rest: "Destination"

    def is_like(self, other: "Destination") -> bool:
        """Whether new arrays that were allocated for this one will do for the other."""
        is_same_device = other.out is None and other.device == self.device
        return is_same_device and self.current.is_like(other.current)

    def begin_writing(self) -> None:
        """Raises BufferMismatch if `out` has been resized."""
        if self.memory is not None and self.memory.hold is not None:
            self._hold: object = self.memory.hold()
        self.note_write()

    def check_unmoved(self) -> None:
        for each in [self] if self.leaves is None else self.leaves.values():
            if each.memory is not None and each.memory.hold is not None:
                each.memory.hold()

    def end_writing(self) -> None:
        self._hold = None
        self.note_write()

    def note_write(self) -> None:
        if self.memory is not None and self.memory.on_write is not None:
            self.memory.on_write()


def _destination(
    out: object, memory: Exported | None, gate: Gate | None, device: str | None, current: Any
) -> Destination:
    made = Destination.__new__(Destination)  # Compiled, this is much quicker than a call.
    made.out, made.memory, made.gate, made.device, made.current = out, memory, gate, device, current
    made.leaves, made.is_open = None, False
    made.is_on_host = gate is None and (device is None or device == "cpu")
    made.is_plain = memory is None or (memory.on_write is None and is_fillable(memory.data))
    return made


_UNKNOWN = cuda.UNKNOWN
_ANYWHERE = _destination(None, None, None, None, _UNKNOWN)
_HOST = _destination(None, None, None, "cpu", _UNKNOWN)
_OPEN = _destination(None, None, None, None, _UNKNOWN)
_OPEN.is_open = True


def make_target(out: object | None, device: str | None) -> Destination:
    """Check a receive's arguments. Raises BufferMismatch, ValueError or DeviceError."""
    if out is not None:
        return target_in(out)
    if device is not None:
        return _on_device(device)
    if "cupy" not in sys.modules and "torch" not in sys.modules:
        return _ANYWHERE
    current = cuda.current()
    return _ANYWHERE if current is _UNKNOWN else _destination(None, None, None, None, current)


def host_target(device: str | None) -> Destination | None:
    """Like `make_target(None, device)`, but good only for a plan that `fits_host`.

    That spares asking the libraries for their current streams.
    """
    if device is None:
        return _ANYWHERE
    return _HOST if type(device) is str and device == "cpu" else None


def open_target() -> Destination:
    """Like `host_target(None)`, but good for a short GPU message too.

    A GPU library's Python code then runs in mid-read, where a blocking call can't have Ctrl-C land.
    """
    return _OPEN


def target_in(out: Any) -> Destination:
    """Raises BufferMismatch if `out` could take no message."""
    if out is None:
        raise BufferMismatch("out is None: give an array or a writable buffer, or use recv")
    if is_fillable(out):
        return _destination(out, base.export(out, "numpy"), None, None, _UNKNOWN)
    if is_container(out):
        return _in_container(out)
    return _in_other(out, True)


def _in_other(out: Any, is_whole_message: bool) -> Destination:
    memory = _export(out)
    array = memory.data
    if isinstance(array, DeviceArray):
        if not array.overlaps_itself():
            return _destination(out, memory, Gate([array], is_whole_message), None, _UNKNOWN)
    elif not array.flags.writeable:
        raise _unusable("it is read-only. Pass a writable array, such as a copy")
    elif is_contiguous(array) or not overlaps_itself(array):
        return _destination(out, memory, None, None, _UNKNOWN)
    raise _unusable("its items overlap in memory, as a broadcast array's do. Pass a copy")


def _in_container(out: Any) -> Destination:
    leaves = {}
    for path, leaf in leaves_of(out):
        try:
            if _is_array(leaf):
                leaves[path] = target_in(leaf) if is_fillable(leaf) else _in_other(leaf, False)
        except BufferMismatch as error:
            reason = str(error).removeprefix(_UNUSABLE)
            raise BufferMismatch(f"can't receive into out{spell(path)}: {reason}") from None
    dlpack.end_message()
    if not leaves:
        raise _unusable(f"this {type_name(type(out))} is not a buffer, and holds no array")
    made = _destination(out, None, None, None, _UNKNOWN)
    made.leaves, made.rest, made.is_on_host = leaves, make_target(None, None), False
    return made


def _is_array(leaf: object) -> bool:
    if isinstance(leaf, (np.ndarray, memoryview, ArrayType)):
        return True
    return hasattr(type(leaf), "__dlpack__") or hasattr(leaf, "__cuda_array_interface__")


def _on_device(device: object) -> Destination:
    if not isinstance(device, str) or not _DEVICE.fullmatch(device):
        raise ValueError(f'device must be None, "cpu", "cuda" or "cuda:N", not {device!r}')
    if device == "cpu":
        return _HOST
    index = None if device == "cuda" else int(device.removeprefix("cuda:"))
    cuda.require(device, index)
    return _destination(None, None, None, device, cuda.current(index))


def _unusable(reason: str) -> BufferMismatch:
    return BufferMismatch(_UNUSABLE + reason)


def _export(out: object) -> Exported:
    try:
        if isinstance(out, np.ndarray):
            if out.dtype.hasobject:
                raise _unusable(f"its dtype {out.dtype} holds references. Use recv instead")
            if isinstance(out, np.ma.MaskedArray):
                raise _unusable("it is a masked array. Pass out.data, or use recv instead")
            return base.export(out, "numpy")
        if isinstance(out, (bytes, bytearray)):
            return base.export(np.frombuffer(out, BYTE), "numpy")
        memory = libraries.export(out, True)
    except Unsupported as reason:
        raise _unusable(f"{reason}. Pass a plain, writable array, or use recv") from None
    if memory is None:
        raise _unusable(
            f"a {type_name(type(out))} is not a buffer. Pass an array, a tensor or a bytearray"
        )
    return memory
