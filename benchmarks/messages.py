"""Ping-pong of everyday messages whose values change, beside MPI, Pipe and iceoryx2."""

import functools
import gc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from msgxfer.cli.units import format_number

from . import message_kinds as kinds
from . import styles
from .blocking_face import ours_blocking
from .blocking_peers import PEERS
from .contenders import Contender, Link, ours
from .echo import time_messages
from .report import Row, print_table
from .settings import Settings
from .small_arrays import make_dict

DISTINCT_MESSAGES = 200
SAMPLED_MESSAGES = 8
VARIANT_TARGET = 1.3
MPI = PEERS["mpi"].name

Times = dict[str, dict[str, float]]  # Microseconds, by contender and case.


@dataclass(frozen=True)
class Case:
    name: str
    make: kinds.Maker
    goal: Literal["faster", "at most"] = "at most"
    target: float | None = None  # On one host.
    baseline: "Case | None" = None  # msgxfer's own figure to judge it against, instead of MPI's.
    style: styles.Style = styles.PLAIN
    is_for_peers: bool = True

    def variant(self, how: str, style: styles.Style, make: kinds.Maker | None = None) -> "Case":
        name, make = f"{self.name}, {how}", make or self.make
        return Case(name, make, "at most", VARIANT_TARGET, self, style, is_for_peers=False)

    def and_tagged(self) -> list["Case"]:
        return [self, self.variant("tagged", styles.TAGGED)]


FRAME = Case("frame dict", kinds.frame, "faster", 2)
DATACLASS = Case("dataclass", kinds.request, "faster", 2)
ARRAY = Case("small array", kinds.small_array)
ARRAY_WITH_TORCH = Case("small array, torch loaded", kinds.small_array, is_for_peers=False)

# A group shares a pair of processes. Groups are short, so that what is compared is close in time.
GROUPS = [
    [
        *Case("64 bytes", kinds.short_bytes, "at most", 1.3).and_tagged(),
        *Case("dict of 4 scalars", kinds.scalars, "at most", 1.3).and_tagged(),
        *FRAME.and_tagged(),
        FRAME.variant("recv_any", styles.RECV_ANY),
        FRAME.variant("async for", styles.ASYNC_FOR),
    ],
    [
        *Case("environment step", kinds.environment_step, "faster", 2).and_tagged(),
        *Case("3 arrays of changing lengths", kinds.ragged_arrays, "faster", 2).and_tagged(),
        *DATACLASS.and_tagged(),
        Case("pydantic model", kinds.model_request, "at most", 1.5, DATACLASS, is_for_peers=False),
        Case("attrs class", kinds.attrs_request, "at most", 1.5, DATACLASS, is_for_peers=False),
    ],
    [
        *Case("dict of 200 arrays", make_dict, "faster", 3).and_tagged(),
        *Case("list of 1,000 tuples", kinds.small_tuples, "at most", 1).and_tagged(),
        ARRAY,
        ARRAY.variant("recv_into", styles.RECV_INTO),
        ARRAY.variant("unpickled", styles.OWN_REPLIES, kinds.unpickled_array),
    ],
    [
        *Case("small tensor", kinds.small_tensor, "at most", 3, ARRAY_WITH_TORCH).and_tagged(),
        ARRAY_WITH_TORCH,
        *Case("dict of 2 tensors", kinds.two_tensors, "at most", 5, ARRAY_WITH_TORCH).and_tagged(),
    ],
]
CASES = [case for group in GROUPS for case in group]


@functools.lru_cache(maxsize=1)
def _build(make: kinds.Maker) -> list[Any]:
    messages = [make(index) for index in range(DISTINCT_MESSAGES)]
    gc.freeze()  # No contender should pay for the collector's walks through the stock.
    return messages


async def _serve(link: Link, cases: Sequence[Case]) -> None:
    for case in cases:
        case.make(0)  # Imports what the message needs, while the client does.
        if case.style.echo_takes_messages:
            await case.style.echo(link, _build(case.make))
        else:
            await case.style.echo(link)


async def _time_case(link: Link, case: Case, seconds: float) -> float:
    timer, messages = case.style.timer, _build(case.make)
    # A batch checks only its last reply, so end one on each of the first few messages.
    for count in range(1, SAMPLED_MESSAGES + 1):
        await timer(link, messages, count)
    [times] = await time_messages(link, [lambda: messages], seconds, timer)
    return float(np.median(times)) * 1e6


async def _time_cases(link: Link, cases: Sequence[Case], seconds: float) -> list[float]:
    return [await _time_case(link, case, seconds) for case in cases]


def trial(contender: Contender, cases: Sequence[Case], seconds: float) -> list[float]:
    client = partial(_time_cases, cases=cases, seconds=seconds)
    return list(contender.run(partial(_serve, cases=cases), client)[1])


def _entrants(group: list[Case], settings: Settings) -> Iterator[tuple[Contender, list[Case]]]:
    """In an order that puts each figure next to those that it is judged against."""
    plain = [case for case in group if case.is_for_peers]
    for path in sorted(settings.paths, reverse=True):
        yield ours_blocking(path), [replace(case, style=styles.DIRECT) for case in plain]
        yield ours(path), group
    if "host" in settings.paths:
        cases = [replace(case, style=styles.BLOCKING) for case in plain]
        yield from ((peer, cases) for name, peer in PEERS.items() if name in settings.peers)


def measure(settings: Settings) -> Times:
    times: Times = {}
    seconds = settings.seconds / 2  # There are many figures, and their trips are short.
    for group in GROUPS:
        entrants = list(_entrants(group, settings))
        medians = settings.interleave(
            {each.name: partial(trial, each, cases, seconds) for each, cases in entrants}
        )
        for each, cases in entrants:
            names = [case.name for case in cases]
            times.setdefault(each.name, {}).update(zip(names, medians[each.name], strict=True))
    return times


def judge(times: Times, paths: Sequence[str]) -> Iterator[Row]:
    for path in paths:
        own = times[ours(path).name]
        for case in CASES:
            row = partial(Row, f"{case.name}, {path}", "us", own[case.name])
            target = case.target if path == "host" else None
            if case.baseline:
                yield row(case.baseline.name, own[case.baseline.name], case.goal, target)
            elif target and MPI in times:
                yield row(MPI, times[MPI][case.name], case.goal, target)
        for name, time in times[ours_blocking(path).name].items():
            yield Row(f"{name}, blocking, {path}", "us", time, "asyncio", own[name], "at most", 1)


def print_times(times: Times) -> None:
    lines = [
        [name, *(format_number(each[name]) if name in each else "" for each in times.values())]
        for name in (case.name for case in CASES)
    ]
    print_table([["One way, us", *times], *lines])
