"""Where a receive wants its message: in the caller's `out`, or on a device."""

import gc
import re
import sys
from typing import Any

import numpy as np

from msgxfer.arrays import base
from msgxfer.arrays.base import BYTE, Exported
from msgxfer.arrays.memory import is_contiguous, is_fillable
from msgxfer.arrays.strided import overlaps_itself
from msgxfer.codec import libraries
from msgxfer.codec.paths import (
    WEAK_PROXIES,
    Path,
    has_only_items,
    is_array,
    is_container,
    is_state_dict,
    may_hold_arrays,
    spell,
    walk,
)
from msgxfer.errors import BufferMismatch
from msgxfer.gpu import cuda
from msgxfer.gpu.gate import Gate
from msgxfer.gpu.layout import DeviceArray
from msgxfer.refusal import Unsupported, type_name
from msgxfer.sink import Target

_UNUSABLE = "can't receive into out: "
_DEVICE = re.compile(r"cpu|cuda(:(0|[1-9][0-9]{0,3}))?")


class Destination(Target):
    """`memory` is set if `out` is one array, and `leaves` if it is a container of them."""

    memory: Exported | None
    leaves: dict[Path, tuple[object, Exported]] | None
    state_dicts: dict[Path, Any]
    """The keys of each one in `out`."""
    gate: Gate | None
    """For the arrays of `out` that are on a GPU."""
    current: cuda.Current
    """Where a new GPU array would be allocated."""
    _holds: list[object] | None

    def is_like(self, other: Any) -> bool:
        is_same_device = self.out is None and other.out is None and other.device == self.device
        return is_same_device and self.current.is_like(other.current)

    def begin_writing(self) -> None:
        """Raises BufferMismatch if `out` has been resized."""
        self._holds = self._hold_all()
        self._note_write()

    def check_unmoved(self) -> None:
        if not self.is_simple:
            self._hold_all()

    def end_writing(self) -> None:
        if not self.is_simple:
            self._holds = None
            self._note_write()

    def _memories(self) -> list[Any]:
        return [self.memory] if self.leaves is None else [each for _, each in self.leaves.values()]

    def _hold_all(self) -> list[object]:
        return [memory.hold() for memory in self._memories() if memory.hold is not None]

    def _note_write(self) -> None:
        for memory in self._memories():
            if memory.on_write is not None:
                memory.on_write()


def _destination(
    out: object, memory: Exported | None, device: str | None, current: Any
) -> Destination:
    made = Destination.__new__(Destination)  # Compiled, this is much quicker than a call.
    made.out, made.memory, made.device, made.current = out, memory, device, current
    made.leaves = made.gate = None
    made.is_on_host = device is None or device == "cpu"
    made.is_simple, made.may_fill_early, made.is_torn = True, True, False
    return made


_MODULES = sys.modules
_UNKNOWN = cuda.UNKNOWN
_HOST = _destination(None, None, "cpu", _UNKNOWN)
_NO_GPU_IN_USE = _destination(None, None, None, _UNKNOWN)
_UNASKED = _destination(None, None, None, _UNKNOWN)


def target_on(device: str | None) -> Destination:
    """Check a receive's `device`. Raises ValueError or DeviceError.

    Most messages have no use for the current GPU and stream, so see `with_current_gpu`.
    """
    return _UNASKED if device is None else _on_device(device)


def with_current_gpu(target: Target) -> Target:
    """Call before the receive first waits, or places a GPU array."""
    if target is not _UNASKED:
        return target
    current = _current_gpu()
    return _NO_GPU_IN_USE if current is _UNKNOWN else _destination(None, None, None, current)


def target_in(out: Any) -> Destination:
    """Raises BufferMismatch if `out` could take no message."""
    if out is None:
        raise BufferMismatch("out is None: give an array or a writable buffer, or use recv")
    if is_fillable(out):
        return _destination(out, base.export(out, "numpy"), None, _UNKNOWN)
    if type(out) not in WEAK_PROXIES and is_container(out):
        return _in_container(out)
    memory = _export_writable(out)
    made = _destination(out, memory, None, _UNKNOWN)
    made.is_simple = memory.on_write is None and is_fillable(memory.data)
    if type(memory.data) is DeviceArray:
        made.gate, made.is_on_host = Gate([memory.data]), False
    return made


