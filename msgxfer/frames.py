"""Objects to and from a header and flat frames of bytes. There is no I/O here.

A connection has an `Encoding` and a `PlanReader` of its own. `serialize` and `deserialize` are the
same codec for users.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from msgxfer.arrays.base import BYTE, COPY_BUDGET, LARGE_FRAME, MEDIUM_FRAME, Array, is_flat
from msgxfer.arrays.memory import flat_view
from msgxfer.arrays.strided import StridedSource, flat_copy
from msgxfer.codec.encoder import Content, Encoder
from msgxfer.codec.plans import PlanReader
from msgxfer.codec.regions import STAGED, empty_region
from msgxfer.codec.targets import target_on, with_current_gpu
from msgxfer.errors import DeviceError, ProtocolError, SerializationError
from msgxfer.gpu import at_once
from msgxfer.gpu.at_once import MOST_AT_ONCE
from msgxfer.gpu.gate import Gate
from msgxfer.gpu.layout import DeviceArray
from msgxfer.gpu.source import lead_with_gate, sources_for
from msgxfer.payload import Part
from msgxfer.refusal import raise_if_interrupted
from msgxfer.sink import Copy, Sink, new_sink
from msgxfer.system.lock import Lock

Encoded: TypeAlias = tuple[bytes, list[Part], int]
"""A header, the payload in parts, and its length."""

_TINY_FRAME = 4096


class Encoding:
    """Encodes messages for one peer. Any number of threads may use it at once."""

    def __init__(self, allow_pickle: bool, poll_seconds: float = 0.0) -> None:
        """A short payload's GPU arrays are copied at once, if `poll_seconds` sees that done."""
        self._allow_pickle = allow_pickle
        self._poll_seconds = poll_seconds
        # For whichever call has the lock. Any other at the same time makes its own.
        self._encoder: Encoder | None = None
        self._lock = Lock()

    def encode(self, obj: Any) -> Encoded:
        """Raises SerializationError or DeviceError."""
        if not self._lock.try_acquire():
            encoded = _encode_with(Encoder(_TINY_FRAME), obj, self._allow_pickle)
        else:
            try:
                # One that has raised isn't used again.
                encoder, self._encoder = self._encoder, None
                if encoder is None:
                    encoder = Encoder(_TINY_FRAME)
                encoded = _encode_with(encoder, obj, self._allow_pickle)
                self._encoder = encoder
            finally:
                self._lock.release()
        contents = encoded[1]
        if not contents or (len(contents) == 1 and type(contents[0]) is bytes):
            return encoded
        poll_seconds = self._poll_seconds if encoded[2] <= MOST_AT_ONCE else 0.0
        return encoded[0], parts_of(contents, poll_seconds), encoded[2]

    def encode_frames(self, obj: Any) -> tuple[bytes, list[Content], int]:
        """Like `encode`, but with each frame's own memory, which `parts_of` makes into parts."""
        return _encode_with(Encoder(0), obj, self._allow_pickle)


def _encode_with(encoder: Encoder, obj: Any, allow_pickle: bool) -> tuple[bytes, list[Any], int]:
    try:
        return encoder.encode(obj, allow_pickle)
    except SerializationError as error:
        raise_if_interrupted(error, partial(_encode_again, obj, allow_pickle))
        raise


def build(sink: Sink, allow_pickle: bool) -> Any:
    """The message in a settled sink. Raises SerializationError or ProtocolError."""
    try:
        return sink.plan.build(sink, allow_pickle)
    except (SerializationError, ProtocolError) as error:
        raise_if_interrupted(error, partial(_build_again, sink, allow_pickle))
        raise


def attach_serialized(error: SerializationError, sink: Sink) -> None:
    """Give the error a copy of the message that couldn't be built, if there is memory for one."""
    try:
        error.serialized = sink.plan.serialized(sink)
    except (MemoryError, DeviceError):
        error.serialized = None


def _encode_again(obj: Any, allow_pickle: bool) -> None:
    Encoder(0).encode(obj, allow_pickle)


def _build_again(sink: Sink, allow_pickle: bool) -> None:
    sink.plan.build(sink, allow_pickle)


