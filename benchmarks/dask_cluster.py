"""Work on real Dask clusters of two workers with nannies, beside tcp://."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from .dask_comm import SCHEMES
from .echo import random_bytes, touch_free_memory
from .report import Row
from .settings import Settings

MOVED_BYTES = 1 << 30
SIDE = 8192  # Of a square of float64, which makes 512 MiB.
STRIPES = 8
TASKS = 10_000


@contextlib.contextmanager
def _client(scheme: str) -> Iterator[Any]:
    from distributed import Client, LocalCluster

    with (
        LocalCluster(
            protocol=scheme,
            host="127.0.0.1",
            n_workers=2,
            threads_per_worker=1,
            memory_limit=0,
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            silence_logs=logging.ERROR,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def _settle(client: Any) -> None:
    """Wait until the cluster has let go of all data, so that no timing includes that."""
    while client.cluster.scheduler.tasks or any(client.run(_count_data).values()):
        time.sleep(0.01)


def _count_data(dask_worker: Any) -> int:
    return len(dask_worker.data)


def _sample(array: Any) -> bytes:
    return array[:: len(array) // 1009].tobytes()


def _move(client: Any) -> list[float]:
    source, destination = client.nthreads()
    array = client.submit(random_bytes, MOVED_BYTES, workers=[source], pure=False)
    expected = client.submit(_sample, array, workers=[source], pure=False).result()
    client.run(touch_free_memory, MOVED_BYTES, workers=[destination])
    start = time.perf_counter()
    got = client.submit(_sample, array, workers=[destination], pure=False).result()
    elapsed = time.perf_counter() - start
    if got != expected:
        raise AssertionError("what arrived differs from what was sent")
    return [elapsed]


def _rechunk(client: Any) -> list[float]:
    import dask.array as da
    from distributed import wait

    values = da.arange(SIDE * SIDE, dtype=np.float64, chunks=SIDE * SIDE // STRIPES)
    rows = client.persist(values.reshape(SIDE, SIDE))
    wait(rows)
    start = time.perf_counter()
    columns = client.persist(rows.rechunk((SIDE, SIDE // STRIPES), method="tasks"))
    wait(columns)
    elapsed = time.perf_counter() - start
    if not np.array_equal(
        client.compute(columns[:, -1]).result(), np.arange(1, SIDE + 1) * SIDE - 1
    ):
        raise AssertionError("the rechunked array has wrong values")
    return [elapsed]


def _tiny_tasks(client: Any, count: int = TASKS) -> list[float]:
    start = time.perf_counter()
    results = client.gather(client.map(abs, range(count), pure=False))
    elapsed = time.perf_counter() - start
    if results != list(range(count)):
        raise AssertionError("the tasks gave wrong results")
    return [elapsed]


def _trial(work: Callable[[Any], list[float]], client: Any) -> list[float]:
    _settle(client)
    with client.as_current():
        times = work(client)
    _settle(client)
    return times


def _compare(
    name: str,
    work: Callable[[Any], list[float]],
    warm_up: Callable[[Any], list[float]],
    target: float,
    settings: Settings,
) -> Row:
    """Both clusters are up throughout and take turns, so each has the other idling beside it."""
    with contextlib.ExitStack() as stack:
        clients = {scheme: stack.enter_context(_client(scheme)) for scheme in SCHEMES}
        for client in clients.values():
            _trial(warm_up, client)
        [ours], [theirs] = settings.interleave(
            {scheme: partial(_trial, work, client) for scheme, client in clients.items()}
        ).values()
    return Row(name, "ms", ours * 1e3, "tcp://", theirs * 1e3, target=target)


def run_move(settings: Settings) -> Iterator[Row]:
    """1 GiB from one worker of a Dask cluster to the other, beside tcp://."""
    yield _compare("Dask, 1 GiB between workers", _move, _move, 2, settings)


def run_rechunk(settings: Settings) -> Iterator[Row]:
    """Rechunking 512 MiB from rows to columns on a Dask cluster, beside tcp://."""
    yield _compare("Dask, rechunk of 512 MiB", _rechunk, _rechunk, 1, settings)


def run_tasks(settings: Settings) -> Iterator[Row]:
    """10,000 tiny tasks on a Dask cluster, beside tcp://."""
    warm_up = partial(_tiny_tasks, count=TASKS // 50)
    row = _compare(f"Dask, {TASKS:,} tiny tasks", _tiny_tasks, warm_up, 1.05, settings)
    yield dataclasses.replace(row, goal="at most")
