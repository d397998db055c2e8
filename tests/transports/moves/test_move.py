"""`shared_empty` and `move=True`. Sharing shows as a write on one side being seen on the other."""

import asyncio
import gc
import os
import resource
from pathlib import Path

import numpy as np
import pytest

import msgxfer
from tests.support.data import CLOG, MiB, assert_same, pattern
from tests.support.fixtures import only
from tests.support.tasks import assert_waiting, cancel, start, until

on_shm = only("shm")


def shared_copy(array):
    shared = msgxfer.shared_empty(array.shape, array.dtype)
    shared[...] = array
    return shared


def grid():
    return shared_copy(np.arange(120 * 90, dtype=np.int32).reshape(120, 90))


def mapped_segments():
    gc.collect()
    return Path("/proc/self/maps").read_text().count("memfd:msgxfer-array")


def open_descriptors():
    return len(os.listdir("/proc/self/fd"))


VIEWS = {
    "whole": lambda a: a,
    "rows": lambda a: a[7:70],
    "unaligned run": lambda a: a.reshape(-1)[1:],
    "column": lambda a: a[:, 3],
    "window": lambda a: a[5:50:2, 10:20],
    "reversed": lambda a: a[::-1, ::-3],
    "transposed": lambda a: a.T,
    "one item": lambda a: a[2, 3, ...],
    "dates": lambda a: a.view("M8[s]"),
    "big-endian column": lambda a: a.view(">u4")[:, 1],
    "records": lambda a: a.view([("x", "<i2"), ("y", "<i2")])[::2],
}


def test_shared_empty_is_an_ordinary_array():
    array = msgxfer.shared_empty((3, 4), "f4")
    assert (type(array), array.shape, array.dtype) == (np.ndarray, (3, 4), np.float32)
    assert array.flags.writeable and array.flags.c_contiguous
    assert msgxfer.shared_empty(5, np.uint8).shape == (5,)
    assert msgxfer.shared_empty((), int).shape == ()
    assert msgxfer.shared_empty((2, 0), int).shape == (2, 0)


@pytest.mark.parametrize(
    ("shape", "dtype", "error"),
    [
        (3, object, TypeError),
        (-1, int, ValueError),
        (1.5, int, TypeError),
        (2**60, "u1", MemoryError),
    ],
)
def test_shared_empty_refuses(shape, dtype, error):
    with pytest.raises(error):
        msgxfer.shared_empty(shape, dtype)


async def test_the_same_program_runs_on_every_transport(pair):
    a, b = pair
    for view in VIEWS.values():
        message = {"shared": view(grid()), "ordinary": pattern(100_000), "text": "x"}
        await a.send(message, move=True)
        assert_same(await b.recv(), message)
    assert ("moved" in a.stats.bytes_by_channel) == (a.transport == "shm")


async def _overwrite_what_comes(ep, parent):
    async for message in ep:
        array = message[1]["deep"] if isinstance(message, list) else message
        await ep.send(array.copy())
        array[...] = np.zeros((), array.dtype)
        await ep.send("done")


@on_shm
@pytest.mark.parametrize("is_nested", [False, True])
async def test_only_a_reference_travels(link, is_nested):
    ep, _ = await link.peer(_overwrite_what_comes)
    for view in VIEWS.values():
        whole, expected = grid(), np.array(grid())
        array = view(whole)
        await ep.send(
            [np.ones(3), {"deep": array}, b"z" * 70000] if is_nested else array, move=True
        )
        assert_same(await ep.recv(), view(expected))
        await ep.recv()
        view(expected)[...] = np.zeros((), array.dtype)
        assert_same(whole, expected)


@on_shm
@pytest.mark.parametrize("case", ["no move", "read-only", "overlapping"])
async def test_these_are_copied(pair, case):
    a, b = pair
    array = grid()
    if case == "overlapping":
        array = np.ndarray((4, 90), array.dtype, array, 0, (0, 4))
    array.flags.writeable = case != "read-only"
    await a.send(array, move=case != "no move")
    got = await b.recv()
    assert_same(got, array)
    assert got.flags.writeable and not np.shares_memory(got, array)


async def _add_one_and_move_back(ep, parent):
    async for array in ep:
        array += 1
        await ep.send(array, move=True)


@on_shm
async def test_an_array_comes_back_in_the_same_mapping(link):
    ep, _ = await link.peer(_add_one_and_move_back, max_buffered=MiB)
    array = shared_copy(np.zeros(MiB, np.int32))
    address = array.ctypes.data
    for _ in range(20):
        await ep.send(array, move=True)
        del array
        array = await ep.recv()
    assert array.ctypes.data == address
    assert (array == 20).all()
    assert ep.stats.bytes_by_channel == {"shm": 0, "moved": 40 * array.nbytes}


async def _move_many_and_wait(ep, parent):
    for seed in range(5):
        await ep.send(shared_copy(pattern(MiB, seed)), move=True)
    parent.tell()
    parent.block()


