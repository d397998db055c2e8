"""Round trips on one Dask comm, beside tcp://."""

import asyncio
import statistics
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from .echo import FEWEST_TRIPS, WARM_UP_TRIPS, check_equal, random_bytes
from .processes import Side, run_pair
from .report import Row
from .settings import Settings

SCHEMES = ("msgxfer", "tcp")
HEARTBEAT = {"op": "heartbeat", "status": "running", "now": 1.5e9, "reply": True}
NBYTES = 64 << 20


def _marked(message: dict[str, Any]) -> dict[str, Any]:
    from distributed.protocol import to_serialize

    return {"array": to_serialize(message["array"])} if "array" in message else message


async def _time_trips(comm: Any, message: dict[str, Any], seconds: float) -> float:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < WARM_UP_TRIPS + FEWEST_TRIPS or time.perf_counter() < deadline:
        start = time.perf_counter()
        await comm.write(_marked(message))
        reply = await comm.read()
        times.append(time.perf_counter() - start)
    if "array" in message:
        check_equal(reply, message)
    elif reply != message:
        raise AssertionError(f"{reply} came back for {message}")
    return statistics.median(times[WARM_UP_TRIPS:])


async def _bounce(scheme: str, seconds: float, side: Side) -> list[float]:
    """Both comms have Dask's defaults, as a worker's do."""
    from distributed.comm import connect, listen

    if side.is_server:
        comms: asyncio.Queue[Any] = asyncio.Queue()
        async with listen(f"{scheme}://127.0.0.1:0", comms.put) as listener:
            await side.swap(listener.contact_address)
            comm = await comms.get()
        while message := await comm.read():
            await comm.write(_marked(message))
        times = []
    else:
        comm = await connect(await side.swap())
        messages = [HEARTBEAT, {"array": random_bytes(NBYTES)}]
        times = [await _time_trips(comm, message, seconds) for message in messages]
        await comm.write(None)
    await comm.close()
    return times


def _measure(scheme: str, seconds: float) -> list[float]:
    return run_pair(partial(_bounce, scheme, seconds))[1]


def run(settings: Settings) -> Iterator[Row]:
    ours, theirs = settings.interleave(
        {scheme: partial(_measure, scheme, 2 * settings.seconds) for scheme in SCHEMES}
    ).values()
    for what, target, own, tcp in zip(("small", "64 MiB"), (1.5, 3), ours, theirs, strict=True):
        yield Row(
            f"Dask comm round trip, {what}", "us", own * 1e6, "tcp://", tcp * 1e6, target=target
        )
