"""stream and serve: one stream and 64 beside gRPC, and how soon leaving stops a generator."""

import asyncio
import itertools
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from .contenders import Link, ours
from .echo import check_equal
from .processes import Side
from .report import Row
from .requests import MESSAGES, client_of, grpc_channel, served
from .settings import Settings

STREAMS = 64
ITEM_WORK = 1e-3
clock = time.perf_counter  # All processes of a host share it.

Stream = Callable[[int], AsyncIterator[Any]]


def _messages(count: int) -> Iterator[Any]:
    return itertools.islice(itertools.cycle(MESSAGES), count)


async def _generate(count: int) -> AsyncIterator[Any]:
    for message in _messages(count):
        yield message


_open_ours = partial(served, function=_generate, call="stream")


@asynccontextmanager
async def _open_grpc(side: Side, path: str) -> AsyncIterator[Stream]:
    async def write(count: int, context: Any) -> None:
        for message in _messages(count):
            await context.write(message)

    async with grpc_channel(side, path, "unary_stream", write) as stream:
        yield stream


async def _rate_of(read: Callable[[int], Awaitable[Any]], seconds: float) -> float:
    """Ever longer runs, of which the last is timed."""
    count, elapsed = 100, 0.0
    while elapsed < seconds:
        count, began = 2 * count, clock()
        last = await read(count)
        elapsed = clock() - began
        check_equal(last, MESSAGES[(count - 1) % len(MESSAGES)])
    return count / elapsed


async def _send_bare(link: Link) -> None:
    while count := await link.recv():
        for message in _messages(count):
            await link.send(message)


async def _receive_bare(link: Link, seconds: float) -> list[float]:
    async def read(count: int) -> Any:
        await link.send(count)
        for _ in range(count):
            message = await link.recv()
        return message

    rate = await _rate_of(read, seconds)
    await link.send(0)
    return [rate]


async def _one_stream(stream: Stream, seconds: float) -> float:
    async def read(count: int) -> Any:
        async for item in stream(count):  # noqa: B007
            pass
        return item

    return await _rate_of(read, seconds)


async def _many_streams(stream: Stream, seconds: float) -> list[float]:
    counts = [0] * STREAMS

    async def read(index: int) -> None:
        async for item in stream(2**60):
            counts[index] += 1
            if has_ended:
                check_equal(item, MESSAGES[(counts[index] - 1) % len(MESSAGES)])
                return

    async def sample(delay: float) -> tuple[float, list[int]]:
        await asyncio.sleep(delay)
        return clock(), list(counts)

    has_ended, reading = False, asyncio.gather(*map(read, range(STREAMS)))
    (start, before), (end, after) = await sample(seconds), await sample(2 * seconds)
    has_ended = True
    await reading
    rates = [(late - early) / (end - start) for early, late in zip(before, after, strict=True)]
    return [sum(rates), min(rates) / statistics.mean(rates)]


async def _streams(side: Side, open_streams: Any, path: str, seconds: float) -> list[float]:
    rates = []
    async with open_streams(side, path) as stream:
        if not side.is_server:
            rates = [await _one_stream(stream, seconds), *await _many_streams(stream, seconds)]
        await side.swap()
    return rates


async def _serve_until_left(link: Link) -> None:
    async def generate(work: float | None) -> AsyncIterator[Any]:
        try:
            for message in itertools.cycle(MESSAGES):
                yield message
                if work is None:
                    await asyncio.Event().wait()
                else:
                    end = clock() + work
                    while clock() < end:
                        pass
        finally:
            await link.send(clock())

    serving = asyncio.gather(link.serve(generate), link.serve(lambda request: request, "echo"))
    await link.recv()
    serving.cancel()
    await asyncio.wait([serving])
    serving.exception()


async def _leave(link: Link, seconds: float) -> list[float]:
    async def round_trip() -> float:
        began = clock()
        await link.request(MESSAGES[0], "echo")
        return clock() - began

    async def until_finally(work: float | None) -> float:
        async for _ in link.stream(work):
            left = clock()
            break
        return await link.recv() - left

    medians = []
    for trial in round_trip, *(partial(until_finally, work) for work in (ITEM_WORK, 0, None)):
        times, end = [], clock() + seconds / 2
        while clock() < end:
            times.append(await trial())
        medians.append(statistics.median(times) * 1e6)
    await link.send(None)
    return medians


def _of_ours(path: str, server: Any, client: Any, seconds: float) -> list[float]:
    return ours(path).run(server, partial(client, seconds=seconds))[1]


def run(settings: Settings) -> Iterator[Row]:
    for path in settings.paths:
        streams = partial(client_of, _streams, path=path, seconds=settings.seconds)
        figures = settings.interleave(
            {
                "ours": partial(streams, open_streams=_open_ours),
                "bare": partial(_of_ours, path, _send_bare, _receive_bare, settings.seconds),
                "grpc": partial(streams, open_streams=_open_grpc),
                "leaving": partial(_of_ours, path, _serve_until_left, _leave, settings.seconds),
            }
        )
        (one, total, slowest), [bare], (grpc_one, grpc_total, _), leaving = figures.values()
        work = f"one stream, {path}"
        yield Row(work, "items/s", one, "grpc.aio", grpc_one, "at least", 10)
        yield Row(work, "items/s", one, "bare sends", bare, "at least", 0.7)
        work, mean = f"{STREAMS} streams, {path}", total / STREAMS
        yield Row(work, "items/s", total, "grpc.aio", grpc_total, "at least", 5)
        yield Row(f"{work}, slowest", "items/s", slowest * mean, "the mean", mean, "at least", 0.8)
        trip, *delays = leaving
        kinds = {"1 ms an item": ITEM_WORK * 1e6, "no work an item": 0, "a waiting generator": 0}
        for (kind, item), delay in zip(kinds.items(), delays, strict=True):
            against = "3 round trips and an item", 3 * trip + item
            yield Row(f"leaving to finally, {path}, {kind}", "us", delay, *against, "at most", 1)
