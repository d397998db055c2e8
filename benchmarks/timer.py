"""How late a 1 ms timer fires in the same loop, while 1 GiB arrays go back and forth."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Iterator
from functools import partial
from typing import Any

import numpy as np

from .contenders import Link, ours
from .echo import check_equal, random_bytes, touch_free_memory
from .report import Row
from .settings import Settings

PERIOD = 1e-3
NBYTES = 1 << 30


async def _lateness_during(transfers: Awaitable[Any]) -> tuple[Any, list[float]]:
    lateness = []
    task = asyncio.ensure_future(transfers)
    while not task.done():
        due = time.perf_counter() + PERIOD
        await asyncio.sleep(PERIOD)
        # A stall also delays every tick that would have fallen inside it.
        late = time.perf_counter() - due
        lateness += [late, *np.arange(late - PERIOD, 0, -PERIOD)]
    return task.result(), lateness


async def _server(link: Link, is_warm: bool) -> list[float]:
    async def echo() -> Any:
        array = await link.recv()
        await link.send(array)
        return array  # Freeing it is the program's stall, not the transfer's.

    await link.recv()  # The client has made its array.
    if is_warm:
        touch_free_memory(2 * NBYTES)
    await link.send("ready")
    return (await _lateness_during(echo()))[1]


async def _client(link: Link) -> list[float]:
    array = random_bytes(NBYTES)

    async def bounce() -> Any:
        await link.send(array)
        return await link.recv()

    await link.send("ready")
    await link.recv()
    reply, lateness = await _lateness_during(bounce())
    check_equal(reply, array)
    return lateness


def run(settings: Settings) -> Iterator[Row]:
    for path, is_warm in itertools.product(settings.paths, (True, False)):
        server = partial(_server, is_warm=is_warm)
        rounds = [ours(path).run(server, _client) for _ in range(settings.rounds)]
        sides = [np.concatenate(side) * 1e3 for side in zip(*rounds, strict=True)]
        work = f"1 ms timer during 1 GiB, {path}, {'warm' if is_warm else 'cold'} memory"
        p99 = max(float(np.percentile(side, 99)) for side in sides)
        yield Row(f"{work}, p99", "ms late", p99, goal="at most", target=5)
        yield Row(f"{work}, worst", "ms late", max(float(side.max()) for side in sides))
