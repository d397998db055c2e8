"""The ping-pong that most scenarios time."""

import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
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
    if isinstance(sent, dict):
        for key, value in sent.items():
            check_equal(received[key], value)
    elif received.dtype != sent.dtype or not np.array_equal(received, sent):
        raise AssertionError("what arrived differs from what was sent")


def plan_trips(seconds: float, seconds_per_trip: float) -> int:
    return max(FEWEST_TRIPS, int(seconds / seconds_per_trip))


async def echo_batches(link: Link, *, move: bool = False) -> None:
    """Echo batches of messages. Each starts with its length, so no message needs a look."""
    send, recv = partial(link.send, move=True) if move else link.send, link.recv
    while count := int((await recv())[0]):
        for _ in range(count):
            await send(await recv())


async def start_batch(link: Link, count: int) -> None:
    """Announce `count` messages to `echo_batches`; 0 ends it."""
    await link.send(np.array([count]))


async def time_batch(link: Link, message: Any, count: int) -> Any:
    """Bounce `message`, and return half of each round trip in seconds."""
    await start_batch(link, count)
    send, recv, clock = link.send, link.recv, time.perf_counter
    marks = [clock()]
    for _ in range(count):
        await send(message)
        reply = await recv()
        marks.append(clock())
    check_equal(reply, message)
    return np.diff(marks) / 2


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
