"""Pings on another tag during 1 GiB, beside the same pings on a second connection."""

import asyncio
import time
from collections.abc import Iterator
from functools import partial

import numpy as np

from .contenders import Link, ours_fanned_in
from .echo import check_equal, random_bytes, touch_free_memory
from .report import Row
from .settings import Settings

TOTAL = 2**30
PAUSE = 0.005
TRANSFERS = 3
# Which connection the pings take, if any.
WAYS = {"same": 0, "second": 1, "none": None}


async def _receive(links: list[Link], count: int) -> None:
    async def echo(link: Link) -> None:
        while True:
            await link.send(await link.recv("ping"), "ping")

    echoes = [asyncio.create_task(echo(link)) for link in links]
    for turn in range(TRANSFERS * len(WAYS)):
        touch_free_memory(TOTAL)
        await links[0].send("ready")
        arrays = await links[0].recv()
        await links[0].send("whole")
        await links[0].recv()  # No ping may be left waiting while this side is busy.
        if not turn:
            check_equal(arrays, np.array_split(random_bytes(TOTAL), count))
        del arrays
    for task in echoes:
        task.cancel()


async def _send(links: list[Link], count: int) -> list[float]:
    """The worst ping and the transfer's time in milliseconds, each way."""

    async def transfer() -> float:
        began = time.perf_counter()
        await links[0].send(arrays)
        await links[0].recv()
        return time.perf_counter() - began

    arrays, figures = np.array_split(random_bytes(TOTAL), count), []
    for index in list(WAYS.values()) * TRANSFERS:
        await links[0].recv()
        pushing, worst = asyncio.create_task(transfer()), 0.0
        while not (await asyncio.wait([pushing], timeout=PAUSE))[0]:
            if index is not None:
                await links[index].send({"sent": time.perf_counter()}, "ping")
                sent = (await links[index].recv("ping"))["sent"]
                worst = max(worst, time.perf_counter() - sent)
        await links[0].send("no more pings")
        figures += [worst, pushing.result()]
    return list(1000 * np.median(np.reshape(figures, (TRANSFERS, -1)), axis=0))


def _measure(path: str, count: int) -> list[float]:
    sides = partial(_receive, count=count), partial(_send, count=count)
    return list(ours_fanned_in(path, 2).run(*sides)[1])


def run(settings: Settings) -> Iterator[Row]:
    for path in settings.paths:
        times = settings.interleave({count: partial(_measure, path, count) for count in (1, 300)})
        for count, (worst, transfer, second, _, _, alone) in times.items():
            work = f"1 GiB as {count} array(s), {path}"
            yield Row(
                f"{work}: worst ping", "ms", worst, "a second connection", second, "at most", 2
            )
            yield Row(f"{work}: transfer", "ms", transfer, "no pings", alone, "at most", 1.1)
