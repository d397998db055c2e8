"""Objects to and from a queue's items. This is where queues meet the codec.

An item is a header, a pickle and a payload, of which any may be empty. An object that the codec
reproduces exactly has no pickle, and a dataclass of such values has its name in place of one. Any
other is pickled whole, so that its parts keep their identity, and the header and payload are then
those of the arrays that were set aside. Bare bytes count as a pickle, as in multiprocessing.
"""

import copyreg
import pickle
from collections.abc import Iterator
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any

from numpy import ndarray

from msgxfer import frames
from msgxfer.arrays import torch
from msgxfer.arrays.memory import address_of, dtype_of, is_contiguous, numeric_code
from msgxfer.codec import pickling
from msgxfer.codec.plans import MessagePlan, PlanReader
from msgxfer.codec.registry import BY_TYPE
from msgxfer.codec.targets import target_on, with_current_gpu
from msgxfer.errors import MessageTooLarge
from msgxfer.header import NUMERIC
from msgxfer.payload import block_on
from msgxfer.queues import records, tensors
from msgxfer.system.intrinsics import identity

# Beyond these, pickle is as quick. They also end the survey of an object that has a cycle.
_MOST_VALUES = 1024
_DEEPEST = 32
# The codec repeats a string for each occurrence, where pickle refers to the first.
_LONGEST_REPEATED = 64
# So that the header stays far below its limit.
_MOST_SET_ASIDE = 2**20
_SCALARS = frozenset({dtype.type for dtype in NUMERIC.values()})

# Those of `multiprocessing.reduction.register` and of `copyreg.pickle`.
_REDUCERS: dict[type, Any] = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
_COPYREG: dict[type, Any] = copyreg.dispatch_table

_ENCODING = frames.Encoding(allow_pickle=False)
# A call takes one out while it uses it, so that threads share none.
_idle_picklers: list["_Pickler"] = []
_idle_readers: list[PlanReader] = []


def put(
    port: Any, obj: Any, timeout: float | None, label: int = 0, most: int = -1, pickles: bool = True
) -> bool:
    """Return False if there was no room in time. `most` limits the item's size."""
    parts: list[Any] = []
    header, pickle_size, payload_size, is_flat = b"", 0, 0, True
    is_encoded = not pickles or _is_plain(obj)
    if not is_encoded and (name := _record_name(obj)) is not None:
        parts, pickle_size, obj, is_encoded = [name], len(name), vars(obj), True
    if not is_encoded:
        parts, values = _pickled(obj)
        for chunk in parts:
            pickle_size += len(chunk)
        if values:
            # One array alone is the codec's quickest case.
            obj, is_encoded = values[0] if len(values) == 1 else values, True
    if is_encoded:
        header, payload, payload_size = _ENCODING.encode(obj)
        parts.insert(0, header)
        for part in payload:
            is_flat = is_flat and (type(part) is bytes or type(part) is memoryview)
            parts.append(part)
    try:
        if 0 <= most < len(header) + pickle_size + payload_size:
            raise too_large(len(header) + pickle_size + payload_size, most)
        pieces = parts if is_flat else pieces_of(parts)
        return port.put(pieces, len(header), pickle_size, payload_size, label, timeout)  # type: ignore[no-any-return]
    finally:
        if not is_flat:
            _close_sources(parts)


def too_large(size: int, most: int) -> MessageTooLarge:
    return MessageTooLarge(f"the message takes {size} bytes, and max_message_size is {most}")


def rebuild(item: tuple[bytes, bytes, Any]) -> Any:
    """The object, from what `Port.get` returned."""
    header, stream, payload = item
    if not header:
        return pickle.loads(stream)
    payload = _decode(header, payload) if type(payload) is bytes else payload.build()
    if not stream:
        return payload
    if stream[0] == records.MARK:
        return records.rebuild(stream, payload)
    return pickle.loads(stream, buffers=_untied(payload) if type(payload) is list else (payload,))


def _untied(values: list[Any]) -> list[Any]:
    """The codec makes one array of equal views of the same memory, and pickle a copy for each."""
    seen = set()
    for index, value in enumerate(values):
        if identity(value) in seen:
            values[index] = tensors.own_copy(value) if torch.is_tensor(value) else value.copy("K")
        seen.add(identity(value))
    return values


class Landing:
    """The memory that a long payload fills, which is then the received arrays' own."""

    def __init__(self, header: bytes) -> None:
        plan = _read_plan(header)
        is_on_host = plan.foreign_device is None
        self._sink = plan.new_sink(None if is_on_host else with_current_gpu(target_on(None)))

    def __iter__(self) -> Iterator[memoryview]:
        left = self._sink.plan.nbytes
        while left:
            buffer = self._sink.get_buffer()
            if buffer is None:
                block_on(self._sink.notify)
                continue
            try:
                yield buffer
            except GeneratorExit:
                self._sink.close()
                raise
            self._sink.advance(len(buffer))
            left -= len(buffer)

    def build(self) -> Any:
        try:
            while not self._sink.settled():
                block_on(self._sink.notify)
            return frames.build(self._sink, False)
        finally:
            self._sink.close()