def parts_of(contents: list[Any], poll_seconds: float = 0.0) -> list[Part]:
    parts: list[Part] = []
    gate = downloaded = None
    copied = end = taken = 0
    while end < len(contents):
        start, content = end, contents[end]
        kind = type(content)
        end += 1
        if kind is bytes:
            parts.append(content)
        elif kind is DeviceArray:
            # Neighbours share their chunks.
            while end < len(contents) and type(contents[end]) is DeviceArray:
                end += 1
            if gate is None:
                # All in one go, since each poll may hold up the event loop.
                arrays = _on_gpu(contents)
                gate = Gate(arrays)
                downloaded = at_once.download(arrays, gate, poll_seconds) if poll_seconds else None
            if downloaded is None:
                parts += sources_for(contents[start:end], gate)
            elif nbytes := _size_of(contents, start, end):
                parts.append(downloaded[taken : taken + nbytes])
                taken += nbytes
        elif not content.nbytes:
            continue
        elif kind is memoryview:
            parts.append(content)
        elif is_flat(content):
            parts.append(flat_view(content))
        elif content.nbytes < (LARGE_FRAME if copied < COPY_BUDGET else MEDIUM_FRAME):
            parts.append(flat_copy(content))
            copied += content.nbytes
        else:
            parts.append(StridedSource(content))
    if gate is not None and downloaded is None:
        lead_with_gate(parts, gate)
    return parts


def serialize(obj: Any, *, allow_pickle: bool = False) -> tuple[bytes, list[memoryview]]:
    """Return a header, and a flat host buffer for each array or large value in `obj`.

    The frames may share memory with `obj`. GPU arrays are copied to the host, which blocks until
    the work queued on their streams is done. Raises SerializationError or DeviceError.
    """
    header, contents, _ = Encoding(allow_pickle).encode_frames(obj)
    copies = iter(_download(_on_gpu(contents)))
    return header, [next(copies) if isinstance(c, DeviceArray) else _flat(c) for c in contents]


def deserialize(
    header: bytes | bytearray | memoryview,
    frames: Iterable[Any],
    *,
    allow_pickle: bool = False,
    device: str | None = None,
) -> Any:
    """Rebuild what `serialize` was given. Arrays use their frames' memory where they can.

    Raises ProtocolError if the input is malformed, SerializationError if the object can't be
    rebuilt here, and DeviceError if its device is missing.
    """
    target: Any = with_current_gpu(target_on(device))
    if type(header) is not bytes:
        header = bytes(_flat_input(header, "the header"))
    plan = PlanReader().read_plan(header)
    views = [_flat_input(frame, f"frame {index}") for index, frame in enumerate(frames)]
    return build(plan.sink_of(views, target), allow_pickle)


def _download(arrays: list[DeviceArray]) -> list[memoryview]:
    """Each array's bytes in new host memory, blocking until its stream's work is done."""
    buffers = [np.empty(array.nbytes, BYTE) for array in arrays]
    if regions := [empty_region(buffer, STAGED) for buffer in buffers if len(buffer)]:
        sink = new_sink(None, None, regions)  # type: ignore[arg-type]
        Copy(sources_for(arrays, Gate(arrays)), sink).finish_blocking()
    return [buffer.data for buffer in buffers]


def _size_of(contents: list[Any], start: int, end: int) -> int:
    nbytes = 0
    for index in range(start, end):
        array = contents[index]
        nbytes += array.nbytes
    return nbytes


def _on_gpu(contents: list[Content]) -> list[DeviceArray]:
    return [content for content in contents if type(content) is DeviceArray]


def _flat(content: bytes | memoryview | Array) -> memoryview:
    if not isinstance(content, np.ndarray):
        return memoryview(content)
    if not (content.nbytes and is_flat(content)):
        return flat_copy(content)
    # Unlike `flat_view`, this leads back to the array through `obj`.
    return np.frombuffer(content, BYTE).data


def _flat_input(buffer: Any, name: str) -> memoryview:
    try:
        view = memoryview(buffer)
        if view.format == "O":
            raise TypeError("it holds objects")
        return view.cast("B") if view.nbytes else memoryview(b"")
    except (TypeError, ValueError, BufferError) as error:
        raise ProtocolError(f"{name} is not a flat buffer of bytes: {error}") from None
