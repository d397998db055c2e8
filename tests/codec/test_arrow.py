"""Arrow's values arrive as their own types, and a slice takes only its own rows."""

import collections
import datetime as dt
import decimal
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import msgxfer
from msgxfer import sync
from tests.support import frames

from .releases import cases, made_if, needs
from .support import through_serialize, transfer
from .tables import assert_same_table

with_and_without_pickle = pytest.mark.parametrize("allow_pickle", [False, True])
needs_views = needs(pa, "16", "views of text and lists")
needs_uuid, needs_json = needs(pa, "18", "uuid"), needs(pa, "19", "json_")

CODES = pa.array([0, 0], pa.int8())
NAMED_MAP = pa.map_(pa.field("name", pa.string(), False), pa.field("score", pa.int8()))
ODD_DATE = pa.array([123, None]).cast(pa.date64())
ODD_RUNS = pa.Array.from_buffers(
    pa.run_end_encoded(pa.int64(), pa.date64()), 5, [None], children=[pa.array([2, 5]), ODD_DATE]
)
VALUES = [
    *[pa.scalar("ab"), pa.scalar(b"ab"), pa.scalar(None, pa.int8()), pa.scalar({"a": [1.5]})],
    made_if(needs_uuid, lambda: pa.scalar(uuid.UUID(int=1).bytes, pa.uuid())),
    pa.array(["a"]).dictionary_encode()[0],
    *[pa.array([1, 2, 3]), pa.array([1.5, None]), pa.array(["a", None]), pa.array([], pa.int8())],
    *[pa.nulls(2), pa.chunked_array([], pa.string()), pa.table({"a": [1, 2]}).select([])],
    pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(12).reshape(3, 2, 2))[1:],
    pa.UnionArray.from_dense(CODES, pa.array([1, 0], pa.int32()), [pa.array(["a", "b"])]),
    *[pa.array([[("a", 1)], None], NAMED_MAP), pa.list_(NAMED_MAP), pa.timestamp("s", "+01:00")],
    pa.schema([("a", pa.int8())], {"k": "v"}),
    made_if(needs_uuid, lambda: pa.field("a", pa.uuid(), False, {"k": "v"})),
    *[ODD_DATE, pa.table({"a": pa.ListArray.from_arrays([0, 2], ODD_DATE.dictionary_encode())})],
    pa.RecordBatch.from_pydict({"a": pa.MapArray.from_arrays([0, 1], ODD_DATE[:1], ODD_DATE[:1])}),
    pa.ListArray.from_arrays([0, 5], ODD_RUNS),
    pa.array([10**6], pa.int32()).view(pa.time32("s")),
    pa.array([decimal.Decimal(999)]).view(pa.decimal128(1)),
    pa.array([dt.datetime(2020, 1, 1)], pa.timestamp("us", "Asia/Tokyo")),
    *[pa.MonthDayNano([1, 2, 3]), pa.KeyValueMetadata({"a": "b"})],
    pa.Tensor.from_numpy(np.arange(6).reshape(2, 3), ["x", "y"]),
]


@pytest.mark.parametrize("carry", [transfer, through_serialize])
@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_value_arrives_as_its_own_type(carry, value):
    assert_same_table(carry(value), value)


@with_and_without_pickle
@pytest.mark.parametrize(
    "value", [pa.scalar("ab"), pa.array([1, 2]), pa.py_buffer(b"ab")], ids=type
)
def test_one_that_offers_its_memory_doesnt_become_an_ndarray(value, allow_pickle):
    got = transfer(value, allow_pickle=allow_pickle)
    assert type(got) is type(value) and got.equals(value)


def test_a_buffer_can_still_be_received_into():
    out = pa.allocate_buffer(2)
    assert transfer(b"ab", out=out).to_pybytes() == b"ab"


@with_and_without_pickle
def test_empty_chunks_keep_their_categories(allow_pickle):
    first, second = (pa.array([text]).dictionary_encode() for text in "ab")
    whole = pa.table({"x": pa.chunked_array([first, second]), "y": [1, 2]})
    with_gap = pa.table({"x": pa.chunked_array([first[:0], second]), "y": [1]})
    for sent in (whole.slice(0, 0), with_gap, with_gap["x"], first[:0]):
        assert_same_table(transfer(sent, allow_pickle=allow_pickle), sent)
    got = transfer(with_gap, allow_pickle=allow_pickle).to_pandas()
    assert list(got["x"].cat.categories) == ["a", "b"]


