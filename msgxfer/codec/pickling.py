"""Pickle protocol 5, with its arrays and buffers set aside to travel as frames.

Endpoints fall back on it where `allow_pickle` says so, and queues use it for whatever isn't plain.
"""

import io
import pickle
from operator import getitem
from types import SimpleNamespace
from typing import Any

import numpy as np

from msgxfer.arrays import dtypes, torch
from msgxfer.arrays.base import BYTE, Array
from msgxfer.codec import adapters
from msgxfer.codec.nodes import Marker, Writer
from msgxfer.refusal import Refusal, Unsupported, cannot_rebuild, type_name

# Loading pushes whatever it was given for an out-of-band buffer, so this can stand for any value.
# Persistent ids would do too, but they cost a call for every number and string in the message.
_PLACEHOLDER = pickle.PickleBuffer(bytearray(1))


class Pickler(pickle.Pickler):
    """Pickles one object after another, until one fails."""

    def __init__(self) -> None:
        self._chunks: list[Any] = []
        self._buffers: list[pickle.PickleBuffer] = []
        self._values: list[Any] = []
        file = SimpleNamespace(write=self._chunks.append)
        super().__init__(file, 5, buffer_callback=self._buffers.append)

    def split(self, obj: object) -> tuple[list[Any], list[Any]]:
        """Return the pickle in chunks, and the values to give `pickle.loads` as its `buffers`."""
        self.dump(obj)
        self.clear_memo()
        chunks, values, self._values = self._chunks.copy(), self._values, []
        if len(values) < len(self._buffers):
            own = iter(values)
            values = [
                next(own) if buffer is _PLACEHOLDER else np.frombuffer(buffer.raw(), BYTE)
                for buffer in self._buffers
            ]
        self._chunks.clear()
        self._buffers.clear()
        return chunks, values

    def set_aside(self, value: object) -> Any:
        """For `reducer_override` to return."""
        self._values.append(value)
        return getitem, ((_PLACEHOLDER,), 0)  # New tuples, which pickle hasn't seen.

    def reducer_override(self, obj: Any) -> Any:
        # NumPy would copy strided arrays, and keep read-only ones read-only.
        is_frame = fits_a_frame(obj) if type(obj) is np.ndarray else torch.is_bare(obj)
        return self.set_aside(obj) if is_frame else reduce_trimmed(obj)


def reduce_trimmed(obj: Any) -> Any:
    """A slice of Arrow data would take all that it was cut from."""
    if type(obj).__module__ != "pyarrow.lib" or (own := adapters.trimmed(obj)) is obj:
        return NotImplemented
    return own.__reduce_ex__(5)


def fits_a_frame(array: Array) -> bool:
    if array.dtype.hasobject:
        return False
    try:
        dtypes.describe(array.dtype)
    except Unsupported:
        return False
    return True


def write_pickle(writer: Writer, obj: object) -> None:
    try:
        chunks, values = Pickler().split(obj)
    except Exception as error:
        raise Refusal(
            f"pickling this {type_name(type(obj))} failed ({error!r}). "
            "Give it an encoding with msgxfer.register",
            is_from_users_code=True,
        ) from error
    writer.begin(Marker.PICKLE, 3)
    writer.value(b"".join(chunks))
    writer.begin(None, 0)
    writer.begin(None, len(values))
    for value in values:
        (writer.inner if type(value) is np.ndarray else writer.inner_tensor)(value)


class _Unpickler(pickle.Unpickler):
    """Stored output of 0.2.0 and before refers to its arrays by persistent ids."""

    arrays: list[Array]

    def persistent_load(self, pid: int) -> Array:
        return self.arrays[pid]


def unpickle(stream: bytes, arrays: list[Array], buffers: list[Array]) -> object:
    unpickler = _Unpickler(io.BytesIO(stream), buffers=buffers)
    unpickler.arrays = arrays
    try:
        return unpickler.load()
    except Exception as error:
        raise cannot_rebuild(
            f"unpickling failed ({error!r:.300})", is_from_users_code=True
        ) from error
