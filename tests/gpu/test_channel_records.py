"""The GPU channel's records as docs/wire-format.md gives them, and a peer that lies in them."""

import contextlib
import hashlib
import os
import socket
import struct
import threading

import pytest

import msgxfer
from tests.protocol import raw as wire
from tests.protocol.conftest import stage
from tests.support.data import MiB, assert_same, pattern
from tests.support.fixtures import only
from tests.support.tasks import assert_waiting, start

__all__ = ["stage"]

pytestmark = only("shm")

ASK, ANSWER, OUTBOX, CHUNK, ACK, COMMIT = range(32, 38)
TAKE, SHOW, DECLINE, STOP = range(4)
NAME, UUID, SIZE = b"sixteen letters.", bytes(16), 2 * MiB
BEGUN = wire.message(b"", wire.array_header(SIZE, library="cupy", device="cuda:0"), nbytes=SIZE)
ASKED = BEGUN + wire.record(ASK, body=NAME, value=SIZE)
SHOWN = wire.record(OUTBOX, body=NAME + UUID, value=2 * SIZE)


def answer(verdict, nbytes=0, number=1, reason=b""):
    return wire.record(ANSWER, body=struct.pack("<QB", number, verdict) + reason, value=nbytes)


def chunk(offset, nbytes):
    return wire.record(CHUNK, body=struct.pack("<Q", offset), value=nbytes)


async def receiver_that_takes(stage):
    """The stand-in's shared memory is a memfd, so a raw peer can have an outbox."""
    ep, raw = await stage.pair()
    receiving = await start(ep.recv())
    await raw.write(ASKED)
    assert await raw.read_record() == answer(SHOW)
    with open(os.memfd_create("gpu-0"), "wb", buffering=0) as outbox:
        outbox.write(pattern(2 * SIZE - 4096).tobytes() + hashlib.shake_128(NAME).digest(4096))
        socket.send_fds(raw.stream.doorbell, [b"\3"], [outbox.fileno()])
    await raw.write(SHOWN)
    assert await raw.read_record() == answer(TAKE, SIZE)
    return raw, receiving


async def sender_that_asks(gpu, stage):
    ep, raw = await stage.pair()
    sending = await start(ep.send(gpu.upload(pattern(SIZE))))
    await raw.read_record()
    assert await raw.read_record() == wire.record(ASK, body=bytes(16), value=SIZE)
    return raw, sending


async def test_a_message_is_delivered_only_when_it_is_committed(simulated, stage):
    raw, receiving = await receiver_that_takes(stage)
    await raw.write(chunk(100, SIZE))
    assert await raw.read_record() == wire.record(ACK, value=1)
    await assert_waiting(receiving)
    await raw.write(wire.record(COMMIT))
    assert_same(simulated.peek(await receiving), pattern(2 * SIZE - 4096)[100 : 100 + SIZE])


async def test_a_send_commits_only_what_was_acknowledged(simulated, stage):
    raw, sending = await sender_that_asks(simulated, stage)
    await raw.write(answer(SHOW))
    assert wire.PREFIX.unpack_from(await raw.read_record())[:3] == (OUTBOX, 0, 32)
    await raw.write(answer(TAKE, SIZE))
    assert wire.PREFIX.unpack_from(await raw.read_record()) == (CHUNK, 0, 8, 0, SIZE)
    await assert_waiting(sending)
    await raw.write(wire.record(ACK, value=1))
    assert await raw.read_record() == wire.record(COMMIT)
    await sending


async def assert_broken(raw, call, data, match):
    with contextlib.suppress(OSError):
        await raw.write(data)
    with pytest.raises(msgxfer.ProtocolError, match=match):
        await call


@pytest.mark.parametrize(
    ("lie", "match"),
    [
        (wire.record(ASK, body=NAME, value=5), "no payload"),
        (BEGUN + wire.record(ASK, body=NAME), "no payload"),
        (BEGUN + wire.record(ASK, body=NAME, value=SIZE + 1), "longer than the rest"),
        (BEGUN + wire.record(ASK, body=b"short", value=5), "body of 5"),
        (BEGUN + wire.record(COMMIT), "before its question"),
        (ASKED + wire.record(wire.CHUNK, body=b"x"), "answered"),
        (ASKED + chunk(0, 5), "impossible size"),
        (ASKED + SHOWN, "weren't passed"),
        (answer(TAKE, 5), "wasn't asked"),
        (wire.record(ACK, value=1), "isn't under way"),
    ],
    ids=lambda value: value if type(value) is str else "",
)
async def test_a_false_record(simulated, stage, lie, match):
    ep, raw = await stage.pair()
    await assert_broken(raw, await start(ep.recv()), lie, match)


@pytest.mark.parametrize(
    ("lie", "match"),
    [
        (chunk(SIZE + 1, SIZE), "impossible size"),
        (chunk(2**63, 1), "impossible size"),
        (chunk(0, SIZE + 1), "impossible size"),
        (chunk(0, 1) * 5, "more chunks"),
        (chunk(0, SIZE) + wire.record(COMMIT), "before all of its chunks"),
        (SHOWN, "wasn't asked for"),
    ],
    ids=lambda value: value if type(value) is str else "",
)
async def test_a_false_chunk(simulated, stage, lie, match):
    raw, receiving = await receiver_that_takes(stage)
    release = threading.Timer(0.2, simulated.machine.pause_shared_copies().release)
    release.start()
    await assert_broken(raw, receiving, lie, match)
    release.join()


@pytest.mark.parametrize(
    "lie",
    [answer(TAKE, 5), answer(DECLINE), answer(DECLINE, SIZE + 1), answer(STOP, 1), answer(9, 1)],
    ids=["no outbox", "nothing", "too much", "never sent", "unknown"],
)
async def test_a_false_answer(simulated, stage, lie):
    await assert_broken(*await sender_that_asks(simulated, stage), lie, "answers")
