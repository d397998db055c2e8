"""`recv_into` fills exactly `out`, and a wrong `out` costs no message."""

import asyncio

import numpy as np
import pytest

import msgxfer
from tests.conformance.programs import stall_mid_message, stalled
from tests.support.data import CLOG, MiB, assert_same, pattern
from tests.support.fixtures import only
from tests.support.tasks import assert_all_raise, cancel, start, turns

VIEWS = [
    np.s_[:],
    np.s_[:, 3],
    np.s_[2],
    np.s_[::-1, ::2],
    np.s_[1:-1, 1:-1],
    np.s_[:0],
    np.s_[1, 1, ...],
]


@pytest.fixture(params=["receive_first", "message_first", "message_blocked"])
async def deliver(request, link):
    """Return the receiver, and a function that sends a message to meet a call in each state."""
    blocked = request.param == "message_blocked"
    sender, receiver = await link.pair(max_buffered=0 if blocked else 64 * MiB)
    if blocked:
        await sender.send("uses up the one message of leeway", "unread")
    sends = []

    async def send_and_call(message, call):
        if request.param == "receive_first":
            call = await start(call)
        sends.append(await start(sender.send(message)))
        if request.param == "message_first":
            await asyncio.gather(sender.send(None, "arrived"), receiver.recv("arrived"))
        return await call

    yield receiver, send_and_call
    await asyncio.gather(*sends)


@pytest.mark.parametrize("shape", [(5, 6), (500, 600)])
async def test_any_layout_is_filled_and_nothing_else_changes(deliver, shape):
    receiver, send_and_call = deliver
    values = pattern(8 * shape[0] * shape[1]).view(np.int64).reshape(shape)
    for view in VIEWS:
        for sent_order, out_order in ["CC", "CF", "FC", "FF"]:
            grid, expected = np.zeros(shape, np.int64, out_order), np.zeros(shape, np.int64)
            expected[view] = values[view]
            out, message = grid[view], values[view].copy(sent_order)
            assert await send_and_call(message, receiver.recv_into(out)) is out
            assert_same(grid, expected)


async def test_bytes_fill_any_buffer_of_their_size(deliver):
    receiver, send_and_call = deliver
    for size in [0, 24, 2 * MiB]:
        message = pattern(size).tobytes()
        outs = [bytearray(size), memoryview(bytearray(size)), np.empty(size // 8, np.float64)]
        for out in [*outs, np.empty(2 * size, np.uint8)[::2]]:
            assert await send_and_call(message, receiver.recv_into(out)) is out
            assert_same(bytes(memoryview(out)), message)


def read_only(array):
    array.flags.writeable = False
    return array


async def test_a_wrong_out_is_named_and_the_message_stays_queued(deliver):
    receiver, send_and_call = deliver
    array = np.arange(12.0).reshape(3, 4)
    cases = [
        (array, np.zeros((4, 3)), r"\(3, 4\).*\(4, 3\)|\(4, 3\).*\(3, 4\)"),
        (array, np.zeros(12), "shape"),
        (array, np.zeros((3, 4), np.int64), "int64"),
        (array, np.zeros((3, 4), ">f8"), ">f8"),
        (array, np.zeros((3, 4), object), "object"),
        (pattern(2 * MiB), np.zeros(2 * MiB + 1, np.uint8), str(2 * MiB + 1)),
        (b"12345", np.zeros(6, np.uint8), "5"),
        (b"12345678", np.zeros(1, object), "object"),
        ([array], np.zeros((3, 4)), "array"),
        ("text", np.zeros(4, np.uint8), "array"),
    ]
    for message, out, cause in cases:
        with pytest.raises(msgxfer.BufferMismatch, match=cause):
            await send_and_call(message, receiver.recv_into(out))
        assert not out.any()
        assert_same(await receiver.recv(), message)


async def test_an_out_that_could_take_no_message_is_refused_at_once(pair):
    _, receiver = pair
    overlapping = np.lib.stride_tricks.as_strided(np.zeros(8), (4, 4), (8, 8))
    cases = [
        (read_only(np.zeros(4)), "read-only"),
        (b"1234", "read-only"),
        (overlapping, "overlap"),
    ]
    for out, cause in [*cases, ([0, 0], "list"), (None, "None")]:
        with pytest.raises(msgxfer.BufferMismatch, match=cause):
            await receiver.recv_into(out)


@pytest.mark.parametrize("max_buffered", [0, 64 * MiB])
async def test_after_a_mismatch_the_message_goes_to_the_next_waiting_receive(link, max_buffered):
    sender, receiver = await link.pair(max_buffered=max_buffered)
    for size in [8, 2 * MiB]:
        wrong = await start(receiver.recv_into(np.empty(size + 1, np.uint8)))
        right = await start(receiver.recv())
        await sender.send(pattern(size))
        await assert_all_raise(msgxfer.BufferMismatch, wrong)
        assert_same(await right, pattern(size))


async def test_it_may_start_at_any_stage_of_the_message(pair):
    sender, receiver = pair
    for stage in range(10):
        message = pattern(7 * MiB, stage)
        sending = await start(sender.send(message))
        await turns(stage)
        assert_same(await receiver.recv_into(np.zeros_like(message)), message)
        await sending


@only("shm", "tcp")
async def test_autograd_notices_a_cancelled_receive_that_has_written(link):
    torch = pytest.importorskip("torch")
    ep, child = await link.peer(stall_mid_message)
    weights = torch.zeros(CLOG, dtype=torch.uint8)
    receiving = await start(ep.recv_into(weights))
    await stalled(child)
    assert weights.any()
    saved_meanwhile = weights._version
    with pytest.raises(msgxfer.BufferTorn):
        await cancel(receiving)
    assert weights._version > saved_meanwhile > 0
