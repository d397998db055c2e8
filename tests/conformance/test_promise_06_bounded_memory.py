"""Unasked messages hold bounded memory, and the bound causes no deadlock."""

import asyncio
import itertools

import numpy as np
import pytest

from tests.support.data import KiB, MiB, assert_same, pattern
from tests.support.fixtures import one_loop
from tests.support.memory import PeakMemory
from tests.support.tasks import assert_waiting, cancel, start, turns, until_steady


class Flood:
    """Sends `message(index)` on a tag, one after another, for as long as it may."""

    def __init__(self, ep, message, tag=None, limit=100_000):
        self.sent = 0
        self.task = asyncio.create_task(self._run(ep, message, tag, limit))

    async def _run(self, ep, message, tag, limit):
        while self.sent < limit:
            await ep.send(message(self.sent), tag)
            self.sent += 1

    async def blocked(self):
        """Return how many sends have returned, once no more do."""
        sent = await until_steady(lambda: self.sent)
        assert not self.task.done(), "the sender was never made to wait"
        return sent


@pytest.mark.parametrize(
    ("max_buffered", "nbytes"), [(0, 8), (1, MiB), (MiB, 100 * KiB), (MiB, 3 * MiB)]
)
async def test_the_sender_waits_past_the_limit_and_goes_on_later(link, max_buffered, nbytes):
    sender, receiver = await link.pair(server={"max_buffered": max_buffered})
    flood = Flood(sender, lambda index: pattern(nbytes, index), limit=16)
    sent = await flood.blocked()
    assert max_buffered // 2 <= sent * nbytes <= max_buffered + nbytes
    assert receiver.stats.bytes_buffered <= max_buffered + 1.05 * nbytes + 4 * KiB
    for index in range(16):
        assert_same(await receiver.recv(), pattern(nbytes, index))
    await flood.task


async def test_the_limit_holds_across_tags_and_tasks(link):
    sender, receiver = await link.pair(max_buffered=MiB)
    sends = [asyncio.create_task(sender.send(pattern(300 * KiB, tag), tag)) for tag in range(20)]
    assert await until_steady(lambda: sum(task.done() for task in sends)) <= 4
    for tag in reversed(range(20)):
        assert_same(await receiver.recv(tag), pattern(300 * KiB, tag))
    await asyncio.gather(*sends)


@pytest.mark.parametrize("taken", ["all", "all_by_waiting_receives"])
@one_loop
async def test_credit_neither_leaks_nor_grows_with_use(link, taken):
    sender, receiver = await link.pair(max_buffered=MiB)
    for size in [8, 3 * MiB, 100 * KiB, 700 * KiB, 0, 2 * MiB] * 4:
        receiving = receiver.recv() if taken == "all" else await start(receiver.recv())
        await asyncio.gather(sender.send(pattern(size)), receiving)
    flood = Flood(sender, lambda _: pattern(100 * KiB), limit=50)
    assert 5 <= await flood.blocked() <= 11
    await cancel(flood.task)


async def test_receives_that_were_cancelled_ask_for_nothing_more(link):
    """Each may have asked for one message, but none leaves its tag open for good."""
    sender, receiver = await link.pair(max_buffered=0)
    flood = Flood(sender, lambda _: pattern(KiB), limit=50)
    await flood.blocked()
    for call in [receiver.recv("other"), receiver.probe("other")]:
        assert await cancel(await start(call))
    other = Flood(sender, lambda _: pattern(KiB), "other", limit=50)
    assert await other.blocked() <= 1
    assert flood.sent == 1
    await cancel(flood.task)
    await cancel(other.task)


async def never_read(ep, parent):
    memory = PeakMemory()
    await parent.hear()
    return memory.growth


TINY = {
    "none": lambda index: (None, None),
    "empty_arrays": lambda index: (np.empty((0, index)), None),
    "new_tags": lambda index: (1, ("a long tag " * 20, index)),
    "all_header": lambda index: ([0.5, 1000] * 2000, None),
    "large": lambda index: (np.zeros(MiB, np.uint8), None),
}


@pytest.mark.parametrize("kind", TINY)
@one_loop
async def test_a_process_that_never_reads_stays_small(link, kind):
    limit = 4 * MiB
    ep, child = await link.peer(never_read, max_buffered=limit)
    counter = itertools.count()

    async def flood():
        while (index := next(counter)) < (100 if kind == "large" else 300_000):
            await ep.send(*TINY[kind](index))

    flooding = asyncio.create_task(flood())
    await until_steady(lambda: ep.stats.messages_sent)
    assert await cancel(flooding), "the sender was never made to wait"
    child.tell()
    assert await child.hear() < limit + 10 * MiB  # the rest is rings, caches and the allocator


