"""Messages whose arrays travel as references to shared segments.

The header is the same as for a copy, so limits, credit and probes treat both alike. A MOVED record
comes just before the message, and names the frames that are left out of its payload.
"""

import math
from functools import lru_cache
from typing import Any, Protocol

import msgpack
import numpy as np

from msgxfer.arrays.base import BYTE, Array
from msgxfer.arrays.strided import overlaps_itself
from msgxfer.channels.segments import NO_DESCRIPTOR, Segment, segment_of
from msgxfer.errors import ProtocolError
from msgxfer.frames import encode_frames, parts_of
from msgxfer.gpu.layout import DeviceArray
from msgxfer.header import MAX_DIMENSIONS
from msgxfer.packing import MSGPACK_ERRORS, Packer
from msgxfer.payload import Part
from msgxfer.protocol import records

MAX_SEGMENTS = 64
MAX_REFERENCES = 256
# What each reference adds to the size that its message is charged for.
REFERENCE_OVERHEAD = 1024

_CACHED_BYTES = 128
_MALFORMED = (*MSGPACK_ERRORS, OverflowError)


class Courier(Protocol):
    """Carries segments beside the wire, in the order of the records that use them."""

    def give(self, moved: list[Segment]) -> bool: ...

    def take(self) -> list[Segment]: ...


class Move:
    """An outgoing message with shared arrays in it."""

    def __init__(self, contents: list[Any]) -> None:
        self.nbytes = 0
        self.segments: list[Segment] = []
        self._references: list[tuple[Any, ...]] = []
        self._others: list[Any] = []
        self._contents = contents
        for index, content in enumerate(contents):
            if not self._refer_to(index, content):
                self._others.append(content)

    @property
    def surcharge(self) -> int:
        return REFERENCE_OVERHEAD * len(self._references)

    def record(self) -> bytes:
        packer = Packer(records.MAX_BODY_BYTES)
        packer.literal(tuple(self._references))
        return records.control(records.MOVED, b"", 0, packer.packed())

    def parts(self, *, is_moved: bool) -> list[Part]:
        contents = self._others if is_moved else self._contents
        return parts_of(contents) if contents else []

    def _refer_to(self, index: int, content: Any) -> bool:
        segment = segment_of(content)
        if segment is None or segment.descriptor == NO_DESCRIPTOR or not content.nbytes:
            return False
        is_new = segment not in self.segments
        if len(self._references) == MAX_REFERENCES or len(self.segments) + is_new > MAX_SEGMENTS:
            return False
        array = np.frombuffer(content, BYTE) if isinstance(content, memoryview) else content
        flags = array.flags
        # The receiver gets a writable array whose items are all its own.
        if not flags.writeable or (not flags.c_contiguous and overlaps_itself(array)):
            return False
        if is_new:
            self.segments.append(segment)
        offset = segment.offset_of(array)
        if flags.c_contiguous:
            layout: tuple[Any, ...] = 1, (array.nbytes,), (1,)
        else:
            layout = array.itemsize, array.shape, array.strides
        self._references.append((index, self.segments.index(segment), offset, *layout))
        self.nbytes += array.nbytes
        return True


def encode_move(obj: Any, allow_pickle: bool) -> tuple[bytes, list[Part], int, Move | None]:
    """Like `frames.encode`. If there is a Move, it has the parts."""
    header, contents, nbytes = encode_frames(obj, allow_pickle)
    move = Move(contents)
    # GPU arrays are ordered after their streams now, which a Move would put off.
    if move.segments and DeviceArray not in map(type, contents):
        return header, [], nbytes, move
    return header, move.parts(is_moved=False), nbytes, None


class Moved:
    """A MOVED record that has been read."""

    def __init__(self, body: bytes, courier: Courier | None) -> None:
        if courier is None:
            raise ProtocolError("a MOVED record came on a connection without shared memory")
        references = _parse_short(body) if len(body) <= _CACHED_BYTES else _parse(body)
        self.nbytes = sum([reference.nbytes for reference in references])
        self.surcharge = REFERENCE_OVERHEAD * len(references)
        self.frames: dict[int, Array] = {}
        self.failure: OSError | None = None
        try:
            segments = courier.take()
        except OSError as error:
            self.failure = error
            return
        for reference in references:
            if reference.segment >= len(segments) or reference.frame in self.frames:
                raise ProtocolError("a reference repeats a frame, or names no segment")
            self.frames[reference.frame] = reference.view(segments[reference.segment])


class _Reference:
    def __init__(self, fields: Any) -> None:
        self.frame, self.segment, offset, itemsize, shape, strides = fields
        numbers = (self.frame, self.segment, offset, itemsize, *shape, *strides)
        if set(map(type, numbers)) != {int} or len(shape) > MAX_DIMENSIONS:
            raise ValueError
        if min(self.frame, self.segment) < 0 or itemsize < 1 or min(shape, default=1) < 1:
            raise ValueError
        # In Python's integers, since NumPy's own check of the bounds can overflow.
        reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
        if offset + sum(min(reach, 0) for reach in reaches) < 0:
            raise ValueError
        self.nbytes: int = itemsize * math.prod(shape)
        self._end = offset + itemsize + sum(max(reach, 0) for reach in reaches)
        self._dtype = np.dtype((np.void, itemsize))
        self._offset, self._shape, self._strides = offset, shape, strides

    def view(self, segment: Segment) -> Array:
        if max(self._end, self.nbytes) > segment.size:
            raise ProtocolError("a reference reaches outside its segment")
        try:
            return np.ndarray(self._shape, self._dtype, segment, self._offset, self._strides)  # type: ignore[arg-type]
        except (ValueError, TypeError, OverflowError) as error:
            raise ProtocolError(f"a reference describes no array: {error}") from None


def _parse(body: bytes) -> list[_Reference]:
    try:
        rows = msgpack.unpackb(body, use_list=False, max_array_len=MAX_REFERENCES, max_map_len=0)
        if references := list(map(_Reference, rows)):
            return references
    except _MALFORMED:
        pass
    raise ProtocolError("a MOVED record is malformed")


_parse_short = lru_cache(maxsize=256)(_parse)
