"""A cancelled receive loses nothing, and its `out` is never written again."""

import asyncio
import random
import time
import weakref

import numpy as np
import pytest

import msgxfer
from tests.conformance.programs import stall_mid_message, stalled
from tests.support.data import CLOG, KiB, MiB, assert_same, pattern
from tests.support.fixtures import only
from tests.support.memory import without_collector
from tests.support.tasks import assert_waiting, cancel, stages, start, turns, until


async def receive(ep, kind, nbytes):
    """Receive a `pattern`. If cancelled, `out` is at once put to another use."""
    if kind == "recv":
        return await ep.recv()
    if kind == "recv_any":
        return (await ep.recv_any())[1]
    step = 2 if kind == "recv_into_strided" else 1
    out = np.zeros(nbytes * step, np.uint8)[::step]
    try:
        return await ep.recv_into(out)
    except asyncio.CancelledError:
        out[:] = 0
        raise


KINDS = ["recv", "recv_any", "recv_into", "recv_into_strided"]


async def test_idle_receives_time_out_and_are_retried(pair):
    sender, receiver = pair
    out = np.zeros(8, np.uint8)
    for call in [receiver.recv(), receiver.recv_any(), receiver.recv_into(out), receiver.probe()]:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(call, 0.003)
    await sender.send(pattern(8))
    assert_same(await receiver.recv(), pattern(8))
    assert not out.any()


@pytest.mark.asyncio_only
async def test_a_cancelled_task_lets_go_of_out_without_the_collector(pair):
    out = np.zeros(8, np.uint8)
    receiving, kept = await start(pair[1].recv_into(out)), weakref.ref(out)
    await assert_waiting(receiving)
    with without_collector():
        assert await cancel(receiving)
        del receiving, out
        await turns(2)
        assert kept() is None


@pytest.mark.parametrize("max_buffered", [0, 64 * MiB])
@pytest.mark.parametrize("kind", KINDS)
async def test_cancelled_in_any_turn_up_to_the_one_in_which_it_lands(link, kind, max_buffered):
    sender, receiver = await link.pair(max_buffered=max_buffered)
    for nbytes in [8, 100 * KiB, 3 * MiB]:
        for stage in range(1000):
            message = pattern(nbytes, stage)
            receiving = await start(receive(receiver, kind, nbytes))
            sends = asyncio.gather(sender.send(message), sender.send("next"))
            await turns(stage)
            cancelled = await cancel(receiving)
            assert_same(await receiver.recv() if cancelled else receiving.result(), message)
            assert await receiver.recv() == "next"
            await sends
            if not cancelled:
                break


@pytest.mark.parametrize("heir", ["recv", "recv_into"])
@pytest.mark.parametrize("kind", ["recv", "recv_into"])
async def test_its_message_passes_to_a_receive_that_is_already_waiting(pair, kind, heir):
    """Both messages may have landed by then, and the heir must still get the first."""
    sender, receiver = pair
    for nbytes in [8, 2 * MiB]:
        for stage in range(1000):
            messages = [pattern(nbytes, seed) for seed in (1, 2)]
            first = await start(receive(receiver, kind, nbytes))
            second = await start(receive(receiver, heir, nbytes))
            sends = asyncio.gather(*map(sender.send, messages))
            await turns(stage)
            cancelled = await cancel(first)
            got = (
                [await second, await receiver.recv()] if cancelled else [await first, await second]
            )
            assert_same(got, messages)
            await sends
            if not cancelled:
                break


@pytest.mark.parametrize("kind", ["recv", "recv_any"])
async def test_times_out_mid_message_and_is_retried(link, kind):
    ep, child = await link.peer(stall_mid_message)
    earlier = await start(ep.recv("earlier"))
    receiving = await start(receive(ep, kind, CLOG))
    await stalled(child)
    for _ in range(3):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(receiving, 0.003)
        receiving = await start(receive(ep, kind, CLOG))
    child.tell()
    assert_same(await receiving, pattern(CLOG))
    assert [await earlier, await ep.recv()] == ["whole", "next"]


