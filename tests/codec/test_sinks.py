"""Plans, targets and sinks, as the protocol uses them, and the public `deserialize`."""

import array
import gc
import tracemalloc

import numpy as np
import pytest

from msgxfer.errors import BufferMismatch, DeviceError, ProtocolError
from msgxfer.system import buffers
from tests.support import frames

from .support import assert_same, chunks, fill, payload_of, queued, single_header, transfer

as_strided = np.lib.stride_tricks.as_strided


def plan_of(message):
    return frames.read_plan(frames.encode(message, False)[0])


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (np.ones((2, 3)), (48, (2, 3), np.float64, "cpu")),
        (np.ones((2, 3))[:, ::2], (32, (2, 2), np.float64, "cpu")),
        (np.ones((2, 3)).T, (48, (3, 2), np.float64, "cpu")),
        (np.ones(2, ">i4"), (8, (2,), np.dtype(">i4"), "cpu")),
        (b"abc", (3, None, None, None)),
        ([np.ones(2)], (16, None, None, None)),
    ],
    ids=range(6),
)
def test_what_a_plan_says(message, expected):
    plan = plan_of(message)
    assert (plan.nbytes, *plan.describe()) == expected


VIEWS = {
    "whole": lambda grid: grid,
    "column": lambda grid: grid[:, 3],
    "interior": lambda grid: grid[1:-1, 1:-1],
    "reversed": lambda grid: grid[::-1, ::-2],
    "fortran": lambda grid: grid.T,
    "0-d": lambda grid: grid[2, 2, ...],
    "empty": lambda grid: grid[:0],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["f8", ">M8[s]"])
def test_receiving_into_a_view_changes_nothing_else(view, order, dtype):
    grid, expected = np.zeros((2, 300, 400), dtype)
    out = view(grid)
    sent = np.arange(1, out.size + 1).astype(dtype).reshape(out.shape).copy(order)
    view(expected)[...] = sent
    assert transfer(sent, out=out, step=70_001) is out
    assert np.array_equal(grid, expected)


def test_receiving_into_some_fields_leaves_the_others():
    table = np.ones(50_000, [("a", "i4"), ("kept", "i4"), ("b", "f8")])
    transfer(np.zeros_like(table)[["a", "b"]], out=table[["a", "b"]])
    assert table["kept"].all() and not table["a"].any() and not table["b"].any()


@pytest.mark.parametrize(
    "out",
    [
        bytearray(8),
        memoryview(bytearray(16))[::2],
        array.array("i", [0, 0]),
        np.zeros((2, 2), "i2").T,
    ],
    ids=range(4),
)
def test_bytes_fill_any_buffer_of_their_size(out):
    assert transfer(b"abcdefgh", out=out) is out
    assert bytes(out) == b"abcdefgh"


@pytest.mark.parametrize(
    ("message", "problem"),
    [
        (np.ones((3, 2)), r"shape \(3, 2\) and dtype float64, but out has shape \(2, 3\)"),
        (np.ones((2, 3), "i8"), "dtype int64, but out .* dtype float64"),
        (np.ones((2, 3), ">f8"), ">f8"),
        (b"abc", "3 bytes, but out has 48"),
        ([np.ones((2, 3))], "not a single"),
        (np.ma.ones((2, 3)), "not a single"),
    ],
    ids=range(6),
)
def test_a_mismatch_says_what_was_expected(message, problem):
    with pytest.raises(BufferMismatch, match=problem):
        plan_of(message).new_sink(frames.make_target(np.zeros((2, 3)), None))


@pytest.mark.parametrize(
    ("out", "problem"),
    [
        (b"abc", "read-only"),
        (np.broadcast_to(0, 3), "read-only"),
        (as_strided(np.zeros(1), (3,), (0,)), "overlap"),
        (as_strided(np.zeros(9), (3, 3), (8, 16)), "overlap"),
        (as_strided(np.zeros(9), (3,), (4,)), "overlap"),
        (np.empty(2, object), "references"),
        (np.empty(2, [("o", "O")]), "references"),
        (memoryview(np.empty(2, object)), "pointers"),
        (np.ma.zeros(2), "masked"),
        ([0, 0], "not a buffer"),
        (np.float64(0), "not a buffer"),
    ],
    ids=range(11),
)
def test_an_out_that_can_never_work(out, problem):
    with pytest.raises(BufferMismatch, match=problem):
        frames.make_target(out, None)


def test_interleaved_strides_are_not_an_overlap():
    out = as_strided(np.zeros(9), (3, 2), (16, 24))
    assert np.array_equal(transfer(np.arange(6.0).reshape(3, 2), out=out).ravel(), range(6))


@pytest.mark.parametrize("device", ["", "gpu", "CPU", "cuda:", "cuda:-1", "cuda:1\n", 0])
def test_a_malformed_device(device):
    with pytest.raises(ValueError, match="device must be"):
        frames.make_target(None, device)


def test_a_missing_device_names_the_way_out():
    with pytest.raises(DeviceError, match='device="cpu"'):
        frames.make_target(None, "cuda:999")


MESSAGES = {
    "array": np.arange(100_000.0).reshape(200, 500),
    "fortran": np.arange(100_000.0).reshape(200, 500).T,
    "datetimes": np.arange(100_000).astype("M8[s]"),
    "bytes": bytes(range(256)) * 3000,
    "tree": [np.ones(9), b"b" * 70_000, np.ones(0), np.ones(50_000), bytearray(70_000), np.ones(3)],
}


