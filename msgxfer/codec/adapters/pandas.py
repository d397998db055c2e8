"""pandas frames, series and indexes, and the arrays and scalars in them."""

import datetime as dt
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from pandas import arrays
from pandas._libs.sparse import BlockIndex, IntIndex
from pandas.core.indexes.frozen import FrozenList

from msgxfer.codec import adapters
from msgxfer.codec.adapters import Fields, exactly
from msgxfer.codec.times import known_zone
from msgxfer.refusal import import_for_message

_NULLABLE = {"b": arrays.BooleanArray, "f": arrays.FloatingArray, "i": arrays.IntegerArray}
_NULLABLE["u"] = arrays.IntegerArray
_INDEXES = (
    pd.Index,
    pd.DatetimeIndex,
    pd.TimedeltaIndex,
    pd.PeriodIndex,
    pd.CategoricalIndex,
    pd.IntervalIndex,
)
_OFFSETS = {
    kind.__name__: kind
    for kind in vars(pd.offsets).values()
    if isinstance(kind, type) and pd.offsets.BaseOffset in kind.__mro__
}
_LONGEST_RANGE = 256
_IS_PANDAS_2 = int(pd.__version__.partition(".")[0]) < 3
# Before pandas 3, concat copies unless it is told not to. Since then, telling it is deprecated.
_NO_COPY = {"copy": False} if _IS_PANDAS_2 else {}


def split(value: Any) -> Fields | None:
    kind = type(value)
    if kind is pd.DataFrame:
        return "DataFrame", value.columns, *_labels(value), *_blocks(value)
    if kind is pd.Series:
        return "Series", value.name, *_labels(value), _values(value)
    if kind is pd.RangeIndex:
        return "RangeIndex", value.name, range(value.start, value.stop, value.step)
    if kind is pd.MultiIndex:
        levels, codes = list(map(_padded, value.levels)), map(np.asarray, value.codes)
        return "MultiIndex", list(value.names), levels, *codes, value.sortorder
    if kind in _INDEXES:
        return "Index", value.name, _frequency(value), _values(value)
    if kind is pd.Timestamp:
        return "Timestamp", value.asm8, value.tz
    if kind is pd.Timedelta:
        return "Timedelta", value.asm8
    if kind is pd.Period:
        return "Period", value.ordinal, pd.PeriodDtype(value.freq).name
    if kind is pd.Interval:
        return "Interval", value.left, value.right, value.closed
    if kind is FrozenList:
        return "FrozenList", list(value)
    if kind is _OFFSETS.get(kind.__name__):
        return "offset", kind.__name__, value.n, value.normalize, value.kwds
    if isinstance(value, pd.api.extensions.ExtensionDtype):
        return _split_dtype(value)
    if value is pd.NA or value is pd.NaT:
        return ("NA" if value is pd.NA else "NaT",)
    return _split_array(value) if _is_own_array(value) else None


def trimmed(value: Any) -> Any:
    """pandas pickles only a slice's own rows, unless Arrow holds them as views or in unions."""
    kind = type(value)
    if kind is arrays.ArrowExtensionArray:
        return kind(adapters.trimmed(value.__arrow_array__()))
    if kind is pd.Index and _is_arrow(value.dtype):
        return _index(value.name, None, trimmed(value.array))
    if kind is not pd.DataFrame and kind is not pd.Series:
        return value
    dtypes = list(value.dtypes) if kind is pd.DataFrame else [value.dtype]
    if not any(map(_is_arrow, [*dtypes, *(axis.dtype for axis in value.axes)])):
        return value
    if kind is pd.Series:
        values = trimmed(value.array) if _is_arrow(value.dtype) else _values(value)
        index, attrs, allows_duplicates = _labels(value)
        return _series(value.name, trimmed(index), attrs, allows_duplicates, values)
    made = value.copy(deep=False)
    made.index, made.columns = map(trimmed, value.axes)
    for number in itertools.compress(itertools.count(), map(_is_arrow, dtypes)):
        made.isetitem(number, trimmed(value.iloc[:, number].array))
    return made


def _is_arrow(dtype: Any) -> bool:
    return type(dtype) is pd.ArrowDtype