@pytest.mark.parametrize("heir", ["recv", "recv_into"])
async def test_recv_into_cancelled_mid_message_lets_go_of_out(link, heir):
    ep, child = await link.peer(stall_mid_message)
    out = np.zeros(CLOG, np.uint8)
    receiving = await start(ep.recv_into(out))
    await stalled(child)
    with pytest.raises(msgxfer.BufferTorn) as torn:
        await cancel(receiving)
    assert not isinstance(torn.value, TimeoutError | ConnectionError)
    out[:] = 0
    child.tell()
    assert_same(await receive(ep, heir, CLOG), pattern(CLOG))
    assert await ep.recv() == "next"
    assert not out.any()


async def test_one_message_survives_many_cancelled_receives_into_one_buffer(pair):
    sender, receiver = pair
    message, out = pattern(9 * MiB), np.empty(9 * MiB, np.uint8)
    sending = asyncio.create_task(sender.send(message))
    for stage in stages():
        out[:] = 0
        receiving = await start(receiver.recv_into(out))
        await turns(stage)
        if not await cancel(receiving):
            break
    assert_same(out, message)
    await sending


async def test_cancelling_one_of_several_waiters_leaves_the_rest(pair):
    sender, receiver = pair
    probes = [await start(receiver.probe()) for _ in range(2)]
    receives = [await start(receiver.recv()) for _ in range(3)]
    assert await cancel(probes[0]) and await cancel(receives[1])
    await assert_waiting(probes[1], receives[0], receives[2], seconds=0.01)
    for index in range(3):
        await sender.send(index)
    assert [await receives[0], await receives[2]] == [0, 1]
    assert (await probes[1]).tag is None
    assert await receiver.recv() == 2


def numbered(index):
    return np.full(20 * KiB if index % 10 == 0 else 4, index)


@pytest.mark.parametrize("max_buffered", [0, 50 * KiB, 64 * MiB])
async def test_many_receivers_cancelled_at_random_get_each_message_once_in_order(
    link, max_buffered
):
    sender, receiver = await link.pair(max_buffered=max_buffered)
    count, chance, receives, waiting = 300, random.Random(2), [], []

    async def send_all():
        for index in range(count):
            await sender.send(numbered(index))
            await turns(chance.randrange(2))

    async def take_any():
        return (await receiver.recv_any())[1]

    def results():
        return [task.result() for task in receives if task.done() and not task.cancelled()]

    sending = asyncio.create_task(send_all())
    while not sending.done() or len(results()) < count:
        waiting = [task for task in waiting if not task.done()]
        for task in waiting:
            if chance.random() < 0.25:
                task.cancel()
        while len(waiting) < 8:
            waiting.append(asyncio.create_task(chance.choice([receiver.recv, take_any])()))
            receives.append(waiting[-1])
        await turns(1)
        time.sleep(1e-5)  # A loop that never rests can keep the GIL from a blocking sender.
    for task in waiting:
        await cancel(task)
    assert [int(array[0]) for array in results()] == list(range(count))
    assert_same(results(), [numbered(index) for index in range(count)])


async def test_a_copy_that_is_cancelled_at_every_try_gets_through_in_the_end(pair):
    a, b = pair
    sent = pattern(48 * MiB)
    await a.send(sent)
    await until(lambda: b.stats.messages_received == 1)
    out = np.empty_like(sent)
    for _ in range(20):
        receiving = asyncio.create_task(b.recv_into(out))
        await turns(3)
        receiving.cancel()
        await asyncio.wait([receiving])
        if not receiving.cancelled():
            break
    assert_same(receiving.result(), sent)


@only("shm")
@pytest.mark.asyncio_only
async def test_cancelling_every_other_of_a_crowd_that_have_their_messages(pair):
    """With a repair for each cancellation, this would outlast the suite's patience."""
    sender, receiver = pair
    count = 20_000
    for tag in range(count):
        await sender.send(tag, tag)
    await until(lambda: receiver.stats.messages_received == count)
    receives = [asyncio.create_task(receiver.recv_any()) for _ in range(count)]
    await turns(1)
    for task in receives[::2]:
        task.cancel()
    await asyncio.wait(receives)
    got = [task.result()[1] for task in receives if not task.cancelled()]
    assert len(got) < count and got == list(range(len(got)))
    assert [each.tag for each in receiver.pending()] == list(range(len(got), count))
