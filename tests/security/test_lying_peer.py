"""A peer that lies after the handshake gets ProtocolError, and can't crash or hang this side."""

import asyncio
import dataclasses
import fcntl
import os
import pickle
import random

import msgpack
import numpy as np
import pytest

import msgxfer
from tests.protocol import raw as wire
from tests.protocol.raw import PREFIX, array_header, message, offer, record
from tests.support.data import CLOG, MiB, assert_same, pattern
from tests.support.fixtures import only
from tests.support.tasks import assert_all_raise, start, until

LIMITS = {"max_message_size": 8 * MiB, "max_buffered": 2**16}
HALF_A_MESSAGE = message(b"1234", nbytes=8)
CLOSE = record(wire.REFUSE) + record(wire.END)


def tree(numbers, sizes, shapes, structure=None, nbytes=2):
    """A message with a table of frames, whose one true version is in the first test."""
    columns = np.array(numbers, "<u4").tobytes(), np.array(sizes, "<u8").tobytes()
    structure = [msgpack.ExtType(0, b"\0")] if structure is None else structure
    header = [1, 1, [["numpy", "|u1", "C", "cpu"]], *columns, shapes, structure]
    return message(bytes(nbytes), msgpack.packb(header))


def with_header(nbytes, **fields):
    return message(bytes(nbytes), array_header(nbytes, **fields))


LIES = {
    "kind 0": record(0),
    "kind 17": record(17),
    "a move with no segments": record(16, body=msgpack.packb([[0, 0, 0, 1, [1], [1]]])),
    **{f"kind {kind}, which only UCX has": record(kind, value=1) for kind in (13, 14, 15)},
    "kind 65535": record(65535),
    "all bits set": b"\xff" * 20,
    "no header": PREFIX.pack(wire.MESSAGE, 0, 0, 0, 0),
    "a huge header": PREFIX.pack(wire.MESSAGE, 0, 0, 2**32 - 1, 0),
    "a huge tag": PREFIX.pack(wire.MESSAGE, 270, 0, 10, 0),
    "a huge record": PREFIX.pack(wire.MESSAGE, 0, 4 * MiB + 1, 10, 5 * MiB),
    "over max_message_size": PREFIX.pack(wire.MESSAGE, 0, 0, 10, 8 * MiB - 9),
    "a size that is negative in C": PREFIX.pack(wire.MESSAGE, 0, 0, 10, 2**63),
    "a size that wraps": PREFIX.pack(wire.MESSAGE, 0, 0, 10, 2**64 - 5),
    "a record longer than its message": PREFIX.pack(wire.MESSAGE, 0, 16, 10, 5),
    "a message inside another": HALF_A_MESSAGE + message(b"x"),
    "a chunk of nothing": record(wire.CHUNK, body=b"x"),
    "a chunk too long": HALF_A_MESSAGE + record(wire.CHUNK, body=b"12345"),
    "a withdrawal of nothing": record(wire.WITHDRAW),
    "a withdrawal twice": HALF_A_MESSAGE + record(wire.WITHDRAW) * 2,
    "credit that wasn't spent": record(wire.CREDIT, value=10**6),
    "credit that wraps": record(wire.CREDIT, value=2**64 - 1),
    "messages beyond the credit": message(b"x") * 70,
    "offers that nobody pulled": (offer(1) + message(b"x")) * 70,
    "an offer with no id": record(wire.OFFER, body=b"1"),
    "an offer too large": offer(8 * MiB + 1),
    "an offer of another size": offer(5, array_header(6)),
    "an offer with a bad header": offer(5, b"\xc1"),
    "an end with no refusal": record(wire.END),
    "an end inside a message": HALF_A_MESSAGE + CLOSE,
    "a tag that isn't msgpack": message(b"x", tag=b"\xc1"),
    "a tag in a longer form": message(b"x", tag=b"\xcc\x01"),
    "a tag of None spelt out": message(b"x", tag=b"\xc0"),
    "a float tag": message(b"x", tag=msgpack.packb(1.5)),
    "a map tag": record(wire.ASK, b"\x81\x90\x01"),
    "a timestamp tag": record(wire.RETRACT, b"\xd6\xff\0\0\0\0"),
    "a tag that claims 4 billion items": record(wire.PULL, b"\xdd\xff\xff\xff\xff"),
    "a tag nested too deep": message(b"x", tag=b"\x91" * 258 + b"\1"),
    "a tag that isn't UTF-8": offer(1, tag=b"\xa1\xff"),
    "a header that isn't msgpack": message(b"", b"\xc1\xc1\xc1"),
    "a header that is a pickle": message(b"", pickle.dumps(1)),
    "a header of a later version": message(b"", b"\x93\x02\x02\x01"),
    "a header cut short": message(b"x", array_header(1)[:-2]),
    "a header for a longer payload": message(b"x", array_header(4096)),
    "a header for a shorter payload": message(bytes(4096), array_header(1)),
    "a shape too large": with_header(8, shape=[2**40]),
    "a shape too small": with_header(8, shape=[1]),
    "a negative shape": with_header(8, shape=[-2, -4]),
    "a shape whose product wraps": with_header(8, shape=[2**61 + 1, 8]),
    "an empty shape too large": with_header(0, shape=[2**62, 2**62, 0]),
    "too many dimensions": with_header(1, shape=[1] * 65),
    "a shape of floats": with_header(8, shape=[8.0]),
    "a dtype that isn't a name": with_header(8, dtype=8),
    "a map in a form": with_header(8, library={}),
    "a wider dtype": with_header(8, dtype="<f8"),
    "an unknown order": with_header(8, order="K"),
    "a map as a form": message(b"", msgpack.packb([1, 1, [{}], bytes(4), bytes(8), [[0]], 0])),
    "more frames than sizes": tree([0, 0], [2], [[2]]),
    "more shapes than frames": tree([0], [2], [[2], [2]]),
    "a form that isn't there": tree([1], [2], [[2]]),
    "sizes whose sum wraps": tree([0, 0], [2**63 + 1] * 2, [[2**63 + 1]] * 2),
    "a frame larger than its shape": tree([0], [2], [[1]]),
    "a frame that isn't there": tree([0], [2], [[2]], [msgpack.ExtType(0, b"\1")]),
}

