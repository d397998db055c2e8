"""NumPy's dtypes, layouts, scalars and array classes."""

import pickle

import numpy as np
import pytest

from msgxfer.arrays.memory import numeric_code
from msgxfer.errors import SerializationError
from tests.support import frames

from .support import (
    assert_same,
    assert_travels,
    payload_of,
    queued,
    single_header,
    through_serialize,
    transfer,
)

needs_string_dtype = pytest.mark.skipif(
    not hasattr(np.dtypes, "StringDType"), reason="needs NumPy 2"
)

# A selection of fields says that it is aligned, yet NumPy puts it at any offset.
SELECTED = np.dtype([(("A title", "a"), "i4"), ("b", "u1")], align=True)[["a"]]
DTYPES = [
    *"?bBhHiIlLqQefdgFDG",
    *(">i2", ">u8", ">q", ">f8", ">c8", ">g", "S5", "U3", ">U3", "V7"),
    *("M8[ns]", "M8[D]", ">M8[25us]", "m8[Y]", "m8[as]", "m8"),
    [("a", "i4"), ("b", [("c", ">f8"), ("d", "S3")])],
    [("grid", "f4", (2, 3)), ("when", "M8[s]")],
    [("rows", [("x", "u1"), ("y", "f8")], (2,))],
    [(("A title", "a"), "i4"), ("\udc80", "u1")],
    [("nothing", "S0"), ("a", "i2")],
    np.dtype([("a", "u1"), ("b", "f8")], align=True),
    np.dtype([("in", np.dtype([("a", "u1"), ("b", "f8")], align=True), 2), ("c", "u1")]),
    np.dtype([("a", "u1"), ("in", np.dtype([("a", "u1"), ("b", "f8")]))], align=True),
    np.dtype({"names": ["b", "a"], "formats": ["i2", "i2"], "offsets": [6, 1], "itemsize": 12}),
    np.dtype({"names": ["all", "low"], "formats": ["u4", "u2"], "offsets": [0, 0]}),
    np.dtype((np.record, [("a", "i4")])),
    np.dtype((np.record, np.dtype([("a", "u1"), ("b", "f8")], align=True))),
    np.dtype("f8", metadata={"unit": "m", "enum": {"red": 1}}),
    np.dtype("M8[ms]", metadata={"zone": "UTC"}),
    np.dtype([("a", np.dtype("S4", metadata={"encoding": "ascii"}))], metadata={"v": 1}),
    np.dtype([("a", "u1"), ("b", "f8")], align=True, metadata={"v": 1}),
    np.dtype([("in", SELECTED), ("c", "u1")], align=True),
    np.dtype([("c", "u1"), ("in", SELECTED, (2,))], align=True),
    np.dtype([("c", "u1"), ("in", np.dtype((np.record, SELECTED)))], align=True),
    np.dtype([("c", "u1"), ("in", np.dtype(SELECTED, metadata={"v": 1}))], align=True),
]

LAYOUTS = {
    "whole": lambda a: a,
    "offset": lambda a: a[1:],
    "strided": lambda a: a[::2, :, ::3],
    "column": lambda a: a[:, 1, 2],
    "reversed": lambda a: a[::-1, :, ::-1],
    "fortran": lambda a: a.T,
    "transposed": lambda a: a.transpose(1, 0, 2),
    "broadcast": lambda a: np.broadcast_to(a[0, 0], a.shape),
    "0-d": lambda a: a[1, 1, 1, ...],
    "empty": lambda a: a[:, :0],
    "read-only": lambda a: np.frombuffer(a.tobytes(), a.dtype),
    "misaligned": lambda a: np.frombuffer(b"." + a.tobytes(), a.dtype, offset=1),
}


def filled(shape, dtype):
    array = np.zeros(shape, dtype)
    raw = np.frombuffer(array, np.uint8)
    raw[:] = np.random.default_rng(0).integers(0, 2 if array.dtype == bool else 256, len(raw))
    return array


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_in_every_layout(dtype):
    for layout in LAYOUTS.values():
        array = layout(filled((3, 4, 5), dtype))
        assert_travels(array)
        assert_travels([b"odd", bytearray(3), array])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(6, 20, 30), (7, 300, 101), (3, 3, 70_001)], ids=str)
def test_larger_layouts(layout, shape):
    array = LAYOUTS[layout](filled(shape, "f8"))
    assert_travels(array)
    assert_travels({"before": np.ones(3, "u1"), "array": array, "after": np.ones(1000)})


@pytest.mark.parametrize("dtype", ["S0", "U0", "V0", []], ids=str)
def test_items_of_no_size(dtype):
    array = np.ndarray((2, 3), dtype)
    assert_travels(array)
    assert_travels([array])


