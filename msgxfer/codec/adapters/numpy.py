"""Dtypes, matrices, calendars, and arrays whose dtype has more metadata than a frame can hold."""

from collections.abc import Callable
from typing import Any

import numpy as np

from msgxfer.arrays import dtypes
from msgxfer.arrays.dtypes import Dtype
from msgxfer.codec.adapters import Fields, exactly

_TYPES = {"str": str, "bytes": bytes}


def split(value: Any) -> Fields | None:
    if type(value) is np.matrix:
        return "matrix", np.asarray(value)
    if type(value) is np.busdaycalendar:
        return "busdaycalendar", value.weekmask, value.holidays
    if type(value) is np.ndarray and _has_metadata(value.dtype):
        return "view", value.view(_without_metadata(value.dtype)), value.dtype
    if not isinstance(value, np.dtype):
        return None
    if value.kind == "T":
        return "dtype_of", np.empty(0, value)
    return "dtype", dtypes.describe(_without_metadata(value)), _metadata_of(value)


def _parts(dtype: Any) -> list[Dtype]:
    return [dtype.base] if dtype.subdtype else [dtype[name] for name in dtype.names or ()]


def _has_metadata(dtype: Dtype) -> bool:
    return dtype.metadata is not None or any(map(_has_metadata, _parts(dtype)))


def _rebuild(dtype: Any, parts: list[Dtype], metadata: dict[Any, Any] | None) -> Dtype:
    layout: Any = dtype.str if dtype.metadata else dtype
    if dtype.subdtype:
        layout = parts[0], dtype.shape
    elif dtype.names is not None:
        fields = [(*dtype.fields[name], None) for name in dtype.names]
        record = {"names": dtype.names, "formats": parts, "itemsize": dtype.itemsize}
        record |= {"offsets": [each[1] for each in fields], "titles": [each[2] for each in fields]}
        layout = dtype.type, np.dtype(record, align=dtype.isalignedstruct)  # type: ignore[call-overload]
    made: Dtype = np.dtype(layout)
    return made if metadata is None else np.dtype(made, made.isalignedstruct, metadata=metadata)


def _without_metadata(dtype: Dtype) -> Dtype:
    if not _has_metadata(dtype):
        return dtype
    return _rebuild(dtype, list(map(_without_metadata, _parts(dtype))), None)


def _metadata_of(dtype: Dtype) -> Any:
    """Its own, with each value as the name of a type or in a list, and that of its parts."""
    if not _has_metadata(dtype):
        return None
    own = None if dtype.metadata is None else dict(dtype.metadata)
    for key, item in (own or {}).items():
        own[key] = item.__name__ if item is str or item is bytes else [item]  # type: ignore[index]
    return own, list(map(_metadata_of, _parts(dtype)))


def _with_metadata(dtype: Dtype, metadata: Any) -> Dtype:
    if metadata is None:
        return dtype
    own, inner = metadata
    if own is not None:
        own = {
            key: _TYPES[it] if type(it) is str else it[0] for key, it in exactly(dict, own).items()
        }
    parts = [_with_metadata(*pair) for pair in zip(_parts(dtype), inner, strict=True)]
    return _rebuild(dtype, parts, own)


def _view(array: Any, dtype: Any) -> object:
    if not isinstance(dtype, np.dtype) or exactly(np.ndarray, array).dtype != dtype:
        raise TypeError("the two dtypes differ in more than their metadata")
    return array.view(dtype)


JOIN: dict[str, Callable[..., object]] = {
    "matrix": lambda array: exactly(np.ndarray, array).view(np.matrix),
    "view": _view,
    "busdaycalendar": lambda days, holidays: np.busdaycalendar(
        # NumPy 1.26 warns of the array that it gave out itself.
        exactly(np.ndarray, days).reshape(7).tolist(),
        exactly(np.ndarray, holidays),
    ),
    "dtype_of": lambda array: exactly(np.ndarray, array).dtype,
    "dtype": lambda spec, metadata: _with_metadata(dtypes.resolve(spec), metadata),
}