# The fields that each kind may set: tag length, body length, header length, value.
FIELDS = {wire.CHUNK: {1}, wire.CREDIT: {3}, wire.OFFER: {0, 1, 3}, wire.PULL: {0, 3}}
FIELDS |= {wire.RETRACT: {0}, wire.ASK: {0}}
LIES |= {
    f"kind {kind} with field {field} set": (
        (HALF_A_MESSAGE if kind in (wire.CHUNK, wire.WITHDRAW) else b"")
        + PREFIX.pack(kind, *[index == field for index in range(4)])
    )
    for kind in range(wire.CHUNK, wire.END + 1)
    for field in set(range(4)) - FIELDS.get(kind, set())
}


async def assert_ends_in_protocol_error(ep, raw):
    with pytest.raises(msgxfer.ProtocolError) as caught:
        async with asyncio.timeout(5):
            for _ in range(100):
                await ep.recv()
    assert str(caught.value).isprintable()
    await assert_all_raise(msgxfer.ProtocolError, ep.send(1), ep.recv("other"))
    await raw.until_dropped()


async def test_the_truth_gets_through(stage):
    ep, raw = await stage.pair(**LIMITS)
    await raw.write(tree([0], [2], [[2]]) + with_header(8, shape=[2, 4]))
    await raw.write(HALF_A_MESSAGE + record(wire.CHUNK, body=b"5678") + CLOSE)
    expected = [[np.zeros(2, "u1")], np.zeros((2, 4), "u1"), np.frombuffer(b"12345678", "u1")]
    assert_same([got async for got in ep], expected)


@pytest.mark.parametrize("reader", ["the loop", "the receive"])
async def test_each_lie_ends_the_connection(stage, reader, caplog):
    """A receive that finds its message waiting reads it by a shorter path than the loop does."""
    for name, lie in LIES.items():
        if "credit" not in name and "pulled" not in name:
            limits = LIMITS
        elif reader == "the loop":
            limits = LIMITS | {"max_buffered": 5000}
        else:
            continue
        ep, raw = await stage.pair(**limits)
        try:
            await raw.write(message(b"true", tag=b"\1"))
            await ep.probe(1)
            await raw.write(lie)
            if reader == "the loop":
                await asyncio.sleep(0.002)
            if limits is not LIMITS:
                await asyncio.wait_for(ep.wait_closed(), 5)
            await assert_ends_in_protocol_error(ep, raw)
            assert bytes(await ep.recv(1)) == b"true"
        except BaseException as error:
            error.add_note(f"the lie: {name}")
            raise
    assert not caplog.records


