"""`close()` delivers what was sent, and needs little from the peer."""

import asyncio
import contextlib
import os

import numpy as np
import pytest

import msgxfer
from tests.conformance.programs import stay_busy
from tests.support.data import CLOG, KiB, MiB, assert_same, pattern
from tests.support.fixtures import only
from tests.support.tasks import (
    assert_all_raise,
    assert_waiting,
    cancel,
    stages,
    start,
    turns,
    until,
)


async def assert_ends_cleanly(ep):
    with pytest.raises(msgxfer.EndpointClosed):
        await ep.recv()


async def send_close_exit(ep, parent, sizes):
    parent.block()
    for seed, size in enumerate(sizes):
        await ep.send(pattern(size, seed))
    await ep.close()
    os._exit(0)


@pytest.mark.parametrize("child_listens", [False, True])
async def test_send_close_and_exit_at_once(link, child_listens):
    ep, child = await link.peer(send_close_exit, [32 * MiB], child_listens=child_listens)
    child.tell()
    await ep.wait_closed()
    assert child.join() == 0
    assert_same(await ep.recv(), pattern(32 * MiB))
    await assert_ends_cleanly(ep)


@pytest.mark.parametrize("writes", [0, 1, 5])
async def test_a_busy_peer_gets_everything_even_if_it_writes_before_it_reads(link, writes):
    sizes = [8, 30 * KiB, 0, 8]
    ep, child = await link.peer(send_close_exit, sizes)
    child.tell()
    assert child.join() == 0  # all without a turn of this loop
    for _ in range(writes):
        with contextlib.suppress(msgxfer.EndpointClosed):
            await ep.send(pattern(100 * KiB))
    for seed, size in enumerate(sizes):
        assert_same(await ep.recv(), pattern(size, seed))
    await assert_ends_cleanly(ep)


async def test_so_does_one_that_wrote_before_the_close(link):
    """The closing side has unread bytes, for which a dropped socket would answer with a reset."""
    ep, child = await link.peer(send_close_exit, [30 * KiB])
    await ep.send(pattern(20 * KiB))
    child.tell()
    assert child.join() == 0
    assert_same(await ep.recv(), pattern(30 * KiB))
    await assert_ends_cleanly(ep)


async def fill_close_exit(ep, parent, size):
    """Send until the ring or the kernel is full."""
    sent = 0
    with contextlib.suppress(TimeoutError):
        while True:
            await asyncio.wait_for(ep.send(pattern(size, sent)), 0.1)
            sent += 1
    parent.tell(sent)
    await ep.close()
    os._exit(0)


async def test_close_with_the_path_full_and_a_peer_that_wakes_up_writing(link):
    ep, child = await link.peer(fill_close_exit, 20 * KiB)
    sent = child.block()
    with contextlib.suppress(msgxfer.EndpointClosed):
        for _ in range(3):
            await ep.send("hello")
    got = [message async for message in ep]
    assert sent <= len(got) <= sent + 1
    assert_same(got, [pattern(20 * KiB, seed) for seed in range(len(got))])
    assert child.join() == 0


@only("shm", "unix")  # what fills a TCP socket isn't yet in the peer's kernel
@pytest.mark.parametrize("size", [500, 20 * KiB])
async def test_close_needs_no_room_in_a_full_path_and_no_help_from_the_peer(link, size):
    ep, child = await link.peer(fill_close_exit, size, close_timeout=2)
    sent = child.block()
    assert child.join() == 0
    got = [message async for message in ep]
    assert sent <= len(got) <= sent + 1
    assert_same(got, [pattern(size, seed) for seed in range(len(got))])


async def give_up_a_send_close_exit(ep, parent):
    parent.block()
    await ep.send("returned")
    assert await cancel(await start(ep.send(np.zeros(CLOG, np.uint8))))
    await ep.close()
    os._exit(0)


@only("shm", "unix")
async def test_nor_does_it_wait_to_deliver_the_rest_of_a_withdrawn_message(link):
    ep, child = await link.peer(give_up_a_send_close_exit, close_timeout=1)
    child.tell()
    assert child.join() == 0
    assert [message async for message in ep] == ["returned"]


async def test_close_waits_for_sends_already_started(pair):
    sender, receiver = pair
    messages = [pattern(size) for size in (9 * MiB, 8, MiB)]
    sends = [await start(sender.send(message)) for message in messages]
    closing = await start(sender.close())
    assert sender.closed
    with pytest.raises(msgxfer.EndpointClosed):
        await sender.send("too late")
    await closing
    await asyncio.gather(*sends)
    assert_same([message async for message in receiver], messages)