def _read_plan(header: bytes) -> MessagePlan:
    try:
        reader = _idle_readers.pop()
    except IndexError:
        reader = PlanReader()
    plan = reader.read_plan(header)
    _idle_readers.append(reader)
    return plan


def _decode(header: bytes, payload: bytes) -> Any:
    plan = _read_plan(header)
    if plan.foreign_device is None:
        return frames.build(plan.full_sink(payload, 0, None), False)
    landing, start = Landing(header), 0
    for buffer in landing:
        buffer[:] = payload[start : start + len(buffer)]
        start += len(buffer)
    return landing.build()


def pieces_of(parts: list[Any]) -> Iterator[Any]:
    for part in parts:
        if not hasattr(part, "read"):
            yield part
            continue
        while True:
            piece = part.read()
            if piece is None:
                block_on(part.notify)
            elif piece:
                yield piece
            else:
                break


def _close_sources(parts: list[Any]) -> None:
    for part in parts:
        if hasattr(part, "read"):
            part.close()


# Which objects skip pickle.


def _is_plain(obj: Any) -> bool:
    survey = _Survey.__new__(_Survey)
    survey.left, survey.first, survey.seen = _MOST_VALUES, None, None
    survey.first_array = survey.arrays = None
    return survey.visit(obj, 0)


def _record_name(obj: Any) -> bytes | None:
    kind = type(obj)
    if kind is tuple or kind is dict or kind is list or kind in _REDUCERS or kind in _COPYREG:
        return None
    name = records.name_of(kind)
    return name if name is not None and _is_plain(vars(obj)) else None


class _Survey:
    left: int
    first: Any
    seen: set[int] | None
    first_array: Any
    arrays: dict[int, Any] | None

    def visit(self, value: Any, depth: int) -> bool:
        kind = type(value)
        if kind is int or kind is float or kind is bool or value is None:
            return True
        if kind is str or kind is bytes:
            return len(value) <= _LONGEST_REPEATED or self.is_new(value)
        if kind is not dict and kind is not tuple and kind is not list:
            if kind is bytearray or not _is_frame(value):
                return kind is bytearray
            return (kind is not ndarray and kind in _SCALARS) or self.has_own_start(value)
        self.left -= len(value)
        if self.left < 0 or depth == _DEEPEST:
            return False
        if depth and (value or kind is not tuple) and not self.is_new(value):
            return False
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

    def is_new(self, value: object) -> bool:
        """The codec would make two of what occurs twice."""
        if self.first is None:  # Most objects need no set.
            self.first = value
            return True
        if self.seen is None:
            self.seen = set()
        if value is self.first or identity(value) in self.seen:
            return False
        self.seen.add(identity(value))
        return True

    def has_own_start(self, array: Any) -> bool:
        """The codec would make one of two arrays that are the same view."""
        if self.first_array is None:
            self.first_array = array
            return True
        if self.arrays is None:
            self.arrays = {_start_of(self.first_array): self.first_array}
        return self.arrays.setdefault(_start_of(array), array) is array


def _start_of(array: Any) -> Any:
    if type(array) is not ndarray:
        return array.data_ptr()
    return address_of(array) if is_contiguous(array) else array.__array_interface__["data"][0]


def _is_frame(value: Any) -> bool:
    kind = type(value)
    if kind is ndarray:
        if kind in _REDUCERS or kind in _COPYREG:
            return False
        # Pickle makes a foreign byte order native.
        dtype = dtype_of(value)
        return numeric_code(dtype) >= 0 or (dtype.isnative and pickling.fits_a_frame(value))
    if kind in _SCALARS:
        return not (kind in _REDUCERS or kind in _COPYREG or kind in BY_TYPE)
    if not (torch.is_tensor(value) and tensors.is_frame(value)):
        return False
    return kind not in _REDUCERS or _is_torchs(_REDUCERS[kind])


def _is_torchs(reducer: Any) -> bool:
    return type(reducer) is FunctionType and reducer.__module__ == tensors.REDUCERS_MODULE


# The rest.


def _pickled(obj: Any) -> tuple[list[Any], list[Any]]:
    try:
        pickler = _idle_picklers.pop()
    except IndexError:
        pickler = _Pickler()
    pickled = pickler.split(obj)
    # A pickler keeps a table as large as the most objects that it has seen.
    if len(pickled[0]) == 1 and len(pickled[0][0]) < 4096:
        pickler.spares.nbytes = 0
        _idle_picklers.append(pickler)
    return pickled


class _Pickler(pickling.Pickler):
    """Also does what multiprocessing's pickler does."""

    def __init__(self) -> None:
        super().__init__()
        self.spares = tensors.Spares()

    def reducer_override(self, obj: Any) -> Any:
        if _is_frame(obj) and (len(self._values) < _MOST_SET_ASIDE or torch.is_tensor(obj)):
            return self.set_aside(obj)
        if type(obj) is tensors.Frame:
            return self.set_aside(obj.tensor)
        reducer = _REDUCERS.get(type(obj))
        if reducer is not None:
            return (
                tensors.reduce(obj, reducer, self.spares) if _is_torchs(reducer) else reducer(obj)
            )
        if type(obj) is ndarray and ndarray not in _COPYREG:
            return obj.__reduce__()  # At protocol 5, a read-only array would arrive so.
        return pickling.reduce_trimmed(obj)
