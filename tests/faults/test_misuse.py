"""Mistakes in the program itself each have one clear outcome."""

import asyncio
import gc
import logging
import warnings

import numpy as np
import pytest

import msgxfer
from tests.faults.traces import held
from tests.support.data import CLOG
from tests.support.tasks import assert_all_raise, assert_waiting, start, until

ASYNCIO_ONLY = pytest.mark.asyncio(loop_factories=["asyncio"])


async def raise_with_a_send_under_way(ep):
    await ep.send("whole")
    sending = await start(ep.send(np.zeros(CLOG, np.uint8)))
    sending.add_done_callback(asyncio.Task.exception)
    raise KeyError("the cause")


async def let_a_cancellation_out(ep):
    await ep.send("whole")
    cancelled = asyncio.get_running_loop().create_future()
    cancelled.cancel("the cause")
    await cancelled


@pytest.mark.parametrize("handler", [raise_with_a_send_under_way, let_a_cancellation_out])
async def test_a_handler_that_raises_is_logged_and_is_a_loss_for_its_peer(link, caplog, handler):
    listener = await link.listen(handler)
    for _ in range(2):
        ep = await link.connect(listener.address)
        assert await ep.recv() == "whole"
        await assert_all_raise(msgxfer.ConnectionLost, ep.recv())
    assert [(entry.levelno, entry.exc_info[1].args) for entry in caplog.records] == [
        (logging.ERROR, ("the cause",))
    ] * 2


@pytest.mark.parametrize("handler", [lambda ep: None, lambda: None])
async def test_a_handler_of_the_wrong_kind(link, caplog, handler):
    ep = await link.connect((await link.listen(handler)).address)
    await assert_all_raise(msgxfer.ConnectionLost, ep.recv())
    assert caplog.records[0].exc_info[0] is TypeError


async def test_an_endpoint_dropped_unclosed_warns_and_aborts(link, transport):
    listener = await link.listen()
    before = held()
    client = await msgxfer.connect(listener.address, **transport.connect_options)
    server = await link.accept(listener)
    await client.send("whole")
    with pytest.warns(ResourceWarning, match=f"unclosed <Endpoint .*{transport.name}"):
        del client
        gc.collect()
    assert await server.recv() == "whole"
    await assert_all_raise(msgxfer.ConnectionLost, server.recv())
    assert held() == before


def test_what_outlives_its_loop_warns_and_lets_go(transport):
    async def leave_open():
        listener = await msgxfer.listen(transport.new_address(), **transport.listen_options)
        client = await msgxfer.connect(listener.address, **transport.connect_options)
        return listener, client, await listener.accept()

    before = held()
    left = asyncio.run(leave_open())
    with pytest.raises(RuntimeError, match="another event loop"):
        asyncio.run(left[1].send(1))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        del left
        gc.collect()
    kinds = sorted(str(warning.message).split()[1] for warning in caught)
    assert kinds[:3] == ["<Endpoint", "<Endpoint", "<Listener"]
    assert held() == before


async def test_calls_from_another_loop_or_thread_are_refused_and_change_nothing(link):
    listener = await link.listen()
    client, server = await link.pair()
    await client.send("kept")

    async def misuse():
        calls = [server.send(1), server.recv(), server.recv_any(), server.probe(), server.close()]
        calls += [server.recv_into(np.empty(1)), server.wait_closed()]
        for call in [*calls, listener.accept(), listener.serve_forever(), listener.close()]:
            with pytest.raises(RuntimeError, match=r"another event loop.*msgxfer\.sync"):
                await call

    await asyncio.to_thread(asyncio.run, misuse())
    with pytest.raises(RuntimeError, match="another event loop"):
        await asyncio.to_thread(listener.stop)
    assert await server.recv() == "kept"
    await link.connect(listener.address)
    await assert_waiting(receiving := await start(client.recv()), seconds=0.01)
    loop = asyncio.get_running_loop()
    await asyncio.to_thread(asyncio.run_coroutine_threadsafe, server.send("the right way"), loop)
    assert await receiving == "the right way"


async def test_abort_works_from_any_thread(pair):
    client, server = pair
    receives = [await start(ep.recv()) for ep in pair]
    await asyncio.to_thread(client.abort)
    await assert_all_raise(msgxfer.ConnectionLost, *receives)
    assert server.closed


async def wait_in_fast_forward(seconds, monkeypatch):
    """Make the loop's timers fire as if that long had passed."""
    loop = asyncio.get_running_loop()
    for _ in range(seconds):
        monkeypatch.setattr(loop, "time", lambda clock=loop.time: clock() + 1)
        await asyncio.sleep(0.001)


async def never_turn_the_loop(ep, parent):
    parent.block()


@ASYNCIO_ONLY
@pytest.mark.timeout(60)
@pytest.mark.parametrize("cause", ["isn't receiving", "event loop is busy"])
async def test_a_sender_that_has_waited_long_says_why_once(link, caplog, monkeypatch, cause):
    if cause == "isn't receiving":
        ep, _ = await link.pair(max_buffered=0)
        await ep.send("the one message beyond the limit")
    else:
        ep, _ = await link.peer(never_turn_the_loop)
    sends = [await start(ep.send(np.zeros(CLOG, np.uint8), tag)) for tag in range(2)]
    await assert_waiting(*sends, seconds=0.2)
    await wait_in_fast_forward(5, monkeypatch)
    assert not caplog.records
    await wait_in_fast_forward(60, monkeypatch)
    [entry] = caplog.records
    assert entry.levelno == logging.WARNING
    assert ep.peer_address in entry.getMessage() and cause in entry.getMessage()
    ep.abort()
    await assert_all_raise(msgxfer.ConnectionLost, *sends)


@ASYNCIO_ONLY
@pytest.mark.timeout(60)
async def test_a_sender_that_is_slow_but_moving_says_nothing(link, caplog, monkeypatch):
    client, server = await link.pair(max_buffered=0)
    sends = [await start(client.send(number)) for number in range(10)]
    for number in range(10):
        await wait_in_fast_forward(4, monkeypatch)
        assert await server.recv() == number
    await until(lambda: all(send.done() for send in sends))
    await wait_in_fast_forward(30, monkeypatch)
    assert not caplog.records


@ASYNCIO_ONLY
@pytest.mark.timeout(60)
async def test_traffic_on_another_tag_does_not_hide_a_stuck_send(link, caplog, monkeypatch):
    client, server = await link.pair(max_buffered=0)
    await client.send("the one message beyond the limit", "unread")
    stuck = await start(client.send("stuck", "unread"))
    for _ in range(15):
        await asyncio.gather(client.send("beat"), server.recv())
        await wait_in_fast_forward(1, monkeypatch)
    [entry] = caplog.records
    assert "isn't receiving" in entry.getMessage()
    client.abort()
    await assert_all_raise(msgxfer.ConnectionLost, stuck)


async def test_a_message_of_nearly_2_to_the_63_bytes_is_too_large(pair):
    a, b = pair
    with pytest.raises(msgxfer.MessageTooLarge):
        await a.send(np.broadcast_to(np.uint8(0), (2**63 - 1,)))
    await a.send("next")
    assert await b.recv() == "next"
