"""A cancelled send delivers its whole message or none of it, and the connection stays usable."""

import asyncio

import numpy as np
import pytest

from tests.support.blocking import kept_in_mid_message
from tests.support.data import CLOG, KiB, MiB, assert_same, pattern
from tests.support.tasks import assert_waiting, cancel, stages, start, turns, until


async def send_then_overwrite(ep, array):
    try:
        await ep.send(array)
    finally:
        array[:] = 0


@pytest.mark.parametrize("max_buffered", [0, 64 * MiB])
@pytest.mark.parametrize("receive", ["waiting", "waiting_into", "late"])
async def test_cancelled_at_every_stage(link, receive, max_buffered):
    sender, receiver = await link.pair(max_buffered=max_buffered)
    for nbytes, step in [(8, 1), (300 * KiB, 1), (7 * MiB, 1), (3 * MiB, 2)]:
        doomed, marker = pattern(nbytes * step, 1), pattern(nbytes, 2)
        for stage in stages():
            receiving = receiver.recv_into(marker * 0) if "into" in receive else receiver.recv()
            if receive != "late":
                receiving = await start(receiving)
            sending = await start(send_then_overwrite(sender, doomed.copy()[::step]))
            await turns(stage)
            cancelled = await cancel(sending)
            marking = asyncio.create_task(sender.send(marker))
            got = await receiving
            if not (cancelled and np.array_equal(got, marker)):
                assert_same(got, doomed[::step])
                assert_same(await receiver.recv(), marker)
            await marking
            if not cancelled or stage > 60:
                break
    assert receiver.stats.bytes_buffered == 0


async def receive_when_told(ep, parent):
    receiving = await start(ep.recv())
    parent.tell()
    parent.block()
    return [await receiving] + [message async for message in ep]


async def test_a_partial_message_is_withdrawn_without_waiting_for_the_peer(link):
    ep, child = await link.peer(receive_when_told)
    await child.hear()
    sending = await start(send_then_overwrite(ep, pattern(CLOG)))
    await assert_waiting(sending)
    assert await cancel(sending)
    child.tell()
    await ep.send("next")
    await ep.close()
    assert_same(await child.hear(), ["next"])


async def test_sends_cancelled_in_a_queue_leave_the_rest_in_order(link):
    ep, child = await link.peer(receive_when_told)
    await child.hear()
    clog = await start(ep.send(np.zeros(CLOG, np.uint8)))
    sends = [await start(ep.send(index)) for index in range(10)]
    for task in [*sends[::3], clog]:
        assert await cancel(task)
    child.tell()
    await ep.close()
    assert await child.hear() == [1, 2, 4, 5, 7, 8]
    assert all(task.done() for task in sends)


async def test_the_receive_of_a_withdrawn_message_keeps_its_place(pair):
    sender, receiver = pair
    first, second = [await start(receiver.recv()) for _ in range(2)]
    with kept_in_mid_message(receiver):
        sending = await start(sender.send(np.zeros(CLOG, np.uint8)))
        await turns(1)
        assert await cancel(sending)
    await assert_waiting(first, second)
    await sender.send(1)
    await sender.send(2)
    assert [await first, await second] == [1, 2]


async def test_a_withdrawal_frees_recv_any_for_another_tag(link):
    sender, receiver = await link.pair(max_buffered=0)
    receiving = await start(receiver.recv_any())
    with kept_in_mid_message(receiver):
        sending = await start(sender.send(np.zeros(CLOG, np.uint8), "withdrawn"))
        await turns(6)
        assert await cancel(sending)
    await sender.send("kept", "other")
    assert await receiving == ("other", "kept")


async def test_a_blocked_message_that_was_probed_can_be_withdrawn(link):
    sender, receiver = await link.pair(max_buffered=0)
    await sender.send("uses up the one message of leeway", "unread")
    sending = await start(sender.send(pattern(MiB)))
    assert (await receiver.probe()).nbytes == MiB
    assert await cancel(sending)
    sending = await start(sender.send(pattern(24)))
    assert_same(await receiver.recv(), pattern(24))
    await sending


async def test_withdrawn_messages_give_their_credit_back(link):
    sender, receiver = await link.pair(max_buffered=CLOG + MiB)
    array = np.zeros(CLOG, np.uint8)
    for _ in range(4):
        with kept_in_mid_message(receiver):
            assert await cancel(await start(sender.send(array)))
        await sender.send("sync")
        assert await receiver.recv() == "sync"
    await until(lambda: receiver.stats.bytes_buffered == 0)
    for _ in range(8):
        await sender.send(array[: 2 * MiB])  # nobody asks for these
