"""Loans as docs/wire-format.md gives them, against a raw peer."""

import asyncio
import contextlib
import os
import socket

import numpy as np
import pytest

import msgxfer
from tests.protocol import raw as wire
from tests.support.data import MiB, assert_same, pattern
from tests.support.fixtures import only
from tests.support.tasks import assert_waiting, cancel, start

pytestmark = [
    only("shm"),
    pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="a loan needs two cores"),
]

LOAN, LOAN_TAKEN, LOAN_DECLINED = 17, 18, 19
WITH_LOANS = {"features": ["loans"]}
LARGE = 32 * MiB
BEGUN = wire.message(b"a", nbytes=7)
LOAN_OF_5 = wire.record(LOAN, value=5)


@pytest.fixture
def descriptors():
    """A list of descriptors to close after the test."""
    numbers = []
    yield numbers
    for number in numbers:
        os.close(number)


def pass_pipes(raw, *contents, flags=os.O_NONBLOCK, byte=b"\2", keep_open=None):
    read_ends = []
    for content in contents:
        read_end, write_end = os.pipe2(flags)
        os.write(write_end, content)
        os.close(write_end) if keep_open is None else keep_open.append(write_end)
        read_ends.append(read_end)
    socket.send_fds(raw.stream.doorbell, [byte], read_ends)
    for read_end in read_ends:
        os.close(read_end)


async def read_until_loan(raw, descriptors):
    """Return the payload so far, the loan's size, and its pipes."""
    doorbell, raw.stream.reads_doorbell = raw.stream.doorbell, False  # It would drop them.
    first = await raw.read_record()
    payload = first[wire.PREFIX.size + wire.PREFIX.unpack_from(first)[3] :]
    kind, *sizes, size = wire.PREFIX.unpack(await raw.read_record())
    assert (kind, sizes) == (LOAN, [0, 0, 0])
    data = b""
    while not data.endswith(b"\2"):
        data, pipes, _, _ = socket.recv_fds(doorbell, 4096, 8)
    descriptors += pipes
    return payload, size, pipes


async def read_pipe(pipe):
    data = bytearray()
    while piece := await wire.when_ready(os.read, pipe, MiB):
        data += piece
    return data


async def read_chunks(raw, count):
    data = bytearray()
    while len(data) < count:
        record = await raw.read_record()
        assert wire.PREFIX.unpack_from(record)[0] == wire.CHUNK
        data += record[wire.PREFIX.size :]
    return data


async def test_golden_bytes_are_read(stage):
    ep, raw = await stage.pair(claims=WITH_LOANS)
    pass_pipes(raw, b"bc", b"def")
    await raw.write(BEGUN + bytes.fromhex("1100 0000 00000000 00000000 0500000000000000"))
    assert await raw.read_record() == bytes.fromhex("1200 0000 00000000 00000000 0100000000000000")
    await raw.write(wire.record(wire.CHUNK, body=b"g"))
    assert (await ep.recv()).tobytes() == b"abcdefg"


async def test_pipes_that_end_early_are_declined(stage):
    ep, raw = await stage.pair(claims=WITH_LOANS)
    pass_pipes(raw, b"XX", b"XX")
    await raw.write(BEGUN + LOAN_OF_5)
    assert await raw.read_record() == bytes.fromhex("1300 0000 00000000 00000000 0100000000000000")
    await raw.write(wire.record(wire.CHUNK, body=b"bcdefg"))
    assert (await ep.recv()).tobytes() == b"abcdefg"


