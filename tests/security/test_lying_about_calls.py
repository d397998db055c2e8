"""Nested messages and requests as docs/wire-format.md gives them, and lies about them."""

import msgpack
import numpy as np
import pytest

import msgxfer
from tests.protocol import raw as wire
from tests.protocol.raw import PREFIX, message, record
from tests.support.data import MiB, assert_same
from tests.support.fixtures import only
from tests.support.tasks import cancel, start

pytestmark = only("tcp", "shm")

WITHDRAW_NESTED, ABANDON = 20, 21


def half(tag):
    return message(b"1234", nbytes=8, tag=tag)


def rest(body):
    return record(wire.CHUNK, body=body)


def number(value):
    return value.to_bytes(8, "little")


def as_array(data):
    return np.frombuffer(data, np.uint8)


async def test_a_chunk_continues_the_inner_message_and_either_can_be_withdrawn(stage):
    ep, raw = await stage.pair()
    await raw.write(half(b"\1") + half(b"\2") + rest(b"innr") + rest(b"outr"))
    await raw.write(half(b"\1") + half(b"\2") + record(wire.WITHDRAW) + rest(b"left"))
    await raw.write(half(b"\1") + half(b"\2") + record(WITHDRAW_NESTED) + rest(b"kept"))
    for tag, end in [(1, b"outr"), (2, b"innr"), (2, b"left"), (1, b"kept")]:
        assert_same(await ep.recv(tag), as_array(b"1234" + end))


async def test_the_bytes_of_a_request_its_answer_and_its_abandonment(stage):
    ep, raw = await stage.pair()
    asking = await start(ep.request(as_array(b"ask"), "t"))
    assert await raw.read_record() == message(b"ask", tag=b"\xc1q\xa1t" + number(1))
    await raw.write(message(b"yes", tag=b"\xc1a" + number(1) + number(0)))
    assert_same(await asking, as_array(b"yes"))
    asking = await start(ep.request(None))
    await raw.read_record()
    await cancel(asking)
    assert await raw.read_record() == record(ABANDON, value=2)
    serving = await start(ep.serve(lambda array: array[::-1]))
    await raw.write(message(b"ab", tag=b"\xc1Q" + number(9)))
    assert await raw.read_record() == message(b"ba", tag=b"\xc1a" + number(9) + number(0))
    await cancel(serving)


async def test_the_bytes_of_a_stream_and_its_limit(stage):
    ep, raw = await stage.pair()
    items, call = ep.stream(as_array(b"ask")), number(2**59 + 1)
    assert await raw.read_record() == message(b"ask", tag=b"\xc1q" + call)
    await raw.write(16 * message(b"item", tag=b"\xc1a" + call + number(3)))
    for _ in range(16):
        assert_same(await anext(items), as_array(b"item"))
    assert await raw.read_record() == record(22, b"\xc1a" + call, value=48 * 16384)
    await raw.write(message(b"", tag=b"\xc1a" + call + number(0)))
    assert await anext(items, "the end") == "the end"


async def test_a_stream_has_only_one_answer_that_takes_no_credit(stage):
    ep, raw = await stage.pair(max_buffered=0)
    async with ep.stream(None):
        await raw.write(20 * message(bytes(MiB), tag=b"\xc1a" + number(2**59 + 1) + number(0)))
        await raw.write(message(b"after"))
        assert_same(await ep.recv(), as_array(b"after"))
        assert "unread: answer>" in repr(ep)


async def test_answers_that_nobody_waits_for_hold_nothing(stage):
    ep, raw = await stage.pair(max_buffered=0)
    for count in range(20):
        await raw.write(message(bytes(MiB), tag=b"\xc1a" + number(count % 3) + number(0)))
    await raw.write(message(b"after"))
    assert_same(await ep.recv(), as_array(b"after"))
    assert "unread" not in repr(ep)


LIES = {
    "three deep": half(b"\1") + half(b"\2") + half(b"\3"),
    "inside its own tag": half(b"\1") + half(b"\1"),
    "inside a nested one": half(b"\1") + half(b"\2") + record(wire.WITHDRAW) + half(b"\3"),
    "nothing nested": half(b"\1") + record(WITHDRAW_NESTED),
    "nothing outside": half(b"\1") + half(b"\2") + 2 * record(wire.WITHDRAW),
    "no label": message(b"", tag=b"\xc1q"),
    "a huge label": message(b"", tag=b"\xc1q" + number(2**63)),
    "an unknown kind of call": message(b"", tag=b"\xc1z" + number(1)),
    "a bad tag in a request": message(b"", tag=b"\xc1q\xc2" + number(1)),
    "a short answer tag": message(b"", tag=b"\xc1a" + number(1)),
    "a huge tag": PREFIX.pack(wire.MESSAGE, 270, 0, 10, 0),
    "an error of the wrong form": message(
        b"", msgpack.packb([1, 1, [], b"", b"", [], 5]), b"\xc1a" + number(1) + number(1)
    ),
}


@pytest.mark.parametrize("lie", LIES)
async def test_each_lie_ends_the_connection(stage, lie):
    ep, raw = await stage.pair()
    asking = await start(ep.request(1))
    await raw.write(LIES[lie])
    with pytest.raises(msgxfer.ProtocolError):
        await asking
    assert ep.closed
