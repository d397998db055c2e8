"""References come from the peer, so each is checked before memory is touched."""

import os
import socket

import msgpack
import numpy as np
import pytest

import msgxfer
from tests.protocol import raw as wire
from tests.support.data import assert_same
from tests.support.fixtures import only

pytestmark = only("shm")

MOVED = 16
WHOLE = [0, 0, 0, 1, [64], [1]]


def moved(*references, **header):
    lead = wire.record(MOVED, body=msgpack.packb(references))
    return lead + wire.message(b"", wire.array_header(**{"nbytes": 64} | header))


def pass_segment(raw, size=128, **options):
    memory = wire.make_memory(size, **options)
    os.pwrite(memory, bytes(range(size)), 0)
    socket.send_fds(raw.stream.doorbell, [b"\1"], [memory])
    os.close(memory)


async def test_golden_bytes_are_read(stage):
    ep, raw = await stage.pair()
    pass_segment(raw)
    record = bytes.fromhex(
        "1000 0000 0a000000 00000000 0000000000000000 91 96 00 00 7f 01 9140 91fe"
    )
    await raw.write(record + wire.message(b"", wire.array_header(64)))
    assert_same(await ep.recv(), np.arange(127, 0, -2, dtype=np.uint8))


async def test_golden_bytes_are_written(stage):
    ep, raw = await stage.pair()
    await ep.send(msgxfer.shared_empty(128, np.uint8)[::-2], move=True)
    assert (await raw.read_record())[20:].hex() == "919600007f01914091fe"
    assert await raw.read_record() == wire.message(b"", wire.array_header(64))


LIES = {
    "no references": moved(),
    "not msgpack": wire.record(MOVED, body=b"\xc1"),
    "too few fields": moved(WHOLE[:5]),
    "a float": moved([0, 0, 0.0, 1, [64], [1]]),
    "twice": wire.record(MOVED, body=msgpack.packb([WHOLE])) + moved(WHOLE),
    "a frame twice": moved(WHOLE, WHOLE, nbytes=128),
    "no such frame": moved([1, 0, 0, 1, [64], [1]]),
    "no such segment": moved([0, 1, 0, 1, [64], [1]]),
    "past the end": moved([0, 0, 65, 1, [64], [1]]),
    "before the start": moved([0, 0, 62, 1, [64], [-1]]),
    "strides that wrap": moved([0, 0, 0, 1, [5], [2**62]], nbytes=5),
    "more items than memory": moved([0, 0, 0, 1, [2**20], [0]], nbytes=2**20),
    "the wrong size": moved([0, 0, 0, 1, [63], [1]]),
    "the wrong shape": moved([0, 0, 0, 1, [8, 8], [16, 2]]),
    "objects": moved(WHOLE, shape=[8], dtype="|O"),
}


@pytest.mark.parametrize("lie", LIES)
async def test_a_false_reference(stage, lie):
    ep, raw = await stage.pair()
    pass_segment(raw)
    await raw.write(LIES[lie])
    with pytest.raises(msgxfer.ProtocolError):
        await ep.recv()
    assert ep.closed


@pytest.mark.parametrize("segment", [None, {"seals": 0}, {"size": 0}])
async def test_a_false_segment(stage, segment):
    ep, raw = await stage.pair()
    if segment is not None:
        pass_segment(raw, **segment)
    await raw.write(moved(WHOLE))
    with pytest.raises(msgxfer.ProtocolError):
        await ep.recv()


async def test_unused_segments_hide_no_death(stage):
    ep, raw = await stage.pair()
    for _ in range(3):
        pass_segment(raw)
    raw.stream.doorbell.close()
    with pytest.raises(msgxfer.ConnectionLost):
        await ep.recv()
