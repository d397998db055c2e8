"""The three forms of `connect`, and `abort`."""

import asyncio

import numpy as np
import pytest

import msgxfer
from tests.conformance.programs import echo
from tests.support.data import CLOG
from tests.support.tasks import assert_all_raise, cancel, start, turns


@pytest.mark.parametrize("wrap", [asyncio.create_task, lambda call: asyncio.wait_for(call, 20)])
async def test_connect_can_be_given_to_asyncio(link, transport, wrap):
    listener = await link.listen(echo)
    ep = link.own(await wrap(msgxfer.connect(listener.address, **transport.connect_options)))
    await ep.send("hello")
    assert await ep.recv() == "hello"


async def test_leaving_the_block_normally_closes(link, transport):
    listener = await link.listen()
    async with msgxfer.connect(listener.address, **transport.connect_options) as ep:
        await ep.send("all done")
    assert ep.closed
    assert [message async for message in await link.accept(listener)] == ["all done"]


@pytest.mark.parametrize("error", [KeyError, asyncio.CancelledError])
async def test_leaving_the_block_by_an_exception_aborts(link, transport, error):
    listener = await link.listen()
    with pytest.raises(error):
        async with msgxfer.connect(listener.address, **transport.connect_options) as ep:
            server = await link.accept(listener)
            await ep.send("half done")
            raise error
    assert await server.recv() == "half done"
    with pytest.raises(msgxfer.ConnectionLost):
        async for _ in server:
            pass


async def test_a_connect_cancelled_in_any_turn_leaves_nothing_behind(link, transport):
    served = []

    async def handler(ep):
        served.append(ep)
        await ep.wait_closed()

    listener = await link.listen(handler)
    for stage in range(1000):
        connecting = asyncio.create_task(
            msgxfer.connect(listener.address, **transport.connect_options)
        )
        await turns(stage)
        if not await cancel(connecting):
            break
    await connecting.result().close()
    await asyncio.sleep(0.02)
    assert served
    await asyncio.gather(*(ep.wait_closed() for ep in served))


@pytest.mark.parametrize("aborter", [0, 1], ids=["client", "server"])
async def test_abort_is_a_loss_at_both_ends(link, aborter):
    ends = await link.pair(max_buffered=0)
    waiters = []
    for ep in ends:
        await ep.send("arrived", "unread")
        calls = [ep.recv(), ep.recv_into(np.empty(1)), ep.probe(), ep.send("blocked", "unread")]
        waiters += [await start(call) for call in calls]
    await asyncio.sleep(0.01)
    ends[aborter].abort()
    assert ends[aborter].closed
    await assert_all_raise(msgxfer.ConnectionLost, *waiters)
    for ep in ends:
        ep.abort()
        await ep.wait_closed()
        assert await ep.recv("unread") == "arrived"
        await assert_all_raise(msgxfer.ConnectionLost, ep.send(1), ep.recv_any())


@pytest.mark.parametrize("aborter", [0, 1], ids=["sender", "receiver"])
async def test_abort_mid_message(pair, aborter):
    sender, receiver = pair
    out = np.zeros(CLOG, np.uint8)
    receiving = await start(receiver.recv_into(out))
    sending = await start(sender.send(np.zeros(CLOG, np.uint8)))
    await turns(1)
    pair[aborter].abort()
    await assert_all_raise(msgxfer.ConnectionLost, receiving, sending)


async def test_abort_ends_a_close_that_is_waiting(link):
    sender, receiver = await link.pair(max_buffered=0)
    await sender.send("arrived")
    sending = await start(sender.send("stuck"))
    closing = await start(sender.close())
    sender.abort()
    await assert_all_raise(msgxfer.ConnectionLost, sending, closing)
    await receiver.wait_closed()


async def test_cancelling_one_wait_closed_disturbs_nothing(pair):
    client, server = pair
    first, second = [await start(client.wait_closed()) for _ in range(2)]
    assert await cancel(first)
    await client.send("still open")
    assert await server.recv() == "still open"
    assert not second.done()
    server.abort()
    await second
