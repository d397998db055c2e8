"""The standard library's values, what describes arrays, tables and sparse matrices."""

import collections
import decimal
import fractions
import io
import ipaddress
import pathlib
import subprocess
import sys
import uuid
import zoneinfo

import ml_dtypes
import msgpack
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute
import pytest
import torch
from scipy import sparse

import msgxfer
from msgxfer.arrays.base import Library
from msgxfer.errors import SerializationError
from tests.support import frames

from .releases import made_if, needs
from .support import through_serialize, transfer
from .tables import assert_same_table

both_ways = pytest.mark.parametrize("carry", [transfer, through_serialize])
ONE, INDEX = np.ones(1), pd.RangeIndex(1)
AT = np.array([5], np.int32)
VLEN = np.dtype(object, metadata={"vlen": str})

VALUES = [
    *[pathlib.Path("/a/b\udc80"), pathlib.PurePosixPath("a"), pathlib.PureWindowsPath("C:/a")],
    *[uuid.UUID(int=5), decimal.Decimal("-0.100"), decimal.Decimal("Infinity"), ...],
    *[ipaddress.ip_address("fe80::1%eth0"), ipaddress.ip_network("10.0.0.0/8")],
    *[ipaddress.ip_interface("10.1.2.3/8"), pd.Index([1], name="a").names],
    *[pd.CategoricalDtype(), pd.IntervalDtype(), pd.SparseDtype("i1", 7), pd.ArrowDtype(pa.int8())],
    *[fractions.Fraction(-1, 3**50), range(2**70, 0, -3), slice(None, "b", (1, 2))],
    *[collections.deque([1, (2,)], 5), collections.Counter("abca"), collections.defaultdict()],
    *[collections.defaultdict(each, {(1,): 2}) for each in (list, int, collections.Counter)],
    *[torch.Size([2, 3]), torch.Size(), torch.bfloat16, torch.long, torch.device("cuda", 1)],
    *map(np.dtype, [">f4", "U0", "M8[ms]", "O", ("i2", (2, 3)), ml_dtypes.bfloat16]),
    made_if(needs(np, "2.0", "StringDType"), lambda: np.dtype("T")),
    *[VLEN, np.dtype([("a", "u1"), (("t", "b"), VLEN, 2)], align=True)],
    np.dtype("O", metadata={"vlen": np.dtype("i4"), "pair": (1, 2), "name": "str"}),
    *[pd.NA, pd.NaT, pd.Timestamp("2020-01-01 00:00:00.000000001", tz="Asia/Tokyo")],
    *[pd.Timedelta(1, "s"), pd.Period("2020-03"), pd.Interval(1, 2.5, "left")],
    *[pd.Int8Dtype(), pd.CategoricalDtype(["a"], True), pd.Series(["a"]).dtype],
    *[pd.Series(pd.to_datetime(["2020"])).unique(), pd.Series(pd.to_timedelta([1])).unique()],
]


@both_ways
@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_value_arrives_equal_and_of_its_own_type(carry, value):
    [got] = carry([value])
    assert type(got) is type(value) and repr(got) == repr(value)
    if isinstance(value, np.dtype):
        assert got == value and got.metadata == value.metadata
        assert [got[name].base.metadata for name in got.names or ()] == [
            value[name].base.metadata for name in value.names or ()
        ]


