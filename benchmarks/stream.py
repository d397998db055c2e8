"""Messages a second in a one-way stream of small arrays, beside pyzmq."""

import itertools
import random
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from .contenders import Contender, Link, ours, zmq_peers
from .echo import check_equal, start_batch
from .report import Row
from .settings import Settings

ARRAYS_PER_BATCH = 1024


def fixed_shapes() -> list[Any]:
    return [np.full(16, index, np.float32) for index in range(ARRAYS_PER_BATCH)]


def varying_shapes() -> list[Any]:
    """No shape twice, in no order, from 1 B to 1 KiB."""
    shapes = list(itertools.product(range(1, 33), repeat=2))
    random.Random(0).shuffle(shapes)
    return [np.full(shape, index % 256, np.uint8) for index, shape in enumerate(shapes)]


async def _receive(link: Link, make_arrays: Callable[[], list[Any]]) -> None:
    recv = link.recv
    latest: deque[Any] = deque(maxlen=ARRAYS_PER_BATCH)
    while count := int((await recv())[0]):
        for _ in range(count):
            latest.append(await recv())
        await start_batch(link, count)
    for received, sent in zip(latest, make_arrays(), strict=True):
        check_equal(received, sent)


async def _send(link: Link, make_arrays: Callable[[], list[Any]], seconds: float) -> float:
    arrays, send = make_arrays(), link.send

    async def rate(batches: int) -> float:
        messages = arrays * batches
        start = time.perf_counter()
        await start_batch(link, len(messages))
        for array in messages:
            await send(array)
        await link.recv()  # The receiver has them all.
        return len(messages) / (time.perf_counter() - start)

    await rate(1)
    result = await rate(max(1, int(await rate(2) * seconds / len(arrays))))
    await start_batch(link, 0)
    return result


def _measure(
    contender: Contender, make_arrays: Callable[[], list[Any]], seconds: float
) -> list[float]:
    receive = partial(_receive, make_arrays=make_arrays)
    return [contender.run(receive, partial(_send, make_arrays=make_arrays, seconds=seconds))[1]]


def run(settings: Settings) -> Iterator[Row]:
    kinds = {"one shape": fixed_shapes, "varying shapes": varying_shapes}
    for path, (kind, make_arrays) in itertools.product(settings.paths, kinds.items()):
        rates = settings.interleave(
            {
                each.name: partial(_measure, each, make_arrays, settings.seconds)
                for each in [ours(path), *zmq_peers(path)]
            }
        )
        [own] = rates.pop(ours(path).name)
        [best], name = max((rate, name) for name, rate in rates.items())
        yield Row(f"stream, {path}, {kind}", "msg/s", own, name, best, "at least", 5)
