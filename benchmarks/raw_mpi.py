"""mpi4py's blocking `Send` and `Recv` of bare bytes, into a reused buffer of known size."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .echo import WARM_UP_TRIPS, check_equal, plan_trips, random_bytes
from .processes import TIME_LIMIT, MeasurementFailed


def time_sizes(sizes: Sequence[int], seconds: float) -> list[float]:
    """The median one-way time of each size, from two fresh ranks."""
    # This launcher forks the ranks and opens no port.
    launcher = shutil.which("mpiexec.gforker", path=sysconfig.get_path("scripts"))
    if launcher is None:
        raise MeasurementFailed("the mpich package is missing; install the `bench` extra")
    command = [launcher, "-n", "2", sys.executable, "-m", __name__, json.dumps([sizes, seconds])]
    done = subprocess.run(
        command,
        cwd=Path(__file__).parent.parent,
        env={**os.environ, "UCX_NET_DEVICES": "lo", "FI_TCP_IFACE": "lo"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=TIME_LIMIT,
    )
    if done.returncode:
        raise MeasurementFailed(done.stderr)
    return list(json.loads(done.stdout.splitlines()[-1]))


def _time_batch(world: Any, payload: Any, landing: Any, count: int) -> Any:
    from mpi4py import MPI

    send, recv, clock = world.Send, world.Recv, time.perf_counter
    outgoing, incoming = [payload, MPI.BYTE], [landing, MPI.BYTE]
    landing.fill(0)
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
    check_equal(landing, payload)
    return world.bcast(np.diff(marks) / 2)


def _run_rank(sizes: list[int], seconds: float) -> None:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    medians = []
    for size in sizes:
        batch = (world, random_bytes(size), np.empty(size, np.uint8))
        count = WARM_UP_TRIPS
        while 2 * (times := _time_batch(*batch, count)).sum() < seconds / 10:
            count *= 2
        medians.append(np.median(_time_batch(*batch, plan_trips(seconds, 2 * np.median(times)))))
    if world.rank == 0:
        print(json.dumps(medians))


if __name__ == "__main__":
    _run_rank(*json.loads(sys.argv[1]))