async def test_a_lie_wakes_every_waiter(stage):
    ep, raw = await stage.pair("client")
    calls = [
        ep.recv(1),
        ep.recv_any(),
        ep.probe(2),
        ep.recv_into(np.empty(1)),
        ep.send(pattern(CLOG)),
    ]
    waiters = [await start(call) for call in calls]
    await raw.write(record(99))
    await assert_all_raise(msgxfer.ProtocolError, *waiters)


@pytest.mark.parametrize("afterwards", [message(b"x"), record(wire.END)], ids=["message", "end"])
async def test_nothing_follows_an_end(stage, afterwards):
    ep, raw = await stage.pair()
    await raw.write(CLOSE + afterwards)
    await ep.wait_closed()
    await assert_all_raise((msgxfer.ProtocolError, msgxfer.EndpointClosed), ep.recv())


async def test_a_pull_excuses_only_one_message(stage):
    ep, raw = await stage.pair(max_buffered=0)
    receiving = await start(ep.recv(2))
    await raw.write(message(b"overdrawn") + offer(6, tag=b"\2"))
    assert (await raw.read_record())[0] == wire.PULL
    await raw.write(message(b"pulled", tag=b"\2") + message(b"again", tag=b"\2"))
    assert bytes(await receiving) == b"pulled"
    await assert_all_raise(msgxfer.ProtocolError, ep.recv(2))


async def test_a_lie_never_writes_past_out(stage):
    ep, raw = await stage.pair()
    guarded = np.zeros(24, np.uint8)
    receiving = await start(ep.recv_into(guarded[8:16]))
    await raw.write(HALF_A_MESSAGE + record(wire.CHUNK, body=b"x" * 12))
    await assert_all_raise(msgxfer.ProtocolError, receiving)
    assert not guarded[:8].any() and not guarded[16:].any()


@only("tcp")
@pytest.mark.parametrize("dtype", ["|O", "O", "object", "T", "|O8", "O,", "(1,)O", "nonsense"])
async def test_bytes_never_become_pointers(stage, dtype):
    ep, raw = await stage.pair()
    await raw.write(message(b"A" * 8, array_header(8, [1], dtype)))
    await assert_all_raise((msgxfer.ProtocolError, msgxfer.SerializationError), ep.recv())


@only("tcp")
async def test_a_peer_cant_grant_itself_pickle(stage, tmp_path):
    class Intruder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    ep, raw = await stage.pair(claims={"allow_pickle": True})
    header, frames = msgxfer.serialize(Intruder(), allow_pickle=True)
    await raw.write(message(b"".join(frames), header))
    await assert_all_raise(msgxfer.SerializationError, ep.recv())
    assert not (tmp_path / "ran").exists()


@dataclasses.dataclass
class Forgeable:
    forgeable: int


@only("tcp")
async def test_text_in_a_header_is_escaped_in_errors(stage):
    msgxfer.register(Forgeable)
    forged = "a\nb\x1b[2Jcd"
    header, _ = msgxfer.serialize(Forgeable(1))
    records = [with_header(8, **{name: forged}) for name in ("library", "dtype", "device")]
    for name in (b"Forgeable", b"forgeable"):
        records.append(message(b"", header.replace(name, forged.encode())))
    for lie in records:
        ep, raw = await stage.pair()
        await raw.write(lie)
        with pytest.raises(msgxfer.Error) as caught:
            await ep.recv()
        assert str(caught.value).isprintable()