def test_they_can_be_keys_and_one_that_occurs_twice_arrives_once():
    queue = collections.deque([np.ones(3)])
    got = transfer({pathlib.Path("a"): queue, torch.float32: queue})
    assert got[pathlib.Path("a")] is got[torch.float32]


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (collections.defaultdict(lambda: 0), "default_factory"),
        (fractions.Fraction(1, 3**100_000), "bits"),
        (collections.deque([object()]), r"message<deque>\[0\]: its type, object"),
        (pa.DictionaryArray.from_arrays([0], pa.array([1]).dictionary_encode()), "dictionary of"),
        (pa.compute.field("a"), "not registered"),
        (sparse.csr_array((ONE, [5], [0, 1]), (1, 1)), "indices"),
        (type("Sub", (sparse.lil_array,), {})((2, 2)), "not registered"),
        (type("Day", (pd.offsets.BusinessDay,), {})(), "not registered"),
        (type("Sub", (pd.DataFrame,), {})(), "not registered"),
    ],
    ids=lambda each: type(each).__name__,
)
def test_what_would_arrive_changed_is_refused(value, words):
    with pytest.raises(SerializationError, match=words):
        frames.encode(value, False)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_matrices_named_results_and_h5pys_strings():
    matrix = transfer(np.matrix([[1, 2]]))
    assert type(matrix) is np.matrix and matrix.tolist() == [[1, 2]]
    top = transfer(torch.arange(5.0).topk(2))
    assert type(top) is torch.return_types.topk and top.indices.tolist() == [4, 3]
    texts = transfer(np.array([["a", "bc"]], VLEN))
    assert texts.tolist() == [["a", "bc"]] and texts.dtype.metadata == {"vlen": str}
    records = transfer(np.array([(1, "a")], [("n", "i4"), ("text", VLEN)]))
    assert records.tolist() == [(1, "a")] and records.dtype["text"].metadata == {"vlen": str}


