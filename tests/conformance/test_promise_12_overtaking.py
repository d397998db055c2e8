"""A large message holds up no small one."""

import asyncio

import numpy as np
import pytest

from msgxfer import shared_empty
from tests.support.data import CLOG, KiB, MiB, assert_same, pattern
from tests.support.fixtures import only
from tests.support.tasks import cancel, start, until

LARGE = 300 * MiB


def zeros(nbytes):
    return np.zeros(nbytes, np.uint8)


def small_messages():
    return [b"ping", pattern(MiB), pattern(600 * KiB)[::2], {"a": pattern(300 * KiB), "b": "text"}]


async def note_the_order(ep, parent, tags):
    """Stand still until everything is queued, and return the tags in the order of arrival."""
    order = []

    async def receive(tag):
        message = await ep.recv(tag)
        order.append(tag)
        return message

    smalls = [await start(receive(f"small {n}")) for n in range(len(small_messages()))]
    receives = [await start(receive(tag)) for tag in tags]
    parent.tell()
    parent.block()
    await asyncio.gather(*receives)
    assert_same(await asyncio.gather(*smalls), small_messages())
    return order


@pytest.mark.parametrize("max_buffered", [0, 64 * MiB])
@pytest.mark.parametrize("shape", ["one array", "many arrays", "many sends", "many tags"])
async def test_a_small_message_passes_all_that_is_ahead(link, shape, max_buffered):
    pieces = np.split(zeros(LARGE), 10)
    work = {
        "one array": [(zeros(LARGE), 0)],
        "many arrays": [(np.split(zeros(LARGE), 300), 0)],
        "many sends": [(piece, 0) for piece in pieces],
        "many tags": [(piece, tag) for tag, piece in enumerate(pieces)],
    }[shape]
    ep, child = await link.peer(note_the_order, [tag for _, tag in work], max_buffered=max_buffered)
    await child.hear()
    sends = [await start(ep.send(*each)) for each in work]
    await asyncio.sleep(0.05)  # The first goes unasked by then, if it is out of credit.
    sends += [await start(ep.send(each, f"small {n}")) for n, each in enumerate(small_messages())]
    child.tell()
    await asyncio.gather(*sends)
    order = await child.hear()
    assert max(at for at, tag in enumerate(order) if type(tag) is str) < 4 + len(work) // 4


async def test_the_large_one_arrives_whole_and_its_own_tag_keeps_its_order(pair):
    sender, receiver = pair
    out = zeros(CLOG)
    receiving = await start(receiver.recv_into(out))
    sends = [await start(sender.send(pattern(CLOG))), await start(sender.send("after"))]
    for number in range(300):
        await sender.send(pattern(number * 50, number), "between")
    await asyncio.gather(*sends)
    assert_same([await receiving, await receiver.recv()], [pattern(CLOG), "after"])
    for number in range(300):
        assert_same(await receiver.recv("between"), pattern(number * 50, number))


async def test_either_can_be_withdrawn_without_harm_to_the_other(pair):
    sender, receiver = pair
    large, small = pattern(CLOG), pattern(2 * MiB)[::2]
    for turns in range(6):
        sends = [await start(sender.send(large, 0)), await start(sender.send(small, 1))]
        for _ in range(turns // 2):
            await asyncio.sleep(0)
        doomed, kept = turns % 2, 1 - turns % 2
        await cancel(sends[doomed])
        await sender.send("marker", doomed)
        assert_same(await receiver.recv(kept), [large, small][kept])
        if type(got := await receiver.recv(doomed)) is not str:
            assert_same([got, await receiver.recv(doomed)], [[large, small][doomed], "marker"])
        await sends[kept]
    assert receiver.stats.bytes_buffered == 0


@pytest.mark.asyncio_only
@pytest.mark.parametrize("max_buffered", [0, 64 * MiB])
@pytest.mark.parametrize("large", ["request", "answer"])
async def test_a_small_call_passes_a_large_one_on_its_own_tag(link, large, max_buffered):
    client, server = await link.pair(max_buffered=max_buffered)
    serving = await start(server.serve(lambda each: zeros(LARGE) if type(each) is str else 1))
    slow = await start(client.request(zeros(LARGE) if large == "request" else "much"))
    await until(lambda: server.stats.bytes_buffered or server.stats.sends_waiting)
    assert [await client.request(pattern(size)) for size in (8, MiB)] == [1, 1]
    assert not slow.done()
    await slow
    await cancel(serving)


@pytest.mark.asyncio_only
@only("shm")
async def test_a_moved_array_passes_too(pair):
    sender, receiver = pair
    sending = await start(sender.send(zeros(LARGE)))
    receiving = await start(receiver.recv())
    await until(lambda: receiver.stats.bytes_buffered)
    moved = shared_empty(8 * MiB, np.uint8)
    moved[:] = pattern(8 * MiB)
    await sender.send(moved, "moved", move=True)
    got = await receiver.recv("moved")
    assert receiver.stats.messages_received == 1
    assert_same(got, pattern(8 * MiB))
    await asyncio.gather(sending, receiving)
