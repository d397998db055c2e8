"""Received arrays are writable and aligned, and keep no other message alive."""

import asyncio
import itertools
import sys
import tracemalloc

import numpy as np
import pytest

from tests.support.data import KiB, MiB, assert_same, pattern
from tests.support.fixtures import one_loop
from tests.support.memory import PeakMemory, without_collector
from tests.support.tasks import start, until

SIZES = [8, 24, 1000, 4 * KiB, 4 * KiB + 8, 5000, 64 * KiB, 200_000, MiB, 3 * MiB + 8]


def samples():
    arrays = [pattern(size, seed=size).view(np.int64) for size in SIZES]
    return [*arrays, np.ones(3, np.clongdouble), np.ones((40, 50), order="F"), np.array(7)]


def assert_writable_and_aligned(got, sent):
    assert got.flags.aligned
    if got.nbytes >= 4 * KiB:
        assert got.ctypes.data % 64 == 0
    got += 1
    assert_same(got, np.asarray(sent + 1))


@pytest.mark.parametrize("receive_first", [True, False])
async def test_single_arrays_are_writable_and_aligned(pair, receive_first):
    sender, receiver = pair
    for array in samples() * 2:
        if receive_first:
            receiving = await start(receiver.recv())
            await sender.send(array)
        else:
            await sender.send(array)
            await until(lambda: receiver.stats.bytes_buffered)
            receiving = receiver.recv()
        assert_writable_and_aligned(await receiving, array)


async def test_arrays_that_follow_odd_lengths_in_a_message_are_too(pair):
    sender, receiver = pair
    message = [(pattern(3), b"12345", array) for array in samples()]
    await sender.send(message)
    for got, sent in zip(await receiver.recv(), message, strict=True):
        assert_writable_and_aligned(got[-1], sent[-1])


async def test_later_traffic_leaves_held_arrays_and_their_views_alone(pair):
    sender, receiver = pair
    held = []
    for seed, size in enumerate(SIZES * 4):
        await sender.send(pattern(size, seed))
        held.append((await receiver.recv())[1:])  # only a view keeps this memory in use
    for seed, size in enumerate(SIZES * 4):
        assert_same(held[seed], pattern(size, seed)[1:])
    assert not any(np.shares_memory(*two) for two in itertools.combinations(held, 2))


async def test_arrays_outlive_their_connection(pair):
    sender, receiver = pair
    await sender.send(pattern(200 * KiB))
    array = await receiver.recv()
    await asyncio.gather(sender.close(), receiver.close())
    assert_writable_and_aligned(array, pattern(200 * KiB))


async def keep_the_small_ones(ep, parent, rounds):
    memory, kept = PeakMemory(), []
    for _ in range(rounds):
        kept.append(await ep.recv())
        await ep.recv()
    return memory.growth


@one_loop
async def test_a_small_array_keeps_no_neighbour_alive(link):
    rounds, neighbour = 2000, pattern(30 * KiB)
    ep, child = await link.peer(keep_the_small_ones, rounds, max_buffered=MiB)
    for _ in range(rounds):
        await ep.send(pattern(16))
        await ep.send(neighbour)
    assert await child.hear() < rounds * neighbour.nbytes / 3


async def measure_one_receive(ep, parent):
    memory = PeakMemory()
    array = await ep.recv()
    return memory.growth / array.nbytes


@one_loop
async def test_a_large_array_is_received_without_a_second_copy(link):
    ep, child = await link.peer(measure_one_receive)
    await ep.send(np.zeros(80 * MiB, np.uint8))
    assert 0.9 < await child.hear() < 1.4


async def test_a_dropped_endpoint_frees_its_unread_messages_without_a_collection(link):
    listener = await link.listen()
    sender = await link.connect(listener.address)
    receiver = await listener.accept()
    with without_collector():
        tracemalloc.start()
        try:
            await sender.send(np.zeros(2**23, np.uint8))
            await sender.close()
            await receiver.wait_closed()
            # The thread that made an object frees it, and this one is asleep.
            if "t" in sys.abiflags:
                await listener.close()
            held = tracemalloc.get_traced_memory()[0]
            del receiver
            assert held - tracemalloc.get_traced_memory()[0] >= 2**23
        finally:
            tracemalloc.stop()