def _split_dtype(dtype: Any) -> Fields | None:
    if type(dtype) is pd.CategoricalDtype:
        return "CategoricalDtype", _padded(dtype.categories), dtype.ordered
    if type(dtype) is pd.IntervalDtype:
        return "IntervalDtype", dtype.subtype, dtype.closed
    if type(dtype) is pd.SparseDtype:
        return "SparseDtype", dtype.subtype, dtype.fill_value
    if type(dtype) is pd.ArrowDtype:
        return "ArrowDtype", dtype.pyarrow_dtype
    is_wrapped = type(dtype).__name__ == "NumpyEADtype"
    empty = (
        arrays.NumpyExtensionArray(np.empty(0, dtype.numpy_dtype))
        if is_wrapped
        else pd.array([], dtype)
    )
    return (
        ("dtype_of", empty) if type(empty.dtype) is type(dtype) and empty.dtype == dtype else None
    )


def _is_own_array(value: Any) -> bool:
    if not isinstance(value, pd.api.extensions.ExtensionArray):
        return False
    if type(value.dtype) is pd.StringDtype:
        return type(value) is value.dtype.construct_array_type()
    return type(value) is vars(arrays).get(type(value).__name__)


def _split_array(array: Any) -> Fields | None:
    dtype = array.dtype
    if type(array) is pd.Categorical:
        return "Categorical", array.codes, _padded(dtype.categories), dtype.ordered
    if type(array) in _NULLABLE.values():
        return "nullable", array._data, array._mask  # The public ways copy.
    if isinstance(dtype, pd.DatetimeTZDtype):
        return "zoned", np.asarray(array.tz_convert(None)), dtype.tz
    if type(array) in (arrays.DatetimeArray, arrays.TimedeltaArray):
        return "times", np.asarray(array)
    if isinstance(dtype, pd.PeriodDtype):
        return "periods", array.asi8, dtype.name
    if isinstance(dtype, pd.IntervalDtype):
        return "intervals", array.left, array.right, array.closed
    if isinstance(dtype, pd.ArrowDtype):
        return "arrow", array.__arrow_array__()
    if isinstance(dtype, pd.StringDtype):
        is_python = dtype.storage == "python"
        data = array.to_numpy(object, na_value=None) if is_python else array.__arrow_array__()
        return "strings", data, dtype.storage, dtype.na_value is pd.NA
    if type(array) is arrays.SparseArray:
        return "sparse", array.sp_values, dtype, len(array), *_places(array.sp_index)
    if type(array) is arrays.NumpyExtensionArray:
        return "wrapped", np.asarray(array)
    return None


def _places(index: Any) -> Fields:
    return (index.indices,) if type(index) is IntIndex else (index.blocs, index.blengths)


def _labels(value: Any) -> Fields:
    return value.index, dict(value.attrs), value.flags.allows_duplicate_labels


def _values(column: Any) -> Any:
    """A new object, or columns that share memory until a write would arrive as one for good."""
    if isinstance(column.dtype, np.dtype):
        return column.to_numpy().view()
    return column.array if type(column.dtype) is pd.SparseDtype else column.array[:]


def _blocks(frame: Any) -> list[Any]:
    """Neighbours that are views of one array go as one, which is also how they are best stored."""
    # pandas 2's `items` hashes the labels, which may be lists, and `iloc` is much slower.
    columns = [_values(frame._ixs(number, 1)) for number in range(frame.shape[1])]
    blocks, start = [], 0
    for _, alike in itertools.groupby(columns, _owner):
        stop = start + len(list(alike))
        is_alone = stop == start + 1
        blocks.append(columns[start] if is_alone else _side_by_side(frame, slice(start, stop)))
        start = stop
    return blocks


def _side_by_side(frame: Any, columns: slice) -> Any:
    if _IS_PANDAS_2 and hasattr(frame._mgr, "blocks"):
        # Its `iloc` copies the columns if the frame has others of another dtype.
        first, *others = frame._mgr._slice_take_blocks_ax0(columns, only_slice=True)
        if not others:
            return np.asarray(first.values).T
    return frame.iloc[:, columns].to_numpy()


def _owner(column: Any) -> object:
    if type(column) is not np.ndarray or column.base is None or column.dtype.kind == "V":
        return object()
    return id(column.base), column.dtype


def _frequency(index: Any) -> object:
    return index.freq if type(index) in (pd.DatetimeIndex, pd.TimedeltaIndex) else None


