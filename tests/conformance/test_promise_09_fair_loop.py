"""Moving payloads never starves the event loop, and an idle endpoint uses no CPU.

Time is this thread's CPU time, which other work on the machine doesn't stretch. Fresh memory does:
a virtual machine can take as long over the first touch of one huge page as over copying 96 MiB. So
memory is touched beforehand, except in the test of fresh memory.
"""

import asyncio
import contextlib
import itertools
import time

import numpy as np
import pytest

from tests.conformance.programs import echo, stay_busy
from tests.support.data import CLOG, MiB
from tests.support.tasks import assert_uses_no_cpu, cancel, start, turns

pytestmark = pytest.mark.asyncio_only

LONG = 96 * MiB
FAIR_SHARE = 1 / 3


@contextlib.asynccontextmanager
async def timed_turns(interval=0):
    """Yield a list that is then filled with the time of each turn of the loop in the block."""
    marks, times = [], []

    async def tick():
        while True:
            marks.append(time.thread_time())
            await asyncio.sleep(interval)

    ticking = await start(tick())
    try:
        yield times
        marks.append(time.thread_time())
    finally:
        await cancel(ticking)
    times.extend(after - before for before, after in itertools.pairwise(marks))


@contextlib.asynccontextmanager
async def assert_loop_keeps_turning(interval=0):
    """Assert that no one turn of the loop does a large share of the block's work."""
    async with timed_turns(interval) as times:
        yield
    assert max(times) / sum(times) < FAIR_SHARE


def long_array(layout):
    if layout != "strided":
        return np.ones(LONG, np.uint8)
    return np.ones(LONG // 2, np.uint16)[::2]


async def receive_into_a_warm_buffer(ep, parent, layout):
    out = np.full_like(long_array(layout), 1)
    await ep.recv_into(out)
    receiving = await start(ep.recv_into(out))
    parent.tell()
    await receiving


async def send_long(ep, parent, layout):
    await ep.send(bytes(LONG) if layout == "bytes" else np.zeros_like(long_array(layout)))


@pytest.mark.parametrize("layout", ["flat", "strided"])
async def test_during_a_long_send(link, layout):
    ep, child = await link.peer(receive_into_a_warm_buffer, layout, max_buffered=2 * LONG)
    array = long_array(layout)
    await ep.send(array)  # Touches the transport's own buffers.
    await child.hear()
    async with assert_loop_keeps_turning():
        await ep.send(array)


async def send_long_on_request(ep, parent):
    async for layout in ep:
        await send_long(ep, parent, layout)


@pytest.mark.parametrize("layout", ["flat", "strided"])
async def test_during_a_long_receive(link, layout):
    ep, _ = await link.peer(send_long_on_request)
    out = long_array(layout)
    await ep.send(layout)
    await ep.recv()  # Leaves touched memory for the next receive to use again.
    await ep.send(layout)
    async with assert_loop_keeps_turning():
        await (ep.recv_into(out) if layout == "strided" else ep.recv())


@pytest.mark.parametrize("layout", ["flat", "bytes"])
async def test_during_a_long_receive_into_fresh_memory(link, layout):
    """A slow page spoils a receive here and there. Work that isn't shared out spoils them all."""
    ep, _ = await link.peer(send_long_on_request)
    shares, kept_from_reuse = [], []
    for _ in range(3):
        await ep.send(layout)
        async with timed_turns() as times:
            kept_from_reuse.append(await ep.recv())
        shares.append(max(times) / sum(times))
    assert min(shares) < FAIR_SHARE


async def test_while_a_message_that_came_early_is_copied_into_out(link):
    ep, _ = await link.peer(send_long, "flat", max_buffered=2 * LONG)
    await ep.wait_closed()
    out = long_array("flat")
    async with assert_loop_keeps_turning():
        await ep.recv_into(out)


@pytest.mark.parametrize("message", [1, np.zeros(1)], ids=["scalar", "array"])
async def test_in_a_tight_ping_pong(link, message):
    """The bystander waits on a timer, so the loop seems to have no other work."""
    distant, _ = await link.peer(echo, spin=0.001)
    for sender, receiver in [(distant, distant), await link.pair()]:
        async with assert_loop_keeps_turning(interval=0.001):
            deadline = time.thread_time() + 0.06
            while time.thread_time() < deadline:
                await sender.send(message)
                await receiver.recv()


async def test_in_tight_loops_of_calls_that_never_have_to_wait(link):
    sender, receiver = await link.pair(max_buffered=1024 * MiB)
    count = 30_000
    async with assert_loop_keeps_turning():
        for index in range(count):
            await sender.send(index)
    await sender.close()
    await receiver.wait_closed()
    async with assert_loop_keeps_turning():
        for _ in range(count):
            await receiver.recv()


async def send_many(ep, parent, count):
    array = np.zeros(1)
    for _ in range(count):
        await ep.send(array)


async def test_while_a_slow_consumer_always_finds_its_next_array_there(link):
    ep, _ = await link.peer(send_many, 1500)
    await ep.recv()
    async with assert_loop_keeps_turning():
        async for _ in ep:
            sum(range(2000))


async def test_idle_endpoints_use_no_cpu(link):
    """Whether they have nothing to do, wait for a message, credit or room, or have ended."""
    used, waiting, blocked, ended = [await link.pair(max_buffered=0) for _ in range(4)]
    for sender, receiver in [used, waiting]:
        await asyncio.gather(sender.send(np.zeros(3 * MiB)), receiver.recv())
    for sender, _ in [blocked, ended]:
        await sender.send("unread")
    await ended[0].close()
    clogged, child = await link.peer(stay_busy)
    await child.hear()
    calls = [waiting[0].recv(), waiting[1].probe(), blocked[0].send("no credit")]
    tasks = [await start(call) for call in [*calls, clogged.send(np.zeros(CLOG, np.uint8))]]
    await asyncio.sleep(0.06)
    await turns(50)
    await assert_uses_no_cpu()
    assert [await cancel(task) for task in tasks] == [True] * 4
