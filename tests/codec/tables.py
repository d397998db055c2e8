"""Compares the values of pandas, Arrow and SciPy more strictly than their own `equals` do."""

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse


def assert_same_table(got, sent):
    assert type(got) is type(sent)
    if sparse.issparse(sent):
        _assert_same_sparse(got, sent)
    elif isinstance(sent, (pa.Table, pa.RecordBatch)):
        assert got.schema.equals(sent.schema, check_metadata=True) and len(got) == len(sent)
        for pair in zip(got.columns, sent.columns, strict=True):
            assert_same_table(*pair)
    elif isinstance(sent, (pa.Array, pa.ChunkedArray)):
        _assert_same_column(got, sent)
    elif isinstance(sent, (pa.Schema, pa.Field)):
        assert got.equals(sent, check_metadata=True)
    elif isinstance(sent, pd.DataFrame):
        _assert_same_labels(got, sent)
        assert_same_table(got.columns, sent.columns)
        for (_, got_column), (_, column) in zip(got.items(), sent.items(), strict=True):
            assert_same_table(got_column.array, column.array)
    elif isinstance(sent, pd.Series):
        _assert_same_labels(got, sent)
        assert repr(got.name) == repr(sent.name)
        assert_same_table(got.array, sent.array)
    elif isinstance(sent, pd.MultiIndex):
        assert (repr(got.names), got.sortorder) == (repr(sent.names), sent.sortorder)
        assert list(map(list, got.codes)) == list(map(list, sent.codes))
        for pair in zip(got.levels, sent.levels, strict=True):
            assert_same_table(*pair)
    elif isinstance(sent, pd.RangeIndex):
        assert repr(got) == repr(sent)
    elif isinstance(sent, pd.Index):
        assert repr(got.name) == repr(sent.name)
        assert getattr(got, "freq", None) == getattr(sent, "freq", None)
        assert_same_table(got.array, sent.array)
    elif isinstance(sent, pd.api.extensions.ExtensionArray):
        _assert_same_array(got, sent)
    else:
        assert repr(got) == repr(sent)
        assert got is sent or got == sent or sent != sent


def _assert_same_labels(got, sent):
    assert (got.attrs, got.flags) == (sent.attrs, sent.flags)
    assert_same_table(got.index, sent.index)


def _assert_same_array(got, sent):
    assert got.dtype == sent.dtype and repr(got.dtype) == repr(sent.dtype)
    if isinstance(sent, pd.arrays.ArrowExtensionArray):
        _assert_same_column(got.__arrow_array__(), sent.__arrow_array__())
    elif isinstance(sent, pd.Categorical):
        assert_same_table(got.categories, sent.categories)
        assert got.codes.tolist() == sent.codes.tolist()
    elif hasattr(sent, "asi8"):
        assert np.array_equal(got.asi8, sent.asi8)
        assert type(getattr(got, "tz", None)) is type(getattr(sent, "tz", None))
    else:
        assert list(map(repr, got)) == list(map(repr, sent))
    if isinstance(sent, pd.arrays.SparseArray):
        assert got.kind == sent.kind and got.sp_index.equals(sent.sp_index)


def _assert_same_column(got, sent):
    assert (got.type, len(got), got.null_count) == (sent.type, len(sent), sent.null_count)
    # NaN equals nothing, but prints alike.
    assert got.equals(sent) or _items(got) == _items(sent)
    if pa.types.is_dictionary(sent.type):
        assert _categories(got) == _categories(sent)


def _items(column):
    return [each for chunk in _chunks(column) for each in map(repr, chunk)]


def _categories(column):
    return list(dict.fromkeys(it for chunk in _chunks(column) for it in _items(chunk.dictionary)))


def _chunks(column):
    return getattr(column, "chunks", [column])


def _assert_same_sparse(got, sent):
    assert (got.shape, got.dtype, got.nnz) == (sent.shape, sent.dtype, sent.nnz)
    if sent.format == "dok":
        assert list(got.keys()) == list(sent.keys())
        assert np.array_equal(list(got.values()), list(sent.values()), equal_nan=True)
    elif sent.format == "lil":
        assert got.rows.tolist() == sent.rows.tolist()
        assert np.array_equal(got.toarray(), sent.toarray(), equal_nan=True)
    else:
        for name in ("data", "indices", "indptr", "offsets", "coords"):
            own, other = (np.asarray(getattr(each, name, ())) for each in (got, sent))
            np.testing.assert_array_equal(own, other, strict=True)