def _current_gpu() -> Any:
    is_possible = "cupy" in _MODULES or "torch" in _MODULES or "rmm" in _MODULES
    return cuda.current() if is_possible else _UNKNOWN


def _in_container(out: Any) -> Destination:
    leaves: dict[Path, tuple[object, Exported]] = {}
    state_dicts = {}
    with_more = []
    for path, value in walk(out):
        try:
            if is_array(value):
                leaves[path] = value, _export_writable(value)
            elif is_container(value):
                if is_state_dict(value):
                    state_dicts[path] = value.keys()
                if not has_only_items(value):
                    with_more.append((path, value))
            elif may_hold_arrays(value):
                raise _unusable(
                    f"this {type_name(type(value))} may hold arrays, and only those in dicts, "
                    "lists and tuples can be filled. Use one of those, such as a state_dict()"
                )
        except BufferMismatch as error:
            reason = str(error).removeprefix(_UNUSABLE)
            raise BufferMismatch(f"can't receive into out{spell(path)}: {reason}") from None
    # Last, since an attribute may be just another name for an item.
    walked = {id(value): value for _, value in walk(out)} if with_more else {}
    for path, value in with_more:
        if may_hold_arrays(gc.get_referents(value), walked):
            raise BufferMismatch(
                f"can't receive into out{spell(path)}: this {type_name(type(value))} may hold "
                "arrays in its attributes or keys, and only its items can be filled. "
                "Pass a plain dict or list of the arrays that you want"
            )
    if not leaves:
        raise _unusable(f"this {type_name(type(out))} is not a buffer, and holds no array")
    made = _destination(out, None, None, _current_gpu())
    made.leaves, made.state_dicts = leaves, state_dicts
    made.is_on_host = made.is_simple = False
    if on_gpu := [each.data for _, each in leaves.values() if type(each.data) is DeviceArray]:
        made.gate = Gate(on_gpu)
    return made


def _export_writable(out: Any) -> Exported:
    memory = _export(out)
    array = memory.data
    if isinstance(array, DeviceArray):
        if not array.overlaps_itself():
            return memory
    elif not array.flags.writeable:
        raise _unusable("it is read-only. Pass a writable array, such as a copy")
    elif is_contiguous(array) or not overlaps_itself(array):
        return memory
    raise _unusable("its items overlap in memory, as a broadcast array's do. Pass a copy")


def _on_device(device: object) -> Destination:
    if not isinstance(device, str) or not _DEVICE.fullmatch(device):
        raise ValueError(f'device must be None, "cpu", "cuda" or "cuda:N", not {device!r}')
    if device == "cpu":
        return _HOST
    index = None if device == "cuda" else int(device.removeprefix("cuda:"))
    cuda.require(device, index)
    return _destination(None, None, device, cuda.current(index))


def _unusable(reason: str) -> BufferMismatch:
    return BufferMismatch(_UNUSABLE + reason)


def _export(out: Any) -> Exported:
    kind = type(out)  # A proxy would pass `isinstance`.
    if kind in WEAK_PROXIES:
        raise _unusable("it is a weak proxy. Pass the object itself")
    try:
        if issubclass(kind, np.ndarray):
            if out.dtype.hasobject:
                raise _unusable(f"its dtype {out.dtype} holds references. Use recv instead")
            if isinstance(out, np.ma.MaskedArray):
                raise _unusable("it is a masked array. Pass out.data, or use recv instead")
            return base.export(out, "numpy")
        if issubclass(kind, (bytes, bytearray)):
            return base.export(np.frombuffer(out, BYTE), "numpy")
        memory = libraries.export(out, True)
    except Unsupported as reason:
        raise _unusable(f"{reason}. Pass a plain, writable array, or use recv") from None
    if memory is None:
        raise _unusable(
            f"a {type_name(type(out))} is not a buffer. Pass an array, a tensor or a bytearray"
        )
    return memory
