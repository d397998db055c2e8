"""mpi4py's blocking `Send` and `Recv` of bare bytes, into a reused buffer of known size."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from .echo import WARM_UP_TRIPS, check_equal, plan_trips, random_bytes
from .mpi_ranks import run_ranks


def time_sizes(sizes: Sequence[int], seconds: float) -> list[float]:
    """The median one-way time of each size, from two fresh ranks."""
    return list(map(float, run_ranks(partial(_time_rank, sizes, seconds))[0]))


def _time_batch(world: Any, payload: Any, received: Any, count: int) -> Any:
    from mpi4py import MPI

    send, recv, clock = world.Send, world.Recv, time.perf_counter
    outgoing, incoming = [payload, MPI.BYTE], [received, MPI.BYTE]
    received.fill(0)
    world.Barrier()
    marks = [clock()]
    if world.rank == 0:
        for _ in range(count):
            send(outgoing, 1)
            recv(incoming, 1)
            marks.append(clock())
    else:
        for _ in range(count):
            recv(incoming, 0)
            send(incoming, 0)
    check_equal(received, payload)
    return world.bcast(np.diff(marks) / 2)


def _time_rank(sizes: Sequence[int], seconds: float, world: Any) -> list[float]:
    medians = []
    for size in sizes:
        batch = (world, random_bytes(size), np.empty(size, np.uint8))
        count = WARM_UP_TRIPS
        while 2 * (times := _time_batch(*batch, count)).sum() < seconds / 10:
            count *= 2
        medians.append(np.median(_time_batch(*batch, plan_trips(seconds, 2 * np.median(times)))))
    return medians