def test_items_larger_than_a_piece():
    assert_travels(filled(5, "V300000")[::2])


def test_contiguous_arrays_are_not_copied():
    arrays = [np.ones(1000), np.ones((50, 40), ">i4", "F"), np.zeros(1000, "M8[s]")]
    for message in (*([array] for array in arrays), arrays):
        for parts in (frames.encode(message, False)[1], frames.serialize(message)[1]):
            for part, array in zip(parts, message, strict=True):
                assert np.shares_memory(np.asarray(part), array)


def test_a_large_strided_array_is_read_in_pieces():
    array = np.arange(2**21)[::2]
    _, (source,), nbytes = frames.encode(array, False)
    sizes = list(iter(lambda: len(source.read()), 0))
    assert sum(sizes) == nbytes == array.nbytes
    assert max(sizes) <= 2**20


def test_a_closed_source_reads_no_more():
    _, (source,), _ = frames.encode(np.arange(2**21)[::2], False)
    assert source.ready() and len(source.read())
    source.close()
    source.close()
    assert not len(source.read())


@pytest.mark.parametrize("count", [3, 100_000])
def test_fields_left_out_of_a_view_do_not_travel(count):
    table = np.zeros(count, [("id", "i4"), ("secret", "S8"), ("score", "f4")])
    table["secret"] = b"password"
    view = table[["id", "score"]]
    for message in (view, [view], view[0], view[::2], np.ma.array(view)):
        header, parts, _ = frames.encode(message, False)
        assert b"password" not in header + payload_of(parts)
        assert b"password" not in b"".join(frames.serialize(message)[1])
    assert_travels(view)


def test_renaming_a_received_records_fields_affects_no_other_message():
    array = np.zeros(2, [("a", "i4")])
    transfer(array).dtype.names = ("b",)
    assert transfer(array).dtype.names == ("a",)
    array.dtype.names = ("c",)
    assert transfer(array).dtype.names == ("c",)


@pytest.mark.parametrize(
    "dtype",
    [
        np.dtype("f8", metadata={"type": int}),
        np.dtype("f8", metadata={"function": len}),
        np.dtype({"names": ["a"], "formats": ["i4"], "titles": [5]}),
        np.dtype(("i4", [("low", "i2"), ("high", "i2")])),
    ],
    ids=repr,
)
def test_a_dtype_that_would_change_is_refused(dtype):
    array = np.zeros(2, dtype)
    with pytest.raises(SerializationError, match=r"message\[0\].*(dtype|title)"):
        frames.encode([array], False)
    assert_same(transfer(array, allow_pickle=True), array)


def test_another_machines_long_double_is_refused():
    bits = 112 if np.finfo(np.longdouble).nmant != 112 else 63
    sink = queued(single_header(f"<f16:{bits}", [1], 16), bytes(16))
    with pytest.raises(SerializationError, match=r"long double.*float64"):
        frames.build(sink, False)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "int4"])
def test_ml_dtypes(name):
    scalar = getattr(pytest.importorskip("ml_dtypes"), name)
    array = np.arange(6).astype(scalar).reshape(2, 3)
    for message in (array, array.T, array[:, ::2], scalar(2), np.zeros(2, [("w", scalar, 2)])):
        assert_travels(message)
    assert frames.read_plan(frames.serialize(array)[0]).describe()[1] == array.dtype


SCALARS = [
    *(np.dtype(code).type(1) for code in "?bBhHiIlLqQefdgFDG"),
    *(np.float32("nan"), np.datetime64("2024-02-29T01", "h"), np.datetime64("NaT", "s")),
    *(np.timedelta64(5, "ms"), np.str_(""), np.str_("é\ud800"), np.bytes_(b""), np.void(b"ab")),
    np.ones(1, [("a", "i2"), ("b", "f4", 2)])[0],
    np.array([(1, "x")], [("a", "i2"), ("b", "O")])[0],
    np.rec.array([(1, 2.0)])[0],
]


@pytest.mark.parametrize("scalar", SCALARS, ids=ascii)
def test_scalars(scalar):
    assert_travels(scalar)
    assert_travels([scalar, scalar])


def test_string_scalars_keep_trailing_nuls():
    assert [len(scalar) for scalar in transfer([np.str_("a\0"), np.bytes_(b"a\0")])] == [2, 2]


def test_a_memmap_arrives_as_a_plain_array(tmp_path):
    mapped = np.memmap(tmp_path / "data", "f4", "w+", shape=(3, 4))
    mapped[1] = 7
    assert_same(transfer(mapped), np.array(mapped))
    assert_same(transfer([mapped[:, 1]]), [np.array(mapped[:, 1])])


