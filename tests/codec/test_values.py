"""Python's own values, refusals and limits."""

import array
import collections
import ctypes
import datetime as dt
import enum
import tracemalloc
import zoneinfo

import numpy as np
import pytest

from msgxfer import header
from msgxfer.errors import SerializationError
from tests.support import frames

from .support import assert_same, assert_travels, transfer

VALUES = [
    *(None, True, 0, -(2**63), 2**64 - 1, 2**64, -(2**63) - 1, 10**400, -(2**71)),
    *(-0.0, float("nan"), float("inf"), complex(-0.0, float("nan"))),
    *("", "é\U0001f600", "\udc80", "\ud83d\ude00", "\udc80é" * 50_000),
    *(b"", b"\0", b"x" * 5000, b"xy" * 50_000, bytearray(), bytearray(b"ab") * 50_000),
    *((), [], {}, set(), frozenset(), ((),), [(1, [2, (3,)])], {1, "a", (2, frozenset({3}))}),
    {1: "int", 2.5: "float", None: "none", b"b": "bytes", 2**80: "big", "\udc80": "odd"},
    {(1, 2): "tuple", frozenset({1}): [], np.int8(3): 0, 1j: 0, dt.date(2020, 1, 1): 0},
    [2**70] * 20,
    ["short"] * 20 + ["long" * 5000],
    [b"a", bytearray(b"a")] * 10,
    collections.OrderedDict([("b", 1), ((1,), 2)]),
    dt.date.min,
    dt.datetime.max,
    dt.timedelta(-3, 4, 5),
    dt.time(1, 2, 3, 4, dt.UTC, fold=1),
    dt.datetime(2024, 1, 1, tzinfo=dt.timezone(dt.timedelta(hours=-3, microseconds=1), "odd")),
]


@pytest.mark.parametrize("value", VALUES, ids=range(len(VALUES)))
def test_values_keep_their_type(value):
    assert_travels(value)
    assert_travels({"inside": [value, np.ones(2), value]})


def test_an_ordered_dict_keeps_its_order_and_attributes():
    ordered = collections.OrderedDict(a=1, b=2)
    ordered.move_to_end("a")
    ordered.note = {"version": 2}
    assert_travels(ordered)


def test_a_named_time_zone_and_fold():
    if "Europe/Paris" not in zoneinfo.available_timezones():
        pytest.skip("needs the time zone database")
    second_time = dt.datetime(2024, 10, 27, 2, 30, tzinfo=zoneinfo.ZoneInfo("Europe/Paris"), fold=1)
    assert_travels(second_time)
    assert transfer(second_time).utcoffset() == dt.timedelta(hours=1)


def test_large_bytes_are_frames_and_are_not_copied():
    data = b"x" * 100_000
    for message in (data, {"data": data}):
        packed, (part,), _ = frames.encode(message, False)
        assert len(packed) < 100 and part.obj is data


def test_received_bytes_hash_like_any_others():
    data = bytes(range(256)) * 1000
    assert hash(transfer(data)) == hash(data)


class DLPackOnly:
    def __init__(self, data):
        self.data = data

    def __dlpack__(self, **options):
        return self.data.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.data.__dlpack_device__()


@pytest.mark.parametrize(
    ("producer", "expected"),
    [
        (memoryview(b"abcd")[::2], np.array([97, 99], "u1")),
        (memoryview(b""), np.array([], "u1")),
        (memoryview(np.eye(2, 3)), np.eye(2, 3)),
        (array.array("h", [1, 2]), np.array([1, 2], "i2")),
        ((ctypes.c_float * 2)(1, 2), np.array([1, 2], "f4")),
        (DLPackOnly(np.eye(2, 3).T), np.eye(2, 3).T),
    ],
    ids=range(6),
)
def test_other_producers_arrive_as_numpy_arrays(producer, expected):
    assert_same(transfer(producer), expected)
    assert_same(transfer([producer]), [expected])


class Zone(dt.tzinfo):
    pass


def subclass(base, *args):
    return type("Sub", (base,), {})(*args)


REFUSED = [
    *(subclass(base) for base in (int, float, str, bytes, bytearray, list, tuple, dict, set)),
    *(subclass(np.float64), subclass(np.str_), subclass(dt.date, 2020, 1, 1)),
    subclass(np.ndarray, (2,)),
    collections.defaultdict(lambda: 0),
    collections.namedtuple("Pair", "a b")(1, 2),
    enum.IntEnum("Level", "LOW").LOW,
    dt.time(tzinfo=Zone()),
    (ctypes.c_void_p * 2)(),
    (ctypes.py_object * 2)(1, 2),
    *(object(), len, int, np.ndarray, {}.keys(), iter([])),
]


