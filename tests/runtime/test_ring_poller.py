"""The rings of one loop are polled together while they are busy, and sleep when they aren't."""

import asyncio

from tests.conformance.programs import echo
from tests.support.fixtures import only
from tests.support.tasks import assert_uses_no_cpu

pytestmark = only("shm")


async def exchange(ep, count):
    for number in range(count):
        await ep.send(number)
        assert await ep.recv() == number


async def test_busy_rings_need_no_doorbell_and_idle_ones_no_cpu(link, monkeypatch):
    listener = await link.listen(echo)
    clients = [await link.connect(listener.address) for _ in range(16)]
    selector, events = asyncio.get_running_loop()._selector, []
    select = selector.select
    monkeypatch.setattr(selector, "select", lambda t: events.extend(found := select(t)) or found)
    await asyncio.gather(*(exchange(ep, 200) for ep in clients))
    assert len(events) < 16 * 200 // 2  # With doorbells, there are two for each exchange.
    await assert_uses_no_cpu()
    await asyncio.gather(*(exchange(ep, 1) for ep in clients))


async def test_a_ring_that_falls_idle_among_busy_ones_is_still_heard(link):
    listener = await link.listen(echo)
    *busy, quiet = [await link.connect(listener.address) for _ in range(4)]
    load = asyncio.gather(*(exchange(ep, 10**9) for ep in busy))
    for pause in (0, 0.0003, 0.001, 0.003, 0.03) * 3:
        await exchange(quiet, 1)
        await asyncio.sleep(pause)
    assert not load.done()
    load.cancel()
    await asyncio.wait([load])
    assert isinstance(load.exception(), asyncio.CancelledError)


async def test_an_async_function_that_is_no_longer_called_leaves_the_loop_asleep(pair):
    async def double(number):
        return 2 * number

    client, server = pair
    serving = asyncio.create_task(server.serve(double))
    assert [await client.request(number) for number in range(200)] == list(range(0, 400, 2))
    await assert_uses_no_cpu()
    assert await client.request(21) == 42
    await client.close()
    await serving
