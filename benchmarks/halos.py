"""Blocking calls: four ranks swap halos, beside mpi4py, and an actor polls for a large message."""

import asyncio
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from msgxfer import sync

from .mpi_ranks import run_ranks
from .processes import MeasurementFailed, Side, run_pair
from .report import Row
from .settings import Settings

RANKS = 4
POLLED_BYTES = 96_000_000
POLL_PERIOD = 0.05


def _time_steps(world: Any, step: Callable[[Any, Any, Any], Any], nbytes: int) -> float:
    edge, *halos = (np.full(nbytes, world.rank, np.uint8) for _ in range(3))
    count = max((128 << 20) // nbytes, 3)
    for steps in (3, count):
        world.Barrier()
        start = time.perf_counter()
        for _ in range(steps):
            got = step(edge, *halos)
    seconds = (time.perf_counter() - start) / count
    if [each[-1] for each in got] != [(world.rank + way) % RANKS for way in (-1, 1)]:
        raise MeasurementFailed("a halo is wrong")
    return seconds


def _mpi_rank(nbytes: int, world: Any) -> float:
    left, right = (world.rank - 1) % RANKS, (world.rank + 1) % RANKS

    def step(edge: Any, from_left: Any, from_right: Any) -> Any:
        world.Sendrecv(edge, right, recvbuf=from_left, source=left)
        world.Sendrecv(edge, left, recvbuf=from_right, source=right)
        return from_left, from_right

    return _time_steps(world, step, nbytes)


def _our_rank(nbytes: int, fills: bool, world: Any) -> float:
    """MPI only starts the processes, and passes their addresses."""
    with sync.listen("127.0.0.1:0") as listener:
        right = sync.connect(world.allgather(listener.address)[(world.rank + 1) % RANKS])
        left = listener.accept()

    def step(edge: Any, from_left: Any, from_right: Any) -> Any:
        right.send(edge)
        from_left = left.recv_into(from_left) if fills else left.recv()
        left.send(edge)
        return from_left, right.recv_into(from_right) if fills else right.recv()

    with left, right:
        return _time_steps(world, step, nbytes)


def _measure_halos(rank: Callable[[Any], float]) -> list[float]:
    return [1e3 * statistics.mean(run_ranks(rank, count=RANKS))]


async def _poll(side: Side) -> float:
    if side.is_server:
        with sync.listen("127.0.0.1:0") as listener:
            await side.swap(listener.address)
            with listener.accept() as actor:
                weights = np.ones(POLLED_BYTES, np.uint8)
                actor.send("ready")
                actor.send(weights)
        return 0.0
    with sync.connect(await side.swap()) as learner:
        learner.recv()
        start = time.perf_counter()
        while not learner.pending():
            await asyncio.sleep(POLL_PERIOD)
        return time.perf_counter() - start


def run(settings: Settings) -> Iterator[Row]:
    for mebibytes, target in ((4, 1), (64, None)):
        nbytes = mebibytes << 20
        ranks = {
            "mpi": partial(_mpi_rank, nbytes),
            "recv": partial(_our_rank, nbytes, False),
            "recv_into": partial(_our_rank, nbytes, True),
        }
        times = settings.interleave({key: partial(_measure_halos, ranks[key]) for key in ranks})
        [theirs] = times.pop("mpi")
        for call, [ours] in times.items():
            work = f"Halos of {mebibytes} MiB, {RANKS} ranks, send and {call}"
            yield Row(work, "ms", ours, "mpi4py Sendrecv", theirs, "faster", target)
    [[polled]] = settings.interleave({"poll": lambda: [1e3 * run_pair(_poll)[1]]}).values()
    yield Row("96 MB, with pending() every 50 ms", "ms", polled)
