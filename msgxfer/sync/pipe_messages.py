"""How a pipe carries whatever pickle can, as pickle would.

A message that the codec reproduces exactly travels as it is. Any other is pickled whole, so that
its parts keep their identity, and only its arrays and tensors are set aside as frames.
"""

import io
import pickle
import sys
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any

from numpy import ndarray

from msgxfer.arrays import torch
from msgxfer.arrays.memory import dtype_of, numeric_code
from msgxfer.codec.registry import BY_TYPE
from msgxfer.header import NUMERIC
from msgxfer.system.intrinsics import identity

# The tags.
PLAIN = None
PICKLED = 1
BYTES = 2

# These keep a message within the codec's limits, and end the survey of one that has a cycle.
_MOST_VALUES = 2**17
_DEEPEST = 32
_OTHER_ATOMS = frozenset({bytes, bytearray, complex, *(dtype.type for dtype in NUMERIC.values())})


def is_plain(message: object) -> bool:
    survey = _Survey.__new__(_Survey)
    survey.left, survey.seen = _MOST_VALUES, None
    return survey.visit(message, 0)


class _Survey:
    left: int
    seen: set[int] | None

    def visit(self, value: Any, depth: int) -> bool:
        kind = type(value)
        if kind is str or kind is int or kind is float or kind is bool or value is None:
            return True
        if kind is not dict and kind is not tuple and kind is not list:
            return _is_frame(value) or (kind in _OTHER_ATOMS and kind not in BY_TYPE)
        self.left -= len(value)
        if self.left < 0 or depth == _DEEPEST:
            return False
        if depth and kind is not tuple:
            # The codec would make two of a container that occurs twice.
            if self.seen is None:
                self.seen = set()
            elif identity(value) in self.seen:
                return False
            self.seen.add(identity(value))
        if kind is dict:
            mapping: dict[Any, Any] = value
            for key, item in mapping.items():
                if not (self.visit(key, depth + 1) and self.visit(item, depth + 1)):
                    return False
            return True
        for item in value:  # noqa: SIM110, since a generator costs more than the survey
            if not self.visit(item, depth + 1):
                return False
        return True


def _is_frame(value: Any) -> bool:
    if type(value) is ndarray:
        return numeric_code(dtype_of(value)) >= 0
    if type(value) in _OTHER_ATOMS or type(value) in BY_TYPE:
        return False
    return torch.is_bare(value) and not _is_shared(value)


def _is_shared(tensor: Any) -> bool:
    """A tensor that was put in shared memory is meant to stay one with its copies."""
    is_dense = tensor.layout is sys.modules["torch"].strided
    return bool(tensor.is_cuda or (is_dense and tensor.untyped_storage().is_shared()))


class _Pickler(ForkingPickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.frames: list[object] = []
        self._numbers: dict[int, int] = {}
        if (loaded := sys.modules.get("torch")) is not None:
            table: Any = self.dispatch_table
            for kind in (loaded.Tensor, loaded.nn.Parameter):
                if kind in table:
                    table[kind] = partial(_reduce_tensor, table[kind])

    def persistent_id(self, obj: Any) -> int | None:
        number = self._numbers.get(identity(obj))
        if number is None and _is_frame(obj) and len(self.frames) < _MOST_VALUES:
            number = self._numbers[identity(obj)] = len(self.frames)
            self.frames.append(obj)
        return number


def _reduce_tensor(share: Any, tensor: Any) -> Any:
    """torch would move it to shared memory, which can't be received once the sender has exited."""
    if _is_shared(tensor):
        return share(tensor)
    if torch.is_plain(tensor):
        return pickle.loads, (pickle.dumps(tensor),)
    return tensor.__reduce_ex__(pickle.DEFAULT_PROTOCOL)


class _Unpickler(pickle.Unpickler):
    frames: list[object]

    def persistent_load(self, pid: int) -> object:
        return self.frames[pid]


def pickled(message: object) -> tuple[bytes, list[object]]:
    stream = io.BytesIO()
    pickler = _Pickler(stream)
    pickler.dump(message)
    return stream.getvalue(), pickler.frames


def as_object(tag: int | None, content: Any) -> Any:
    if tag is PLAIN:
        return content
    stream, frames = (content, []) if tag == BYTES else content
    if not frames:
        return pickle.loads(stream)
    unpickler = _Unpickler(io.BytesIO(stream))
    unpickler.frames = frames
    return unpickler.load()


def as_bytes(tag: int | None, content: Any) -> Any:
    """What `recv_bytes` gives, which for an object is its pickle."""
    if tag == BYTES:
        return content
    if tag == PICKLED and not content[1]:
        return content[0]
    return pickle.dumps(as_object(tag, content))
