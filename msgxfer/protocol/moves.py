"""Messages whose arrays travel as references to shared segments.

The header is the same as for a copy, so limits, credit and probes treat both alike. A MOVED record
comes just before the message, and names the frames that are left out of its payload.
"""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import msgpack
import numpy as np

from msgxfer.channels.segments import Segment, segment_of
from msgxfer.codec.moved import SharedFrame
from msgxfer.codec.strided import BYTE, Array, overlaps_itself
from msgxfer.errors import ProtocolError
from msgxfer.frames import encode_frames, parts_of
from msgxfer.gpu.layout import DeviceArray
from msgxfer.header import MAX_DIMENSIONS, MSGPACK_ERRORS
from msgxfer.payload import Part
from msgxfer.protocol import records

MAX_SEGMENTS = 64
MAX_REFERENCES = 256
# What each reference adds to the size that its message is charged for.
REFERENCE_OVERHEAD = 1024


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
        return records.control(records.MOVED, b"", 0, msgpack.packb(self._references))

    def parts(self, *, is_moved: bool) -> list[Part]:
        return parts_of(self._others if is_moved else self._contents)

    def _refer_to(self, index: int, content: Any) -> bool:
        segment = segment_of(content)
        if segment is None or segment.descriptor is None or not content.nbytes:
            return False
        is_new = segment not in self.segments
        if len(self._references) == MAX_REFERENCES or len(self.segments) + is_new > MAX_SEGMENTS:
            return False
        array = np.frombuffer(content, BYTE) if isinstance(content, memoryview) else content
        # The receiver gets a writable array whose items are all its own.
        if not array.flags.writeable or overlaps_itself(array):
            return False
        if is_new:
            self.segments.append(segment)
        offset = array.__array_interface__["data"][0] - segment.address
        if array.flags.c_contiguous:
            layout: tuple[Any, ...] = 1, (array.nbytes,), (1,)
        else:
            layout = array.itemsize, array.shape, array.strides
        self._references.append((index, self.segments.index(segment), offset, *layout))
        self.nbytes += array.nbytes
        return True


def encode_move(obj: object, allow_pickle: bool) -> tuple[bytes, list[Part], int, Move | None]:
    """Like `frames.encode`. If there is a Move, it has the parts."""
    header, contents, nbytes = encode_frames(obj, allow_pickle)
    move = Move(contents)
    # GPU arrays are ordered after their streams now, which a Move would put off.
    if move.segments and not any(isinstance(content, DeviceArray) for content in contents):
        return header, [], nbytes, move
    return header, move.parts(is_moved=False), nbytes, None


class Moved:
    """A MOVED record that has been read."""

    def __init__(self, body: bytes, courier: Courier | None) -> None:
        if courier is None:
            raise ProtocolError("a MOVED record came on a connection without shared memory")
        references = _parse(body)
        self.nbytes = sum(itemsize * math.prod(shape) for *_, itemsize, shape, _ in references)
        self.surcharge = REFERENCE_OVERHEAD * len(references)
        self.frames: dict[int, SharedFrame] = {}
        self.failure: OSError | None = None
        try:
            segments = courier.take()
        except OSError as error:
            self.failure = error
            return
        for index, number, *layout in references:
            if number >= len(segments) or index in self.frames:
                raise ProtocolError("a reference repeats a frame, or names no segment")
            self.frames[index] = SharedFrame(_view(segments[number], *layout))


def _parse(body: bytes) -> Sequence[tuple[Any, ...]]:
    try:
        references: Sequence[tuple[Any, ...]] = msgpack.unpackb(
            body, use_list=False, max_array_len=MAX_REFERENCES, max_map_len=0
        )
        for index, number, offset, itemsize, shape, strides in references:
            counts = (index, number, offset, itemsize - 1, *(length - 1 for length in shape))
            if not (
                all(type(value) is int for value in (itemsize, *counts, *shape, *strides))
                and min(counts) >= 0
                and len(shape) == len(strides) <= MAX_DIMENSIONS
            ):
                raise ValueError
        if references:
            return references
    except MSGPACK_ERRORS:
        pass
    raise ProtocolError("a MOVED record is malformed")


def _view(
    segment: Segment, offset: int, itemsize: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> Array:
    # In Python's integers, since NumPy's own check can overflow.
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    first = offset + sum(reach for reach in reaches if reach < 0)
    end = offset + itemsize + sum(reach for reach in reaches if reach > 0)
    if first < 0 or end > segment.size or itemsize * math.prod(shape) > segment.size:
        raise ProtocolError("a reference reaches outside its segment")
    try:
        return np.ndarray(shape, np.dtype((np.void, itemsize)), segment, offset, strides)
    except (ValueError, TypeError, OverflowError) as error:
        raise ProtocolError(f"a reference describes no array: {error}") from None
