"""Each call is cancelled at its first await, then at its second, and so on until it finishes.

Each time twice: while it waits, and when it has been woken but hasn't run yet.
"""

import asyncio
import itertools
import types

import numpy as np
import pytest

import msgxfer
from msgxfer.runtime import receiver
from tests.conformance.programs import echo
from tests.faults.traces import held
from tests.support.data import MiB, assert_same, pattern
from tests.support.tasks import start, turns, until

SIZE = 5 * MiB


@types.coroutine
def _cancelling(awaitable, point, is_woken):
    steps, error = awaitable.__await__(), None
    for index in itertools.count():
        try:
            waited_for = steps.throw(error) if error else steps.send(None)
        except StopIteration as stop:
            return stop.value
        if index == point and not is_woken:
            asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)
        try:
            yield waited_for
            error = asyncio.CancelledError() if index == point and is_woken else None
        except asyncio.CancelledError as cancellation:
            error = cancellation


class Cut:
    """Runs a call in a task of its own, and cancels it at one await."""

    def __init__(self, point, is_woken):
        self._place = point, is_woken
        self.was_cancelled = self.result = None

    async def __call__(self, awaitable):
        async def run():
            return await _cancelling(awaitable, *self._place)

        task = asyncio.create_task(run())
        await asyncio.wait([task])
        self.was_cancelled = task.cancelled()
        self.result = None if task.cancelled() else task.result()


def cuts():
    """Yield a `Cut` for each await, up to the first at which the call has already finished."""
    for point in itertools.count():
        both = Cut(point, False), Cut(point, True)
        yield from both
        if not any(cut.was_cancelled for cut in both):
            assert point > 0, "the call never waited"
            return


@pytest.mark.parametrize("max_buffered", [0, 2**26])
async def test_send(link, max_buffered):
    client, server = await link.pair(max_buffered=max_buffered)
    for seed, cut in enumerate(cuts()):
        # Not flat, so that it has to be gathered in pieces and can't all go at once.
        sent = np.repeat(pattern(SIZE // 2, seed).view("u8"), 4).reshape(-1, 4)[:, :2]
        expected = sent.copy()
        receiving = await start(server.recv())
        await cut(client.send(sent))
        sent[:] = 0
        marking = await start(client.send("next"))
        if not isinstance(got := await receiving, str):
            assert_same(got, expected)
            got = await server.recv()
        else:
            assert cut.was_cancelled
        assert got == "next"
        await marking


RECEIVES = {
    "recv": lambda ep, out: ep.recv(),
    "recv_any": lambda ep, out: ep.recv_any(),
    "recv_into": lambda ep, out: ep.recv_into(out),
    "probe": lambda ep, out: ep.probe(),
}


@pytest.mark.parametrize("max_buffered", [0, 2**26])
@pytest.mark.parametrize("call", RECEIVES)
async def test_a_receive_that_comes_first(link, call, max_buffered):
    client, server = await link.pair(max_buffered=max_buffered)

    async def send_soon(seed):
        await turns(3)
        await client.send(pattern(SIZE, seed))
        await client.send("next")

    for seed, cut in enumerate(cuts()):
        sending = asyncio.create_task(send_soon(seed))
        await check_receive(cut, call, server, seed)
        await sending


async def test_recv_into_of_a_message_that_came_first(pair, monkeypatch):
    # Yield after every piece. A fast machine copies the whole message within the usual run.
    monkeypatch.setattr(receiver, "_FIRST_RUN_SECONDS", 0)
    client, server = pair
    for seed, cut in enumerate(cuts()):
        await client.send(pattern(2 * SIZE, seed))
        await client.send("next")
        await until(lambda count=2 * seed + 2: server.stats.messages_received == count)
        await check_receive(cut, "recv_into", server, seed, 2 * SIZE)


async def check_receive(cut, call, ep, seed, size=SIZE):
    out = np.zeros(size, np.uint8)
    await cut(RECEIVES[call](ep, out))
    if cut.was_cancelled or call == "probe":
        out[:] = 0
        assert_same(await ep.recv(), pattern(size, seed))
        assert not out.any()
    else:
        assert_same(cut.result[1] if call == "recv_any" else cut.result, pattern(size, seed))
    assert await ep.recv() == "next"


@pytest.mark.parametrize("token", [None, "secret"])
async def test_connect(link, transport, token):
    listener = await link.listen(echo, token=token)
    before = held()
    for cut in cuts():
        await cut(msgxfer.connect(listener.address, token=token, **transport.connect_options))
        if not cut.was_cancelled:
            await cut.result.close()
        await turns(3)
        await until(lambda: held() == before)


async def test_accept(link):
    listener = await link.listen()
    for number, cut in enumerate(cuts()):
        client, _ = await asyncio.gather(link.connect(listener.address), cut(link.accept(listener)))
        await client.send(number)
        assert await (cut.result or await link.accept(listener)).recv() == number


async def test_close(link):
    for cut in cuts():
        client, server = await link.pair()
        await client.send("earlier")
        await server.probe()
        sending = await start(client.send(pattern(4 * SIZE)))
        await cut(client.close())
        [failure] = await asyncio.gather(sending, return_exceptions=True)
        assert client.closed and await server.recv() == "earlier"
        if failure is None:
            assert_same(await server.recv(), pattern(4 * SIZE))
        else:
            assert cut.was_cancelled and isinstance(failure, msgxfer.ConnectionLost)
        # Only a close that got everything through may look like one.
        endings = [msgxfer.ConnectionLost] * cut.was_cancelled
        with pytest.raises(tuple(endings + [msgxfer.EndpointClosed] * (failure is None))):
            await server.recv()


async def test_closing_a_listener(link):
    before = held()
    for cut in cuts():
        listener = await link.listen(echo)
        client = await link.connect(listener.address)
        await client.send("are you there?")
        await client.recv()
        await cut(listener.close())
        with pytest.raises(msgxfer.ConnectionLost):
            await client.recv()
        await until(lambda: held() == before)
