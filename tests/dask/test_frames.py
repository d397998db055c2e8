"""Frames arrive whole, aligned, writable and apart, and aren't copied on the way."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest
from distributed.protocol import Serialized, to_serialize

from msgxfer.dask.comm import MsgxferComm
from tests.dask.support import carry, connected
from tests.support.data import KiB, MiB, assert_same, pattern


def owner(array):
    """The object that holds an array's memory."""
    base = array.obj if type(array) is memoryview else getattr(array, "base", None)
    return array if base is None else owner(base)


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(MsgxferComm, "max_shard_size", MiB)


@pytest.mark.parametrize("serializer", ["dask", "pickle"])
async def test_arrays_of_every_size_and_layout(comms, small_shards, serializer):
    sizes = [0, 8, 4 * KiB - 8, 4 * KiB, 100 * KiB, MiB, MiB + 8, 3 * MiB]
    arrays = [pattern(size, seed).view("i8") for seed, size in enumerate(sizes)]
    grid = pattern(4 * MiB).view("i4").reshape(512, -1)
    arrays += [grid, grid.T, grid[::2, 1::3], np.array(1.5), np.empty((2, 0)), grid.view("M8[s]")]
    message = ["odd", *map(to_serialize, arrays)]
    _, *received = await carry(*comms, message, serializers=[serializer])
    for got, sent in zip(received, arrays, strict=True):
        assert_same(got, sent)
        assert got.flags.writeable and got.flags.aligned
        if serializer == "dask" and got.nbytes >= 4 * KiB:
            assert got.ctypes.data % 64 == 0


async def test_frames_of_every_kind_arrive_as_writable_bytes():
    data = pattern(64 * KiB)
    halves = [data.data[32 * KiB :], data.data[: 32 * KiB]]
    sent = [b"", b"a", bytes(data), bytearray(b"bc"), data.view("f4").data, data.data[::2], *halves]
    async with connected(listen_args={"deserialize": False}) as comms:
        held = await carry(*comms, Serialized({}, sent))
    assert [bytes(frame) for frame in held.frames] == [bytes(frame) for frame in sent]
    assert {(type(f), f.readonly, f.format, f.ndim) for f in held.frames} == {
        (memoryview, False, "B", 1)
    }


async def test_parts_of_one_buffer_that_are_not_its_shards(small_shards):
    view = pattern(3 * MiB).data
    sent = [view[2 * MiB :], view[:MiB], view[:MiB]]
    async with connected(listen_args={"deserialize": False}) as comms:
        held = await carry(*comms, Serialized({}, sent))
    assert held.frames == sent


async def test_an_array_keeps_no_other_alive(comms):
    whole = pattern(300 * KiB)
    parts = [whole[:80], whole[80 : 100 * KiB], whole[100 * KiB :]]
    received = await carry(*comms, list(map(to_serialize, parts)))
    assert len({id(owner(array)) for array in received}) == 3
    for array in received:
        assert memoryview(owner(array)).nbytes < array.nbytes + 64


async def test_a_written_array_is_let_go(comms):
    array = pattern(MiB).copy()
    reference = weakref.ref(array)
    await carry(*comms, to_serialize(array))
    del array
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("nbytes", [24 * MiB, 64 * MiB + 8, 129 * MiB])
async def test_an_array_costs_its_own_size_per_hop_however_it_is_sharded(nbytes):
    array = pattern(nbytes).view("i8")
    async with connected(listen_args={"deserialize": False}) as (client, scheduler):
        tracemalloc.start()
        try:
            held = await carry(client, scheduler, to_serialize(array))
            received = await carry(scheduler, client, held)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert len(held.frames) == -(-nbytes // (64 * MiB))
    assert 2 * nbytes <= peak < 2.2 * nbytes
    assert_same(received, array)


async def test_compressed_shards(comms, small_shards):
    client, server = comms
    client.handshake_options["compression"] = "zlib"
    array = np.concatenate([np.zeros(2 * MiB, "u1"), pattern(2 * MiB)])
    assert await client.write(to_serialize(array[: 2 * MiB])) < 100 * KiB
    assert_same(await server.read(), array[: 2 * MiB])
    assert_same(await carry(client, server, to_serialize(array)), array)
