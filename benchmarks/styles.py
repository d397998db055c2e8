"""Other ways to make the ping-pong's calls.

Each has loops of its own, because a wrapper around `send` or `recv` would be timed with them.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import numpy as np

from .blocking_face import echo_directly, time_directly
from .blocking_peers import echo_blocking, time_blocking
from .contenders import Link
from .echo import BatchTimer, batch_lengths, echo_batches, finish_batch, prepare_batch, time_series

TAG = ("step", 7)


@dataclass(frozen=True)
class Style:
    """The server's loop and the client's."""

    echo: Callable[..., Awaitable[None]]
    timer: BatchTimer
    echo_takes_messages: bool = False


@asynccontextmanager
async def _another_receive(link: Link) -> AsyncIterator[None]:
    waiting = asyncio.ensure_future(link.recv("control"))
    await asyncio.sleep(0)  # Lets it start.
    try:
        yield
    finally:
        waiting.cancel()
        with suppress(asyncio.CancelledError):
            await waiting


async def _echo_tagged(link: Link) -> None:
    send, recv, tag = link.send, link.recv, TAG
    async with _another_receive(link):
        async for count in batch_lengths(link):
            for _ in range(count):
                await send(await recv(tag), tag)


async def _time_tagged(link: Link, messages: Sequence[Any], count: int) -> Any:
    send, recv, tag, clock = link.send, link.recv, TAG, time.perf_counter
    async with _another_receive(link):
        batch = await prepare_batch(link, messages, count)
        marks = [clock()]
        for message in batch:
            await send(message, tag)
            reply = await recv(tag)
            marks.append(clock())
    return finish_batch(marks, reply, message)


async def _echo_any(link: Link) -> None:
    send, recv_any = link.send, link.recv_any
    async for count in batch_lengths(link):
        for _ in range(count):
            await send((await recv_any())[1])


async def _time_any(link: Link, messages: Sequence[Any], count: int) -> Any:
    send, recv_any, clock = link.send, link.recv_any, time.perf_counter
    batch = await prepare_batch(link, messages, count)
    marks = [clock()]
    for message in batch:
        await send(message)
        _, reply = await recv_any()
        marks.append(clock())
    return finish_batch(marks, reply, message)


async def _echo_iterating(link: Link) -> None:
    send = link.send
    async for count in batch_lengths(link):
        async for message in link:
            await send(message)
            if not (count := count - 1):
                break


async def _time_iterating(link: Link, messages: Sequence[Any], count: int) -> Any:
    send, clock = link.send, time.perf_counter
    batch = iter(await prepare_batch(link, messages, count))
    marks = [clock()]
    await send(message := next(batch))
    async for reply in link:
        marks.append(clock())
        if (following := next(batch, None)) is None:
            return finish_batch(marks, reply, message)
        await send(message := following)
    raise ConnectionError("the server closed in the middle of a batch")


async def _echo_into(link: Link, messages: Sequence[Any]) -> None:
    send, recv_into, out = link.send, link.recv_into, np.zeros_like(messages[0])
    async for count in batch_lengths(link):
        for _ in range(count):
            await send(await recv_into(out))


async def _time_into(link: Link, messages: Sequence[Any], count: int) -> Any:
    send, recv_into, clock = link.send, link.recv_into, time.perf_counter
    out = np.zeros_like(messages[0])
    batch = await prepare_batch(link, messages, count)
    marks = [clock()]
    for message in batch:
        await send(message)
        await recv_into(out)
        marks.append(clock())
    return finish_batch(marks, out, message)


async def _answer_with_own(link: Link, messages: Sequence[Any]) -> None:
    send, recv = link.send, link.recv
    async for count in batch_lengths(link):
        for message in list(islice(cycle(messages), count)):
            await recv()
            await send(message)


PLAIN = Style(echo_batches, time_series)
BLOCKING = Style(echo_blocking, time_blocking)
DIRECT = Style(echo_directly, time_directly)
TAGGED = Style(_echo_tagged, _time_tagged)
RECV_ANY = Style(_echo_any, _time_any)
ASYNC_FOR = Style(_echo_iterating, _time_iterating)
RECV_INTO = Style(_echo_into, _time_into, echo_takes_messages=True)
# For a trait that doesn't survive the trip, which an echo would time in one direction only.
OWN_REPLIES = Style(_answer_with_own, time_series, echo_takes_messages=True)
