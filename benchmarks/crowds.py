"""What one call costs among many that wait, beside its cost among few. One process."""

import asyncio
import contextlib
import gc
import random
import time
from collections.abc import AsyncIterator, Coroutine, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

import msgxfer

from .report import Row
from .settings import Settings

FEW = 1000
# The larger crowd no longer fits the caches. A cost that grew with it would be 40 times as high.
TARGET = 4


@contextlib.asynccontextmanager
async def _pair(**options: Any) -> AsyncIterator[tuple[msgxfer.Endpoint, msgxfer.Endpoint]]:
    async with msgxfer.listen("127.0.0.1:0", **options) as listener:
        ends = await asyncio.gather(msgxfer.connect(listener.address), listener.accept())
    try:
        yield ends
    finally:
        for ep in ends:
            ep.abort()


async def _start(calls: Iterable[Coroutine[Any, Any, Any]]) -> list[asyncio.Task[Any]]:
    tasks = list(map(asyncio.create_task, calls))
    await asyncio.sleep(0.05)
    gc.freeze()  # The collector's walks through the crowd aren't msgxfer's.
    return tasks


async def _cancel(tasks: list[asyncio.Task[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


async def _cancel_receives(count: int) -> float:
    async with _pair() as (_, receiver):
        tasks = await _start(receiver.recv() for _ in range(count))
        random.Random(0).shuffle(tasks)
        began = time.perf_counter()
        await _cancel(tasks)
        return (time.perf_counter() - began) / count


async def _withdraw(count: int) -> float:
    large, times = np.zeros(2**23)[::2], []
    async with _pair() as (sender, receiver):
        waiting = await _start(receiver.recv(tag) for tag in range(count))
        for _ in range(9):
            sending = asyncio.create_task(sender.send(large, "large"))
            await receiver.probe("large")
            began = time.perf_counter()
            await _cancel([sending])
            await asyncio.gather(sender.send(None, "after"), receiver.recv("after"))
            times.append(time.perf_counter() - began)
        await _cancel(waiting)
    return float(np.median(times))


async def _unblock_sends(count: int) -> float:
    async with _pair(max_buffered=8192) as (sender, receiver):
        tasks = await _start(sender.send(tag, tag) for tag in range(count))
        began = time.perf_counter()
        for _ in range(count):
            await receiver.recv_any()
        seconds = time.perf_counter() - began
        await asyncio.wait(tasks)
    return seconds / count


WORKS = {
    "cancelling a receive among 40,000": (_cancel_receives, 40_000),
    "a withdrawn send among 100,000 receives": (_withdraw, 100_000),
    "a blocked send among 40,000 tags": (_unblock_sends, 40_000),
}


def _microseconds(work: Any, count: int) -> list[float]:
    return [1e6 * asyncio.run(work(count))]


def run(settings: Settings) -> Iterator[Row]:
    for name, (work, many) in WORKS.items():
        trials = {str(count): partial(_microseconds, work, count) for count in (many, FEW)}
        [crowded], [sparse] = settings.interleave(trials).values()
        yield Row(name, "us", crowded, f"among {FEW:,}", sparse, "at most", TARGET)