@on_shm
async def test_segments_outlive_a_killed_sender(link):
    ep, child = await link.peer(_move_many_and_wait)
    child.block()
    child.kill()
    await ep.wait_closed()
    for seed in range(5):
        assert_same(await ep.recv(), pattern(MiB, seed))
    assert ep.stats.bytes_by_channel["moved"] == 5 * MiB
    with pytest.raises(msgxfer.ConnectionLost):
        await ep.recv()


@on_shm
async def test_probe_and_recv_into_see_an_ordinary_message(pair):
    a, b = pair
    window = VIEWS["window"](grid())
    await a.send(window, "t", move=True)
    info = await b.probe("t")
    assert (info.shape, info.dtype, info.nbytes) == (window.shape, window.dtype, window.nbytes)
    with pytest.raises(msgxfer.BufferMismatch):
        await b.recv_into(np.empty(3), "t")
    assert_same(await b.recv_into(np.empty_like(window), "t"), window)

    receiving = await start(b.recv_into(np.empty_like(window)))
    await a.send(window, move=True)
    assert_same(await receiving, window)


@on_shm
async def test_limits_count_the_moved_bytes(link):
    a, b = await link.pair(max_buffered=MiB, max_message_size=8 * MiB)
    with pytest.raises(msgxfer.MessageTooLarge):
        await a.send(msgxfer.shared_empty(9 * MiB, "u1"), move=True)
    await a.send(shared_copy(pattern(2 * MiB, 1)), move=True)
    waiting = await start(a.send(shared_copy(pattern(2 * MiB, 2)), move=True))
    await assert_waiting(waiting)
    assert_same(await b.recv(), pattern(2 * MiB, 1))
    assert_same(await b.recv(), pattern(2 * MiB, 2))
    await waiting


@on_shm
async def test_a_withdrawn_move_leaves_the_next_one_its_own_segment(pair):
    a, b = pair
    await cancel(await start(a.send([shared_copy(pattern(100, 1)), pattern(CLOG)], move=True)))
    await a.send(shared_copy(pattern(100, 2)), move=True)
    assert_same(await b.recv(), pattern(100, 2))


@on_shm
async def test_more_arrays_than_one_message_can_move(pair):
    a, b = pair
    one = shared_copy(pattern(1000))
    message = [shared_copy(pattern(10, seed)) for seed in range(80)] + list(one.reshape(500, 2))
    await a.send(message, move=True)
    assert_same(await b.recv(), message)
    assert a.stats.bytes_by_channel["moved"] == 64 * 10


async def _stay_busy_then_collect(ep, parent, count):
    parent.block()
    return [bytes(await ep.recv()) for _ in range(count)]


@on_shm
async def test_a_full_socket_makes_moves_copy(link):
    count = 1500
    ep, child = await link.peer(_stay_busy_then_collect, count)
    for seed in range(count):
        await ep.send(shared_copy(pattern(16, seed)), move=True)
    assert min(ep.stats.bytes_by_channel.values()) > 0
    child.tell()
    assert await child.hear() == [bytes(pattern(16, seed)) for seed in range(count)]


async def _hold_thousands(ep, parent, count):
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    held = [await ep.recv() for _ in range(count)]
    held += [shared_copy(pattern(64, seed)) for seed in range(count, 2 * count)]
    descriptors = open_descriptors()
    for array in held:
        await ep.send(array, move=True)
    return descriptors


@on_shm
async def test_holding_thousands_leaves_descriptors_free(link):
    count = 2000
    ep, child = await link.peer(_hold_thousands, count)
    for seed in range(count):
        await ep.send(shared_copy(pattern(64, seed)), move=True)
    for seed in range(2 * count):
        assert_same(await ep.recv(), pattern(64, seed))
    assert await child.hear() < 80


async def _receive_with_no_descriptor(ep, parent):
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limit[1]))
    parent.tell()
    with pytest.raises(msgxfer.SerializationError, match="RLIMIT_NOFILE"):
        await ep.recv()
    resource.setrlimit(resource.RLIMIT_NOFILE, limit)
    parent.tell()
    return await ep.recv()


@on_shm
async def test_a_receiver_with_no_descriptor_fails_that_receive_alone(link):
    ep, child = await link.peer(_receive_with_no_descriptor)
    for seed in range(2):
        await child.hear()
        await ep.send(shared_copy(pattern(64, seed)), move=True)
    assert_same(await child.hear(), pattern(64, 1))


@on_shm
async def test_few_segments_stay_mapped_and_none_after_the_close(pair):
    a, b = pair
    before = mapped_segments()
    for _ in range(100):
        await a.send(grid(), move=True)
        await b.recv()
    assert 0 < mapped_segments() - before <= 32
    await asyncio.gather(a.close(), b.close())
    await until(lambda: mapped_segments() == before)
