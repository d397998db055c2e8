"""Peak extra resident memory of each side while a 1 GiB array crosses."""

import re
from collections.abc import Awaitable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from .contenders import Link, ours
from .echo import check_equal
from .report import Row
from .settings import Settings

ROWS, COLUMNS = 1 << 14, 1 << 13  # 1 GiB of int64.
GIB = 1 << 30


def _status_bytes(field: str) -> int:
    [kib] = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(kib) << 10


class PeakMemory:
    def __init__(self) -> None:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        self._before = _status_bytes("VmRSS")

    def growth(self) -> int:
        return _status_bytes("VmHWM") - self._before


async def _extra_gib(link: Link, call: Awaitable[Any]) -> tuple[Any, float]:
    peak = PeakMemory()
    await link.send("ready", tag="ready")
    await link.recv("ready")
    result = await call
    return result, peak.growth() / GIB


def _zeros(strided: bool) -> Any:
    """An array whose pages are resident already. A strided one is every other column of a grid."""
    step = 2 if strided else 1
    return np.full((ROWS, COLUMNS * step), 0, np.int64)[:, ::step]


def _row(index: int) -> Any:
    return np.arange(index * COLUMNS, (index + 1) * COLUMNS)


async def _send(link: Link, strided: bool) -> float:
    array = _zeros(strided)
    for index in range(ROWS):
        array[index] = _row(index)
    return (await _extra_gib(link, link.send(array)))[1]


async def _receive(link: Link, strided: bool) -> float:
    call = link.recv_into(_zeros(strided)) if strided else link.recv()
    array, extra = await _extra_gib(link, call)
    for index in range(ROWS):
        check_equal(array[index], _row(index))
    return extra


def run(settings: Settings) -> Iterator[Row]:
    cases = [(False, "contiguous", "recv", 1.1), (True, "strided", "recv_into", 0.1)]
    for path in settings.paths:
        for strided, layout, call, limit in cases:
            received, sent = ours(path).run(
                partial(_receive, strided=strided), partial(_send, strided=strided)
            )
            work = f"extra memory, {path}, {layout}"
            yield Row(f"{work} send", "GiB", sent, goal="at most", target=0.1)
            yield Row(f"{work} {call}", "GiB", received, goal="at most", target=limit)
