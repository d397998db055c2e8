"""Times a ping-pong against an echo server."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import msgxfer
from msgxfer.cli.devices import array_module, to_host
from msgxfer.cli.errors import CommandError
from msgxfer.cli.units import format_size

_FEWEST_TRIPS = 5
_LONGEST_STRETCH = 0.1  # Seconds between updates of the progress bar.


@dataclass(frozen=True)
class Result:
    """One-way times, each half of a round trip. The bandwidth is the size over the median."""

    nbytes: int
    round_trips: int
    min_us: float
    p50_us: float
    p90_us: float
    p99_us: float
    max_us: float
    bytes_per_second: float


async def measure(
    endpoint: msgxfer.Endpoint,
    nbytes: int,
    *,
    seconds: float,
    device: str,
    asked_for: str | None,
    show_progress: Callable[[float], None],
) -> Result:
    """Bounce `nbytes` from `device` for about `seconds`, receiving with `device=asked_for`."""
    expected = np.random.default_rng().integers(0, 256, nbytes, np.uint8)
    array = await asyncio.to_thread(lambda: array_module(device).asarray(expected))

    async def bounce(duration: float, times: list[float]) -> Any:
        last = time.perf_counter()
        deadline = last + duration
        while True:
            await endpoint.send(array)
            reply = await endpoint.recv(device=asked_for)
            now = time.perf_counter()
            times.append(now - last)
            if now >= deadline:
                return reply
            last = now

    async def check(reply: Any) -> None:
        if not np.array_equal(await asyncio.to_thread(to_host, reply), expected):
            raise CommandError(f"the array of {format_size(nbytes)} came back changed")

    show_progress(0)
    for _ in range(2):  # The second trip is the first that can reuse the first one's memory.
        await check(await bounce(min(seconds / 20, _LONGEST_STRETCH), []))
    times: list[float] = []
    start = time.perf_counter()
    while (spent := time.perf_counter() - start) < seconds or len(times) < _FEWEST_TRIPS:
        show_progress(min(spent / seconds if seconds else 1, len(times) / _FEWEST_TRIPS, 1))
        reply = await bounce(min(seconds - spent, _LONGEST_STRETCH), times)
    await check(reply)
    low, p50, p90, p99, high = map(float, np.percentile(times, [0, 50, 90, 99, 100]) / 2 * 1e6)
    return Result(nbytes, len(times), low, p50, p90, p99, high, nbytes / p50 * 1e6)
