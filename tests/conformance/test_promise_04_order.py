"""Messages arrive whole and, within a tag, in order; the earliest matching receive is served."""

import asyncio
import random

import numpy as np
import pytest

import msgxfer
from tests.support.data import CLOG, KiB, MiB, assert_same, pattern
from tests.support.tasks import assert_waiting, start, turns

CREDITS = [0, 100 * KiB, 64 * MiB]


@pytest.mark.parametrize("max_buffered", CREDITS)
async def test_a_small_send_never_overtakes_a_large_one(link, max_buffered):
    sender, receiver = await link.pair(max_buffered=max_buffered)
    sizes = [3 * MiB, 8, 200 * KiB, 1, 60 * KiB, 60 * KiB, 8, 2 * MiB, 0, 8] * 2
    sends = asyncio.gather(*(sender.send(pattern(size, seed)) for seed, size in enumerate(sizes)))
    for seed, size in enumerate(sizes):
        assert_same(await receiver.recv(), pattern(size, seed))
    await sends


@pytest.mark.parametrize("max_buffered", CREDITS)
async def test_sends_that_start_at_any_moment_keep_their_place(link, max_buffered):
    sender, receiver = await link.pair(max_buffered=max_buffered)
    sizes = random.Random(0).choices([8, 8, 8, 70 * KiB, 1500 * KiB], k=100)
    receives = asyncio.gather(*(receiver.recv() for _ in sizes))
    sends = [await start(sender.send(pattern(size, seed))) for seed, size in enumerate(sizes)]
    for seed, got in enumerate(await receives):
        assert_same(got, pattern(sizes[seed], seed))
    await asyncio.gather(*sends)


async def test_a_call_starts_when_its_coroutine_first_runs(pair):
    sender, receiver = pair
    made_first, made_second = sender.send("made first"), sender.send("made second")
    late_receive, early_receive = receiver.recv(), receiver.recv()
    await made_second
    await made_first
    assert await early_receive == "made second"
    assert await late_receive == "made first"


async def receive_two_when_told(ep, parent):
    parent.block()
    for seed in range(2):
        assert_same(await ep.recv(), pattern(CLOG, seed))


async def test_two_tasks_send_while_the_connection_is_clogged(link):
    ep, child = await link.peer(receive_two_when_told)
    sends = [await start(ep.send(pattern(CLOG, seed))) for seed in range(2)]
    await assert_waiting(*sends)
    child.tell()
    await asyncio.gather(*sends)
    await child.hear()


@pytest.mark.parametrize("max_buffered", CREDITS)
async def test_the_earliest_receive_is_served_whatever_its_kind(link, max_buffered):
    sender, receiver = await link.pair(max_buffered=max_buffered)
    out = np.empty(1, np.int64)
    calls = [receiver.recv("other"), receiver.recv("t"), receiver.recv_any()]
    calls += [receiver.recv_into(out, "t"), receiver.recv_any(), receiver.recv("t")]
    other, *receives = [await start(call) for call in calls]
    for index in range(5):
        await sender.send(np.array([index]), "t")
    expected = [np.array([index]) for index in range(5)]
    expected[1], expected[3] = ("t", expected[1]), ("t", expected[3])
    assert_same(await asyncio.gather(*receives), expected)
    await sender.send("last", "other")
    assert await other == "last"


async def test_a_later_receive_cant_take_a_message_from_a_waiting_one(pair):
    sender, receiver = pair
    for stage in range(10):
        waiting = await start(receiver.recv())
        await turns(stage)
        await sender.send(pattern(8, 1))
        await sender.send(pattern(8, 2))
        assert_same(await receiver.recv(), pattern(8, 2))
        assert_same(await waiting, pattern(8, 1))


async def exchange_on_many_tags(ep, parent=None):
    sizes = random.Random(1).choices([0, 8, 1000, 40 * KiB, 300 * KiB, 1200 * KiB], k=12)

    async def send_all(tag):
        for seed, size in enumerate(sizes):
            await ep.send(pattern(size, 100 * tag + seed), tag)

    async def receive_all(tag):
        for seed, size in enumerate(sizes):
            assert_same(await ep.recv(tag), pattern(size, 100 * tag + seed))

    async with asyncio.TaskGroup() as group:
        for tag in range(8):
            group.create_task(send_all(tag))
            group.create_task(receive_all(tag))


@pytest.mark.parametrize("max_buffered", CREDITS)
async def test_many_tasks_send_and_receive_both_ways_between_processes(link, max_buffered):
    ep, child = await link.peer(exchange_on_many_tags, max_buffered=max_buffered)
    await exchange_on_many_tags(ep)
    await child.hear()


async def test_a_message_that_is_put_back_keeps_its_place_among_all_tags(pair):
    a, b = pair
    for tag in "xyz":
        await a.send(np.ones(2), tag)
    await b.probe("z")
    with pytest.raises(msgxfer.BufferMismatch):
        await b.recv_into(np.empty(3), "y")
    assert [(await b.recv_any())[0] for _ in range(3)] == ["x", "y", "z"]
