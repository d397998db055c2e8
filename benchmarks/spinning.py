"""What spinning costs where it can't pay, beside `spin=0`."""

import asyncio
import time
from collections.abc import Callable, Iterator
from functools import partial

from .contenders import Contender, Link, Work, ours
from .echo import check_equal, echo_batches, random_bytes, start_batch, time_messages
from .report import Row
from .settings import Settings

SLOW_RATE = 100


def _time_on_one_core(contender: Contender, seconds: float) -> list[float]:
    client = partial(time_messages, makers=[partial(random_bytes, 8)], seconds=seconds)
    _, [times] = contender.run(echo_batches, client, one_core=True)
    return [times.mean()]  # A median would hide the spins that are tried now and then.


async def _bounce_slowly(link: Link, count: int) -> None:
    message = random_bytes(8)
    await start_batch(link, count)
    start = time.monotonic()
    for index in range(count):
        await asyncio.sleep(start + index / SLOW_RATE - time.monotonic())
        await link.send(message)
        reply = await link.recv()
    check_equal(reply, message)
    await start_batch(link, 0)


async def _cpu_seconds(work: Work, link: Link) -> float:
    start = time.process_time()
    await work(link)
    return time.process_time() - start


def _cpu_per_slow_trip(contender: Contender, seconds: float) -> list[float]:
    count = max(50, int(3 * seconds * SLOW_RATE))
    client = partial(_bounce_slowly, count=count)
    both = contender.run(partial(_cpu_seconds, echo_batches), partial(_cpu_seconds, client))
    return [sum(both) / count]


def _compare(
    work: str, measure: Callable[[Contender, float], list[float]], settings: Settings
) -> Iterator[Row]:
    for path in settings.paths:
        pair = [ours(path), ours(path, spin=0)]
        [default], [sleeping] = settings.interleave(
            {each.name: partial(measure, each, settings.seconds) for each in pair}
        ).values()
        yield Row(f"{work}, {path}", "us", default * 1e6, "spin=0", sleeping * 1e6, "at most", 1.3)


def run_one_core(settings: Settings) -> Iterator[Row]:
    """Mean one-way time of 8 B with both processes pinned to one core, beside spin=0."""
    return _compare("8 B on one core", _time_on_one_core, settings)


def run_slow_rate(settings: Settings) -> Iterator[Row]:
    """CPU time of both processes per round trip, at 100 a second, beside spin=0."""
    return _compare(f"CPU per trip at {SLOW_RATE}/s", _cpu_per_slow_trip, settings)
