"""How late a 1 ms timer fires in the same loop, while 1 GiB arrays go back and forth."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from .contenders import Link, ours
from .echo import check_equal, random_bytes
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


def _receiver(link: Link, is_fresh: bool) -> Callable[[], Awaitable[Any]]:
    """Memory that was touched before shows how much of the lateness is page faults."""
    return link.recv if is_fresh else partial(link.recv_into, np.ones(NBYTES, np.uint8))


async def _server(link: Link, is_fresh: bool) -> list[float]:
    receive = _receiver(link, is_fresh)

    async def echo() -> Any:
        array = await receive()
        await link.send(array)
        return array  # Freeing it is the program's stall, not the transfer's.

    await link.recv()  # The client has made its arrays.
    await link.send("ready")
    return (await _lateness_during(echo()))[1]


async def _client(link: Link, is_fresh: bool) -> list[float]:
    array = random_bytes(NBYTES)
    receive = _receiver(link, is_fresh)

    async def bounce() -> Any:
        await link.send(array)
        return await receive()

    await link.send("ready")
    await link.recv()
    reply, lateness = await _lateness_during(bounce())
    check_equal(reply, array)
    return lateness


def run(settings: Settings) -> Iterator[Row]:
    for path, is_fresh in itertools.product(settings.paths, (True, False)):
        ends = partial(_server, is_fresh=is_fresh), partial(_client, is_fresh=is_fresh)
        rounds = [ours(path).run(*ends) for _ in range(settings.rounds)]
        sides = [np.concatenate(side) * 1e3 for side in zip(*rounds, strict=True)]
        work = f"1 ms timer during 1 GiB, {path}, {'recv' if is_fresh else 'recv_into'}"
        p99 = max(float(np.percentile(side, 99)) for side in sides)
        yield Row(f"{work}, p99", "ms late", p99, goal="at most", target=5)
        yield Row(f"{work}, worst", "ms late", max(float(side.max()) for side in sides))
