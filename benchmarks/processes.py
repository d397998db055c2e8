"""Runs the two sides of a measurement, each in a fresh process."""

import asyncio
import multiprocessing
import os
import time
import traceback
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

TIME_LIMIT = 60.0
UVLOOP_VARIABLE = "MSGXFER_BENCH_UVLOOP"


class MeasurementFailed(Exception):
    """A side raised, died or hung."""


@dataclass(frozen=True)
class Side:
    """One of the two processes. Its pipe to the other is for setting up, and is never timed."""

    is_server: bool
    pipe: Connection

    async def swap(self, value: object = None) -> Any:
        """Wait for the other side to get here, and exchange a value with it."""
        self.pipe.send(value)
        loop = asyncio.get_running_loop()
        readable = asyncio.Event()
        loop.add_reader(self.pipe, readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(self.pipe)
        return self.pipe.recv()


Program = Callable[[Side], Awaitable[Any]]


def run_pair(
    program: Program, *, env: Mapping[str, str] | None = None, one_core: bool = False
) -> tuple[Any, Any]:
    """Run `program` as a server and as a client, and return their results in that order."""
    context = multiprocessing.get_context("spawn")
    processes, outcomes = [], []
    try:
        for is_server, pipe in zip((True, False), context.Pipe(), strict=True):
            outcome, report = context.Pipe(duplex=False)
            arguments = (program, Side(is_server, pipe), env or {}, one_core, report)
            process = context.Process(target=_run_side, args=arguments)
            process.start()
            report.close()
            processes.append(process)
            outcomes.append(outcome)
        server_result, client_result = _collect(outcomes)
        for process in processes:
            process.join(2)
        return server_result, client_result
    finally:
        for process in processes:
            process.kill()
            process.join()


def _collect(outcomes: list[Connection]) -> list[Any]:
    deadline = time.monotonic() + TIME_LIMIT
    results: dict[Connection, Any] = {}
    while pending := [outcome for outcome in outcomes if outcome not in results]:
        if not wait(pending, deadline - time.monotonic()):
            raise MeasurementFailed(f"no result within {TIME_LIMIT:.0f} s")
        for outcome in filter(lambda each: each.poll(), pending):
            try:
                results[outcome] = outcome.recv()
            except EOFError:
                raise MeasurementFailed("a process died") from None
            if isinstance(results[outcome], MeasurementFailed):
                raise results[outcome]
    return [results[outcome] for outcome in outcomes]


def _run_side(
    program: Program, side: Side, env: Mapping[str, str], one_core: bool, report: Connection
) -> None:
    os.environ.update(env)
    if one_core:
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    loop_factory = None
    if os.environ.get(UVLOOP_VARIABLE):
        import uvloop

        loop_factory = uvloop.new_event_loop

    async def run() -> None:
        try:
            report.send(await program(side))
        except Exception:
            report.send(MeasurementFailed(traceback.format_exc()))

    with asyncio.Runner(loop_factory=loop_factory) as runner:
        runner.run(run())
