"""sync.Pipe beside multiprocessing's Pipe and torch's queue, and the CPU of a blocked receive."""

import fcntl
import multiprocessing
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

from msgxfer import sync

from . import message_kinds as kinds
from .blocking_face import DirectLink, ours_blocking
from .contenders import Contender
from .echo import random_bytes
from .messages import Case, trial
from .processes import Side, run_pair
from .report import Row
from .settings import Settings
from .styles import DIRECT

IDLE_SECONDS = 1.0


def video_frame(index: int) -> Any:
    """A window on one long array, so that the stock of them takes little memory."""
    return _VIDEO[index : index + 1080]


_VIDEO = random_bytes(1280 * 1920 * 3).reshape(1280, 1920, 3)

CASES = [
    Case("dict of 4 scalars", kinds.scalars, "faster", 5, style=DIRECT),
    Case("frame dict", kinds.frame, "faster", 5, style=DIRECT),
    Case("environment step", kinds.environment_step, "faster", 5, style=DIRECT),
    Case("dataclass", kinds.request, "faster", 3, style=DIRECT),
    Case("1080p frame", video_frame, "faster", 10, style=DIRECT),
]
TENSOR = Case("small tensor", kinds.small_tensor, "faster", 30, style=DIRECT)


@asynccontextmanager
async def _open_duplex(side: Side, make: Callable[[], Any]) -> AsyncIterator[DirectLink]:
    near, far = make()
    with near, far, await side.swap(far) as given:
        end = near if side.is_server else given
        yield DirectLink(end.send, end.recv)


@asynccontextmanager
async def _open_one_way(side: Side) -> AsyncIterator[DirectLink]:
    far, outgoing = multiprocessing.Pipe(duplex=False)
    with suppress(PermissionError):
        fcntl.fcntl(outgoing, fcntl.F_SETPIPE_SZ, 2**20)
    with far, outgoing, await side.swap(far) as incoming:
        yield DirectLink(outgoing.send, incoming.recv)


@asynccontextmanager
async def _open_queues(side: Side, queues: Any) -> AsyncIterator[DirectLink]:
    yield DirectLink(queues[side.is_server].put, queues[not side.is_server].get)


OURS = Contender("sync.Pipe", partial(_open_duplex, make=sync.Pipe))
THEIRS = [
    Contender("Pipe", partial(_open_duplex, make=multiprocessing.Pipe)),
    Contender("two one-way Pipes", _open_one_way),
]


def _torch_queues() -> Iterator[Contender]:
    import torch.multiprocessing

    context = torch.multiprocessing.get_context("spawn")
    for kind in (context.Queue, context.SimpleQueue):
        yield Contender(f"torch's {kind.__name__}", partial(_open_queues, queues=(kind(), kind())))


def _compare(peers: list[Contender], cases: list[Case], settings: Settings) -> Iterator[Row]:
    times = settings.interleave(
        {each.name: partial(trial, each, cases, settings.seconds) for each in [OURS, *peers]}
    )
    ours = times.pop(OURS.name)
    for index, case in enumerate(cases):
        time, name = min((figures[index], name) for name, figures in times.items())
        yield Row(f"Pipe: {case.name}", "us", ours[index], name, time, "faster", case.target)


async def _idle(side: Side, contender: Contender) -> float:
    """The share of a core that the client's process uses while it waits."""
    async with contender.open(side) as link:
        for number in range(1000):
            link.put(number)
            link.get()
        before = time.process_time()
        if side.is_server:
            time.sleep(IDLE_SECONDS)
            link.put(None)
        else:
            link.get()
        used = time.process_time() - before
        await side.swap()
        return used / IDLE_SECONDS


def run(settings: Settings) -> Iterator[Row]:
    yield from _compare(THEIRS, CASES, settings)
    yield from _compare(list(_torch_queues()), [TENSOR], settings)
    for each in [OURS, *map(ours_blocking, settings.paths)]:
        share = run_pair(partial(_idle, contender=each))[1]
        yield Row(
            f"blocked for 1 s, {each.name}", "ms of CPU", 1000 * share, "", None, "at most", 2
        )
