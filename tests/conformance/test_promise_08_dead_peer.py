"""A dead peer wakes every waiter with `ConnectionLost`, and a busy one is not taken for dead."""

import asyncio
import os
import time

import numpy as np
import pytest

import msgxfer
from tests.conformance.programs import stall_mid_message, stalled, stay_busy
from tests.support.data import CLOG, KiB, assert_same, pattern
from tests.support.fixtures import one_loop
from tests.support.tasks import assert_all_raise, assert_waiting, start


@pytest.mark.parametrize("child_listens", [False, True])
async def test_kill_wakes_every_kind_of_waiter(link, child_listens):
    ep, child = await link.peer(stay_busy, child_listens=child_listens, max_buffered=0)
    await child.hear()
    await ep.send("overdraws", tag=3)  # Or a waiting send would, on a slow machine.
    calls = [ep.recv(), ep.recv(1), ep.recv_any(), ep.recv_into(np.empty(3)), ep.probe()]
    calls += [anext(aiter(ep)), ep.send("out of credit"), ep.send("this too", tag=2)]
    waiters = [asyncio.ensure_future(call) for call in calls]
    closed = await start(ep.wait_closed())
    await assert_waiting(*waiters, closed, seconds=0.01)
    child.kill()
    async with asyncio.timeout(5):
        await assert_all_raise(msgxfer.ConnectionLost, *waiters)
        await closed
    assert ep.closed
    await assert_all_raise(msgxfer.ConnectionLost, ep.send(1), ep.recv(), ep.probe())


async def test_killing_the_reader_of_a_full_path_wakes_the_sender(link):
    ep, child = await link.peer(stay_busy)
    await child.hear()
    sends = [await start(ep.send(message)) for message in (np.zeros(CLOG, np.uint8), "queued")]
    await assert_waiting(*sends)
    child.kill()
    async with asyncio.timeout(5):
        await assert_all_raise(msgxfer.ConnectionLost, *sends)


async def test_a_sender_that_never_waits_notices_too(link):
    ep, child = await link.peer(stay_busy)
    await child.hear()
    child.kill()
    with pytest.raises(msgxfer.ConnectionLost):
        for _ in range(200):
            await ep.send(1)
            await asyncio.sleep(0.01)


@pytest.mark.parametrize("into", [False, True])
async def test_kill_mid_message_delivers_no_part_of_it(link, into):
    ep, child = await link.peer(stall_mid_message)
    receiving = await start(ep.recv_into(np.empty(CLOG, np.uint8)) if into else ep.recv())
    await stalled(child)
    child.kill()
    await assert_all_raise(msgxfer.ConnectionLost, receiving, ep.recv(), ep.probe())
    assert await ep.recv_any() == ("earlier", "whole")
    await assert_all_raise(msgxfer.ConnectionLost, ep.recv_any())


async def send_and_die(ep, parent):
    for seed in range(3):
        await ep.send(pattern(10 * KiB, seed))
    os._exit(0)


@pytest.mark.parametrize("writes_first", [False, True])
async def test_exit_without_close_is_a_loss_after_the_whole_messages(link, writes_first):
    ep, child = await link.peer(send_and_die)
    child.join()
    if writes_first:
        await assert_all_raise((msgxfer.ConnectionLost, type(None)), *map(ep.send, range(3)))
    for seed in range(3):
        assert_same(await ep.recv(), pattern(10 * KiB, seed))
    await assert_all_raise(msgxfer.ConnectionLost, ep.recv())


async def compute_then_answer(ep, parent):
    parent.block()
    await ep.send((await ep.recv()).nbytes)


@one_loop
async def test_a_busy_or_stopped_peer_is_not_taken_for_dead(link):
    peers = [await link.peer(compute_then_answer, peer_timeout=0.5) for _ in range(3)]
    peers[0][1].pause()
    sizes = [CLOG, CLOG, 8]
    sends = [
        await start(ep.send(np.zeros(size, "u1")))
        for (ep, _), size in zip(peers, sizes, strict=True)
    ]
    receives = [await start(ep.recv()) for ep, _ in peers]
    await assert_waiting(*receives, seconds=2)
    for _, child in peers:
        child.resume()
        child.tell()
    assert await asyncio.gather(*receives) == sizes
    await asyncio.gather(*sends)


async def fork_and_wait(ep, parent):
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        os.write(writer, b".")
        time.sleep(30)
        os._exit(0)
    os.read(reader, 1)
    parent.tell(pid)
    parent.block()


async def test_a_forked_child_doesnt_keep_the_connection_alive(link):
    ep, child = await link.peer(fork_and_wait)
    grandchild = await child.hear()
    try:
        child.kill()
        async with asyncio.timeout(5):
            await assert_all_raise(msgxfer.ConnectionLost, ep.recv())
    finally:
        os.kill(grandchild, 9)
