"""64 MiB there and back with `move=True`, beside an ordinary array that is copied."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import msgxfer

from .contenders import Link, ours
from .echo import (
    check_equal,
    echo_batches,
    random_bytes,
    start_batch,
    time_contender,
    time_messages,
)
from .report import Row
from .settings import Settings

NBYTES = 64 << 20


def _make_shared() -> list[Any]:
    """In a list, because its holder must give it up with each move."""
    array = msgxfer.shared_empty(NBYTES, np.uint8)
    array[:] = random_bytes(NBYTES)
    return [array]


async def _time_moves(link: Link, held: list[Any], count: int) -> Any:
    await start_batch(link, count)
    marks = [time.perf_counter()]
    for _ in range(count):
        await link.send(held.pop(), move=True)
        held.append(await link.recv())
        marks.append(time.perf_counter())
    check_equal(held[0], random_bytes(NBYTES))
    return np.diff(marks) / 2


def _measure_moves(seconds: float) -> list[float]:
    client = partial(time_messages, makers=[_make_shared], seconds=seconds, timer=_time_moves)
    _, [times] = ours("host").run(partial(echo_batches, move=True), client)
    return [float(np.median(times))]


def run(settings: Settings) -> Iterator[Row]:
    copies = [partial(random_bytes, NBYTES)]
    [moved], [copied] = settings.interleave(
        {
            "move": partial(_measure_moves, settings.seconds),
            "copy": partial(time_contender, ours("host"), copies, settings.seconds),
        }
    ).values()
    work = "64 MiB there and back, moved"
    yield Row(work, "us", 2e6 * moved, "a copy", 2e6 * copied, "faster", 50)
