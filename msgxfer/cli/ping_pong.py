"""Times one message at a time against a server that echoes."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from msgxfer.cli.messages import require_unchanged
from msgxfer.cli.trial import Trial

TRIPS_NEEDED = {"p90_us": 100, "p99_us": 1000}
"""With these, ten trips are slower than the percentile."""


@dataclass(frozen=True)
class PingPongResult:
    """One-way times, each half of a round trip. The bandwidth is the size over the median."""

    nbytes: int
    round_trips: int
    min_us: float
    p50_us: float
    p90_us: float
    p99_us: float
    max_us: float
    bytes_per_second: float
    too_few_trips_for: list[str]
    """Those percentiles stay numbers, since scripts that read the JSON expect that."""

    def supported(self, name: str) -> float | None:
        return None if name in self.too_few_trips_for else float(getattr(self, name))


async def measure(trial: Trial) -> PingPongResult:
    for duration in trial.warm_ups:
        await require_unchanged(*await _bounce(trial, duration, []))
    times: list[float] = []
    start = time.perf_counter()
    while (stretch := trial.next_stretch(time.perf_counter() - start, len(times))) is not None:
        last_trip = await _bounce(trial, stretch, times)
    await require_unchanged(*last_trip)
    return summarize(trial.nbytes, times)


def summarize(nbytes: int, round_trip_times: list[float]) -> PingPongResult:
    trips = len(round_trip_times)
    one_way = np.percentile(round_trip_times, [0, 50, 90, 99, 100]) / 2 * 1e6
    low, p50, p90, p99, high = map(float, one_way)
    too_few = [name for name, needed in TRIPS_NEEDED.items() if trips < needed]
    return PingPongResult(nbytes, trips, low, p50, p90, p99, high, nbytes / p50 * 1e6, too_few)


async def _bounce(trial: Trial, duration: float, times: list[float]) -> tuple[Any, Any]:
    """Make trips for `duration`, at least one, and return the last message and its reply."""
    endpoint, messages, asked_for = trial.endpoint, trial.messages, trial.asked_for
    last = time.perf_counter()
    deadline = last + duration
    while True:
        await endpoint.send(message := next(messages))
        reply = await endpoint.recv(device=asked_for)
        now = time.perf_counter()
        times.append(now - last)
        if now >= deadline:
            return message, reply
        last = now
