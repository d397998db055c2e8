"""Matching the arrays of a receive's `out` with the frames of its message."""

from collections import Counter
from typing import Any

from msgxfer.arrays import dtypes
from msgxfer.arrays.base import Exported
from msgxfer.arrays.memory import is_fillable
from msgxfer.codec.paths import Outline, Path, mismatch
from msgxfer.codec.placement import Placement
from msgxfer.codec.targets import Destination
from msgxfer.errors import (
    BufferMismatch,
    DeviceError,
    ProtocolError,
    SerializationError,
    quote_peer,
)
from msgxfer.gpu.layout import DeviceArray, extent_of
from msgxfer.header import DtypeSpec, Frame, Tree, check_size, count_items
from msgxfer.sink import Plan, Sink


class _Misfit(Exception):
    """Its arguments say what the message has, and what `out` has."""


def sink_in_array(plan: Plan, frame: Frame, target: Destination) -> Sink:
    """For a message that is one frame. Raises BufferMismatch."""
    try:
        if target.memory is None:
            raise _Misfit("one array or bytes", f"is a {type(target.out).__name__}")
        array = _fitted(frame, target.memory)
    except _Misfit as misfit:
        raise BufferMismatch(
            "the message is {}, but out {}. It stays queued: ".format(*misfit.args)
            + "take it with recv, or with recv_into and a matching out"
        ) from None
    placement = Placement(plan, [frame], target)
    placement.use_out(0, array)
    return _begin(placement, target)


def sink_in_container(plan: Plan, tree: Tree, target: Destination) -> Sink:
    """For any other message. Raises BufferMismatch or DeviceError."""
    if target.leaves is None:
        raise BufferMismatch(
            "the message is not a single plain array or bytes, so it can't fill out. "
            "It stays queued: take it with recv, or give an out of the same structure"
        )
    try:
        frames, outline = tree.frames(True), Outline(tree)
        indices = {path: outline.frame_at(path) for path in target.leaves}
        for path, keys in target.state_dicts.items():
            outline.check_has_only(path, keys)
        # By frame, the arrays that want its bytes. Those that are tied count once.
        wanted: dict[int, dict[object, Any]] = {}
        for path, (_, memory) in target.leaves.items():
            array = _fitted_at(path, frames[indices[path]], memory)
            places = wanted.setdefault(indices[path], {})
            places[extent_of(array), array.shape, array.strides] = array
        elsewhere = set(outline.occurrences - Counter(indices.values()))
        placement = Placement(plan, frames, target)
        _place(placement, wanted, elsewhere)
        for path, (leaf, _) in target.leaves.items():
            if indices[path] not in elsewhere:
                placement.values.setdefault(indices[path], leaf)
        if plan.foreign_device is not None:
            placement.allocate_on_gpu()
    except (BufferMismatch, DeviceError, MemoryError):
        raise
    except Exception as error:
        raise mismatch((), f"the message can't be read here ({error!a:.300})") from error
    sink = _begin(placement, target)
    sink.grafts = [
        (path, leaf)
        for path, (leaf, _) in target.leaves.items()
        if placement.values.get(indices[path]) is not leaf
    ]
    return sink


def dtype_name(spec: DtypeSpec) -> str:
    try:
        return dtypes.extension_name(spec) or str(dtypes.resolve(spec))[:400]
    except (SerializationError, ProtocolError):
        return quote_peer(spec).strip("'")


def _begin(placement: Placement, target: Destination) -> Sink:
    sink = placement.finish()
    target.begin_writing()
    return sink


def _place(placement: Placement, wanted: dict[int, dict[object, Any]], elsewhere: set[int]) -> None:
    """A frame lands in `out` if just one array wants it. Otherwise it is copied there at the end.

    A cancelled receive hands on what has landed, so nothing may overwrite that.
    """
    contested = _overlapping([array for arrays in wanted.values() for array in arrays.values()])
    for index in sorted(wanted):
        first, *others = wanted[index].values()
        if others or index in elsewhere or id(first) in contested:
            for array in (first, *others):
                placement.repeat_in_out(index, array)
        else:
            placement.use_out(index, first)


def _overlapping(arrays: list[Any]) -> set[int]:
    """The ids of those that may share memory with another."""
    spans = [
        (array.device if type(array) is DeviceArray else -1, *extent_of(array), id(array))
        for array in arrays
        if array.nbytes
    ]
    found: set[int] = set()
    reach, reacher = (-2, 0), 0
    for device, low, high, number in sorted(spans):
        if (device, low) < reach:
            found |= {number, reacher}
        if (device, high) > reach:
            reach, reacher = (device, high), number
    return found


def _fitted_at(path: Path, frame: Frame, memory: Exported) -> Any:
    if frame.form.numeric is None:
        count_items(frame.shape)
    else:
        check_size(frame, frame.form.itemsize)
    try:
        return _fitted(frame, memory)
    except _Misfit as misfit:
        raise mismatch(path, "the message has {}, but out {}".format(*misfit.args)) from None


def _fitted(frame: Frame, memory: Exported) -> Any:
    """The array of `out`, seen so that its C order is the order on the wire."""
    form, array = frame.form, memory.data
    if form.library == "bytes" or form.library == "bytearray":
        if array.nbytes != frame.nbytes:
            raise _Misfit(f"{frame.nbytes} bytes", f"has {array.nbytes} bytes")
        if not is_fillable(array) and dtypes.has_padding(array.dtype):
            raise _Misfit("plain bytes", "is a record array with padding")
        return array
    if form.library == "str":
        has = "a string"
    elif (
        frame.shape == array.shape
        and frame.nbytes == array.nbytes
        and (form.dtype == memory.dtype or _are_same(form.dtype, memory.dtype))
    ):
        return array.T if form.is_fortran else array
    else:
        has = f"an array of shape {frame.shape} and dtype {dtype_name(form.dtype)}"
    raise _Misfit(has, f"has shape {array.shape} and dtype {dtype_name(memory.dtype)}")


def _are_same(spec: DtypeSpec, other: DtypeSpec) -> bool:
    try:
        return dtypes.resolve(spec) == dtypes.resolve(other)
    except (SerializationError, ProtocolError):
        return False