async def test_close_waits_for_a_send_that_is_out_of_credit(link):
    sender, receiver = await link.pair(max_buffered=0)
    sends = asyncio.gather(*(sender.send(index) for index in range(3)))
    await turns(1)
    closing = await start(sender.close())
    await assert_waiting(closing)
    assert [message async for message in receiver] == [0, 1, 2]
    await asyncio.gather(sends, closing)


async def test_close_goes_on_when_the_send_that_held_it_is_cancelled(link):
    sender, receiver = await link.pair(max_buffered=0)
    await sender.send("kept")
    sending = await start(sender.send("withdrawn"))
    closing = await start(sender.close())
    await assert_waiting(closing)
    assert await cancel(sending)
    await closing
    assert [message async for message in receiver] == ["kept"]


async def test_the_peers_waiting_sends_are_refused(link):
    sender, receiver = await link.pair(max_buffered=0)
    await sender.send("uses up the one message of leeway")
    sends = [await start(sender.send(pattern(MiB), tag)) for tag in (None, None, "other")]
    await receiver.close()
    await assert_all_raise(msgxfer.EndpointClosed, *sends, sender.send("later"))
    assert sender.closed


async def test_a_send_in_flight_when_the_peer_closes_ends_as_closed(link):
    for stage in [0, 1, 3, 8]:
        sender, receiver = await link.pair()
        sending = await start(sender.send(np.zeros(CLOG, np.uint8)))
        await turns(stage)
        await receiver.close()
        with contextlib.suppress(msgxfer.EndpointClosed):
            await sending
        await assert_ends_cleanly(sender)
        await sender.close()


@pytest.mark.parametrize(("max_buffered", "nbytes"), [(0, 8), (0, 2 * MiB), (64 * MiB, CLOG)])
async def test_simultaneous_closes_with_blocked_sends_both_return(link, max_buffered, nbytes):
    array = np.zeros(nbytes, np.uint8)
    for stage in [0, 1, 2, 5]:
        ends = await link.pair(max_buffered=max_buffered)
        sends = [asyncio.create_task(ep.send(array)) for ep in ends for _ in range(3)]
        await turns(1 + stage)
        await asyncio.gather(*(ep.close() for ep in ends))
        await assert_all_raise(msgxfer.EndpointClosed, sends[2], sends[5])
        await assert_all_raise((msgxfer.EndpointClosed, type(None)), *sends)


async def close_with_blocked_sends(ep, parent):
    sends = [await start(ep.send(np.zeros(CLOG, np.uint8))) for _ in range(3)]
    parent.tell()
    parent.block()
    await ep.close()
    await assert_all_raise((msgxfer.EndpointClosed, type(None)), *sends)


async def test_simultaneous_closes_between_processes_with_both_paths_full(link):
    ep, child = await link.peer(close_with_blocked_sends)
    await close_with_blocked_sends(ep, child)
    await child.hear()


async def test_close_wakes_the_receives_of_both_ends(pair):
    waiters = []
    for ep in pair:
        calls = [ep.recv(), ep.recv("t"), ep.recv_any(), ep.recv_into(np.empty(1)), ep.probe()]
        waiters += [await start(call) for call in calls]
    await pair[0].close()
    await assert_all_raise(msgxfer.EndpointClosed, *waiters)


async def close_while_receiving(ep, parent):
    for _ in range(10):  # a conversation makes TCP delay its acknowledgements
        await ep.send(await ep.recv())
    receiving = await start(ep.recv())
    closing = await start(ep.close())
    parent.tell()
    parent.block()
    await closing
    await assert_all_raise(msgxfer.EndpointClosed, receiving)


async def test_a_close_stays_clean_when_the_peer_learns_of_it_by_sending(link):
    ep, child = await link.peer(close_while_receiving)
    for _ in range(9):
        await ep.send(1)
        await ep.recv()
    await ep.send(1)
    await turns(2)
    child.block()
    with contextlib.suppress(msgxfer.EndpointClosed):
        await ep.send("too late", "other")
    await ep.wait_closed()
    child.tell()
    await child.hear()


async def test_whole_messages_are_readable_at_both_ends_after_a_close(pair):
    for ep in pair:
        for tag in ["a", "b", "c", "arrived"]:
            await ep.send(pattern(8), tag)
    for ep in pair:
        await ep.recv("arrived")
    await pair[0].close()
    for ep in pair:
        await ep.wait_closed()
        await assert_ends_cleanly(ep)
        assert (await ep.probe("c")).nbytes == 8
        assert_same(await ep.recv("c"), pattern(8))
        assert_same(await ep.recv_into(np.empty(8, np.uint8), "b"), pattern(8))
        assert_same(await ep.recv_any(), ("a", pattern(8)))
        await assert_all_raise(msgxfer.EndpointClosed, ep.recv_any(), ep.probe("a"))


