"""The opt-in fallback: pickle protocol 5, with its arrays and buffers as frames."""

import io
import pickle
from typing import Any

import numpy as np

from msgxfer.arrays import dtypes, torch
from msgxfer.arrays.base import BYTE, Array
from msgxfer.codec.nodes import Marker, Writer
from msgxfer.refusal import Refusal, Unsupported, cannot_rebuild, type_name


class _Pickler(pickle.Pickler):
    """Sets plain arrays aside: NumPy would copy strided ones, and keep read-only ones read-only."""

    def __init__(
        self, file: io.BytesIO, buffers: list[pickle.PickleBuffer], takes_tensors: bool
    ) -> None:
        super().__init__(file, protocol=5, buffer_callback=buffers.append)
        self.arrays: list[Any] = []
        self._takes_tensors = takes_tensors

    def persistent_id(self, obj: Any) -> int | None:
        if self._takes_tensors and torch.is_bare(obj):
            self.arrays.append(obj)
            return len(self.arrays) - 1
        if type(obj) is not np.ndarray or obj.dtype.hasobject:
            return None
        try:
            dtypes.describe(obj.dtype)
        except Unsupported:
            return None
        self.arrays.append(obj)
        return len(self.arrays) - 1


class _Unpickler(pickle.Unpickler):
    arrays: list[Array]

    def persistent_load(self, pid: int) -> Array:
        return self.arrays[pid]


def write_pickle(writer: Writer, obj: object, takes_tensors: bool) -> None:
    stream = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    pickler = _Pickler(stream, buffers, takes_tensors)
    try:
        pickler.dump(obj)
    except Exception as error:
        raise Refusal(
            f"pickling this {type_name(type(obj))} failed ({error!r}). "
            "Give it an encoding with msgxfer.register"
        ) from error
    writer.begin(Marker.PICKLE, 3)
    writer.value(stream.getvalue())
    for arrays in (pickler.arrays, [np.frombuffer(buffer.raw(), BYTE) for buffer in buffers]):
        writer.begin(None, len(arrays))
        for array in arrays:
            (writer.inner if type(array) is np.ndarray else writer.inner_tensor)(array)


def unpickle(stream: bytes, arrays: list[Array], buffers: list[Array]) -> object:
    unpickler = _Unpickler(io.BytesIO(stream), buffers=buffers)
    unpickler.arrays = arrays
    try:
        return unpickler.load()
    except Exception as error:
        raise cannot_rebuild(f"unpickling failed ({error!r:.300})") from error