@pytest.mark.parametrize("message", MESSAGES.values(), ids=MESSAGES)
@pytest.mark.parametrize("share", [0, 0.001, 0.5, 1])
def test_a_message_can_move_between_sinks_at_any_point(message, share):
    header, parts, nbytes = frames.encode(message, False)
    payload, cut, plan = (
        memoryview(payload_of(parts)),
        int(nbytes * share),
        frames.read_plan(header),
    )
    outs = [None]
    if isinstance(message, bytes):
        outs += [bytearray(nbytes), np.zeros(2 * nbytes, "u1")[::2]]
    elif isinstance(message, np.ndarray):
        outs += [np.zeros_like(message), np.zeros((*message.shape, 2), message.dtype)[..., 0]]
    sink = plan.new_sink(None)
    fill(sink, [payload[:cut]] if cut else [])
    for out in [*outs, None]:
        target = frames.make_target(out, None)
        old, sink = sink, plan.new_sink(target)
        assert sink.serves(target)
        assert old.serves(target) == (out is None and old.serves(frames.make_target(None, "cpu")))
        assert payload_of(old.contents()) == payload[:cut]
        fill(sink, old.contents())
        old.close()
    fill(sink, [payload[cut:]] if cut < nbytes else [])
    assert_same(frames.build(sink, False), message)


BIG = 2**24


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.ones(2 * BIG, "u1")[::2],
        lambda: bytes(BIG),
        lambda: {"data": bytearray(BIG // 2), "more": bytes(BIG // 2)},
        lambda: [np.ones(2**12) for _ in range(BIG // 2**15)],
    ],
    ids=["strided", "bytes", "blobs", "many"],
)
def test_a_transfer_needs_memory_for_one_copy(make):
    message = make()
    assert peak_bytes(lambda: transfer(message)) < 1.3 * BIG


def test_a_strided_out_needs_no_whole_copy():
    sent, out = np.ones(BIG, "u1"), np.zeros(2 * BIG, "u1")[::2]
    assert peak_bytes(lambda: transfer(sent, out=out)) < BIG / 8


@pytest.mark.parametrize(
    "make",
    [
        lambda n: np.ones(n + 1, "u1"),
        lambda n: np.ones(n + 1, [(f"f{i}", "u1") for i in range(50)]),
        lambda n: {"n": n, "a": np.ones(n + 1, "u1")},
        lambda n: [n, *(np.ones(1, f"S{i + 1}") for i in range(200))],
        lambda n: [[n, (), {}] for _ in range(300)],
        lambda n: [np.ones(size, "u1") for size in (n, 2**16) * 4],
    ],
    ids=range(6),
)
def test_a_queued_message_holds_no_more_than_it_is_charged(make):
    encoded = [frames.encode(make(n), False) for n in range(200)]
    wire = [(bytearray(header), payload_of(parts)) for header, parts, _ in encoded]
    tracemalloc.start()
    try:
        sinks = [queued(bytes(header), payload) for header, payload in wire]
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < sum(len(h) + len(p) for h, p in wire) * 65 / 64 + 1024 * len(sinks)


def test_a_payload_over_4_gib_is_described_and_read():
    huge = np.broadcast_to(np.uint8(7), 2**32 + 1)
    header, parts, nbytes = frames.encode([huge], False)
    assert frames.read_plan(header).nbytes == nbytes == 2**32 + 1
    assert sum(map(len, chunks(parts))) == nbytes


def test_an_impossible_allocation_is_a_memory_error():
    for library in ("numpy", "bytes", "bytearray"):
        with pytest.raises(MemoryError):
            frames.read_plan(single_header("|u1", [2**60], 2**60, library)).new_sink(None)


@pytest.mark.parametrize("count", [4, 1000])
def test_deserialize_copies_only_read_only_or_misaligned_frames(count):
    sent = np.arange(float(count))
    memory = buffers.allocate((2**14,), np.dtype("u1"))
    for message in (sent, [sent]):
        header, (frame,) = frames.serialize(message)
        for start, shared in ((0, True), (1, False), (8, count == 4)):
            place = memory[start : start + len(frame)]
            place[:] = frame
            got = frames.deserialize(header, [place])
            assert_same(got, message)
            assert np.shares_memory(got if message is sent else got[0], memory) == shared
        assert_same(frames.deserialize(bytearray(header), iter([bytes(frame)])), message)


@pytest.mark.parametrize(
    "given", [[], [bytes(16)] * 2, [bytes(15)], ["text"], [np.ones(4)[::2]], [np.empty(2, object)]]
)
def test_deserialize_checks_its_frames(given):
    for message in (np.ones(2), [np.ones(2)]):
        with pytest.raises(ProtocolError, match="frame"):
            frames.deserialize(frames.serialize(message)[0], given)


def test_many_medium_arrays_are_not_copied_in_one_step():
    rows = np.arange(1000 * 10_000).reshape(1000, -1)
    message = [*rows[:, ::2], b"b" * 20_000, bytearray(20_000), "s" * 20_000]
    assert peak_bytes(lambda: frames.encode(message, False)) < rows.nbytes / 8
    header, parts, _ = frames.encode(message, False)
    sink = frames.read_plan(header).new_sink(None)
    fill(sink, parts)
    built = []
    assert peak_bytes(lambda: built.append(frames.build(sink, False))) < rows.nbytes / 50
    assert_same(built[0], message)
