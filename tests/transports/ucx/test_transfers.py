"""What takes UCX, and the promises where UCX makes them hard, on each of its loopback lanes."""

import asyncio
import os
import random

import numpy as np
import pytest

import msgxfer
from tests.conformance.programs import stay_busy
from tests.support.data import KiB, MiB, assert_same, pattern
from tests.support.fixtures import only
from tests.support.tasks import (
    assert_all_raise,
    assert_uses_no_cpu,
    assert_waiting,
    cancel,
    stages,
    start,
    turns,
)

pytestmark = only("ucx")

LANES = {
    "direct": {},
    "through_shared_memory": {"UCX_TLS": "tcp,sysv"},
    "tcp": {"UCX_TLS": "tcp"},
}


async def _run_with(parent, settings, address, program, args):
    os.environ.update(settings)
    ep = await msgxfer.connect(address)
    try:
        parent.tell()
        await parent.hear()
        return await program(ep, parent, *args)
    finally:
        ep.abort()


@pytest.fixture(params=LANES)
def peer(request, link, monkeypatch):
    """Like `link.peer`. Both processes, and any pair in this one, are held to one lane."""
    settings = LANES[request.param]
    for name, value in settings.items():
        monkeypatch.setenv(name, value)

    async def start_peer(program, *args):
        listener = await link.listen()
        child = link.child(_run_with, settings, listener.address, program, args)
        ep = await link.accept(listener)
        await child.hear()
        child.tell()
        return ep, child

    return start_peer


async def test_stats_show_what_took_ucx(pair):
    small, large = pattern(256 * KiB - 1), pattern(256 * KiB)
    mixed = {"strided": pattern(6 * MiB)[::2], "many": [pattern(KiB, n) for n in range(700)]}
    for sent in [small, large, mixed]:
        assert_same((await asyncio.gather(pair[0].send(sent), pair[1].recv()))[1], sent)
    assert await cancel(await start(pair[0].send(pattern(20 * MiB))))
    for ep in pair:
        channels = ep.stats.bytes_by_channel
        assert channels["tcp"] == small.nbytes
        assert channels["ucx"] >= large.nbytes + 3 * MiB
        assert sum(channels.values()) == ep.stats.bytes_sent + ep.stats.bytes_received


async def test_a_header_of_several_records_before_the_chunks(pair):
    sent = [["x" * 100] * 25_000, pattern(2 * MiB)]
    assert len(msgxfer.serialize(sent)[0]) > 2 * MiB
    assert_same((await asyncio.gather(pair[0].send(sent), pair[1].recv()))[1], sent)


async def send_and_vanish(ep, parent):
    await ep.send(pattern(9 * MiB))
    os._exit(0)


async def test_a_send_that_returned_needs_no_process(peer):
    ep, child = await peer(send_and_vanish)
    await ep.wait_closed()
    child.join()
    assert_same(await ep.recv(), pattern(9 * MiB))


async def give_up_close_exit(ep, parent):
    parent.block()
    sending = await start(ep.send(pattern(9 * MiB)))
    await assert_waiting(sending)
    assert await cancel(sending)
    await ep.send("after it")
    await ep.close()
    os._exit(0)


async def test_withdrawn_chunks_hold_up_neither_a_small_send_nor_close(peer):
    ep, child = await peer(give_up_close_exit)
    child.tell()
    assert child.join() == 0  # all without a turn of this loop
    assert [message async for message in ep] == ["after it"]


async def test_a_fetch_that_is_under_way_never_writes_a_cancelled_out(peer, link):
    sender, receiver = await link.pair()
    sent, out = pattern(6 * MiB), np.empty(6 * MiB, np.uint8)
    for stage in stages():
        receiving = await start(receiver.recv_into(out))
        sending = await start(sender.send(sent))
        await turns(stage)
        if not await cancel(receiving):
            break
        out[:] = 0
        assert_same(await receiver.recv(), sent)
        await sending
        assert not out.any()
    assert_same(out, sent)


async def stream_both_ways(ep, parent=None):
    async def send():
        array = pattern(5 * MiB)
        while True:
            await ep.send(array)

    async def receive():
        while True:
            assert_same(await ep.recv(), pattern(5 * MiB))

    await assert_all_raise(msgxfer.ConnectionLost, send(), receive())


@pytest.mark.parametrize("ending", ["kill", "abort"])
async def test_an_end_at_any_moment_is_a_loss_and_never_a_crash(peer, ending):
    chance = random.Random(0)
    for _ in range(4):
        ep, child = await peer(stream_both_ways)
        streaming = await start(stream_both_ways(ep))
        await asyncio.sleep(chance.uniform(0, 0.05))
        if ending == "kill":
            child.kill()
        else:
            ep.abort()
            await child.hear()
            assert child.join() == 0
        await streaming


@pytest.mark.parametrize("is_stopped_mid_transfer", [False, True])
async def test_waiting_for_a_peer_uses_no_cpu(peer, is_stopped_mid_transfer):
    ep, child = await peer(stream_both_ways if is_stopped_mid_transfer else stay_busy)
    streaming = await start(stream_both_ways(ep))
    await asyncio.sleep(0.05)
    child.pause()
    await asyncio.sleep(0.2)
    await assert_uses_no_cpu()
    child.kill()
    await streaming
