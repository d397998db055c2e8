"""64 clients into one listener, beside a single client.

The clients are tasks of one process, so that the figure is the library's and not the scheduler's.
They either stream, or wait for a reply to each message.
"""

import asyncio
import itertools
import statistics
import time
from collections.abc import Iterator
from functools import partial

import numpy as np

from .contenders import Link, ours_fanned_in
from .echo import check_equal
from .report import Row
from .settings import Settings

CLIENTS = 64
FAIR_SHARE = 0.25  # A client that gets less than this part of the mean rate counts as starved.
MESSAGE = np.arange(16, dtype=np.float32)


async def _serve(endpoints: list[Link], reply: bool, seconds: float) -> list[float]:
    counts = [0] * len(endpoints)

    async def receive(index: int, endpoint: Link) -> None:
        async for message in endpoint:
            counts[index] += 1
            if reply:
                await endpoint.send(message)
        check_equal(message, MESSAGE)

    async def sample(delay: float) -> tuple[float, list[int]]:
        await asyncio.sleep(delay)
        return time.perf_counter(), list(counts)

    async with asyncio.TaskGroup() as group:
        for index, endpoint in enumerate(endpoints):
            group.create_task(receive(index, endpoint))
        (start, before), (end, after) = await sample(seconds / 4), await sample(seconds)
        await asyncio.gather(*(endpoint.send("enough", tag="stop") for endpoint in endpoints))
    rates = np.subtract(after, before) / (end - start)
    return [rates.sum(), rates.min(), statistics.mean(rates)]


async def _load(endpoints: list[Link], reply: bool) -> None:
    async def client(endpoint: Link) -> None:
        stop = asyncio.ensure_future(endpoint.recv("stop"))
        while not stop.done():
            await endpoint.send(MESSAGE)
            if reply:
                await endpoint.recv()
        await endpoint.close()

    await asyncio.gather(*map(client, endpoints))


def _measure(path: str, clients: int, reply: bool, seconds: float) -> list[float]:
    serve = partial(_serve, reply=reply, seconds=seconds)
    return list(ours_fanned_in(path, clients).run(serve, partial(_load, reply=reply))[0])


def run(settings: Settings) -> Iterator[Row]:
    for path, reply in itertools.product(settings.paths, (False, True)):
        rates = settings.interleave(
            {n: partial(_measure, path, n, reply, 2 * settings.seconds) for n in (1, CLIENTS)}
        )
        single, (total, slowest, mean) = rates[1][0], rates[CLIENTS]
        work = f"{CLIENTS} clients, {path}, {'with replies' if reply else 'streaming'}"
        yield Row(work, "msg/s", total, "1 client", single, "at least", 0.8 if reply else 0.5)
        yield Row(f"{work}, slowest", "msg/s", slowest, "the mean", mean, "at least", FAIR_SHARE)