def _own_dtype(values: Any) -> Any:
    """Passed along with the values, so that pandas infers nothing."""
    if not isinstance(values, (np.ndarray, pd.api.extensions.ExtensionArray)):
        raise TypeError("a column is not an array")
    return values.dtype


def _checked_dtype(dtype: Any) -> Any:
    if dtype is not None and not isinstance(dtype, (np.dtype, pd.api.extensions.ExtensionDtype)):
        raise TypeError("its dtype is not one")
    return dtype


def _checked_index(index: Any) -> Any:
    if not isinstance(index, pd.Index):
        raise TypeError("its labels are not an index")
    return index


def _is_long_range(index: Any) -> bool:
    """pandas would expand it, so that a few bytes could take any amount of memory."""
    return type(index) is pd.RangeIndex and len(index) > _LONGEST_RANGE


def _padded(index: Any) -> Any:
    """A long range pays a byte for each item, to bound what it can expand to."""
    return (index, bytes(len(index))) if _is_long_range(index) else index


def _checked_dense(field: Any) -> Any:
    index, padding = field if type(field) is tuple else (field, b"")
    if _is_long_range(_checked_index(index)) and len(exactly(bytes, padding)) != len(index):
        raise ValueError("it has a long range in place of its values")
    return index


def _labelled(made: Any, index: Any, attrs: Any, allows_duplicates: bool) -> Any:
    made.index = _checked_index(index)
    made.attrs = exactly(dict, attrs)
    made.flags.allows_duplicate_labels = allows_duplicates
    return made


def _column(values: Any) -> Any:
    if getattr(_own_dtype(values), "names", None) is not None:  # Only a frame takes records.
        return pd.DataFrame({0: values}, copy=False)[0]
    return pd.Series(values, dtype=values.dtype, copy=False)


def _frame(columns: Any, index: Any, attrs: Any, allows_duplicates: bool, *blocks: Any) -> Any:
    if any(len(block) != len(_checked_index(index)) for block in blocks):
        raise ValueError("a column is not as long as the index")
    parts = [
        pd.DataFrame(block, dtype=_own_dtype(block), copy=False)
        if block.ndim == 2
        else _column(block)
        for block in blocks
    ]
    made = (
        pd.concat(parts, axis=1, **_NO_COPY) if parts else pd.DataFrame(index=_checked_index(index))
    )
    made.columns = _checked_index(columns)
    return _labelled(made, index, attrs, allows_duplicates)


def _series(name: Any, index: Any, attrs: Any, allows_duplicates: bool, values: Any) -> Any:
    made = _column(values)
    made.name = name
    return _labelled(made, index, attrs, allows_duplicates)


def _index(name: Any, frequency: Any, values: Any) -> Any:
    made = pd.Index(values, _own_dtype(values), copy=False, name=name, tupleize_cols=False)
    if frequency is None:
        return made
    if type(frequency) is str:
        frequency = pd.tseries.frequencies.to_offset(frequency)
    is_timed = type(made) in (pd.DatetimeIndex, pd.TimedeltaIndex)
    if not is_timed or type(frequency) not in _OFFSETS.values():
        raise TypeError("its frequency is not one, or it isn't made of times")
    # As unpickling does. The public way refuses some of pandas' own results, such as days with a
    # skipped midnight. Before pandas 3.1, the array has the frequency.
    (made if hasattr(made, "_freq") else made._data)._freq = frequency
    return made


def _multi_index(names: list[Any], levels: list[Any], *rest: Any) -> Any:
    levels = list(map(_checked_dense, exactly(list, levels)))
    codes, [sortorder] = rest[: len(levels)], rest[len(levels) :] or [None]
    for level, each in zip(levels, codes, strict=True):
        if exactly(np.ndarray, each).dtype.kind != "i" or each.shape != (len(codes[0]),):
            raise ValueError("its codes are not integers, or not one for each row")
        if len(each) and not -1 <= each.min() <= each.max() < len(level):
            raise ValueError("a code lies outside its level")
    # pandas' own check would also rewrite the codes of a level that holds NaN.
    return pd.MultiIndex(levels, codes, sortorder, exactly(list, names), verify_integrity=False)


