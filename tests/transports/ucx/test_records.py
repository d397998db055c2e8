"""The UCX channel's records as docs/wire-format.md gives them, and a peer that lies in them."""

import asyncio

import pytest

import msgxfer
from tests.protocol import raw as wire
from tests.protocol.raw import message, record
from tests.support.data import KiB, MiB, assert_same, pattern
from tests.support.fixtures import only
from tests.support.tasks import assert_all_raise, assert_waiting, cancel, start
from tests.transports.ucx.raw import UCX_ACK, UCX_CHUNK, UCX_COMMIT, RawUcx, announcement

pytestmark = [only("ucx"), pytest.mark.asyncio(loop_factories=["asyncio"])]

COMMIT = record(UCX_COMMIT)
WITHDRAW = record(wire.WITHDRAW)


def opening(nbytes):
    return message(b"", nbytes=nbytes)


def acknowledgement(count):
    return record(UCX_ACK, value=count)


async def hand_over(raw, data, number):
    sent = raw.ucx.send(data)
    await raw.write(announcement(len(data)))
    await raw.ucx.finish(sent)
    assert await raw.read_record() == acknowledgement(number)


async def read_announcement(raw):
    kind, *lengths, size = wire.PREFIX.unpack(await raw.read_record())
    assert (kind, lengths) == (UCX_CHUNK, [0, 0, 0])
    return size


async def test_a_send_returns_only_once_its_chunks_are_acknowledged(stage):
    ep, raw = await stage.pair()
    sent = pattern(3 * MiB)
    sending = await start(ep.send(sent))
    assert await raw.read_record() == opening(sent.nbytes)
    chunks = []
    while sum(map(len, chunks)) < sent.nbytes:
        chunks.append(await raw.ucx.receive(await read_announcement(raw)))
    assert_same(b"".join(chunks), sent.tobytes())
    await assert_waiting(sending)
    await raw.write(acknowledgement(len(chunks)))
    assert await raw.read_record() == COMMIT
    await sending


async def test_four_chunks_are_under_way_and_they_are_copies(stage):
    ep, raw = await stage.pair()
    sent = pattern(20 * MiB)
    sending = await start(ep.send(sent))
    await raw.read_record()
    sizes = [await read_announcement(raw) for _ in range(4)]
    await assert_waiting(sending)
    assert await cancel(sending)
    sent[:] = 0
    assert await raw.read_record() == WITHDRAW
    chunks = [await raw.ucx.receive(size) for size in sizes]
    assert_same(b"".join(chunks), pattern(20 * MiB)[: sum(sizes)].tobytes())


async def test_a_message_is_whole_only_once_it_is_committed(stage):
    ep, raw = await stage.pair()
    receiving = await start(ep.recv())
    await raw.write(opening(9))
    await hand_over(raw, b"withdrawn", 1)
    await assert_waiting(receiving)
    await raw.write(WITHDRAW + opening(4))
    await hand_over(raw, b"k", 2)
    await hand_over(raw, b"ept", 3)
    await raw.write(COMMIT)
    assert bytes(await receiving) == b"kept"


async def test_a_chunk_that_never_comes_holds_up_nothing_once_it_is_withdrawn(stage):
    ep, raw = await stage.pair()
    await raw.write(opening(MiB) + announcement(MiB) + WITHDRAW + message(b"next"))
    assert bytes(await ep.recv()) == b"next"


async def test_nor_does_it_hide_the_peers_death(stage):
    ep, raw = await stage.pair()
    await raw.write(opening(MiB) + announcement(MiB))
    receiving = await start(ep.recv())
    await assert_waiting(receiving)
    raw.stream.close()
    await assert_all_raise(msgxfer.ConnectionLost, receiving)


LIES = {
    "no message": announcement(8),
    "no whole header": record(wire.MESSAGE, b"", b"\x95", 30, 8) + announcement(8),
    "an empty chunk": opening(8) + announcement(0),
    "a chunk past the end": opening(8) + announcement(5) + announcement(4),
    "a huge chunk": opening(8 * MiB) + announcement(4 * MiB + 1),
    "too many chunks": opening(8) + announcement(1) * 5,
    "too many, over messages": (opening(8) + announcement(8) + WITHDRAW) * 5,
    "socket then ucx": message(b"1234", nbytes=8) + announcement(4),
    "ucx then socket": opening(8) + announcement(4) + record(wire.CHUNK, body=b"1234"),
    "a commit of nothing": COMMIT,
    "a commit with no chunks": opening(8) + COMMIT,
    "an early commit": opening(8) + announcement(8) + COMMIT,
    "a false acknowledgement": acknowledgement(1),
    "a body": opening(8) + record(UCX_CHUNK, body=b"12345678", value=8),
}


@pytest.mark.parametrize("lie", LIES)
async def test_a_lie_in_a_record(stage, lie):
    ep, raw = await stage.pair()
    await raw.write(message(b"true") + LIES[lie])
    assert bytes(await ep.recv()) == b"true"
    await assert_all_raise(msgxfer.ProtocolError, ep.recv())


@pytest.mark.parametrize("size", [0, 99 * KiB, 101 * KiB])
async def test_a_chunk_of_another_size_than_was_announced(stage, size):
    ep, raw = await stage.pair()
    out = pattern(200 * KiB)
    receiving = await start(ep.recv_into(out[: 100 * KiB]))
    raw.ucx.send(bytes(size))
    await raw.write(opening(100 * KiB) + announcement(100 * KiB))
    with pytest.raises(msgxfer.ProtocolError, match=f"and sent {size} by UCX"):
        await receiving
    assert_same(out, pattern(200 * KiB))


async def test_ucx_failing_under_a_live_socket_is_a_loss(stage, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")  # Shared memory has no connection to lose.
    ep, raw = await stage.pair()
    raw.ucx.send(bytes(MiB))
    raw.ucx.close()
    await raw.write(opening(MiB) + announcement(MiB))
    with pytest.raises(msgxfer.ConnectionLost, match="UCX failed"):
        await ep.recv()


@pytest.mark.parametrize(
    "note",
    [
        {"tag": 1},
        {"worker": b"", "tag": 1},
        {"worker": b"\xff" * 200, "tag": 1},
        {"worker": bytes(200), "tag": 1},
        {"worker": b"\x20", "tag": -1},
    ],
)
async def test_a_malformed_worker_address(stage, note):
    connecting, raw = await stage.answer()
    await stage.greet(raw)
    await raw.say(**note)
    await assert_all_raise(msgxfer.ConnectError, connecting)


async def test_a_path_that_ucx_cant_use_fails_in_connect(stage):
    connecting, raw = await stage.answer(connect_timeout=1)
    await stage.greet(raw)
    ucx = RawUcx()
    try:
        await ucx.connect(raw)
        await raw.say(ok=True)  # But it never greets.
        async with asyncio.timeout(10):
            await assert_all_raise(msgxfer.ConnectError, connecting)
    finally:
        ucx.close()
