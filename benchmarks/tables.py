"""A 256 MiB Arrow table and pandas frame, beside one array of that size and Arrow Flight."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from .contenders import Link, ours
from .echo import touch_free_memory
from .processes import Side, run_pair
from .report import Row
from .settings import Settings

NBYTES = 256 * 2**20
COLUMNS = 8
TRANSFERS = 7


def _columns() -> dict[str, Any]:
    dice, rows = np.random.default_rng(0), NBYTES // 8 // COLUMNS
    return {
        f"c{n}": dice.random(rows) if n % 2 else dice.integers(0, 9**9, rows)
        for n in range(COLUMNS)
    }


def _array() -> Any:
    return np.random.default_rng(0).random(NBYTES // 8)


def _table() -> Any:
    import pyarrow

    return pyarrow.table(_columns())


def _frame() -> Any:
    import pandas

    return pandas.DataFrame(_columns())


def _check(got: Any, sent: Any) -> None:
    if not (np.array_equal(got, sent) if isinstance(sent, np.ndarray) else got.equals(sent)):
        raise AssertionError("what arrived differs from what was sent")


def _time(times: list[float]) -> list[float]:
    return [1000 * float(np.median(times))]


async def _give(link: Link, make: Callable[[], Any], serves: bool) -> None:
    """`serve` copies an answer that the program still holds, and `send` copies nothing."""
    data = make()
    if serves:
        await link.serve(lambda _: data)
    else:
        async for _ in link:
            await link.send(data)


async def _fetch(link: Link, make: Callable[[], Any], serves: bool) -> list[float]:
    expected, times = make(), []
    for _ in range(TRANSFERS):
        touch_free_memory(NBYTES)
        began = time.perf_counter()
        if not serves:
            await link.send(None)
        got = await (link.request(None) if serves else link.recv())
        times.append(time.perf_counter() - began)
        _check(got, expected)
        del got
    await link.close()
    return _time(times)


def _ours(path: str, make: Callable[[], Any], serves: bool = False) -> Any:
    return ours(path).run(*(partial(side, make=make, serves=serves) for side in (_give, _fetch)))[1]


async def _by_flight(side: Side, location: str, batch_rows: int) -> list[float]:
    import pyarrow
    from pyarrow import flight

    table, times = _table(), []

    class Server(flight.FlightServerBase):
        def do_get(self, context: Any, ticket: Any) -> Any:
            return flight.RecordBatchStream(
                pyarrow.Table.from_batches(table.to_batches(batch_rows))
            )

    if side.is_server:
        with Server(location) as server:
            await side.swap(location.replace(":0", f":{server.port}"))
            await side.swap()
        return []
    with flight.connect(
        await side.swap(), generic_options=[("grpc.enable_http_proxy", 0)]
    ) as client:
        for _ in range(TRANSFERS):
            touch_free_memory(NBYTES)
            began = time.perf_counter()
            got = client.do_get(flight.Ticket(b"")).read_all()
            times.append(time.perf_counter() - began)
            _check(got, table)
            del got
    await side.swap()
    return _time(times)


def _flight(path: str, batch_rows: int) -> Any:
    with TemporaryDirectory() as folder:
        location = f"grpc+unix://{folder}/socket" if path == "host" else "grpc://127.0.0.1:0"
        return run_pair(partial(_by_flight, location=location, batch_rows=batch_rows))[1]


def run(settings: Settings) -> Iterator[Row]:
    for path in settings.paths:
        trials = [partial(_ours, path, make) for make in (_array, _table, _frame)]
        trials.append(partial(_ours, path, _table, serves=True))
        trials += [partial(_flight, path, rows) for rows in (2**13, 2**16)]
        figures = settings.interleave(dict(enumerate(trials)))
        [array], [table], [frame], [served], *flights = figures.values()
        [flight], work = min(flights), f"256 MiB Arrow table, {path}"
        yield Row(work, "ms", table, "one array", array, "at most", 1.3)
        yield Row(work, "ms", table, "Flight", flight, "faster", 2)
        yield Row(f"{work}, served", "ms", served, "Flight", flight, "faster", 2)
        yield Row(f"256 MiB pandas frame, {path}", "ms", frame, "one array", array, "at most", 1.3)
