"""NumPy values that are more than one frame: scalars, and masked, object and string arrays."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.ma  # NumPy loads this on first use, and a received message must import nothing.

from msgxfer.arrays import dtypes
from msgxfer.arrays.base import BYTE, Array, order_of
from msgxfer.codec.nodes import Marker, Writer
from msgxfer.header import DtypeSpec, Order, count_items, malformed
from msgxfer.refusal import Refusal, Unsupported, cannot_rebuild, type_name
from msgxfer.system.buffers import ALIGNED_FROM, ALIGNMENT

_MISSING_STRING = -1
_ALIGNMENT_TRIES = 64
_TRIES_PER_OFFSET = 4
# Padding doesn't travel with the fields, so it is the one thing that a peer could claim for free.
_MAX_PADDING_RATIO = 1024


def write_scalar(writer: Writer, scalar: np.generic) -> None:
    if type(scalar) is not scalar.dtype.type:
        raise Unsupported(f"its type, {type_name(type(scalar))}, is not registered")
    if type(scalar) is np.str_:
        # Slicing keeps trailing NULs, which NumPy's own conversions strip.
        item: object = str.__getitem__(scalar, slice(None))
    elif type(scalar) is np.bytes_:
        item = bytes(memoryview(scalar))
    elif isinstance(scalar, np.void):
        item = np.asarray(scalar)
    else:
        spec = dtypes.describe(scalar.dtype)
        writer.begin(Marker.SCALAR, 2)
        writer.literal(spec)
        writer.literal(_scalar_bytes(scalar))
        return
    writer.begin(Marker.ITEM, 1)
    writer.inner(item)


def _scalar_bytes(scalar: np.generic) -> bytes:
    if isinstance(scalar, (np.longdouble, np.clongdouble)) and np.finfo(np.longdouble).nmant == 63:
        # An x87 value has ten bytes. The others are whatever was on the stack.
        parts = np.frombuffer(scalar.tobytes(), BYTE).reshape(-1, np.longdouble().itemsize).copy()
        parts[:, 10:] = 0
        return parts.tobytes()
    return scalar.tobytes()


def read_scalar(spec: DtypeSpec, data: bytes) -> object:
    dtype = dtypes.resolve(spec)
    if type(spec) is not str or dtype.hasobject or len(data) != dtype.itemsize:
        raise malformed("a scalar's bytes don't fit its dtype")
    return np.frombuffer(data, dtype)[0]


def _item(source: Any) -> object:
    if type(source) is str:
        return np.str_(source)
    if type(source) is bytes:
        return np.bytes_(source)
    return _checked_array(source, ())[()]


def _checked_array(value: Any, shape: tuple[int, ...]) -> Array:
    if not isinstance(value, np.ndarray) or value.shape != shape:
        raise malformed("a part of a NumPy value is not an array of the right shape")
    return value


def write_masked(writer: Writer, array: Any) -> None:
    mask = np.ma.getmask(array)
    writer.begin(Marker.MASKED_ARRAY, 4)
    writer.inner(array.data)
    writer.inner(None if mask is np.ma.nomask else np.asarray(mask))
    # The public attribute turns "not set" into a default that may not fit the dtype.
    writer.inner(array._fill_value)
    writer.literal(bool(array.hardmask))


def _masked_array(data: Any, mask: Any, fill_value: Any, hard: bool) -> object:
    if not isinstance(data, np.ndarray):
        raise malformed("a masked array's data is not an array")
    array: Any = np.ma.MaskedArray(data, hard_mask=bool(hard))
    if mask is not None:
        if _checked_array(mask, data.shape).dtype != np.ma.make_mask_descr(data.dtype):
            raise malformed("a mask's dtype doesn't fit its data")
        # The constructor would rebuild a record mask, and lose its order.
        array._mask = mask
    array._fill_value = fill_value
    return array


def write_references(writer: Writer, array: Array) -> None:
    """Write an array whose memory holds pointers, so that it can't be a frame."""
    order = order_of(array)
    plain = np.asarray(array)
    if array.dtype.kind == "T":
        if type(array) is np.recarray:
            raise Unsupported("it is a record array of variable-width strings")
        _write_strings(writer, plain, order)
        return
    spec, names = dtypes.describe(array.dtype), array.dtype.names
    writer.begin(Marker.OBJECT_ARRAY if names is None else Marker.OBJECT_RECORDS, 5)
    for field in (spec, array.shape, order, type(array) is np.recarray):
        writer.literal(field)
    if names is None:

        def step(position: int) -> str:
            index = np.unravel_index(position, array.shape, order)
            return f"[{', '.join(map(str, index)) or '()'}]"

        writer.sequence(None, tuple(plain.ravel(order).tolist()), step)
        return
    writer.begin(None, len(names))
    for name in names:
        try:
            writer.inner(plain[name])
        except Refusal as refusal:
            refusal.inside(f"[{name!r}]")
            raise