async def send_then_receive(ep, parent, sizes):
    for size in sizes:
        await ep.send(pattern(size))
        assert_same(await ep.recv(), pattern(size))
        # The promise is for peers with nothing unread, so stay in step.
        parent.tell()
        await parent.hear()


@pytest.mark.parametrize("max_buffered", [0, 64 * KiB])
async def test_two_peers_that_send_first_dont_deadlock(link, max_buffered):
    sizes = [0, 40 * KiB, 63 * KiB, 64 * KiB, 12 * MiB, 8]
    ep, child = await link.peer(send_then_receive, sizes, max_buffered=max_buffered)
    await send_then_receive(ep, child, sizes)


@one_loop
async def test_nor_do_they_beyond_the_default_limit(pair):
    array = np.zeros(65 * MiB, np.uint8)

    async def exchange(ep):
        await ep.send(array)
        return (await ep.recv()).shape

    assert await asyncio.gather(*map(exchange, pair)) == [array.shape] * 2


async def start_apart(receive, send, send_first):
    """Return the two calls as tasks. The other end has heard of one before the next starts."""
    first = await start(send if send_first else receive)
    await turns(20)
    second = await start(receive if send_first else send)
    return (second, first) if send_first else (first, second)


@pytest.mark.parametrize("max_buffered", [0, 200 * KiB])
async def test_a_waiting_receive_is_served_while_another_tag_is_backed_up(link, max_buffered):
    sender, receiver = await link.pair(max_buffered=max_buffered)
    flood = Flood(sender, lambda index: pattern(50 * KiB, index), "bulk", limit=20)
    backed_up = await flood.blocked()
    for size, send_first, into in itertools.product([8, 2 * MiB], [True, False], [True, False]):
        out = pattern(size, 1)
        receive = receiver.recv_into(out, "urgent") if into else receiver.recv("urgent")
        send = sender.send(pattern(size), "urgent")
        got, _ = await asyncio.gather(*await start_apart(receive, send, send_first))
        assert_same(got, pattern(size))
    assert await flood.blocked() <= backed_up + 1
    for index in range(20):
        assert_same(await receiver.recv_any(), ("bulk", pattern(50 * KiB, index)))
    await flood.task


@pytest.mark.parametrize("send_first", [True, False])
async def test_a_probe_is_answered_too_and_fetches_nothing(link, send_first):
    sender, receiver = await link.pair(max_buffered=0)
    await sender.send("uses up the one message of leeway", "unread")
    probe, send = receiver.probe("big"), sender.send(pattern(2 * MiB), "big")
    probing, sending = await start_apart(probe, send, send_first)
    assert (await probing).shape == (2 * MiB,)
    await assert_waiting(sending)
    assert receiver.stats.bytes_buffered < MiB
    assert_same(await receiver.recv("big"), pattern(2 * MiB))
    await sending


async def test_recv_any_is_served_when_every_tag_is_backed_up(link):
    sender, receiver = await link.pair(max_buffered=0)
    sent = [(tag, index) for index in range(5) for tag in "abc"]
    sends = asyncio.gather(*(sender.send(index, tag) for tag, index in sent))
    got = [await receiver.recv_any() for _ in sent]
    assert sorted(got, key=lambda item: item[0]) == sorted(sent)
    await sends


@one_loop
async def test_receives_on_very_many_tags_are_all_served(link):
    sender, receiver = await link.pair(max_buffered=0)
    tags = [("a long tag " * 20, index) for index in range(1500)]
    receives = asyncio.gather(*map(receiver.recv, tags))
    await sender.send("uses up the one message of leeway", "unread")
    for tag in tags[::-100]:
        await sender.send(tag[1], tag)
    await asyncio.gather(*(sender.send(tag[1], tag) for tag in tags if tag[1] % 100 != 99))
    assert await receives == list(range(1500))


async def test_a_backlog_one_way_leaves_the_other_way_free(link):
    client, server = await link.pair(max_buffered=100 * KiB)
    flood = Flood(client, lambda _: pattern(30 * KiB), limit=50)
    await flood.blocked()
    _, got = await asyncio.gather(server.send(pattern(3 * MiB)), client.recv())
    assert_same(got, pattern(3 * MiB))
    await cancel(flood.task)


async def test_messages_that_were_read_leave_the_whole_limit_free(link):
    a, b = await link.pair(max_buffered=4 * MiB)
    for _ in range(14):
        await a.send(pattern(64 * KiB))
        await b.recv()
    for seed in range(60):
        await a.send(pattern(64 * KiB, seed))
    for seed in range(60):
        assert_same(await b.recv(), pattern(64 * KiB, seed))
