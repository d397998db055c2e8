"""Arrays in shared segments, which `move=True` hands over without a copy.

A segment lives as long as any process has it mapped, and only a publisher reuses one. A process
can move it on only while it holds the segment's descriptor, and only a share of the descriptors go
to that.
"""

import operator
import os
import resource
import sys
import threading
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeAlias, TypeVar, overload

import numpy as np
import numpy.typing as npt

from msgxfer.arrays import torch
from msgxfer.errors import ProtocolError
from msgxfer.refusal import Unsupported
from msgxfer.system import memfd

IS_AVAILABLE = sys.platform == "linux"
try:
    from msgxfer.transports.shm import _mapping
except ImportError:
    IS_AVAILABLE = False
if TYPE_CHECKING:
    Mapping = _mapping.Mapping
else:
    Mapping = _mapping.Mapping if IS_AVAILABLE else object

_Shape: TypeAlias = SupportsIndex | Iterable[SupportsIndex]
_Scalar = TypeVar("_Scalar", bound=np.generic)

NO_DESCRIPTOR = -1

_MOST_DESCRIPTORS = 1024
_RECENT_SEGMENTS = 32
_RECENT_BYTES = 2**30


class Segment(Mapping):
    descriptor = NO_DESCRIPTOR

    def keep(self, descriptor: int) -> None:
        """Take over the descriptor, and close it if it isn't needed or can't be afforded."""
        may_keep = not self.is_private and len(_held) < _budget()
        # In one step, since two threads may receive the same segment.
        if may_keep and vars(self).setdefault("descriptor", descriptor) == descriptor:
            _held.add(descriptor)
        else:
            os.close(descriptor)

    def stop_moving(self) -> None:
        """Give up what it takes to move it: the descriptor, and a place among the recent."""
        _recent.pop(self, None)
        self.__del__()

    def __del__(self) -> None:
        descriptor, self.descriptor = self.descriptor, NO_DESCRIPTOR
        if descriptor != NO_DESCRIPTOR:
            _held.discard(descriptor)
            os.close(descriptor)


_held: set[int] = set()
_mapped: weakref.WeakValueDictionary[tuple[int, int], Segment] = weakref.WeakValueDictionary()
# Oldest first, each with the connection that it last travelled on.
_recent: dict[Segment, object] = {}
_recent_lock = threading.Lock()


@overload
def shared_empty(shape: _Shape) -> npt.NDArray[np.float64]: ...
@overload
def shared_empty(
    shape: _Shape, dtype: type[_Scalar] | np.dtype[_Scalar]
) -> npt.NDArray[_Scalar]: ...
@overload
def shared_empty(shape: _Shape, dtype: npt.DTypeLike) -> npt.NDArray[Any]: ...
@overload
def shared_empty(shape: _Shape, dtype: object) -> Any: ...
def shared_empty(shape: _Shape, dtype: Any = float) -> Any:
    """Like `numpy.empty`, but `send(..., move=True)` hands the array over without a copy.

    With a torch dtype it is a tensor. Where shared memory can't be had, or its descriptors are
    used up, the array is an ordinary one, and moving it copies.
    """
    if type(dtype).__module__ == "torch":
        try:
            kind = torch.type_of(dtype)
        except Unsupported as reason:
            raise TypeError(str(reason)) from None
        return torch.TorchLibrary().wrap(shared_empty(shape, kind.numpy_dtype), kind.spec)
    dtype = np.dtype(dtype)
    if dtype.hasobject:
        raise TypeError(f"an array of dtype {dtype} holds references, so it can't be shared")
    lengths = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
    # NumPy checks the arguments, and its allocation fails where the memory couldn't be had.
    ordinary = np.empty(lengths, dtype)
    if not (IS_AVAILABLE and ordinary.nbytes and len(_held) < _budget()):
        return ordinary
    try:
        segment = open_segment(memfd.create("msgxfer-array", ordinary.nbytes))
    except OSError:
        return ordinary
    return np.ndarray(ordinary.shape, ordinary.dtype, segment)  # type: ignore[arg-type]


def read_only_segment(size: int) -> Segment | None:
    """One that no process it is moved to can change. None where that can't be had."""
    if not IS_AVAILABLE:
        return None
    try:
        descriptor = memfd.create("msgxfer-value", size)
        try:
            segment = Segment(descriptor, size)
            os.fchmod(descriptor, 0o400)
            segment.keep(os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY))
        finally:
            os.close(descriptor)
    except OSError:
        return None
    return None if segment.descriptor == NO_DESCRIPTOR else segment


def open_segment(descriptor: int) -> Segment:
    """Take over a descriptor, and map its memory unless that is mapped already."""
    try:
        status = os.fstat(descriptor)
        identity = status.st_dev, status.st_ino
        segment = _mapped.get(identity)
        if segment is None:
            memfd.check_safe_to_map(descriptor)
            if not status.st_size:
                raise ProtocolError("a shared segment is empty")
            segment = _mapped[identity] = Segment(descriptor, status.st_size)
    except BaseException:
        os.close(descriptor)
        raise
    segment.keep(descriptor)
    return segment


def segment_of(buffer: object) -> Segment | None:
    """The segment that an array or a memoryview lies in."""
    owner = buffer
    while isinstance(owner, (np.ndarray, memoryview)):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if isinstance(owner, Segment):
        return owner
    if owner is None or owner is buffer:
        return None
    # A tensor doesn't tell whose memory it has.
    segments = [each() for each in _mapped.valuerefs()]
    return next((s for s in segments if s and 0 <= s.offset_of(buffer) < s.size), None)


def keep_mapped(segments: list[Segment], connection: object) -> None:
    """Mapping a segment afresh costs more than copying it, and a moved one often comes back."""
    # Never waits: a forked child may have inherited the lock held.
    if not _recent_lock.acquire(blocking=False):
        return
    try:
        count = len(_recent)
        for segment in segments:
            _recent.pop(segment, None)
            _recent[segment] = connection
        if len(_recent) == count:
            return
        most = min(_RECENT_SEGMENTS, _budget() // 2)
        total = 0
        for rank, segment in enumerate(reversed(list(_recent))):
            total += segment.size
            if rank >= most or (rank and total > _RECENT_BYTES):
                _recent.pop(segment, None)
    finally:
        _recent_lock.release()


def forget_recent(connection: object | None = None) -> None:
    """Stop keeping the segments of one connection mapped, or those of all."""
    for segment, owner in _recent.copy().items():
        if connection is None or owner is connection:
            _recent.pop(segment, None)


def _budget() -> int:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _MOST_DESCRIPTORS if limit < 0 else min(_MOST_DESCRIPTORS, limit // 4)