async def test_a_receive_cancelled_as_message_and_close_land_loses_nothing(link):
    for stage in stages():
        sender, receiver = await link.pair()
        first, second = [await start(receiver.recv()) for _ in range(2)]
        await sender.send("last words")
        closing = asyncio.create_task(sender.close())
        await turns(stage)
        cancelled = await cancel(first)
        await closing
        if not cancelled:
            await assert_all_raise(msgxfer.EndpointClosed, second)
            break
        assert await second == "last words"


async def test_a_stalled_close_times_out_and_says_so(link):
    ep, child = await link.peer(stay_busy, close_timeout=0.1)
    await child.hear()
    sending = await start(ep.send(np.zeros(CLOG, np.uint8)))
    with pytest.raises(msgxfer.CloseTimeout, match=r"(?i)arriv|deliver"):
        await ep.close()
    await assert_all_raise(msgxfer.Error, sending)
    await ep.wait_closed()


async def test_a_close_that_timed_out_isnt_a_clean_end_for_the_peer(link):
    sender, receiver = await link.pair(max_buffered=0, close_timeout=0.1)
    await sender.send("arrived")
    sending = await start(sender.send("stuck"))
    await assert_all_raise(msgxfer.CloseTimeout, sender.close())
    await assert_all_raise(msgxfer.Error, sending)
    assert await receiver.recv() == "arrived"
    await assert_all_raise(msgxfer.ConnectionLost, receiver.recv())


async def test_close_timeout_counts_only_time_without_progress(link):
    sender, receiver = await link.pair(max_buffered=0, close_timeout=0.4)
    sends = asyncio.gather(*(sender.send(index) for index in range(30)))
    await turns(1)
    closing = await start(sender.close())
    for index in range(30):
        await asyncio.sleep(0.02)
        assert await receiver.recv() == index
    await asyncio.gather(sends, closing)


async def test_close_raises_if_the_peer_is_lost_with_something_undelivered(link):
    ep, child = await link.peer(stay_busy)
    await child.hear()
    sending = await start(ep.send(np.zeros(CLOG, np.uint8)))
    closing = await start(ep.close())
    child.kill()
    await assert_all_raise(msgxfer.ConnectionLost, closing, sending)


async def test_also_if_the_peer_had_heard_of_the_close(link):
    sender, receiver = await link.pair(max_buffered=0)
    await sender.send("arrived")
    sending = await start(sender.send("stuck"))
    closes = [await start(sender.close()) for _ in range(2)]
    await until(lambda: receiver.closed)
    await assert_waiting(*closes, seconds=0.02)
    receiver.abort()
    await assert_all_raise(msgxfer.ConnectionLost, sending, *closes)


@pytest.mark.parametrize("noticed", [False, True])
async def test_close_is_quiet_if_the_peer_is_lost_with_nothing_undelivered(link, noticed):
    ep, child = await link.peer(stay_busy)
    await child.hear()
    child.kill()
    if noticed:
        await ep.wait_closed()
    await ep.close()
    assert ep.closed


async def test_cancelling_close_aborts(link):
    sender, receiver = await link.pair(max_buffered=0)
    await sender.send("arrived")
    sending = await start(sender.send("stuck"))
    assert await cancel(await start(sender.close()))
    await assert_all_raise(msgxfer.ConnectionLost, sending)
    assert await receiver.recv() == "arrived"
    await assert_all_raise(msgxfer.ConnectionLost, receiver.recv())


async def test_close_can_be_repeated_and_run_from_several_tasks(pair):
    sender, receiver = pair
    assert not sender.closed and not receiver.closed
    waiting = [await start(ep.wait_closed()) for ep in pair]
    await assert_waiting(*waiting, seconds=0.01)
    sending = await start(sender.send(pattern(9 * MiB)))
    first = await start(sender.close())
    await sender.close()
    assert sending.done()
    await asyncio.gather(first, sending, sender.close(), *waiting)
    sender.abort()  # too late to matter
    await receiver.close()
    assert_same([message async for message in receiver], [pattern(9 * MiB)])


async def test_a_result_sent_to_a_peer_that_died_meanwhile_is_reported(link):
    ep, child = await link.peer(stay_busy)
    child.kill()
    with pytest.raises(msgxfer.ConnectionLost):
        await ep.send("the result")
        await ep.close()