@pytest.mark.parametrize("value", REFUSED, ids=range(len(REFUSED)))
def test_anything_else_is_refused_with_its_path_and_the_fix(value):
    with pytest.raises(SerializationError, match=r'message\["a"\]\[2\].*register.*allow_pickle'):
        frames.encode({"ok": 1, "a": [0, 1, value]}, False)
    with pytest.raises(SerializationError, match="can't send message"):
        frames.encode(value, False)


@pytest.mark.parametrize(
    ("message", "path"),
    [
        ({(1, 2): (len,)}, "message[(1, 2)][0]:"),
        ({5: {len: 0}}, "message[5]{a key}:"),
        ([{len}], "message[0]{a member}:"),
        ([0.5] * 20 + [len], "message[20]:"),
    ],
)
def test_paths(message, path):
    with pytest.raises(SerializationError) as caught:
        frames.encode(message, False)
    assert path in str(caught.value)


def nested(depth, wrap):
    value = np.zeros(2, "M8[s]")
    for _ in range(depth):
        value = wrap(value)
    return value


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: [x],
        lambda x: {1j: x},
        lambda x: collections.OrderedDict({1j: x}),
        lambda x: np.fromiter([x], object, 1),
    ],
    ids=["list", "dict", "ordered", "objects"],
)
def test_depth_limit(wrap):
    deepest = nested(header.MAX_DEPTH, wrap)
    assert frames.serialize(transfer(deepest))[0] == frames.serialize(deepest)[0]
    with pytest.raises(SerializationError, match=f"more than {header.MAX_DEPTH} deep"):
        frames.encode(wrap(deepest), False)


@pytest.mark.parametrize("allow_pickle", [False, True])
def test_cycles_are_refused(allow_pickle):
    loop = {"next": []}
    loop["next"] += [loop, loop]
    with pytest.raises(SerializationError, match=r"message\[1\]\S{0,22}: it contains itself"):
        frames.encode([0, loop], allow_pickle)
    holder = np.empty(1, object)
    holder[0] = holder
    with pytest.raises(SerializationError, match="contains itself"):
        frames.encode(holder, allow_pickle)
    holder[0] = None


def test_a_container_that_would_expand_without_end_is_refused():
    message = list(range(1000))
    for _ in range(100):
        message = [message, message]
    with pytest.raises(SerializationError, match="header would be over the limit"):
        frames.encode(message, False)


def test_a_hundred_thousand_arrays():
    got = transfer([np.full(2, number) for number in range(100_000)])
    assert np.array_equal(np.stack(got)[:, 1], np.arange(100_000))


def test_millions_of_plain_values():
    message = [[0.5] * 1000 for _ in range(2100)]
    assert transfer(message) == message


def peak_while_refused(message, reason):
    tracemalloc.start()
    try:
        with pytest.raises(SerializationError, match=reason):
            frames.encode(message, False)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_cycle_is_refused_before_its_neighbours_are_written_twice():
    message = {"big": list(range(10**6))}
    message["me"] = message
    assert peak_while_refused(message, r'message\["me"\]: it contains itself') < 32 * 2**20


def test_a_vast_header_is_refused_before_it_is_written():
    message = ["x" * 1000] * 3_000_000
    assert peak_while_refused(message, "header would be over the limit") < 32 * 2**20


def test_frame_and_header_limits():
    most = [bytearray() for _ in range(2**20)]
    assert frames.read_plan(frames.encode(most, False)[0]).nbytes == 0
    with pytest.raises(SerializationError, match="1048577 frames, and the limit is 1048576"):
        frames.encode([*most, bytearray()], False)
    with pytest.raises(SerializationError, match="limit of 268435456 bytes"):
        frames.encode(["x" * 1000] * 270_000, False)


def test_a_dtype_too_long_for_a_single_header_still_travels():
    wide = np.zeros(1, [(f"{number:0100}", "u1") for number in range(6000)])
    assert frames.read_plan(frames.serialize(wide)[0]).describe() == (None, None, None)
    assert transfer(wide).dtype == wide.dtype