def _offset(name: str, n: int, normalize: bool, options: dict[str, Any]) -> Any:
    for option in ("holidays", "start", "end"):
        exactly(tuple, exactly(dict, options).get(option, ()))
    return _OFFSETS[name](n, normalize, **options)


def _zoned(made: Any, zone: Any) -> Any:
    if type(zone) is str:
        known_zone(zone)
    elif zone is not None and not isinstance(zone, dt.tzinfo):
        raise TypeError("its time zone is not one")
    return made if zone is None else made.tz_localize("UTC").tz_convert(zone)


def _sparse(values: Any, dtype: Any, length: int, *places: Any) -> Any:
    for each in places:
        if exactly(np.ndarray, each).dtype != np.int32:
            raise TypeError("its positions are not 32-bit integers")
    if len(places) == 2:
        starts, lengths = (each.astype(np.int64) for each in places)
        # pandas' check of blocks overflows, and lets them start before the array.
        if (starts < 0).any() or (starts + lengths > length).any():
            raise ValueError("a block lies outside the array")
    index = (IntIndex if len(places) == 1 else BlockIndex)(exactly(int, length), *places)
    if exactly(np.ndarray, values).shape != (index.npoints,):
        raise ValueError("it has not one value for each position")
    # The constructor would infer another dtype for objects.
    return arrays.SparseArray._simple_new(values, index, exactly(pd.SparseDtype, dtype))


def _periods(ordinals: Any, dtype: str) -> Any:
    return arrays.PeriodArray(exactly(np.ndarray, ordinals), pd.PeriodDtype(exactly(str, dtype)))


def _chunked(data: Any) -> Any:
    return exactly(import_for_message("pyarrow", "an Arrow column").ChunkedArray, data)


def _strings(data: Any, storage: str, uses_na: bool) -> Any:
    dtype = pd.StringDtype(storage) if uses_na else pd.StringDtype(storage, np.nan)
    if storage == "python":
        return pd.array(exactly(np.ndarray, data), dtype)
    return dtype.__from_arrow__(_chunked(data))


JOIN: dict[str, Callable[..., object]] = {
    "DataFrame": _frame,
    "Series": _series,
    "Index": _index,
    "RangeIndex": lambda name, steps: pd.RangeIndex(exactly(range, steps), name=name),
    "MultiIndex": _multi_index,
    "Timestamp": lambda utc, zone: _zoned(pd.Timestamp(exactly(np.datetime64, utc)), zone),
    "Timedelta": lambda span: pd.Timedelta(exactly(np.timedelta64, span)),
    "Period": lambda ordinal, dtype: _periods(np.array([exactly(int, ordinal)]), dtype)[0],
    "Interval": lambda left, right, closed: pd.Interval(left, right, closed),
    "offset": _offset,
    "dtype_of": _own_dtype,
    "CategoricalDtype": lambda categories, ordered: pd.CategoricalDtype(
        None if categories is None else _checked_dense(categories), ordered
    ),
    "IntervalDtype": lambda subtype, closed: pd.IntervalDtype(_checked_dtype(subtype), closed),
    "SparseDtype": lambda subtype, fill: pd.SparseDtype(_checked_dtype(subtype), fill),
    "ArrowDtype": pd.ArrowDtype,
    "FrozenList": lambda items: FrozenList(exactly(list, items)),
    "wrapped": lambda values: arrays.NumpyExtensionArray(exactly(np.ndarray, values)),
    "sparse": _sparse,
    "times": lambda values: pd.array(exactly(np.ndarray, values), copy=False),
    "NA": lambda: pd.NA,
    "NaT": lambda: pd.NaT,
    "Categorical": lambda codes, categories, ordered: pd.Categorical.from_codes(
        exactly(np.ndarray, codes), _checked_dense(categories), ordered
    ),
    "nullable": lambda data, mask: _NULLABLE[data.dtype.kind](data, mask),
    "zoned": lambda utc, zone: (
        _zoned(pd.DatetimeIndex(exactly(np.ndarray, utc), copy=False), zone).array
    ),
    "periods": _periods,
    "intervals": lambda left, right, closed: arrays.IntervalArray.from_arrays(
        _checked_dense(left), _checked_dense(right), closed
    ),
    "arrow": lambda data: arrays.ArrowExtensionArray(_chunked(data)),
    "strings": _strings,
}