@pytest.mark.parametrize("allow_pickle", [False, True])
def test_jax_arrays_of_any_dtype_arrive_as_one_kind(allow_pickle):
    # In a process of its own, since JAX starts threads and then warns of each fork.
    code = f"""
import jax.numpy as jnp, msgxfer, numpy as np
sent = [jnp.arange(4).astype(each) for each in ("float32", "bfloat16", "float8_e4m3fn", "int4")]
options = {{"allow_pickle": {allow_pickle}}}
for got, array in zip(msgxfer.deserialize(*msgxfer.serialize(sent, **options), **options), sent):
    assert type(got) is np.ndarray and (got.dtype, got.tolist()) == (array.dtype, [0, 1, 2, 3])
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_array_that_is_also_arrow_data_is_not_taken_for_its_memory():
    class Column:
        __arrow_c_array__ = pa.array([1, None]).__arrow_c_array__
        __dlpack__, __dlpack_device__ = ONE.__dlpack__, ONE.__dlpack_device__

    with pytest.raises(SerializationError, match="Column, is not registered"):
        frames.encode(Column(), False)


def test_zones_that_come_only_from_tzdata():
    zoneinfo.reset_tzpath([])
    try:
        assert transfer(zoneinfo.ZoneInfo("America/Lima")).key == "America/Lima"
        with pytest.raises(SerializationError, match="not known here"):
            msgxfer.deserialize(msgpack.packb([1, 2, [msgpack.ExtType(14, b""), "a/b"]]), [])
    finally:
        zoneinfo.reset_tzpath()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_states_of_optimizers_and_schedulers():
    optim, schedules = torch.optim, torch.optim.lr_scheduler
    for kind in (optim.SGD, optim.AdamW, optim.RMSprop, optim.Adagrad, optim.NAdam, optim.LBFGS):
        weight = torch.nn.Parameter(torch.ones(3))
        optimizer = kind([weight], lr=0.1)
        optimizer.step(lambda weight=weight: (loss := (weight**2).sum(), loss.backward())[0].item())
        assert repr(transfer(optimizer.state_dict())) == repr(optimizer.state_dict())
    optimizer = optim.SGD([weight], lr=0.1, momentum=0.9)
    steps = schedules.MultiStepLR(optimizer, [3, 3, 7])
    for scheduler in (
        steps,
        schedules.SequentialLR(optimizer, [schedules.LinearLR(optimizer), steps], [2]),
        schedules.LambdaLR(optimizer, lambda epoch: 1),
        schedules.OneCycleLR(optimizer, 1, 10),
        schedules.CyclicLR(optimizer, 0.1, 1),
        schedules.CosineAnnealingWarmRestarts(optimizer, 3),
        schedules.ReduceLROnPlateau(optimizer),
    ):
        assert transfer(scheduler.state_dict()) == scheduler.state_dict()


@pytest.mark.filterwarnings("ignore:You are using `torch.load`")  # torch 2.4's own unpickling.
def test_a_tensor_in_a_pickle_is_a_frame():
    holder = io.StringIO()
    holder.weights, holder.layer = torch.arange(100_000.0), torch.nn.Linear(300, 300)
    _, parts = msgxfer.serialize(holder, allow_pickle=True)
    assert holder.weights.data_ptr() in [np.asarray(each).ctypes.data for each in parts]
    got = transfer(holder, allow_pickle=True)
    assert torch.equal(got.weights, holder.weights) and got.layer.weight.requires_grad
    assert torch.equal(got.layer.weight, holder.layer.weight)
    got.weights.untyped_storage().resize_(0)
    holder.weights = torch.ones(1).expand(5000, 5000)
    assert transfer(holder, allow_pickle=True).weights.stride() == (0, 0)


COLUMNS = {
    "float": [1.5, np.nan, 3],
    "int": np.array([1, 2, 3], np.int8),
    "text": ["a", None, "é"],
    "python text": pd.array(["a", None, "b"], "string[python]"),
    "arrow text": pd.array(["a", None, "b"], "string[pyarrow]"),
    "objects": pd.Series(["a", None, "b"], dtype=object),
    "mixed": [pd.NA, (1, 2), decimal.Decimal(1)],
    "category": pd.Categorical(["b", None, "a"], ["b", "a", "unused"], ordered=True),
    "nullable": pd.array([1, None, 3], "UInt16"),
    "nullable float": pd.array([1, None, 3], "Float32"),
    "boolean": pd.array([True, None, False]),
    "time": pd.to_datetime(["2020", None, "2021"]).as_unit("ms"),
    "zoned": pd.date_range("2020-03-28", periods=3, tz="Europe/Oslo"),
    "utc": pd.date_range("2020", periods=3, tz="UTC", unit="s"),
    "span": pd.to_timedelta([1, 2, None], "h"),
    "period": pd.period_range("2020", periods=3, freq="Q"),
    "interval": pd.interval_range(0, 3, closed="left"),
    "bins": pd.cut([1, 5, 9], 2),
    "arrow": pd.array([[1], None, []], pd.ArrowDtype(pa.list_(pa.int8()))),
}
INDEXES = [
    pd.RangeIndex(9, 0, -3, name="n"),
    pd.date_range("2020", periods=3, freq="W", tz="Asia/Tokyo"),
    pd.MultiIndex.from_tuples([("a", 1), ("a", None), ("b", 1)], names=["x", None]),
    *(pd.Index(each, name=("a", 1)) for each in COLUMNS.values()),
]


@both_ways
@pytest.mark.parametrize("index", INDEXES, ids=lambda index: str(index.dtype))
def test_frames_and_series_keep_labels_and_dtypes(carry, index):
    frame = pd.DataFrame(COLUMNS).set_axis(index)
    frame.attrs["unit"] = "m"
    numbers = pd.DataFrame(np.arange(6).reshape(2, 3), columns=index)
    for sent in (frame, frame.iloc[::2, ::-1], frame.iloc[:0], frame.iloc[:, :0], numbers):
        got = carry(sent)
        pd.testing.assert_frame_equal(got, sent, check_index_type=True, check_column_type=True)
        assert got.attrs == sent.attrs
    pd.testing.assert_series_equal(carry(frame["zoned"]), frame["zoned"], check_index_type=True)


@pytest.mark.parametrize("layout", ["columns", "rows"])
def test_numeric_columns_arent_copied_and_arrive_writable(layout):
    values = np.arange(300_000.0).reshape(-1, 3)
    frame = pd.DataFrame(values if layout == "rows" else np.asfortranarray(values), copy=False)
    frame["count"] = pd.array(range(100_000), "Int64")
    header, parts = msgxfer.serialize(frame)
    assert np.shares_memory(np.asarray(max(parts, key=len)), frame[1].to_numpy())
    landed = [Library().allocate(len(each)) for each in parts]
    for place, part in zip(landed, parts, strict=True):
        place[:] = part
    got = msgxfer.deserialize(header, landed)
    assert np.shares_memory(max(landed, key=len), got[1].to_numpy())
    got.iloc[0, 0] = got.iloc[0, 3] = 7
    assert frame.iloc[0, 0] == 0


def arrow_table():
    batch = pa.RecordBatch.from_pydict(
        {
            "number": pa.array(np.arange(5000.0)),
            "text": pa.array(["a", None] * 2500).dictionary_encode(),
            "nested": pa.array([{"a": [1]}] * 5000),
        },
        metadata={"source": "test"},
    )
    return pa.Table.from_batches([batch.slice(7, 100), batch])


@both_ways
def test_arrow(carry):
    table = arrow_table()
    for sent in (table, table.to_batches()[0], table.slice(0, 0), table.to_batches()[1][:0]):
        got = carry({"data": sent})["data"]
        assert type(got) is type(sent) and got.equals(sent, check_metadata=True)
    assert carry(table["text"]).equals(table["text"])


def test_pandas_arrow_types_open_in_a_process_that_hasnt_used_them():
    table = pa.table(pd.DataFrame({"p": COLUMNS["period"], "i": COLUMNS["interval"]}))
    header, [stream] = msgxfer.serialize(table)
    code = (
        f"import msgxfer; print(msgxfer.deserialize({header!r}, [{bytes(stream)!r}]).schema.types)"
    )
    assert subprocess.check_output([sys.executable, "-c", code]).count(b"Arrow") == 2


def test_arrows_buffers_arent_copied():
    values = np.arange(100_000.0)
    parts = frames.encode(pa.table({"x": values}), False)[1]
    assert values.ctypes.data in [np.frombuffer(each, np.uint8).ctypes.data for each in parts]


@both_ways
@pytest.mark.parametrize("form", ["csr", "csc", "coo", "bsr", "dia", "lil", "dok"])
@pytest.mark.parametrize("kind", ["array", "matrix"])
def test_sparse(carry, form, kind):
    make = getattr(sparse, f"{form}_{kind}")
    explicit_zero = sparse.coo_array(([0.0, np.nan], ([1, 0], [0, 1])))
    for source in (np.eye(3, 5, dtype=np.complex64), np.zeros((2, 0)), np.eye(2, dtype=bool)):
        got = carry(make(source))
        assert_same_table(got, make(source))
        assert np.array_equal(got.toarray(), source)
    assert_same_table(carry(make(explicit_zero)), make(explicit_zero))


def test_what_scipys_own_functions_make():
    unordered = sparse.dok_array((10**12, 2))
    unordered[10**11, 1], unordered[0, 0] = 1, 2
    for sent in (
        *[sparse.eye(4, k=1), sparse.diags([[1.0, 2], [3.0]], [0, -1]), unordered],
        *[sparse.kron(sparse.eye(2), np.ones((2, 3))), sparse.dok_array(np.array([0, 1.5]))],
        sparse.dia_array((np.ones((1, 2)), [7]), shape=(2, 2)),
    ):
        assert_same_table(transfer(sent), sent)


def forged(name, *fields):
    """A tuple's header with the marker of an adapted value in place of its own."""
    header, parts = msgxfer.serialize((name, *fields))
    tuple_marker, adapted = (msgpack.packb(msgpack.ExtType(code, b"")) for code in (2, 24))
    return header.replace(tuple_marker, adapted, 1), parts


