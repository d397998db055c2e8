"""Messages whose arrays travel as references to shared segments.

The header is the same as for a copy, so limits, credit and probes treat both alike. A MOVED record
comes just before the message, and names the frames that are left out of its payload.
"""

import math
from functools import lru_cache
from typing import Any

import msgpack
import numpy as np

from msgxfer.arrays.base import BYTE, Array
from msgxfer.arrays.strided import overlaps_itself
from msgxfer.errors import ProtocolError
from msgxfer.frames import parts_of
from msgxfer.gpu.layout import DeviceArray
from msgxfer.payload import MAX_DIMENSIONS
from msgxfer.protocol.channel import Channel, ChannelContext
from msgxfer.protocol.incoming import Incoming
from msgxfer.protocol.outgoing import Outgoing
from msgxfer.protocol.records import MAX_BODY_BYTES, Field, control
from msgxfer.protocol.wire import Contiguous
from msgxfer.sink import Plan, SharedFrames, Sink
from msgxfer.system.packing import MSGPACK_ERRORS, Packer
from msgxfer.transports.shm import segments
from msgxfer.transports.shm.doorbell import MAX_DESCRIPTORS, Doorbell
from msgxfer.transports.shm.segments import NO_DESCRIPTOR, Segment, segment_of

MOVED = 16
_DOORBELL_BYTE = b"\1"

MAX_REFERENCES = 256
# What each reference adds to the size that its message is charged for.
REFERENCE_OVERHEAD = 1024

_CACHED_BYTES = 128
_MALFORMED = (*MSGPACK_ERRORS, OverflowError)


class MoveChannel(Channel):
    name = "moved"
    kinds = dict.fromkeys([MOVED], Field.BODY)

    def __init__(self, context: ChannelContext, doorbell: Doorbell) -> None:
        self._doorbell = doorbell

    def share(self, contents: list[Any]) -> SharedFrames | None:
        move = _Move(self, contents)
        # GPU arrays are ordered after their streams when their parts are made, which this puts off.
        return move if move.segments and DeviceArray not in map(type, contents) else None

    def begin_send(self, outgoing: Outgoing, records: list[Contiguous]) -> None:
        move = outgoing.shared
        if not isinstance(move, _Move):
            return
        if self._doorbell.give(_DOORBELL_BYTE, [each.descriptor for each in move.segments]):
            segments.keep_mapped(move.segments, self)
            records.append(move.record())
            outgoing.set_parts(parts_of(move.others), move)
        else:
            outgoing.set_parts(parts_of(move.contents), None)

    def on_record(
        self, kind: int, value: int, body: bytes, message: Incoming | None
    ) -> SharedFrames:
        references = _parse_short(body) if len(body) <= _CACHED_BYTES else _parse(body)
        moved = _Moved(self, references)
        try:
            moved.find_frames(self._take_segments())
        except OSError as error:
            moved.failure = error
        return moved

    def close(self) -> None:
        segments.forget_recent(self)

    def _take_segments(self) -> list[Segment]:
        passed = self._doorbell.take(_DOORBELL_BYTE, "segments")
        try:
            taken = [segments.open_segment(passed.numbers.pop(0)) for _ in passed.numbers.copy()]
        finally:
            passed.close()
        segments.keep_mapped(taken, self)
        return taken


class _Move(SharedFrames):
    """The frames of an outgoing message that lie in segments."""

    def __init__(self, channel: Channel, contents: list[Any]) -> None:
        self.nbytes = 0
        self.segments: list[Segment] = []
        self.contents = contents
        self.channel = channel
        self._references: list[tuple[Any, ...]] = []
        self.others = [each for at, each in enumerate(contents) if not self._refer_to(at, each)]
        self.surcharge = REFERENCE_OVERHEAD * len(self._references)

    def record(self) -> bytes:
        packer = Packer(MAX_BODY_BYTES)
        packer.literal(tuple(self._references))
        return control(MOVED, b"", 0, packer.packed())

    def _refer_to(self, index: int, content: Any) -> bool:
        segment = segment_of(content)
        if segment is None or segment.descriptor == NO_DESCRIPTOR or not content.nbytes:
            return False
        is_new = segment not in self.segments
        if len(self._references) == MAX_REFERENCES or len(self.segments) + is_new > MAX_DESCRIPTORS:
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


class _Moved(SharedFrames):
    """The frames that a MOVED record names."""

    def __init__(self, channel: Channel, references: list["_Reference"]) -> None:
        self.nbytes = sum([reference.nbytes for reference in references])
        self.surcharge = REFERENCE_OVERHEAD * len(references)
        self.failure: OSError | None = None
        self.channel = channel
        self._references = references
        self._frames: dict[int, Array] = {}

    def find_frames(self, passed: list[Segment]) -> None:
        for reference in self._references:
            if reference.segment >= len(passed) or reference.frame in self._frames:
                raise ProtocolError("a reference repeats a frame, or names no segment")
            self._frames[reference.frame] = reference.view(passed[reference.segment])

    def new_sink(self, plan: Plan) -> Sink:
        if self.failure is not None:
            raise self.failure
        return plan.sink_around(self._frames)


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
