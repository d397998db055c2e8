"""Requests, answers and streams' items that go to a GPU."""

import asyncio

import numpy as np
import pytest

from tests.support.data import MiB, assert_same, pattern
from tests.support.fixtures import only
from tests.support.tasks import cancel, start, until

pytestmark = only("shm", "tcp")


@pytest.mark.parametrize("nbytes", [100, 5 * MiB])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
async def test_each_item_is_what_the_array_held_when_it_was_yielded(gpu, pair, nbytes, device):
    client, server = pair
    array, stream = gpu.upload(np.zeros(nbytes, np.uint8)), gpu.stream()

    def refill(count):
        for seed in range(count):
            gpu.fill_later(stream, array, pattern(nbytes, seed)).release()
            yield {"x": array}

    with stream:
        serving = await start(server.serve(refill))
        got = [item["x"] async for item in client.stream(3, device=device)]
    got = got if device == "cpu" else list(map(gpu.peek, got))
    assert_same(got, [pattern(nbytes, seed) for seed in range(3)])
    await cancel(serving)


async def test_an_answer_fills_an_array_on_the_gpu(gpu, pair):
    client, server = pair
    serving, out = await start(server.serve(pattern)), gpu.upload(np.zeros(3 * MiB, np.uint8))
    assert await client.request(3 * MiB, into=out) is out
    assert_same(gpu.peek(out), pattern(3 * MiB))
    await cancel(serving)


async def test_large_requests_skip_the_host_even_while_the_server_is_busy(simulated, pair):
    gpu, (client, server) = simulated, pair
    got, gate = [], asyncio.Event()

    async def keep(array):
        got.append(array)
        await gate.wait()

    serving = await start(server.serve(keep, device="cuda", concurrency=1))
    arrays = [pattern(20 * MiB, seed) for seed in range(2)]
    first = await start(client.request(arrays[0]))
    await until(lambda: got)
    second = await start(client.request(arrays[1]))
    await until(lambda: len(server._session.requests.open) == 2)
    for waiting in server._session.inbox.unclaimed():
        assert waiting.sink.target is not None and not waiting.sink.target.is_on_host
    assert len(server._session.inbox.unclaimed()) == 1
    gate.set()
    await asyncio.gather(first, second)
    assert_same(list(map(gpu.peek, got)), arrays)
    await cancel(serving)
