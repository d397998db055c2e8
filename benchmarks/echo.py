"""The ping-pong that most scenarios time."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import is_dataclass
from functools import partial
from itertools import cycle, islice
from typing import Any

import numpy as np

from .contenders import Contender, Link

WARM_UP_TRIPS = 2
FEWEST_TRIPS = 5

BatchTimer = Callable[[Link, Any, int], Awaitable[Any]]


def random_bytes(nbytes: int) -> Any:
    # A prime period is quick to make, and still shows a misplaced chunk.
    period = np.random.default_rng(0).integers(0, 256, min(nbytes, 1_000_003), np.uint8)
    return np.resize(period, nbytes)


def touch_free_memory(nbytes: int) -> None:
    """A virtual machine may hand idle memory to its host, and be slow to get each page back."""
    np.empty(nbytes * 5 // 4, np.uint8)[::4096] = 1


def check_equal(received: Any, sent: Any) -> None:
    if not _is_same(received, sent):
        raise AssertionError("what arrived differs from what was sent")


def _is_same(received: Any, sent: Any) -> bool:
    """Whether types, dtypes, shapes and values all match, at every depth."""
    if type(received) is not type(sent):
        return False
    if isinstance(sent, list | tuple):
        return len(received) == len(sent) and all(map(_is_same, received, sent))
    if isinstance(sent, dict):
        return _is_same(list(received.items()), list(sent.items()))
    if hasattr(sent, "dtype"):
        return received.dtype == sent.dtype and np.array_equal(received, sent)
    if is_dataclass(sent) or hasattr(sent, "model_fields_set"):
        return _is_same(vars(received), vars(sent))
    if hasattr(sent, "__attrs_attrs__"):
        return _is_same(received.__getstate__(), sent.__getstate__())
    return bool(received == sent)


def plan_trips(seconds: float, seconds_per_trip: float) -> int:
    return max(FEWEST_TRIPS, int(seconds / seconds_per_trip))


async def echo_batches(link: Link, *, move: bool = False) -> None:
    """Echo batches of messages. Each starts with its length, so no message needs a look."""
    send, recv = partial(link.send, move=True) if move else link.send, link.recv
    async for count in batch_lengths(link):
        for _ in range(count):
            await send(await recv())


async def batch_lengths(link: Link) -> AsyncIterator[int]:
    while count := int((await link.recv())[0]):
        yield count


async def start_batch(link: Link, count: int) -> None:
    """Announce `count` messages to `echo_batches`; 0 ends it."""
    await link.send(np.array([count]))


async def prepare_batch(link: Link, messages: Sequence[Any], count: int) -> list[Any]:
    """Announce a batch, and return what to send in it: `messages` in turn, again and again."""
    batch = list(islice(cycle(messages), count))
    await start_batch(link, count)
    return batch


def finish_batch(marks: Sequence[float], last_reply: Any, last_message: Any) -> Any:
    """Check the last reply, and return half of each round trip in seconds."""
    check_equal(last_reply, last_message)
    return np.diff(marks) / 2


async def time_series(link: Link, messages: Sequence[Any], count: int) -> Any:
    """Bounce `messages` in turn, and return half of each round trip in seconds."""
    send, recv, clock = link.send, link.recv, time.perf_counter
    batch = await prepare_batch(link, messages, count)
    marks = [clock()]
    for message in batch:
        await send(message)
        reply = await recv()
        marks.append(clock())
    return finish_batch(marks, reply, message)


async def time_batch(link: Link, message: Any, count: int) -> Any:
    return await time_series(link, [message], count)


async def time_messages(
    link: Link, makers: Sequence[Callable[[], Any]], seconds: float, timer: BatchTimer = time_batch
) -> list[Any]:
    """The one-way times of each message, after a warm-up that also sets the number of trips."""
    results = []
    for make_message in makers:
        message = make_message()
        count = WARM_UP_TRIPS
        while 2 * (times := await timer(link, message, count)).sum() < seconds / 10:
            count *= 2
        results.append(await timer(link, message, plan_trips(seconds, 2 * np.median(times))))
    await start_batch(link, 0)
    return results


def time_contender(
    contender: Contender, makers: Sequence[Callable[[], Any]], seconds: float
) -> list[float]:
    """The median one-way time of each message, in seconds."""
    _, times = contender.run(echo_batches, partial(time_messages, makers=makers, seconds=seconds))
    return [float(np.median(each)) for each in times]
