"""Median one-way time by size, beside ucxx, pyzmq, Dask's comm and raw MPI."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from msgxfer.cli.units import format_number, format_size

from . import raw_mpi
from .contenders import DASK_PEER, Contender, ours, ours_at_a_path, ucxx_peers, zmq_peers
from .echo import random_bytes, time_contender
from .report import Row, print_table
from .settings import Settings

SIZES = (8, 64 << 10, 1 << 20, 64 << 20)
PEERS = ("mpi", "ucxx", "pyzmq", "dask")
RAW_MPI = "raw MPI"
TIMES_FASTER = {
    "host": dict(zip(SIZES, (4, 4, 1.3, 1), strict=True)),
    "tcp": dict(zip(SIZES, (3, 3, 1.5, 1.2), strict=True)),
}
TIMES_MPI = dict(zip(SIZES, (1.5, 1, 1, 1), strict=True))
TIMES_AT_A_PORT = 1.15  # They are the same rings, so this is room for noise.

Times = dict[str, dict[str, dict[int, float]]]  # Microseconds, by path, contender and size.


def measure(settings: Settings) -> Times:
    trials = {path: dict(_trials(path, settings)) for path in settings.paths}
    # A peer that only has TCP competes on both paths, and runs once.
    medians = settings.interleave(
        {name: trial for each in trials.values() for name, (_, trial) in each.items()}
    )
    return {
        path: {
            name: {size: time * 1e6 for size, time in zip(sizes, medians[name], strict=True)}
            for name, (sizes, _) in each.items()
        }
        for path, each in trials.items()
    }


def _trials(
    path: str, settings: Settings
) -> Iterator[tuple[str, tuple[Sequence[int], Callable[[], list[float]]]]]:
    peers = {"ucxx": ucxx_peers(path), "pyzmq": zmq_peers(path), "dask": [DASK_PEER]}
    contenders: list[Contender] = [ours(path), ours_at_a_path()] if path == "host" else [ours(path)]
    contenders += [each for name in settings.peers for each in peers.get(name, [])]
    for contender in contenders:
        if sizes := [size for size in settings.sizes if size <= contender.largest_size]:
            makers = [partial(random_bytes, size) for size in sizes]
            trial = partial(time_contender, contender, makers, settings.seconds)
            yield contender.name, (sizes, trial)
    if path == "host" and "mpi" in settings.peers:
        trial = partial(raw_mpi.time_sizes, settings.sizes, settings.seconds)
        yield RAW_MPI, (settings.sizes, trial)


def judge(times: Times) -> Iterator[Row]:
    for path, contenders in times.items():
        peers = dict(contenders)
        own, mpi = peers.pop(ours(path).name), peers.pop(RAW_MPI, None)
        at_a_path = peers.pop(ours_at_a_path().name, {})
        rows = {
            size: partial(Row, f"ping-pong, {path}, {format_size(size)}", "us", time)
            for size, time in own.items()
        }
        for size, row in rows.items():
            figures = [(each[size], name) for name, each in peers.items() if size in each]
            if figures:
                best, name = min(figures)
                yield row(name, best, "faster", TIMES_FASTER[path].get(size))
            elif mpi is None:
                yield row()
        for size, time in (mpi or {}).items():
            yield rows[size](RAW_MPI, time, "at most", TIMES_MPI.get(size))
        for size, time in at_a_path.items():
            work = f"ping-pong, shm:///path, {format_size(size)}"
            yield Row(work, "us", time, "host:port", own[size], "at most", TIMES_AT_A_PORT)


def print_times(times: Times, sizes: Sequence[int]) -> None:
    lines = {
        name: [name, *(format_number(each[size]) if size in each else "" for size in sizes)]
        for contenders in times.values()
        for name, each in contenders.items()
    }
    print_table([["One way, us", *map(format_size, sizes)], *lines.values()])
