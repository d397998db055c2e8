"""Cuts an Arrow array's buffers down to its own rows."""

from collections.abc import Callable
from functools import partial
from operator import is_
from typing import Any

import numpy as np
import pyarrow as pa

from msgxfer.arrays.base import Array

_VIEWS = ("string_view", "binary_view")
_LIST_VIEWS = ("ListViewType", "LargeListViewType")
_OFFSET_WIDTHS = {"string": 4, "binary": 4, "large_string": 8, "large_binary": 8}
# A view is a length, and then either the text or its prefix, buffer and offset.
_LENGTH, _BUFFER, _OFFSET = 0, 2, 3
_LONGEST_INLINE = 12
_PADDED_TO = 64


def own_rows(column: Any) -> Any:
    """An equal array or chunked array, whose buffers hold nothing of the rows it was cut from.

    Pickle takes whole buffers. Arrow's writer takes the whole of what views refer to, and pads a
    slice with what follows it. Numbers and the text of ordinary strings aren't copied.
    """
    trim = _trimmer_for(column.type)
    if type(column) is not pa.ChunkedArray:
        return trim(column)
    chunks = column.chunks
    own = list(map(trim, chunks))
    return column if all(map(is_, own, chunks)) else pa.chunked_array(own, column.type)


def needs_no_padding(column: Any) -> bool:
    """Whether it is numbers in chunks that Arrow's writer cuts exactly, as from `to_batches`."""
    kind = column.type
    if column.null_count or not (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
        return False
    rows = _PADDED_TO * 8 // kind.bit_width
    return not any(len(chunk) % rows for chunk in getattr(column, "chunks", [column]))


def _trimmer_for(kind: Any) -> Callable[[Any], Any]:
    if isinstance(kind, pa.BaseExtensionType):
        return lambda array: kind.wrap_array(own_rows(array.storage))
    if isinstance(kind, pa.DictionaryType):
        return _own_codes
    if kind.num_fields or pa.types.is_nested(kind):
        return _own_nested
    name = str(kind)
    if name in _VIEWS:
        return _own_views
    if name in _OFFSET_WIDTHS:
        return partial(_own_text, _OFFSET_WIDTHS[name])
    if name == "null":
        return lambda array: array
    if name == "bool":
        return lambda array: pa.concat_arrays([array])
    return partial(_own_numbers, kind.bit_width // 8)


def _own_codes(array: Any) -> Any:
    """The whole dictionary stays: it is the column's categories."""
    indices, values = own_rows(array.indices), own_rows(array.dictionary)
    return pa.DictionaryArray.from_arrays(indices, values, ordered=array.type.ordered, safe=False)


def _own_numbers(width: int, array: Any) -> Any:
    data, rows = array.buffers()[1], len(array)
    if rows and data.size == rows * width:
        return array
    start = array.offset * width
    buffers = [_validity(array), _cut(data, start, start + rows * width)]
    return pa.Array.from_buffers(array.type, rows, buffers, array.null_count)


def _own_text(width: int, array: Any) -> Any:
    offsets = _offsets(array, width)
    first, end = int(offsets[0]), int(offsets[-1])
    text = _cut(array.buffers()[2], first, end)
    if first:
        offsets = offsets - first
    nulls = np.flatnonzero(~_is_valid(array)) if array.null_count else None
    if nulls is not None and (offsets[nulls] != offsets[nulls + 1]).any():
        # `if_else` makes a row null and leaves its text in place.
        lengths, is_valid = np.diff(offsets), _is_valid(array)
        text = pa.py_buffer(np.frombuffer(text, np.uint8)[np.repeat(is_valid, lengths)])
        offsets = np.append(0, np.cumsum(lengths * is_valid)).astype(offsets.dtype)
    buffers = [_validity(array), pa.py_buffer(offsets), text]
    return pa.Array.from_buffers(array.type, len(array), buffers, array.null_count)


def _cut(buffer: Any, start: int, end: int) -> Any:
    return buffer.slice(start, end - start) if end > start else pa.py_buffer(b"")


def _validity(array: Any) -> Any:
    if not array.null_count:
        return None
    bits = pa.Array.from_buffers(
        pa.bool_(), len(array), [None, array.buffers()[0]], 0, array.offset
    )
    return pa.concat_arrays([bits]).buffers()[1]


def _is_valid(array: Any) -> Array:
    if not array.null_count:
        return np.ones(len(array), bool)
    bits = np.frombuffer(_validity(array), np.uint8)
    return np.unpackbits(bits, count=len(array), bitorder="little").view(bool)


def _numbers(array: Any, buffer: int, dtype: str, count: int) -> Array:
    if not len(array):  # It needn't have any buffer.
        return np.zeros(count, dtype)
    return np.frombuffer(
        array.buffers()[buffer], dtype, count, array.offset * np.dtype(dtype).itemsize
    )


def _offsets(array: Any, width: int) -> Array:
    return _numbers(array, 1, f"i{width}", len(array) + 1)


def _runs(starts: Array, lengths: Array) -> tuple[Array, Array, Array]:
    """The starts and ends of the runs that some spans cover, and each span's start within those."""
    if not len(starts):
        return starts, starts, starts
    order = np.argsort(starts, kind="stable")
    ordered = starts[order]
    reach = np.maximum.accumulate(ordered + lengths[order])
    gaps = np.concatenate([ordered[:1], np.maximum(ordered[1:] - reach[:-1], 0)])
    moved = np.empty_like(starts)
    moved[order] = ordered - np.cumsum(gaps)
    breaks = np.flatnonzero(gaps[1:])
    return ordered[np.append(0, breaks + 1)], reach[np.append(breaks, -1)], moved


def _own_views(array: Any) -> Any:
    views = _numbers(array, 1, "V16", len(array)).view(np.int32).reshape(-1, 4).copy()
    if array.null_count:
        views[~_is_valid(array)] = 0
    outside = np.flatnonzero(views[:, _LENGTH] > _LONGEST_INLINE)
    numbers = views[outside, _BUFFER].astype(np.int64)
    # As if the buffers lay far apart in one.
    starts, ends, moved = _runs(numbers << 32 | views[outside, _OFFSET], views[outside, _LENGTH])
    sources = array.buffers()[2:]
    pieces: list[list[Any]] = [[] for _ in sources]
    for start, length in zip(starts.tolist(), (ends - starts).tolist(), strict=True):
        pieces[start >> 32].append(sources[start >> 32].slice(start & 0xFFFFFFFF, length))
    kept = [each[0] if len(each) == 1 else pa.py_buffer(b"".join(each)) for each in pieces if each]
    new_numbers = np.cumsum([bool(each) for each in pieces], dtype=np.int64)[numbers] - 1
    views[outside, _BUFFER] = new_numbers
    views[outside, _OFFSET] = moved - np.cumsum([0, *map(len, kept)])[new_numbers]
    buffers = [_validity(array), pa.py_buffer(views), *kept]
    return pa.Array.from_buffers(array.type, len(array), buffers, array.null_count)


def _gathered(child: Any, starts: Array, lengths: Array) -> tuple[Any, Array]:
    """The items of `child` that some spans cover, and each span's start within those."""
    firsts, ends, moved = _runs(starts.astype(np.int64), lengths)
    runs = [child[first:end] for first, end in zip(firsts.tolist(), ends.tolist(), strict=True)]
    return pa.concat_arrays(runs) if len(runs) > 1 else runs[0] if runs else child[:0], moved


def _own_nested(array: Any) -> Any:
    kind, start, rows = array.type, array.offset, len(array)
    numbers: list[Array] = []
    if isinstance(kind, pa.StructType):
        children = [array.field(number) for number in range(kind.num_fields)]
    elif isinstance(kind, pa.FixedSizeListType):
        children = [array.values.slice(start * kind.list_size, rows * kind.list_size)]
    elif isinstance(kind, pa.UnionType):
        numbers, children = _union_parts(array)
    elif isinstance(kind, pa.RunEndEncodedType):
        runs = array.find_physical_offset(), array.find_physical_length()
        ends = np.minimum(array.run_ends.slice(*runs).to_numpy() - start, rows)
        children = [pa.array(ends, kind.run_end_type), array.values.slice(*runs)]
    elif type(kind).__name__ in _LIST_VIEWS:
        dtype = "i4" if pa.types.is_list_view(kind) else "i8"
        sizes = _numbers(array, 2, dtype, rows) * _is_valid(array)
        offsets, used = np.zeros(rows, dtype), sizes > 0
        child, offsets[used] = _gathered(
            array.values, _numbers(array, 1, dtype, rows)[used], sizes[used]
        )
        numbers, children = [offsets, sizes], [child]
    else:
        offsets = _offsets(array, 8 if isinstance(kind, pa.LargeListType) else 4)
        numbers, children = (
            [offsets - offsets[0]],
            [array.values[int(offsets[0]) : int(offsets[-1])]],
        )
    buffers = [_validity(array), *map(pa.py_buffer, numbers)]
    return pa.Array.from_buffers(kind, rows, buffers, children=list(map(own_rows, children)))


def _union_parts(array: Any) -> tuple[list[Array], list[Any]]:
    codes = _numbers(array, 1, "i1", len(array))
    children = [array.field(number) for number in range(array.type.num_fields)]
    if array.type.mode == "sparse":
        return [codes], children
    offsets = _numbers(array, 2, "i4", len(array)).copy()
    for number, code in enumerate(array.type.type_codes):
        own = codes == code
        if (np.diff(offsets[own]) < 0).any():  # Arrow makes these, but its check refuses them.
            items = [children[number][at : at + 1] for at in offsets[own].tolist()]
            children[number], offsets[own] = pa.concat_arrays(items), np.arange(len(items))
        ones = np.ones(own.sum(), np.int64)
        children[number], offsets[own] = _gathered(children[number], offsets[own], ones)
    return [codes, offsets], children
