"""Objects to and from a header and flat frames of bytes. There is no I/O here.

`encode`, `read_plan` and `make_target` serve the protocol, through the interfaces in `payload`.
`serialize` and `deserialize` are the same codec for users.
"""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from msgxfer.arrays.strided import Array, StridedSource, flat_copy, flat_view, is_flat
from msgxfer.codec import blobs, libraries, plans, registry
from msgxfer.codec.encoder import NUMERIC_FORMS, Content, Encoder, content_of, frame_of
from msgxfer.codec.placement import download
from msgxfer.codec.plans import COPY_BUDGET, LARGE_FRAME, MEDIUM_FRAME, read_plan
from msgxfer.codec.targets import make_target
from msgxfer.errors import ProtocolError
from msgxfer.gpu.gate import Gate
from msgxfer.gpu.layout import DeviceArray
from msgxfer.gpu.source import lead_with_gate, sources_for
from msgxfer.header import MAX_SINGLE_BYTES, pack_single
from msgxfer.payload import Part
from msgxfer.refusal import Unsupported

__all__ = [
    "deserialize",
    "encode",
    "encode_frames",
    "make_target",
    "parts_of",
    "read_plan",
    "serialize",
]

_TINY_FRAME = 4096
_NEVER_ARRAYS = frozenset({dict, list, tuple, str, int, float, bool, type(None)})


def encode(obj: Any, allow_pickle: bool) -> tuple[bytes, list[Part], int]:
    """Return the header, the payload in parts, and its length.

    Raises SerializationError or DeviceError.
    """
    if type(obj) is np.ndarray:
        form = NUMERIC_FORMS.get(id(obj.dtype))
        if form is not None and obj.flags.c_contiguous:
            nbytes = obj.nbytes
            return (
                pack_single(form, obj.shape, nbytes),
                [obj.data.cast("B")] if nbytes else [],
                nbytes,
            )
    header, contents, nbytes = _encode(obj, allow_pickle, _TINY_FRAME)
    return header, parts_of(contents) if nbytes else [], nbytes


def encode_frames(obj: Any, allow_pickle: bool) -> tuple[bytes, list[Content], int]:
    """Like `encode`, but with each frame's own memory, which `parts_of` makes into parts."""
    return _encode(obj, allow_pickle, 0)


def parts_of(contents: list[Content]) -> list[Part]:
    parts: list[Part] = []
    gate = None
    copied = 0
    runs: Iterable[tuple[type, Iterable[Any]]] = itertools.groupby(contents, type)
    for kind, run in runs:
        if kind is memoryview:
            parts += run
        elif kind is DeviceArray:
            gate = gate or Gate(_on_gpu(contents))
            parts += sources_for(list(run), gate)
        elif kind is not bytes:
            for array in run:
                if not array.nbytes:
                    continue
                if is_flat(array):
                    parts.append(flat_view(array))
                elif array.nbytes < (LARGE_FRAME if copied < COPY_BUDGET else MEDIUM_FRAME):
                    parts.append(flat_copy(array))
                    copied += array.nbytes
                else:
                    parts.append(StridedSource(array))
        elif joined := b"".join(run):
            parts.append(memoryview(joined))
    if gate is not None:
        lead_with_gate(parts, gate)
    return parts


def serialize(obj: Any, *, allow_pickle: bool = False) -> tuple[bytes, list[memoryview]]:
    """Return a header, and a flat host buffer for each array or large value in `obj`.

    The frames may share memory with `obj`. GPU arrays are copied to the host, which blocks until
    the work queued on their streams is done. Raises SerializationError or DeviceError.
    """
    header, contents, _ = _encode(obj, allow_pickle, 0)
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
    plan = plans.read_plan(header)
    views = [_flat_input(frame, f"frame {index}") for index, frame in enumerate(frames)]
    return plan.from_frames(views, target, allow_pickle)


def _encode(obj: Any, allow_pickle: bool, copy_below: int) -> tuple[bytes, list[Content], int]:
    if type(obj) not in _NEVER_ARRAYS and (single := _encode_single(obj, copy_below)) is not None:
        return single
    encoder = Encoder(allow_pickle, copy_below)
    return encoder.encode(obj), encoder.contents, sum(encoder.sizes)


def _encode_single(obj: Any, copy_below: int) -> tuple[bytes, list[Content], int] | None:
    kind = type(obj)
    if kind is bytes or kind is bytearray:
        return pack_single(blobs.FORM_OF[kind], (len(obj),), len(obj)), [memoryview(obj)], len(obj)
    try:
        exported = None if kind in registry.BY_TYPE else libraries.export(obj)
    except Unsupported:
        return None  # The encoder knows what to do about that.
    if exported is None:
        return None
    form, data = frame_of(exported)
    header = pack_single(form, exported.data.shape, data.nbytes)
    if len(header) > MAX_SINGLE_BYTES:
        return None
    return header, [content_of(data, copy_below)], data.nbytes


def _on_gpu(contents: list[Content]) -> list[DeviceArray]:
    return [content for content in contents if type(content) is DeviceArray]


def _flat(content: bytes | memoryview | Array) -> memoryview:
    if not isinstance(content, np.ndarray):
        return memoryview(content)
    return flat_view(content) if is_flat(content) else flat_copy(content)


def _flat_input(buffer: Any, name: str) -> memoryview:
    try:
        view = memoryview(buffer)
        if view.format == "O":
            raise TypeError("it holds objects")
        return view.cast("B") if view.nbytes else memoryview(b"")
    except (TypeError, ValueError, BufferError) as error:
        raise ProtocolError(f"{name} is not a flat buffer of bytes: {error}") from None
