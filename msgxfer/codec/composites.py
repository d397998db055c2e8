"""NumPy values that are more than one frame: scalars, and masked, object and string arrays."""

import itertools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.ma  # NumPy loads this on first use, and a received message must import nothing.

from msgxfer.arrays import dtypes
from msgxfer.arrays.strided import BYTE, Array, order_of
from msgxfer.buffers import ALIGNED_FROM, ALIGNMENT
from msgxfer.codec.nodes import MARK, Tag
from msgxfer.header import DtypeSpec, Order, count_items, malformed
from msgxfer.refusal import Refusal, Unsupported, cannot_rebuild, type_name

if TYPE_CHECKING:
    from msgxfer.codec.encoder import Encoder

_MISSING_STRING = -1
_ALIGNMENT_TRIES = 32
# Padding doesn't travel with the fields, so it is the one thing that a peer could claim for free.
_MAX_PADDING_RATIO = 1024


def scalar_node(encoder: "Encoder", scalar: np.generic) -> list[object]:
    if type(scalar) is np.str_:
        # Slicing keeps trailing NULs, which NumPy's own conversions strip.
        return [MARK[Tag.ITEM], encoder.node(str.__getitem__(scalar, slice(None)))]
    if type(scalar) is np.bytes_:
        return [MARK[Tag.ITEM], encoder.node(bytes(memoryview(scalar)))]
    if type(scalar) is not scalar.dtype.type:
        raise Unsupported(f"its type, {type_name(type(scalar))}, is not registered")
    if isinstance(scalar, np.void):
        return [MARK[Tag.ITEM], encoder.inner(np.asarray(scalar))]
    return [MARK[Tag.SCALAR], dtypes.describe(scalar.dtype), _scalar_bytes(scalar)]


def _scalar_bytes(scalar: np.generic) -> bytes:
    if isinstance(scalar, (np.longdouble, np.clongdouble)) and np.finfo(np.longdouble).nmant == 63:
        # An x87 value has ten bytes. The others are whatever was on the stack.
        parts = np.frombuffer(scalar.tobytes(), BYTE).reshape(-1, np.longdouble().itemsize).copy()
        parts[:, 10:] = 0
        return parts.tobytes()
    return scalar.tobytes()


def _scalar(spec: DtypeSpec, data: bytes) -> object:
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


def masked_node(encoder: "Encoder", array: Any) -> list[object]:
    mask = np.ma.getmask(array)
    return [
        MARK[Tag.MASKED_ARRAY],
        encoder.inner(array.data),
        None if mask is np.ma.nomask else encoder.inner(np.asarray(mask)),
        # The public attribute turns "not set" into a default that may not fit the dtype.
        encoder.inner(array._fill_value),
        bool(array.hardmask),
    ]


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


def references_node(encoder: "Encoder", array: Array) -> list[object]:
    """The node of an array whose memory holds pointers, so that it can't be a frame."""
    order = order_of(array)
    plain = np.asarray(array)
    if array.dtype.kind == "T":
        if type(array) is np.recarray:
            raise Unsupported("it is a record array of variable-width strings")
        return [MARK[Tag.STRING_ARRAY], array.shape, order, *_string_fields(encoder, plain, order)]
    start = [dtypes.describe(array.dtype), array.shape, order, type(array) is np.recarray]
    if array.dtype.names is None:

        def step(position: int) -> str:
            index = np.unravel_index(position, array.shape, order)
            return f"[{', '.join(map(str, index)) or '()'}]"

        return [MARK[Tag.OBJECT_ARRAY], *start, encoder.items(plain.ravel(order).tolist(), step)]
    fields = []
    for name in array.dtype.names:
        try:
            fields.append(encoder.inner(plain[name]))
        except Refusal as refusal:
            refusal.inside(f"[{name!r}]")
            raise
    return [MARK[Tag.OBJECT_RECORDS], *start, fields]


def _string_fields(encoder: "Encoder", array: Array, order: Order) -> list[object]:
    dtype: Any = array.dtype
    strings = array.ravel(order).tolist()
    lengths = [len(text) if type(text) is str else _MISSING_STRING for text in strings]
    return [
        encoder.inner(np.array(lengths, "<i8")),
        encoder.node("".join(text for text in strings if type(text) is str)),
        dtype.coerce,
        encoder.items([dtype.na_object] if hasattr(dtype, "na_object") else [], ".dtype".format),
    ]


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
    # the last address, since the allocator tends to hand back the block that was just freed.
    offset, size = 0, count * dtype.itemsize + ALIGNMENT
    for _ in range(_ALIGNMENT_TRIES if size < 2**31 else 0):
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


JOIN: dict[Tag, Callable[..., object]] = {
    Tag.SCALAR: _scalar,
    Tag.ITEM: _item,
    Tag.MASKED_CONSTANT: lambda: np.ma.masked,
    Tag.MASKED_ARRAY: _masked_array,
    Tag.OBJECT_ARRAY: _object_array,
    Tag.OBJECT_RECORDS: _object_records,
    Tag.STRING_ARRAY: _string_array,
}