@only("shm", "tcp")
async def test_a_flood_of_harmless_records_neither_starves_the_loop_nor_is_kept(stage):
    ep, raw = await stage.pair()
    turns = 0

    async def count_turns():
        nonlocal turns
        while not receiving.done():
            turns += 1
            await asyncio.sleep(0)

    receiving = await start(ep.recv())
    tags = [msgpack.packb(number) for number in range(10_000)]
    flood = b"".join(
        offer(1, tag=tag) + record(wire.ASK, tag) + record(wire.PULL, tag) for tag in tags
    )
    await asyncio.gather(raw.write(flood + message(b"done")), count_turns())
    assert bytes(await receiving) == b"done"
    assert turns > 3 and ep.stats.bytes_buffered == 0


@only("shm")
@pytest.mark.parametrize("role", ["listener", "client"])
@pytest.mark.parametrize("step", [-1, 2**30 + 1, 2**32, 2**63, "past the capacity"])
async def test_an_impossible_write_position(stage, role, step):
    ep, raw = await stage.pair(role)
    rings = raw.stream
    await raw.write(message(b"true"))
    await ep.recv()
    step = step if isinstance(step, int) else rings.capacity + 1
    rings.set(rings.ours, wire.HEAD, rings.get(rings.ours, wire.HEAD) + step)
    with pytest.raises(msgxfer.ProtocolError, match="write position"):
        await ep.recv()


@only("shm")
@pytest.mark.parametrize("role", ["listener", "client"])
@pytest.mark.parametrize("step", [1, 2**20, 2**63, "backwards", "before the start"])
async def test_an_impossible_read_position(stage, role, step):
    ep, raw = await stage.pair(role)
    rings = raw.stream
    sending = await start(ep.send(pattern(CLOG)))
    await raw.read(3 * rings.capacity)
    await until(lambda: rings.get(rings.theirs, wire.WRITER_ASLEEP))
    head = rings.get(rings.theirs, wire.HEAD)
    tail = {"backwards": head - rings.capacity - 1, "before the start": -1}.get(step) or head + step
    rings.set(rings.theirs, wire.TAIL, tail)
    with pytest.raises(msgxfer.ProtocolError, match="read position"):
        await asyncio.wait_for(sending, 5)


@only("shm")
@pytest.mark.parametrize("origin", [1, 2**21 - 7, 2**63, -1])
async def test_any_origin_stays_inside_the_ring(stage, origin):
    ep, raw = await stage.pair("client")
    raw.stream.set(raw.stream.ours, wire.ORIGIN, origin)
    await raw.write(message(pattern(300_000).tobytes()))
    assert_same(await ep.recv(), pattern(300_000))


@only("shm")
async def test_noise_all_over_the_shared_memory(stage):
    for seed in range(20):
        ep, raw = await stage.pair("client")
        rings, dice = raw.stream, random.Random(seed)
        calls = [await start(ep.send(pattern(MiB))), await start(ep.recv())]
        rings.map[:] = dice.randbytes(len(rings.map))
        rings.set(rings.ours, wire.HEAD, dice.randrange(20, 2 * rings.capacity))
        await assert_all_raise(msgxfer.ProtocolError, *calls)


BAD_MEMORY = {
    "unsealed": lambda: wire.make_memory(seals=0),
    "sealed only against growing": lambda: wire.make_memory(seals=fcntl.F_SEAL_GROW),
    "read-only": lambda: wire.make_memory(seals=fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_WRITE),
    "empty": lambda: wire.make_memory(0),
    "too small": lambda: wire.make_memory(4096 + 2 * 4096),
    "too large": lambda: wire.make_memory(4096 + 2**33),
    "not a power of two": lambda: wire.make_memory(4096 + 2 * 1_000_000),
    "not memory": lambda: os.open(os.devnull, os.O_RDWR),
}


@only("shm")
@pytest.mark.parametrize("kind", BAD_MEMORY)
async def test_memory_that_could_fault_is_refused(stage, kind):
    connecting, raw = await stage.answer()
    await stage.greet(raw)
    await raw.give_rings(await raw.hear(), BAD_MEMORY[kind]())
    with pytest.raises(msgxfer.ConnectError, match="shared memory"):
        await connecting


@only("shm")
async def test_a_client_cant_shrink_the_listeners_memory(stage):
    raw = stage.dial(await stage.link.listen())
    await stage.greet(raw)
    with pytest.raises(PermissionError):
        os.ftruncate(await raw.take_rings(), 0)
