"""Once `send` returns or raises, its buffer is free; once it returns, the bytes have left."""

import asyncio
import gc
import weakref

import numpy as np
import pytest

import msgxfer
from tests.support.data import CLOG, KiB, MiB, assert_same, pattern
from tests.support.tasks import cancel, start, turns

SIZES = [8, 4 * KiB, 100 * KiB, MiB, 9 * MiB]


@pytest.mark.parametrize("max_buffered", [0, 64 * MiB])
async def test_overwriting_right_after_send_changes_nothing(link, max_buffered):
    sender, receiver = await link.pair(max_buffered=max_buffered)

    async def send_all():
        for size in SIZES:
            array, other = pattern(size), pattern(2 * size, seed=1)
            await sender.send(array)
            array[:] = 0
            await sender.send({"strided": other[::2], "flat": other})
            other[:] = 0

    sending = await start(send_all())
    for size in SIZES:
        other = pattern(2 * size, seed=1)
        assert_same(await receiver.recv(), pattern(size))
        assert_same(await receiver.recv(), {"strided": other[::2], "flat": other})
    await sending


async def test_one_buffer_can_be_refilled_while_the_connection_clogs(pair):
    sender, receiver = pair
    count, buffer = 300, np.empty(8 * KiB, np.int64)

    async def send_all():
        for index in range(count):
            buffer[:] = index
            await sender.send(buffer)
        buffer[:] = -1

    sending = await start(send_all())
    for index in range(count):
        assert (await receiver.recv() == index).all()
    await sending


async def send_then_compute(ep, parent):
    for size in SIZES:
        await ep.send(pattern(size))
        parent.block()
    for index in range(100):
        await ep.send(index)
    parent.block()
    await asyncio.gather(*(ep.send(pattern(size)) for size in SIZES))
    parent.block()


@pytest.mark.parametrize("max_buffered", [0, 64 * MiB])
async def test_the_sender_need_not_turn_its_loop_afterwards(link, max_buffered):
    ep, child = await link.peer(send_then_compute, max_buffered=max_buffered)
    for size in SIZES:
        assert_same(await ep.recv(), pattern(size))
        child.tell()
    assert [await ep.recv() for _ in range(100)] == list(range(100))
    child.tell()
    for size in SIZES:
        assert_same(await ep.recv(), pattern(size))


@pytest.mark.parametrize("ending", ["returns", "cancelled", "aborted"])
async def test_a_send_that_has_ended_holds_its_array_no_longer(pair, ending):
    sender, _ = pair
    array = np.zeros(CLOG, np.uint8)
    reference = weakref.ref(array)
    sending = await start(sender.send(array))
    if ending == "returns":
        await sending
    elif ending == "cancelled":
        assert await cancel(sending)
    else:
        sender.abort()
        with pytest.raises(msgxfer.ConnectionLost):
            await sending
    del array, sending
    await turns(2)
    gc.collect()
    assert reference() is None


async def _send_a_burst_and_compute(ep, parent, count):
    for number in range(count):
        await ep.send(np.array([number]))
    parent.block()


async def test_the_end_of_a_burst_arrives_while_its_sender_computes(link):
    ep, child = await link.peer(_send_a_burst_and_compute, 40)
    assert [int((await ep.recv())[0]) for _ in range(40)] == list(range(40))
    child.tell()