def _write_strings(writer: Writer, array: Array, order: Order) -> None:
    dtype: Any = array.dtype
    strings = array.ravel(order).tolist()
    lengths = [len(text) if type(text) is str else _MISSING_STRING for text in strings]
    writer.begin(Marker.STRING_ARRAY, 6)
    writer.literal(array.shape)
    writer.literal(order)
    writer.inner(np.array(lengths, "<i8"))
    writer.value("".join(text for text in strings if type(text) is str))
    writer.literal(dtype.coerce)
    missing = (dtype.na_object,) if hasattr(dtype, "na_object") else ()
    writer.sequence(None, missing, ".dtype".format)


def _aligned_references(shape: list[int], dtype: dtypes.Dtype, order: Order) -> Array:
    """Like `buffers.allocate`, for a dtype with references, whose memory NumPy has to own."""
    if order not in ("C", "F"):
        raise malformed("an array's order is neither C nor F")
    count = count_items(shape)
    if count * dtype.itemsize < ALIGNED_FROM:
        return np.empty(shape, dtype, order)
    spare = ALIGNMENT // math.gcd(ALIGNMENT, dtype.itemsize) - 1
    items = np.empty(count + spare, dtype)
    for start in range(spare + 1):
        if (items.ctypes.data + start * dtype.itemsize) % ALIGNMENT == 0:
            return items[start : start + count].reshape(shape, order=order)
    # No item starts on a boundary. Make them one field of a larger record instead, placed to suit
    # a recent address: an allocator hands back the block that was just freed, or takes turns.
    offset, size = 0, count * dtype.itemsize + ALIGNMENT
    for attempt in range(_ALIGNMENT_TRIES if size < 2**31 else 0):
        if attempt % _TRIES_PER_OFFSET == 0:
            offset = (offset - items.ctypes.data) % ALIGNMENT
        del items
        layout: Any = {"names": ["a"], "formats": [(dtype, (count,))], "offsets": [offset]}
        items = np.empty((), layout | {"itemsize": size})["a"]
        if items.ctypes.data % ALIGNMENT == 0:
            break
    return items[:count].reshape(shape, order=order)


def _string_array(
    shape: list[int], order: Order, lengths: Any, text: str, coerce: bool, missing: list[object]
) -> object:
    string_dtype = getattr(np.dtypes, "StringDType", None)
    if string_dtype is None:
        raise cannot_rebuild("it holds variable-width strings, which need NumPy 2. Upgrade NumPy")
    lengths = _checked_array(lengths, (count_items(shape),)).tolist()
    ends = list(itertools.accumulate((max(length, 0) for length in lengths), initial=0))
    if type(text) is not str or ends[-1] != len(text):
        raise malformed("a string array's lengths don't fit its text")
    options = {"na_object": missing[0]} if missing else {}
    strings = [
        missing[0] if length == _MISSING_STRING else text[end - length : end]
        for length, end in zip(lengths, ends[1:], strict=True)
    ]
    array = _aligned_references(shape, string_dtype(coerce=coerce, **options), order)
    array.ravel(order)[:] = strings
    return array


def _object_array(
    spec: DtypeSpec, shape: list[int], order: Order, recarray: bool, items: list[object]
) -> object:
    dtype = dtypes.resolve(spec)
    if dtype.kind != "O" or type(items) is not list or len(items) != count_items(shape):
        raise malformed("an object array's items don't fit its shape and dtype")
    array = _aligned_references(shape, dtype, order)
    array.ravel(order)[:] = np.fromiter(items, dtype, len(items))
    return array.view(np.recarray) if recarray else array


def _object_records(
    spec: DtypeSpec, shape: list[int], order: Order, recarray: bool, fields: list[Any]
) -> object:
    dtype = dtypes.resolve(spec)
    if dtype.names is None or not dtype.hasobject:
        raise malformed("an array of records with objects has some other dtype")
    nbytes = count_items(shape) * max(dtype.itemsize, 1)
    for name, field in zip(dtype.names, fields, strict=True):
        if _checked_array(field, (*shape, *dtype[name].shape)).dtype != dtype[name].base:
            raise malformed("a record's field has the wrong dtype")
    if nbytes > _MAX_PADDING_RATIO * (1 + sum(field.nbytes for field in fields)):
        raise cannot_rebuild("it holds records with objects that are mostly padding. Repack them")
    array = _aligned_references(shape, dtype, order)
    for name, field in zip(dtype.names, fields, strict=True):
        array[name] = field
    return array.view(np.recarray) if recarray else array


JOIN: dict[Marker, Callable[..., object]] = {
    Marker.ITEM: _item,
    Marker.MASKED_CONSTANT: lambda: np.ma.masked,
    Marker.MASKED_ARRAY: _masked_array,
    Marker.OBJECT_ARRAY: _object_array,
    Marker.OBJECT_RECORDS: _object_records,
    Marker.STRING_ARRAY: _string_array,
}