def test_record_arrays():
    assert_travels(np.rec.fromarrays([[1, 2], [0.5, 1.5]], names="a,b"))
    assert_travels(np.rec.fromarrays([[1, 2], np.array([None, "x"])], names="a,b"))


@pytest.mark.parametrize(
    "array",
    [
        np.ma.array([1.0, 2.0]),
        np.ma.array([1, 2], "i1", mask=[0, 1]),
        np.ma.array([1, 2], mask=[0, 0], fill_value=-7, hard_mask=True),
        np.ma.masked_less(np.arange(20_000.0).reshape(100, 200), 50).T,
        np.ma.masked_less(np.arange(12).reshape(3, 4), 5)[:, ::2],
        np.ma.array(5, mask=True),
        np.ma.array([(1, 2.0)], [("a", "i4"), ("b", "f4")], mask=[(0, 1)]),
        np.ma.array(["a", None], object, mask=[1, 0]),
    ],
    ids=range(8),
)
def test_masked_arrays(array):
    assert_travels(array)
    assert_travels(array)  # By now its fill value has been read, which sets it.
    got = transfer(array)
    got[...] = np.ma.masked
    assert got.recordmask.all()


def test_the_masked_constant():
    assert transfer([np.ma.masked])[0] is np.ma.masked


def objects(*items):
    return np.fromiter(items, object, len(items))


@pytest.mark.parametrize(
    "array",
    [
        objects(),
        objects([1, 2], [3, 4]),
        objects(np.ones(2), np.zeros(2), None, (1, "a")).reshape(2, 2).T,
        objects(*range(12)).reshape(3, 4)[::-1, ::2],
        objects([1]).reshape(()),
        objects(*map(str, range(1000))),
        objects(objects("inner")),
        np.array([(1, ["x"], (2, 3))], [("a", "i4"), ("b", "O"), ("c", "O", 2)]),
        np.zeros((20, 30), [("in", [("o", "O"), ("n", "u1")], 2), ("f", "f8")], "F"),
    ],
    ids=range(9),
)
def test_object_arrays(array):
    assert_travels(array)


@pytest.mark.parametrize("width", [1, 8, 24, 56, 120])
@pytest.mark.parametrize("count", [600, 20_001])
def test_large_records_with_objects_are_aligned(width, count):
    assert_travels(np.zeros(count, [("o", "O"), ("text", f"S{width}")]))


def test_pointers_never_reach_the_wire():
    item = ["text"]
    for array in (objects(item), np.array([(1, item)], [("a", "i8"), ("b", "O")])):
        header, parts, _ = frames.encode(array, False)
        assert id(item).to_bytes(8, "little") not in header + payload_of(parts)
    with pytest.raises(SerializationError, match="pointers"):
        frames.encode(memoryview(objects(item)), False)


def test_a_bad_element_is_named():
    with pytest.raises(SerializationError, match=r'message\["a"\]\[1, 0\]: .*object'):
        frames.encode({"a": objects(1, 2, object(), 4).reshape(2, 2)}, False)


@needs_string_dtype
@pytest.mark.parametrize(
    "options",
    [{}, {"coerce": False}, {"na_object": None}, {"na_object": np.nan}, {"na_object": "?"}],
)
def test_variable_width_strings(options):
    items = ["", "é\0", "long " * 2000, options.get("na_object", "x")]
    array = np.array(items, np.dtypes.StringDType(**options)).reshape(2, 2)
    for message in (array, array.T, array[::-1, 0], array[:0], array[1, 1, ...], array.repeat(300)):
        assert_travels(message)


def test_an_array_that_occurs_twice_travels_once():
    arrays = [np.ones(3), np.ones(10**5)[::2], np.ma.array([1]), objects(1), bytearray(2)]
    message = {"first": arrays, "again": tuple(arrays)}
    assert frames.encode(message, False)[2] == frames.encode(arrays, False)[2]
    for got in (transfer(message), through_serialize(message)):
        assert_same(got, message)
        assert all(a is b for a, b in zip(got["first"], got["again"], strict=True))


def test_equal_arrays_stay_apart():
    first, second = transfer([np.ones(3), np.ones(3)])
    assert not np.shares_memory(first, second)


@pytest.mark.parametrize("name", ["f8", "i4", "?", "c8"])
def test_an_unpickled_dtype_is_recognised_as_a_plain_number(name):
    array = pickle.loads(pickle.dumps(np.ones(3, name)))
    for sent in (array, array + array):
        assert numeric_code(sent.dtype) == np.dtype(name).num
        assert frames.serialize(sent)[0] == frames.serialize(np.ones(3, name))[0]
