"""SciPy's CSR, CSC and COO arrays and matrices. Its C code trusts indices, so they are checked."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from msgxfer.codec.adapters import Fields, exactly

_KINDS = {
    name: getattr(sparse, name)
    for name in (f"{form}_{end}" for form in ("csr", "csc", "coo") for end in ("array", "matrix"))
}


def split(value: Any) -> Fields | None:
    name = type(value).__name__
    if _KINDS.get(name) is not type(value):
        return None
    if value.format == "coo":
        indices = getattr(value, "coords", None) or (value.row, value.col)
    else:
        indices = value.indices, value.indptr
    fields: Fields = name, tuple(map(int, value.shape)), value.data, *indices
    _join(*fields)  # What the receiver would refuse is refused here.
    return fields


def _join(name: str, shape: tuple[int, ...], data: Any, *indices: Any) -> object:
    exactly(np.ndarray, data)
    if any(exactly(np.ndarray, each).dtype.kind != "i" for each in indices):
        raise TypeError("its indices are not integers")
    if name.startswith("coo"):
        return _KINDS[name]((data, indices), shape=exactly(tuple, shape))
    made = _KINDS[name]((data, *indices), shape=exactly(tuple, shape))
    made.check_format(full_check=True)
    # SciPy skips this check when there are no values.
    if (made.indptr[1:] < made.indptr[:-1]).any():
        raise ValueError("its index pointers go backwards")
    # A matrix narrows its indices where it can.
    if indices[0].dtype == indices[1].dtype == np.int64 != made.indices.dtype:
        made.indices, made.indptr = indices[0][: made.nnz], indices[1]
    return made


JOIN: dict[str, Callable[..., object]] = {name: partial(_join, name) for name in _KINDS}
