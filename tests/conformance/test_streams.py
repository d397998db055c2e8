"""`stream`, and the generators that answer it."""

import asyncio
import contextvars
import itertools
import threading
import time

import numpy as np
import pytest

import msgxfer
from tests.support.data import CLOG, KiB, MiB, assert_same, pattern
from tests.support.fixtures import only
from tests.support.tasks import assert_waiting, cancel, start, until, until_steady

asyncio_only = pytest.mark.asyncio_only
either_kind = pytest.mark.parametrize("kind", ["plain", pytest.param("async", marks=asyncio_only)])


def of_kind(kind, generator):
    async def asynchronous(request):
        items = generator(request)
        try:
            for item in items:
                yield item
        finally:
            items.close()
            await asyncio.sleep(0)

    return generator if kind == "plain" else asynchronous


class Counting:
    """An endless generator, which notes how far each of its calls has got."""

    def __init__(self):
        self.made, self.closed = {}, set()

    def __call__(self, request):
        name, nbytes = request
        try:
            for self.made[name] in itertools.count():
                yield self.made[name], np.zeros(nbytes, np.uint8)
        finally:
            self.closed.add(name)


async def collect(items):
    return [item async for item in items]


def assert_nothing_is_left(*endpoints):
    for ep in endpoints:
        requests = ep._session.requests
        assert not (requests.awaited or requests.open or requests.running)
        assert ep.stats.bytes_buffered == 0


@either_kind
@pytest.mark.parametrize("max_buffered", [0, 64 * MiB])
async def test_items_of_any_size_come_in_order(link, serving, kind, max_buffered):
    client, server = await link.pair(max_buffered=max_buffered)
    await serving(server, of_kind(kind, lambda items: (yield from items)), "t")
    large = [pattern(5 * KiB), {"x": pattern(2 * MiB)}, None, pattern(CLOG), ("a", "b", None)]
    for items in ([], [None], list(range(300)), large):
        assert_same(await collect(client.stream(items, "t")), items)
    await until(lambda: not server._session.requests.open)
    assert_nothing_is_left(client, server)


