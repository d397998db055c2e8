"""SciPy's sparse arrays and matrices. Its C code trusts their indices, so those are checked."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from msgxfer.codec.adapters import Fields, exactly

_KINDS = {
    f"{form}_{end}": getattr(sparse, f"{form}_{end}")
    for form in ("bsr", "coo", "csc", "csr", "dia", "dok", "lil")
    for end in ("array", "matrix")
}
_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)
# Diagonals may lie outside the matrix, but SciPy's sums with their offsets must not overflow.
_FARTHEST_DIAGONAL = 2**30


def split(value: Any) -> Fields | None:
    name = type(value).__name__
    if _KINDS.get(name) is not type(value):
        return None
    fields: Fields = name, tuple(map(int, value.shape)), *_arrays_of(value)
    _check(*fields)  # What the receiver would refuse is refused here.
    return fields


def _arrays_of(value: Any) -> Fields:
    if value.format == "coo":
        return value.data, *(getattr(value, "coords", None) or (value.row, value.col))
    if value.format == "dia":
        return value.data, value.offsets
    if value.format == "dok":
        keys = np.array(list(value.keys()), np.int64).reshape(-1, value.ndim)
        return np.array(list(value.values()), value.dtype), *keys.T
    if value.format == "lil":
        rows = value.tocsr()
        return rows.data.astype(value.dtype, copy=False), rows.indices, rows.indptr
    return value.data, value.indices, value.indptr


def _check(name: str, shape: tuple[int, ...], data: Any, *indices: Any) -> Any:
    """Returns the value, but a DOK one as COO, and a LIL one as CSR."""
    exactly(np.ndarray, data)
    if any(exactly(np.ndarray, each).dtype.kind != "i" for each in indices):
        raise TypeError("its indices are not integers")
    kind = _KINDS[name.replace("dok", "coo").replace("lil", "csr")]
    if name.startswith(("coo", "dok")):
        return kind((data, indices), shape=exactly(tuple, shape))
    made = kind((data, *indices), shape=exactly(tuple, shape))
    if made.format == "dia":
        farthest = max(_FARTHEST_DIAGONAL, *shape)
        if (indices[0] < -farthest).any() or (indices[0] > farthest).any():
            raise ValueError("a diagonal lies far outside it")
        return made
    if made.format == "bsr" and any(np.remainder(shape, made.blocksize)):
        raise ValueError("its shape is not a whole number of blocks")
    made.check_format(full_check=True)
    # SciPy skips this check when there are no values.
    if (made.indptr[1:] < made.indptr[:-1]).any():
        raise ValueError("its index pointers go backwards")
    return made


def _join(name: str, shape: tuple[int, ...], data: Any, *indices: Any) -> object:
    made = _check(name, shape, data, *indices)
    if name.startswith("dok"):
        return _dok(name, made, indices)
    if name.startswith("lil"):
        return _lil(name, made)
    # A matrix narrows its indices where it can.
    widths = {each.dtype for each in indices}
    if made.format == "coo":
        if hasattr(made, "coords") and widths <= {_INT32, _INT64}:
            made.coords = indices
    elif widths == {_INT64} and made.format == "dia":
        made.offsets = indices[0].reshape(made.offsets.shape)
    elif widths == {_INT64}:
        made.indices, made.indptr = indices[0][: len(made.indices)], indices[1]
    return made


def _dok(name: str, entries: Any, indices: Fields) -> object:
    """SciPy's conversions would reorder the entries, or drop zeros."""
    made = _KINDS[name](entries.shape, dtype=entries.dtype)
    axes = [each.tolist() for each in indices]
    keys = axes[0] if len(axes) == 1 else zip(*axes, strict=True)
    # Before SciPy 1.12, it is the dict itself.
    dict.update(getattr(made, "_dict", made), zip(keys, entries.data, strict=True))
    return made


def _lil(name: str, rows: Any) -> object:
    made = _KINDS[name](rows.shape, dtype=rows.dtype)
    columns, values = rows.indices.tolist(), rows.data.tolist()
    for row, (start, end) in enumerate(itertools.pairwise(rows.indptr.tolist())):
        made.rows[row], made.data[row] = columns[start:end], values[start:end]
    return made


JOIN: dict[str, Callable[..., object]] = {name: partial(_join, name) for name in _KINDS}
