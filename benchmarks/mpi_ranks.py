"""Runs the two sides of a measurement as fresh MPI ranks."""

import asyncio
import os
import pickle
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from .processes import TIME_LIMIT, MeasurementFailed, Program


@dataclass(frozen=True)
class Rank:
    """Stands in for a `Side`."""

    world: Any

    @property
    def is_server(self) -> bool:
        return bool(self.world.rank == 0)

    async def swap(self, value: object = None) -> Any:
        return self.world.allgather(value)[1 - self.world.rank]


def run_ranks(
    work: Callable[[Any], Any], env: Mapping[str, str] | None = None, count: int = 2
) -> tuple[Any, ...]:
    """Call `work(COMM_WORLD)` on each rank, and return their results in order."""
    # This launcher forks the ranks and opens no port.
    launcher = shutil.which("mpiexec.gforker", path=sysconfig.get_path("scripts"))
    if launcher is None:
        raise MeasurementFailed("the mpich package is missing; install the `bench` extra")
    # Under `-m mpi4py`, a rank that raises takes the other with it.
    rank = [sys.executable, "-m", "mpi4py", "-m", __name__, pickle.dumps(work).hex()]
    done = subprocess.run(
        [launcher, "-n", str(count), *rank],
        cwd=Path(__file__).parent.parent,
        env={**os.environ, "UCX_NET_DEVICES": "lo", "FI_TCP_IFACE": "lo", **(env or {})},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=TIME_LIMIT,
    )
    if done.returncode:
        raise MeasurementFailed(done.stderr)
    return tuple(pickle.loads(bytes.fromhex(done.stdout.splitlines()[-1])))


def run_pair_of_ranks(program: Program, *, env: Mapping[str, str]) -> tuple[Any, Any]:
    """Like `run_pair`, but each side is a `Rank`."""
    return run_ranks(partial(_run_program, program), env)


def _run_program(program: Any, world: Any) -> Any:
    return asyncio.run(program(Rank(world)))


if __name__ == "__main__":
    from mpi4py.MPI import COMM_WORLD

    if results := COMM_WORLD.gather(pickle.loads(bytes.fromhex(sys.argv[1]))(COMM_WORLD)):
        print(pickle.dumps(results).hex())