@either_kind
async def test_requests_and_items_are_values(pair, serving, kind):
    client, server = pair

    def refill(request):
        for _ in range(4):
            request += 1
            yield request[::2]
            yield request

    await serving(server, of_kind(kind, refill))
    buffer, streams = np.zeros(3 * MiB, np.uint8), []
    for value in (10, 20):
        buffer[:] = value
        streams.append(client.stream(buffer))
    buffer[:] = 0
    for value, items in zip((20, 10), streams[::-1], strict=True):
        extremes = [(item.min(), item.max()) async for item in items]
        assert extremes == [(value + 1 + step // 2,) * 2 for step in range(8)]


@either_kind
@pytest.mark.parametrize("how", ["break", "close", "with"])
async def test_leaving_closes_the_generator(pair, serving, kind, how, caplog):
    client, server = pair
    counting = Counting()
    await serving(server, of_kind(kind, counting))
    if how == "break":
        async for _ in client.stream(("a", 10)):
            break
    elif how == "with":
        async with client.stream(("a", 2 * MiB)) as items:
            await anext(items)
    else:
        items = client.stream(("a", 10))
        await anext(items)
        await items.close()
        assert await collect(items) == []
    await until(lambda: counting.closed)
    await until(lambda: not (client.stats.bytes_buffered or server._session.requests.running))
    assert_nothing_is_left(client, server)
    assert not caplog.text


@asyncio_only
@only("shm", "tcp")
async def test_the_peer_hears_of_a_break_before_the_loop_turns(pair, serving):
    client, server = pair
    await serving(server, of_kind("async", Counting()))
    async for _ in client.stream(("a", 10)):
        assert server._session.requests.open
        break
    deadline = time.monotonic() + 10
    while server._session.requests.open:
        assert time.monotonic() < deadline
        server.pending()


@asyncio_only
@only("shm", "tcp")
@pytest.mark.parametrize("where", ["thread", "function"])
async def test_a_stream_that_is_dropped_elsewhere_ends_in_the_loops_next_turn(pair, serving, where):
    def drop():  # A collection can do this in the middle of the endpoint's own work.
        kept.clear()

    client, server = pair
    counting = Counting()
    await serving(server, of_kind("async", counting))
    kept = [client.stream(("a", 10))]
    async for _ in kept[0]:
        break
    if where == "thread":
        (thread := threading.Thread(target=drop)).start()
        thread.join()
    else:
        drop()
    assert client._session.requests.awaited
    await until(lambda: counting.closed)


@asyncio_only
async def test_leaving_interrupts_a_generator_that_waits_and_lets_it_clean_up(pair, serving):
    client, server = pair
    cleaned = []

    async def waits(_):
        try:
            yield 1
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.01)
            cleaned.append(True)

    await serving(server, waits, concurrency=1)
    for _ in range(3):
        async with client.stream(None) as items:
            assert await anext(items) == 1
    await until(lambda: len(cleaned) == 3)


@asyncio_only
async def test_a_cancelled_loop_ends_the_call_even_if_its_error_is_kept(pair, serving):
    client, server = pair
    closed = asyncio.Event()

    async def waits(_):
        try:
            yield await asyncio.Event().wait()
        finally:
            closed.set()

    await serving(server, waits)
    with pytest.raises(TimeoutError) as kept:
        async with asyncio.timeout(None) as limit:
            await start(expire_once_it_runs(limit, server))
            async for _ in client.stream(None):
                pass
    await until(closed.is_set, 5)
    assert kept.value.__cause__.__traceback__


async def expire_once_it_runs(limit, server):
    await until(lambda: server._session.requests.running)
    limit.reschedule(0)


@either_kind
@pytest.mark.parametrize(("nbytes", "most_ahead"), [(10, 257), (MiB, 5), (6 * MiB, 2)])
async def test_a_slow_reader_pauses_its_generator(pair, serving, kind, nbytes, most_ahead):
    client, server = pair
    counting = Counting()
    await serving(server, of_kind(kind, counting))
    async with client.stream(("a", nbytes)) as items:
        for expected in range(600 if nbytes == 10 else 6):
            assert (await anext(items))[0] == expected
        await until_steady(lambda: counting.made["a"])
        assert expected < counting.made["a"] <= expected + most_ahead


@only("shm", "tcp")
@either_kind
@pytest.mark.parametrize("max_buffered", [100 * KiB, 64 * MiB])
async def test_a_thousand_stalled_streams_hold_up_nothing(link, serving, kind, max_buffered):
    client, server = await link.pair(max_buffered=max_buffered)
    counting = Counting()
    await serving(server, of_kind(kind, counting))
    await serving(server, str.upper, "upper")
    stalled = [client.stream((name, 100)) for name in range(1000)]
    await until(lambda: len(counting.made) == 1000)
    assert await client.request("a", "upper") == "A"
    async with client.stream(("live", 100)) as items:
        assert [(await anext(items))[0] for _ in range(100)] == list(range(100))
    assert max(counting.made[name] for name in range(1000)) < 32
    assert client.stats.bytes_buffered < max_buffered + 2 * KiB
    assert [(await anext(stalled[-1]))[0] for _ in range(50)] == list(range(50))
    del stalled
    await until(lambda: len(counting.closed) == 1001)


@either_kind
@pytest.mark.parametrize("fault", ["KeyError", "SerializationError", "MessageTooLarge"])
async def test_items_come_before_an_error(link, serving, kind, fault):
    client, server = await link.pair(max_message_size=MiB)
    closed = []

    def fails(_):
        try:
            yield from range(40)
            yield {"SerializationError": object(), "MessageTooLarge": pattern(MiB)}[fault]
            yield "too late"
        finally:
            closed.append(True)

    await serving(server, of_kind(kind, fails))
    items, got = client.stream(None), []
    for _ in range(2):
        with pytest.raises(msgxfer.RemoteError, match=r"\(in stream\)$") as caught:
            async for item in items:
                got.append(item)
        assert (got, caught.value.type_name) == (list(range(40)), fault)
    await until(lambda: closed)


@either_kind
@pytest.mark.parametrize("ending", ["abort", "close", "cancel"])
async def test_no_other_ending_looks_like_the_end(pair, serving, kind, ending):
    client, server = pair
    counting = Counting()
    task = await serving(server, of_kind(kind, counting))
    items = client.stream(("a", 10))
    await anext(items)
    if ending == "abort":
        server.abort()
    else:
        await (server.close() if ending == "close" else cancel(task))
    expected = {"abort": msgxfer.ConnectionLost, "close": msgxfer.EndpointClosed}
    for _ in range(2):
        with pytest.raises(expected.get(ending, msgxfer.Unavailable)):
            await collect(items)
    await until(lambda: counting.closed)


@either_kind
async def test_the_wrong_call_names_the_right_one(pair, serving, kind):
    client, server = pair
    await serving(server, of_kind(kind, Counting()), "generator")
    await serving(server, list, "function")
    with pytest.raises(msgxfer.RemoteError, match="call stream instead"):
        await client.request(("a", 1), "generator")
    with pytest.raises(msgxfer.RemoteError, match="call request instead"):
        await collect(client.stream("abc", "function"))


@asyncio_only
async def test_a_cancelled_wait_loses_no_item_and_a_close_ends_it(pair, serving):
    client, server = pair
    queue = asyncio.Queue()

    async def forward(_):
        while True:
            yield await queue.get()

    await serving(server, forward)
    items = client.stream(None)
    for value in range(20):
        waiting = await start(items.__anext__())
        queue.put_nowait(pattern(MiB, value))
        for _ in range(value):
            await asyncio.sleep(0)
        got = await anext(items) if await cancel(waiting) else waiting.result()
        assert_same(got, pattern(MiB, value))
    waiting = await start(collect(items))
    await assert_waiting(waiting)
    with pytest.raises(RuntimeError, match="another call"):
        await anext(items)
    await items.close()
    assert await waiting == []


@either_kind
async def test_each_generator_keeps_its_own_context(pair, serving, kind):
    client, server = pair
    variable = contextvars.ContextVar("name")

    def remembers(name):
        variable.set(name)
        for _ in range(100):
            yield variable.get()

    await serving(server, of_kind(kind, remembers))
    first, second = client.stream("a"), client.stream("b")
    assert (await collect(second), await collect(first)) == (["b"] * 100, ["a"] * 100)


@asyncio_only
async def test_any_iterator_will_do_even_another_stream(pair, serving):
    client, server = pair

    async def later(count):
        await asyncio.sleep(0)
        return iter(range(count))

    await serving(client, later, "inner")
    await serving(server, lambda count: server.stream(count, "inner"))
    assert await collect(client.stream(100)) == list(range(100))


@asyncio_only
async def test_streams_that_resume_stay_within_the_concurrency(pair, serving):
    client, server = pair
    running, most = set(), 0

    async def generate(name):
        nonlocal most
        for count in range(100):
            running.add(name)
            most = max(most, len(running))
            await asyncio.sleep(0)
            running.remove(name)
            yield count

    await serving(server, generate, concurrency=2)
    streams = [client.stream(name) for name in range(6)]
    await until(lambda: len(server._session.requests.running) == 6)
    streams += [client.stream(name) for name in range(6, 9)]
    assert await asyncio.gather(*map(collect, streams)) == [list(range(100))] * 9
    assert most == 2