def stream_of(table, **options):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write(table)
    return np.frombuffer(sink.getvalue(), np.uint8)


def outside_its_dictionary(kind=None, value="a"):
    column = pa.DictionaryArray.from_arrays(pa.array([9]), pa.array([value], kind), safe=False)
    return stream_of(pa.table({"x": column}))


LIES = {
    "an unknown adapter": ("os.system", "true"),
    "an unknown kind": ("standard.eval", "1"),
    "a factory": ("standard.defaultdict", "exec", {}),
    "a vast deque": ("standard.deque", range(10**12), None),
    "a function of torch": ("torch.result", "load", []),
    "a module of torch": ("torch.dtype", "hub"),
    "integers as objects": ("numpy.view", np.ones(1, np.int64), np.dtype(object)),
    "a column outside": ("scipy.csr_array", (1, 1), ONE, np.array([5]), np.array([0, 1])),
    "pointers backwards": (
        "scipy.csr_array",
        (2, 1),
        ONE[:0],
        np.array([], int),
        np.array([0, 5, 0]),
    ),
    "a row outside": ("scipy.coo_array", (1, 1), ONE, np.array([5]), np.array([0])),
    "a code outside": ("pandas.Categorical", np.array([5]), INDEX, False),
    "a level outside": ("pandas.MultiIndex", [None], [INDEX], np.array([5])),
    "vast intervals": ("pandas.intervals", pd.RangeIndex(10**7), pd.RangeIndex(10**7), "left"),
    "a vast level": ("pandas.MultiIndex", [None], [pd.RangeIndex(10**7)], np.array([5])),
    "an unpaid level": ("pandas.MultiIndex", [None], [(pd.RangeIndex(10**7), b"a")], np.array([5])),
    "ragged codes": ("pandas.MultiIndex", [None] * 2, [INDEX] * 2, AT[:0], AT * 0),
    "a function as an offset": ("pandas.offset", "cache_readonly", 1, False, {}),
    "vast holidays": ("pandas.offset", "CustomBusinessDay", 1, False, {"holidays": range(10**12)}),
    "a frequency of numbers": ("pandas.Index", None, pd.offsets.Day(), ONE),
    "a sparse value outside": ("pandas.sparse", ONE, pd.SparseDtype(), 2, AT),
    "a sparse block outside": ("pandas.sparse", ONE, pd.SparseDtype(), 2, -AT, AT // 5),
    "too few sparse values": ("pandas.sparse", ONE[:0], pd.SparseDtype(), 9, AT),
    "a block outside": ("scipy.bsr_array", (1, 1), np.ones((1, 1, 1)), AT, np.array([0, 1])),
    "a key outside": ("scipy.dok_array", (1, 1), ONE, AT, AT),
    "a list outside": ("scipy.lil_array", (1, 1), ONE, AT, np.array([0, 1])),
    "a far diagonal": ("scipy.dia_array", (1, 1), np.ones((1, 1)), np.array([-(2**31)])),
    "a path as dateutil's zone": ("dateutil.tzfile", "/etc/localtime"),
    "a path as pytz's zone": ("pytz.zone", "../zoneinfo/UTC", None),
    "a short column": ("pandas.DataFrame", INDEX, pd.RangeIndex(9), {}, True, ONE),
    "a file as a zone": ("pandas.Timestamp", np.datetime64(0, "s"), "dateutil/UTC"),
    "no arrow": ("pyarrow.Table", np.ones(99, np.uint8), 0),
    "an arrow index outside": ("pyarrow.Table", outside_its_dictionary(), 0),
    "a date's index outside": ("pyarrow.Table", outside_its_dictionary(pa.date64(), 1), 0),
    "compressed arrow": ("pyarrow.Table", stream_of(pa.table({"x": ONE}), compression="zstd"), 0),
    "a missing extension": ("pyarrow.Table", stream_of(pa.table({"x": ONE})), 1),
}


@pytest.mark.parametrize("lie", LIES)
def test_fields_from_a_peer_are_checked(lie):
    assert msgxfer.deserialize(*forged("standard.range", 0, 3, 1)) == range(3)
    with pytest.raises(SerializationError, match="can't rebuild"):
        msgxfer.deserialize(*forged(*LIES[lie]))


def test_no_library_is_imported_until_a_message_needs_it():
    header, _ = msgxfer.serialize([pathlib.Path("a"), np.dtype("f4")])
    code = f"""
import sys, msgxfer
msgxfer.serialize(msgxfer.deserialize({header!r}, []))
assert not {{"pandas", "pyarrow", "scipy", "torch"}} & set(sys.modules)
sys.modules["pandas"] = None
try:
    msgxfer.deserialize({msgxfer.serialize(pd.NA)[0]!r}, [])
except msgxfer.SerializationError as error:
    print(error)
"""
    assert "Install pandas" in subprocess.check_output([sys.executable, "-c", code], text=True)