ROWS, OWN = 2000, range(1000, 1010)
TEXTS = [f"{'public' if row in OWN else 'SECRET'} text of row {row}" for row in range(ROWS)]
STEPS = pa.array(range(ROWS + 1), pa.int32())
STARTS, ONES = STEPS[:-1], pa.array([1] * ROWS, pa.int32())
NO_CODES = pa.array([0] * ROWS, pa.int8())
LEAVES = {
    "string": lambda: pa.array(TEXTS),
    "large_binary": lambda: pa.array(TEXTS, pa.large_binary()),
    "string_view": lambda: pa.array(TEXTS, pa.string_view()),
    "binary_view": lambda: pa.array(TEXTS, pa.binary_view()),
    "fixed": lambda: pa.array([text[:6].encode() for text in TEXTS], pa.binary(6)),
    "json": lambda: pa.json_(pa.string_view()).wrap_array(pa.array(TEXTS, pa.string_view())),
}
NESTINGS = {
    "bare": lambda leaf: leaf,
    "list": lambda leaf: pa.ListArray.from_arrays(STEPS, leaf),
    "fixed list": lambda leaf: pa.FixedSizeListArray.from_arrays(leaf, 1),
    "list view": lambda leaf: pa.ListViewArray.from_arrays(STARTS, ONES, leaf),
    "struct": lambda leaf: pa.StructArray.from_arrays([leaf], ["a"]),
    "map": lambda leaf: pa.MapArray.from_arrays(STEPS, STARTS, leaf),
    "dense union": lambda leaf: pa.UnionArray.from_dense(NO_CODES, STARTS, [leaf]),
    "sparse union": lambda leaf: pa.UnionArray.from_sparse(NO_CODES, [leaf]),
    "runs": lambda leaf: pa.RunEndEncodedArray.from_arrays(STEPS[1:].to_numpy(), leaf),
}
NEEDS = {"json": needs_json} | dict.fromkeys(
    ["string_view", "binary_view", "list view"], needs_views
)


def assert_only_its_rows_travel(sent, allow_pickle):
    header, parts = msgxfer.serialize(sent, allow_pickle=allow_pickle)
    stored = b"".join([header, *parts])
    assert b"public" in stored and b"SECR" not in stored and len(stored) < 6000
    assert_same_table(msgxfer.deserialize(header, parts, allow_pickle=allow_pickle), sent)


@with_and_without_pickle
@pytest.mark.parametrize("nesting", cases(NESTINGS, NEEDS))
@pytest.mark.parametrize("leaf", cases(LEAVES, NEEDS))
def test_a_slice_takes_only_its_own_rows(leaf, nesting, allow_pickle):
    column = NESTINGS[nesting](LEAVES[leaf]())[OWN.start : OWN.stop]
    for sent in (column, pa.table({"x": column}), pa.RecordBatch.from_pydict({"x": column[:3]})):
        assert_only_its_rows_travel(sent, allow_pickle)


@with_and_without_pickle
@pytest.mark.parametrize("leaf", cases(["string", "string_view"], NEEDS))
def test_so_does_a_slice_in_pandas(leaf, allow_pickle):
    values = pd.arrays.ArrowExtensionArray(LEAVES[leaf]()[OWN.start : OWN.stop])
    series = pd.Series(values, pd.Index(values), name="x")
    series.attrs["unit"] = "m"
    for sent in (values, series.index, series, series.to_frame().assign(n=1)):
        assert_only_its_rows_travel(sent, allow_pickle)


@pytest.mark.parametrize("route", ["serialize", "pipe"])
def test_so_does_a_slice_inside_a_pickled_object(route):
    column = LEAVES["string"]()[OWN.start : OWN.stop]
    sent = collections.UserDict(table=pa.table({"x": column}))
    if route == "pipe":
        here, there = sync.Pipe()
        with here, there:
            here.send(sent)
            got = there.recv()
    else:
        got = transfer(sent, allow_pickle=True)
    assert_same_table(got["table"], sent["table"])
    assert got["table"].get_total_buffer_size() < LEAVES["string"]().nbytes / 20


@with_and_without_pickle
@pytest.mark.parametrize("kind", ["string", "binary", "large_string", "large_binary"])
def test_so_does_text_that_was_made_null(kind, allow_pickle):
    """`pyarrow.compute.if_else(keep, column, None)` gives such arrays."""
    source = pa.array(["a", "SECRET", "public", "", "SECRET", "é", "SECRET"], kind)
    buffers = [pa.py_buffer(bytes([0b0101101])), *source.buffers()[1:]]
    column = pa.Array.from_buffers(source.type, 7, buffers)
    for sent in (column, column[2:], column[1:3], pa.table({"x": column})):
        assert_only_its_rows_travel(sent, allow_pickle)


@needs_views
@with_and_without_pickle
def test_so_do_views_that_are_picked_repeated_or_made_null(allow_pickle):
    source, picked = LEAVES["string_view"](), [1009, 5, 1000, 1009, 1004]
    views = np.frombuffer(source.buffers()[1], "V16")[picked]
    buffers = [pa.py_buffer(bytes([0b11101])), pa.py_buffer(views), *source.buffers()[2:]]
    assert_only_its_rows_travel(pa.Array.from_buffers(source.type, 5, buffers), allow_pickle)
    mask = pa.array([row not in OWN for row in picked])
    lists = pa.ListViewArray.from_arrays(picked, [1] * 5, source, mask=mask)
    assert_only_its_rows_travel(lists, allow_pickle)


@with_and_without_pickle
def test_the_numbers_of_a_slice_arent_copied(allow_pickle):
    values = np.arange(100_000.0)
    parts = frames.encode(pa.table({"x": values})[1001:50_000], allow_pickle)[1]
    assert values[1001:].ctypes.data in [np.frombuffer(each, "u1").ctypes.data for each in parts]


@with_and_without_pickle
@pytest.mark.parametrize("rows", [1, 7, 8, 9, 64])
@pytest.mark.parametrize("start", [0, 3])
def test_nor_do_their_neighbours_travel(start, rows, allow_pickle):
    values = np.frombuffer(b"SECRET.." * start + b"public.." * rows + b"SECRET.." * 99, np.int64)
    assert_only_its_rows_travel(pa.table({"x": values})[start : start + rows], allow_pickle)
