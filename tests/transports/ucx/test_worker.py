"""A worker's waiting, against a peer that makes progress only when the test says so."""

import asyncio
import contextlib
import select
import time

import numpy as np
import pytest

from msgxfer.runtime.asyncio_reactor import AsyncioReactor
from msgxfer.transports.ucx import worker
from msgxfer.transports.ucx.library import Context
from msgxfer.transports.ucx.worker import Worker
from tests.support.data import KiB, assert_same, pattern
from tests.support.tasks import assert_uses_no_cpu, until

MORE_THAN_A_QUEUE_HOLDS = 1000
LESS_THAN_TWO_QUEUES_HOLD = 300


class ObservedReactor(AsyncioReactor):
    """Shows what the worker is waiting for."""

    descriptor = timer = None
    is_watching = False

    def watch_reads(self, descriptor, callback):
        self.descriptor, self.is_watching = descriptor, callback is not None
        super().watch_reads(descriptor, callback)

    def call_later(self, seconds, callback):
        self.timer = super().call_later(seconds, callback)
        return self.timer


@pytest.fixture
async def reactor():
    return ObservedReactor(asyncio.get_running_loop())


@pytest.fixture
async def workers(monkeypatch, reactor):
    monkeypatch.setenv("UCX_TLS", "tcp,sysv")
    context = Context(is_loopback=True)
    with contextlib.closing(asyncio.new_event_loop()) as loop_that_never_runs:
        ours = Worker(context, reactor)
        theirs = Worker(context, AsyncioReactor(loop_that_never_runs))
        with contextlib.closing(ours), contextlib.closing(theirs):
            ours.connect(theirs.address, theirs.tag)
            theirs.connect(ours.address, ours.tag)
            await deliver(ours, [ours.send(pattern(KiB))], theirs)
            yield ours, theirs


async def deliver(ours, sends, theirs):
    """Play the peer's part until the sends have ended. Only the loop works for our side."""
    receives = []

    def has_all_ended():
        while theirs.progress():
            pass
        while (size := theirs.next_size()) is not None:
            receives.append(theirs.receive(np.zeros(size, np.uint8)))
        return all(map(ours.has_ended, sends)) and all(map(theirs.has_ended, receives))

    ours.rest()
    await until(has_all_ended)
    assert_same([each.memory for each in receives], [each.memory for each in sends])


async def test_a_wake_up_that_ucx_wont_clear_uses_no_cpu(workers, reactor):
    """While its peer's queue is full, UCX refuses to sleep and leaves its descriptor readable."""
    ours, theirs = workers
    await asyncio.sleep(0.01)
    theirs.send(pattern(KiB))
    sends = [ours.send(pattern(KiB, seed)) for seed in range(MORE_THAN_A_QUEUE_HOLDS)]
    ours.rest()
    await asyncio.sleep(0.1)
    assert select.select([reactor.descriptor], [], [], 0)[0]
    await assert_uses_no_cpu()

    await deliver(ours, sends, theirs)


async def test_polling_ends_a_long_stall_and_then_the_descriptor_takes_over(
    workers, reactor, monkeypatch
):
    ours, theirs = workers
    for seed in range(LESS_THAN_TWO_QUEUES_HOLD):
        ours.send(pattern(KiB, seed))
    ours.rest()
    await until(lambda: not reactor.is_watching)
    # Even an hour's stall must leave the next poll near.
    monkeypatch.setattr(worker, "monotonic", lambda: time.monotonic() + 3600)
    ours.rest()

    while theirs.progress():
        pass
    await until(lambda: reactor.is_watching and reactor.timer.cancelled())
    # There is no polling now, so only the descriptor can tell of this one.
    woken = asyncio.Event()
    ours.on_progress = woken.set
    theirs.send(pattern(KiB))
    await until(woken.is_set)
