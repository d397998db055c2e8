"""pandas frames, series and indexes, and the arrays and scalars in them."""

import datetime as dt
import itertools
from collections.abc import Callable
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
from pandas import arrays

from msgxfer.codec.adapters import Fields, exactly
from msgxfer.refusal import Unsupported, import_for_message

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
_LONGEST_RANGE = 256
# Before pandas 3, concat copies unless it is told not to. Since then, telling it is deprecated.
_NO_COPY = {"copy": False} if int(pd.__version__.partition(".")[0]) < 3 else {}


def split(value: Any) -> Fields | None:
    kind = type(value)
    if kind is pd.DataFrame:
        return "DataFrame", value.columns, *_labels(value), *_blocks(value)
    if kind is pd.Series:
        return "Series", value.name, *_labels(value), _values(value)
    if kind is pd.RangeIndex:
        return "RangeIndex", value.name, range(value.start, value.stop, value.step)
    if kind is pd.MultiIndex:
        return (
            "MultiIndex",
            list(value.names),
            list(map(_dense, value.levels)),
            *map(np.asarray, value.codes),
        )
    if kind in _INDEXES:
        return "Index", value.name, _frequency(value), _values(value)
    if kind is pd.Timestamp:
        return "Timestamp", value.asm8, _zone(value.tz)
    if kind is pd.Timedelta:
        return "Timedelta", value.asm8
    if kind is pd.Period:
        return "Period", value.ordinal, pd.PeriodDtype(value.freq).name
    if kind is pd.Interval:
        return "Interval", value.left, value.right, value.closed
    if isinstance(value, pd.api.extensions.ExtensionDtype):
        return _split_dtype(value)
    if value is pd.NA or value is pd.NaT:
        return ("NA" if value is pd.NA else "NaT",)
    return _split_array(value) if kind.__name__ in vars(arrays) or _is_text(value) else None


def _split_dtype(dtype: Any) -> Fields | None:
    empty = pd.array([], dtype)
    return ("dtype_of", empty) if empty.dtype == dtype else None


def _is_text(value: Any) -> bool:
    return isinstance(value, pd.api.extensions.ExtensionArray) and isinstance(
        value.dtype, pd.StringDtype
    )


def _split_array(array: Any) -> Fields | None:
    dtype = array.dtype
    if type(array) is pd.Categorical:
        return "Categorical", array.codes, _dense(dtype.categories), dtype.ordered
    if type(array) in _NULLABLE.values():
        return "nullable", array._data, array._mask  # The public ways copy.
    if isinstance(dtype, pd.DatetimeTZDtype):
        return "zoned", np.asarray(array.tz_convert(None)), _zone(dtype.tz)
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
    return None


def _labels(value: Any) -> Fields:
    return value.index, dict(value.attrs), value.flags.allows_duplicate_labels


def _values(column: Any) -> Any:
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array


def _blocks(frame: Any) -> list[Any]:
    """Neighbours that are views of one array go as one, which is also how they are best stored."""
    columns = [_values(column) for _, column in frame.items()]
    blocks, start = [], 0
    for _, alike in itertools.groupby(columns, _owner):
        stop = start + len(list(alike))
        is_alone = stop == start + 1
        blocks.append(columns[start] if is_alone else frame.iloc[:, start:stop].to_numpy())
        start = stop
    return blocks


def _owner(column: Any) -> object:
    if type(column) is not np.ndarray or column.base is None:
        return object()
    return id(column.base), column.dtype


def _frequency(index: Any) -> str | None:
    if type(index) not in (pd.DatetimeIndex, pd.TimedeltaIndex) or index.freq is None:
        return None
    try:
        is_named = (
            _index(None, index.freqstr, type(index)(index, freq=None).array).freq == index.freq
        )
    except ValueError:
        is_named = False
    if not is_named:
        raise Unsupported("its index has a custom frequency, or doesn't fit it. Set freq to None")
    return str(index.freqstr)


def _zone(zone: Any) -> object:
    """One of pytz's goes by name, for which pandas 2 makes it again."""
    if not type(zone).__module__.startswith("pytz"):
        return zone
    return zone.zone or dt.timezone(zone.utcoffset(None))


def _own_dtype(values: Any) -> Any:
    """Passed along with the values, so that pandas infers nothing."""
    if not isinstance(values, (np.ndarray, pd.api.extensions.ExtensionArray)):
        raise TypeError("a column is not an array")
    return values.dtype


def _checked_index(index: Any) -> Any:
    if not isinstance(index, pd.Index):
        raise TypeError("its labels are not an index")
    return index


def _is_long_range(index: Any) -> bool:
    """pandas would expand it, so that a few bytes could take any amount of memory."""
    return type(index) is pd.RangeIndex and len(index) > _LONGEST_RANGE


def _dense(index: Any) -> Any:
    return pd.Index(index.to_numpy(), name=index.name) if _is_long_range(index) else index


def _checked_dense(index: Any) -> Any:
    if _is_long_range(_checked_index(index)):
        raise ValueError("it has a long range in place of its values")
    return index


def _labelled(made: Any, index: Any, attrs: Any, allows_duplicates: bool) -> Any:
    made.index = _checked_index(index)
    made.attrs = exactly(dict, attrs)
    made.flags.allows_duplicate_labels = allows_duplicates
    return made


def _frame(columns: Any, index: Any, attrs: Any, allows_duplicates: bool, *blocks: Any) -> Any:
    if any(len(block) != len(_checked_index(index)) for block in blocks):
        raise ValueError("a column is not as long as the index")
    parts = [
        (pd.DataFrame if block.ndim == 2 else pd.Series)(block, dtype=_own_dtype(block), copy=False)
        for block in blocks
    ]
    made = (
        pd.concat(parts, axis=1, **_NO_COPY) if parts else pd.DataFrame(index=_checked_index(index))
    )
    made.columns = _checked_index(columns)
    return _labelled(made, index, attrs, allows_duplicates)


def _series(name: Any, index: Any, attrs: Any, allows_duplicates: bool, values: Any) -> Any:
    made = pd.Series(values, dtype=_own_dtype(values), name=name, copy=False)
    return _labelled(made, index, attrs, allows_duplicates)


def _index(name: Any, frequency: str | None, values: Any) -> Any:
    made = pd.Index(values, _own_dtype(values), copy=False, name=name, tupleize_cols=False)
    if frequency is not None:
        made.freq = exactly(str, frequency)
    return made


def _multi_index(names: list[Any], levels: list[Any], *codes: Any) -> Any:
    levels = list(map(_checked_dense, exactly(list, levels)))
    return pd.MultiIndex(levels, [exactly(np.ndarray, each) for each in codes], names=names)


def _zoned(made: Any, zone: Any) -> Any:
    if type(zone) is str:
        ZoneInfo(zone)  # Any other string could name a file for dateutil to read.
    elif zone is not None and not isinstance(zone, dt.tzinfo):
        raise TypeError("its time zone is not one")
    return made if zone is None else made.tz_localize("UTC").tz_convert(zone)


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
    "dtype_of": _own_dtype,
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
