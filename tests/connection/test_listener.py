"""`listen`, the `Listener`, and what becomes of a handler's endpoint."""

import asyncio
import logging
import sys

import pytest

import msgxfer
from tests.conformance.programs import echo
from tests.support.data import MiB, assert_same, pattern
from tests.support.fixtures import one_loop
from tests.support.tasks import assert_all_raise, assert_waiting, cancel, start, turns, until


def logged_errors(caplog):
    return [record for record in caplog.records if record.levelno >= logging.ERROR]


async def test_the_first_example(transport):
    message = {"frame": pattern(60_000).reshape(100, 200, 3), "t": 0.25}
    async with (
        msgxfer.listen(transport.new_address(), echo, **transport.listen_options) as listener,
        msgxfer.connect(listener.address, **transport.connect_options) as ep,
    ):
        await ep.send(message)
        assert_same(await ep.recv(), message)


async def test_listen_binds_before_it_is_awaited(link, transport):
    listener = msgxfer.listen(transport.new_address(), echo, **transport.listen_options)
    try:
        with pytest.raises(msgxfer.ListenError):
            msgxfer.listen(listener.address)
        assert await listener is listener
        assert not (await link.connect(listener.address)).closed
    finally:
        await listener.close()


async def test_each_connection_gets_its_own_task(link):
    tasks = set()

    async def handler(ep):
        tasks.add(asyncio.current_task())
        await echo(ep)

    listener = await link.listen(handler)
    clients = await asyncio.gather(*(link.connect(listener.address) for _ in range(12)))
    for index, ep in enumerate(clients):
        await ep.send(index)
    assert [await ep.recv() for ep in clients] == list(range(12))
    assert len(tasks) == 12


async def test_a_handler_that_returns_closes_its_endpoint(link, caplog):
    ep = await link.connect((await link.listen(lambda ep: ep.send(pattern(3 * MiB)))).address)
    assert_same([message async for message in ep], [pattern(3 * MiB)])
    assert not logged_errors(caplog)


async def test_so_does_one_that_lets_endpoint_closed_out(link, pair, caplog):
    upstream, _ = pair
    await upstream.close()

    async def relay(ep):
        await ep.send("hello")
        await upstream.recv()

    ep = await link.connect((await link.listen(relay)).address)
    assert [message async for message in ep] == ["hello"]
    assert not logged_errors(caplog)


async def test_a_handler_that_raises_aborts_only_its_own_endpoint(link, caplog):
    async def divide(ep):
        async for divisor in ep:
            await ep.send(1 / divisor)

    listener = await link.listen(divide)
    bystander, ep = [await link.connect(listener.address) for _ in range(2)]
    await ep.send(2)
    await ep.send(0)
    assert await ep.recv() == 0.5
    await assert_all_raise(msgxfer.ConnectionLost, ep.recv())
    await until(lambda: logged_errors(caplog))
    [record] = logged_errors(caplog)
    assert record.name.startswith("msgxfer") and record.exc_info[0] is ZeroDivisionError
    for other in [bystander, await link.connect(listener.address)]:
        await other.send(4)
        assert await other.recv() == 0.25


async def test_accept_and_async_for_hand_out_connections(link):
    listener = await link.listen()
    for index in range(3):
        await (await link.connect(listener.address)).send(index)
    got = [await (await link.accept(listener)).recv()]
    async for ep in listener:
        got.append(await link.own(ep).recv())
        if len(got) == 3:
            listener.stop()
    assert sorted(got) == [0, 1, 2]


async def test_a_client_that_came_and_went_is_still_accepted(link):
    listener = await link.listen()
    client = await link.connect(listener.address)
    await client.send("left a note")
    await client.close()
    await asyncio.sleep(0.02)
    assert [message async for message in await link.accept(listener)] == ["left a note"]


async def test_an_accept_cancelled_in_any_turn_loses_no_connection(link):
    listener = await link.listen()
    for stage in range(1000):
        accepting = await start(link.accept(listener))
        connecting = asyncio.create_task(link.connect(listener.address))
        await turns(stage)
        cancelled = await cancel(accepting)
        await (await connecting).send(stage)
        assert await (await (link.accept(listener) if cancelled else accepting)).recv() == stage
        if not cancelled:
            break


async def test_stop_ends_accepting_and_leaves_connections_alone(link):
    listener = await link.listen()
    client, server = await link.connect(listener.address), await link.accept(listener)
    waiting = [await start(listener.accept()) for _ in range(2)]
    listener.stop()
    listener.stop()
    await assert_all_raise(msgxfer.EndpointClosed, *waiting, listener.accept())
    await assert_all_raise(msgxfer.ConnectError, link.connect(listener.address))
    await listener.close()
    await client.send("still here")
    assert await server.recv() == "still here"


async def test_stop_leaves_handlers_running(link):
    listener = await link.listen(echo)
    ep = await link.connect(listener.address)
    for message in ["before", "after"]:
        await ep.send(message)
        assert await ep.recv() == message
        listener.stop()


async def test_close_cancels_and_awaits_handlers_and_aborts_their_endpoints(link, caplog):
    tidied = []

    async def handler(ep):
        try:
            await ep.send("ready")
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.01)
            tidied.append(ep)

    listener = await link.listen(handler)
    clients = [await link.connect(listener.address) for _ in range(2)]
    assert [await ep.recv() for ep in clients] == ["ready"] * 2
    await listener.close()
    assert [ep.closed for ep in tidied] == [True] * 2
    await assert_all_raise(msgxfer.ConnectionLost, *(ep.recv() for ep in clients))
    assert not logged_errors(caplog)


@pytest.mark.parametrize("handler", [None, echo])
async def test_close_in_any_turn_of_a_handshake_leaves_no_client_hanging(link, handler):
    for stage in range(1000):
        listener = await link.listen(handler)
        connecting = await start(link.connect(listener.address))
        await turns(stage)
        was_connected = connecting.done()
        await listener.close()
        with pytest.raises((msgxfer.ConnectError, msgxfer.ConnectionLost)):
            await (await connecting).recv()
        if was_connected:
            break


async def test_a_handler_may_close_its_own_listener(link):
    async def shut_down(ep):
        await ep.recv()
        await listener.close()

    listener = await link.listen(shut_down)
    serving = await start(listener.serve_forever())
    ep = await link.connect(listener.address)
    await ep.send("quit")
    await asyncio.gather(ep.wait_closed(), serving)
    await assert_all_raise(msgxfer.ConnectError, link.connect(listener.address))


async def test_serve_forever_serves_until_the_listener_is_closed(link):
    listener = await link.listen(echo)
    serving = await start(listener.serve_forever())
    ep = await link.connect(listener.address)
    await ep.send(1)
    assert await ep.recv() == 1
    await assert_waiting(serving, seconds=0.01)
    await listener.close()
    await serving


async def test_the_address_is_free_again_after_close(link, transport):
    listener = await link.listen(echo)
    ep = await link.connect(listener.address)
    await listener.close()
    await ep.wait_closed()
    async with msgxfer.listen(listener.address, echo, **transport.listen_options):
        ep = await link.connect(listener.address)
        await ep.send("again")
        assert await ep.recv() == "again"


@pytest.mark.skipif(sys.version_info < (3, 12), reason="eager tasks came in Python 3.12")
@one_loop
async def test_an_eager_handler_may_stop_its_listener(link):
    async def serve_only_this_one(ep):
        listener.stop()
        await ep.send(await ep.recv())

    asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
    listener = await link.listen(serve_only_this_one)
    ep = await link.connect(listener.address)
    await ep.send("hello")
    assert await ep.recv() == "hello"
