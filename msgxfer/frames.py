"""Objects to and from a header and flat frames of bytes. There is no I/O here.

`encode` and `make_target` serve the calls, and the module is the protocol's `payload.Codec`.
`serialize` and `deserialize` are the same codec for users.
"""

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from msgxfer.arrays.base import BYTE, COPY_BUDGET, LARGE_FRAME, MEDIUM_FRAME, Array, is_flat
from msgxfer.arrays.memory import flat_view
from msgxfer.arrays.strided import StridedSource, flat_copy
from msgxfer.codec.encoder import Content, Encoder
from msgxfer.codec.placement import download
from msgxfer.codec.plans import read_plan
from msgxfer.codec.targets import host_target, make_target, open_target, target_in
from msgxfer.errors import ProtocolError
from msgxfer.gpu import at_once
from msgxfer.gpu.at_once import MOST_AT_ONCE
from msgxfer.gpu.gate import Gate
from msgxfer.gpu.layout import DeviceArray
from msgxfer.gpu.source import lead_with_gate, sources_for
from msgxfer.header import is_single
from msgxfer.payload import Part

FEATURE = "adapters"
"""The handshake feature for adapted values, twins and tensors in pickles."""

__all__ = [
    "FEATURE",
    "Encoded",
    "deserialize",
    "encode",
    "encode_frames",
    "host_target",
    "is_single",
    "make_target",
    "open_target",
    "parts_of",
    "read_plan",
    "serialize",
    "target_in",
]

Encoded: TypeAlias = tuple[bytes, list[Part], int]
"""A header, the payload in parts, and its length."""

_TINY_FRAME = 4096

_spare_encoder: Encoder | None = None


def encode(
    obj: Any, allow_pickle: bool, has_adapters: bool = True, poll_seconds: float = 0.0
) -> Encoded:
    """A short payload's GPU arrays are copied now, if polling for `poll_seconds` sees that done.

    Raises SerializationError or DeviceError.
    """
    global _spare_encoder
    # No other thread runs within this statement. A call that finds none makes its own.
    encoder, _spare_encoder = _spare_encoder, None
    if encoder is None:
        encoder = Encoder(_TINY_FRAME)
    encoded = encoder.encode(obj, allow_pickle, has_adapters)
    _spare_encoder = encoder
    contents = encoded[1]
    if not contents or (len(contents) == 1 and type(contents[0]) is bytes):
        return encoded
    if encoded[2] > MOST_AT_ONCE:
        poll_seconds = 0.0
    return encoded[0], parts_of(contents, poll_seconds), encoded[2]


def encode_frames(
    obj: Any, allow_pickle: bool, has_adapters: bool = True
) -> tuple[bytes, list[Content], int]:
    """Like `encode`, but with each frame's own memory, which `parts_of` makes into parts."""
    return Encoder(0).encode(obj, allow_pickle, has_adapters)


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
    header, contents, _ = Encoder(0).encode(obj, allow_pickle, True)
    on_gpu = _on_gpu(contents)
    copies = iter(download(on_gpu) if on_gpu else ())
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
    target = make_target(None, device)
    if type(header) is not bytes:
        header = bytes(_flat_input(header, "the header"))
    plan = read_plan(header)
    views = [_flat_input(frame, f"frame {index}") for index, frame in enumerate(frames)]
    return plan.from_frames(views, target, allow_pickle)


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