async def test_a_loan_is_written_in_equal_slices_and_waits_for_its_answer(stage, descriptors):
    ep, raw = await stage.pair(claims=WITH_LOANS)
    sending = await start(ep.send(pattern(LARGE)))
    payload, size, pipes = await read_until_loan(raw, descriptors)
    slices = await asyncio.gather(*map(read_pipe, pipes))
    bounds = [size * index // len(pipes) for index in range(len(pipes) + 1)]
    assert list(map(len, slices)) == np.diff(bounds).tolist()
    await assert_waiting(sending)
    await raw.write(wire.record(LOAN_TAKEN, value=1))
    payload += b"".join(slices) + await read_chunks(raw, 1)
    await sending
    assert_same(payload, pattern(LARGE).tobytes())


async def test_a_cancelled_send_takes_its_pages_back(stage, descriptors):
    ep, raw = await stage.pair(claims=WITH_LOANS)
    sending = await start(ep.send(pattern(LARGE)))
    _, _, pipes = await read_until_loan(raw, descriptors)
    for pipe in pipes:
        assert await wire.when_ready(os.read, pipe, 1)
    assert await cancel(sending)
    assert [os.read(pipe, 1) for pipe in pipes] == [b""] * len(pipes)
    assert await raw.read_record() == wire.record(wire.WITHDRAW)


async def test_the_answer_to_a_withdrawn_loan_is_not_taken_for_the_next(stage, descriptors):
    ep, raw = await stage.pair(claims=WITH_LOANS | {"max_buffered": 2**30})
    sending = await start(ep.send(pattern(LARGE)))
    await read_until_loan(raw, descriptors)
    await cancel(sending)
    assert await raw.read_record() == wire.record(wire.WITHDRAW)
    sending = await start(ep.send(pattern(LARGE, 1)))
    payload, _, _ = await read_until_loan(raw, descriptors)
    await raw.write(wire.record(LOAN_TAKEN, value=1))
    await assert_waiting(sending)
    await raw.write(wire.record(LOAN_DECLINED, value=2))
    payload += await read_chunks(raw, LARGE - len(payload))
    await sending
    assert_same(payload, pattern(LARGE, 1).tobytes())


async def test_a_close_waits_for_as_long_as_the_pipes_are_being_read(stage, descriptors):
    ep, raw = await stage.pair(claims=WITH_LOANS, close_timeout=0.5)
    sending = await start(ep.send(pattern(LARGE)))
    _, _, pipes = await read_until_loan(raw, descriptors)
    closing = await start(ep.close())
    for _ in range(20):
        await wire.when_ready(os.read, pipes[0], MiB // 4)
        await assert_waiting(closing, seconds=0.05)
    with pytest.raises(msgxfer.CloseTimeout, match="isn't reading"):
        await closing
    with pytest.raises(msgxfer.ConnectionLost):
        await sending


async def test_a_peer_without_the_feature_gets_chunks(stage):
    ep, raw = await stage.pair()
    sending = await start(ep.send(pattern(LARGE)))
    first = await raw.read_record()
    payload = first[wire.PREFIX.size + wire.PREFIX.unpack_from(first)[3] :]
    payload += await read_chunks(raw, LARGE - len(payload))
    await sending
    assert_same(payload, pattern(LARGE).tobytes())


async def assert_broken(ep, raw, data, match):
    with contextlib.suppress(OSError):
        await raw.write(data)
    with pytest.raises(msgxfer.ProtocolError, match=match):
        await ep.recv()


LIES = {
    "outside a message": (LOAN_OF_5, "hasn't begun"),
    "inside the header": (wire.record(wire.MESSAGE, b"", b"\x95", 23, 7) + LOAN_OF_5, "header"),
    "empty": (BEGUN + wire.record(LOAN), "empty"),
    "the last byte too": (BEGUN + wire.record(LOAN, value=6), "longer than the rest"),
    "with a body": (BEGUN + wire.record(LOAN, body=b"x", value=5), "body"),
    "twice": (BEGUN + LOAN_OF_5 + LOAN_OF_5, "answered"),
    "a chunk meanwhile": (BEGUN + LOAN_OF_5 + wire.record(wire.CHUNK, body=b"g"), "answered"),
    "an answer to nothing": (wire.record(LOAN_TAKEN, value=1), "never made"),
    "pipes for a move": (
        wire.record(wire.MOVED, body=b"\x91\x96\0\0\0\1\x91\1\x91\1"),
        "refers to segments",
    ),
}


@pytest.mark.parametrize("lie", LIES)
async def test_a_false_record(stage, descriptors, lie):
    ep, raw = await stage.pair(claims=WITH_LOANS)
    pass_pipes(raw, b"", keep_open=descriptors)
    await assert_broken(ep, raw, *LIES[lie])


async def test_a_loan_without_the_feature(stage):
    ep, raw = await stage.pair()
    pass_pipes(raw, b"bcdef")
    await assert_broken(ep, raw, BEGUN + LOAN_OF_5, "needs a channel")


@pytest.mark.parametrize("passed", ["nothing", "no pipes", "nine", "blocking", "file", "segment"])
async def test_false_pipes(stage, descriptors, passed):
    ep, raw = await stage.pair(claims=WITH_LOANS)
    if passed in ("no pipes", "nine"):
        pass_pipes(raw, *[b"x"] * (9 if passed == "nine" else 0))
    elif passed == "blocking":
        pass_pipes(raw, b"bcdef", flags=0)
    elif passed != "nothing":
        descriptors.append(memory := wire.make_memory(128))
        socket.send_fds(raw.stream.doorbell, [b"\2" if passed == "file" else b"\1"], [memory])
    await assert_broken(ep, raw, BEGUN + LOAN_OF_5, "pipe")
