"""A process that is killed or stopped, at any moment, holds up no other."""

import os
import random
import signal
import time
from queue import Empty

import pytest

from tests.multiprocessing.kills import Round, queues
from tests.multiprocessing.support import (
    PATIENCE,
    eventually,
    finished,
    held_by,
    in_pieces,
    kill,
    stop_in_mid_item,
    wait_until_stopped,
)
from tests.support.data import KiB, assert_same
from tests.sync.support import assert_uses_no_cpu, waiting


@pytest.mark.parametrize("seed", range(3))
def test_kills_at_random(seed):
    chance, queue = random.Random(seed), queues()[seed]
    outcomes = [Round(queue, chance).play() for _ in range(8)]
    assert sum(got for _, got, _ in outcomes) > 0
    eventually(lambda: held_by(queue._reader) < 256 * KiB)


def churn(queue):
    while True:
        queue.put(b"x" * 30_000)
        queue.get()


def test_the_counts_survive_kills_under_the_lock(context, start):
    """Copying these items under the lock is a large part of what the victim does."""
    queue = context.Queue()
    for attempt in range(30):
        queue.put(b"x" * 30_000)
        victim = start(churn, queue)
        time.sleep(0.004 + attempt * 1e-5)
        kill(victim)
        count = queue.qsize()
        assert count in (1, 2)
        assert [queue.get_nowait() for _ in range(count)] == [b"x" * 30_000] * count
        with pytest.raises(Empty):
            queue.get_nowait()


def test_an_idle_consumers_death_takes_nothing(context, start, threads):
    queue = context.Queue()
    for number in range(4):
        victim = start(queue.get)
        time.sleep(0.03)
        getting = waiting(threads.submit(queue.get), 0.01)
        victim.kill()  # It is still first in line to be woken.
        queue.put(number)
        assert getting.result(PATIENCE) == number


def test_a_stopped_producer_holds_up_no_later_item(context, start, threads):
    queue = context.Queue()
    getting = threads.submit(queue.get)
    producer = start(stop_in_mid_item, queue.put, in_pieces())
    wait_until_stopped(producer)
    assert queue.empty()
    assert_uses_no_cpu()
    queue.put("later")
    assert getting.result(PATIENCE) == "later"
    with pytest.raises(Empty):
        queue.get(timeout=0.01)
    os.kill(producer.pid, signal.SIGCONT)
    assert_same(queue.get(timeout=PATIENCE), in_pieces())
    assert finished(producer)


def test_a_stopped_consumer_holds_up_no_later_item(context, start):
    queue = context.Queue()
    queue.put(in_pieces())
    queue.put("later")
    wait_until_stopped(start(stop_in_mid_item, queue.get))
    assert queue.get_nowait() == "later" and queue.empty()


@pytest.mark.parametrize("victim", ["producer", "consumer"])
def test_a_kill_in_mid_item_frees_its_place_and_its_memory(context, start, threads, victim):
    queue = context.JoinableQueue(1)
    if victim == "producer":
        process = start(stop_in_mid_item, queue.put, in_pieces())
    else:
        queue.put(in_pieces())
        process = start(stop_in_mid_item, queue.get)
    wait_until_stopped(process)
    assert queue.full()
    joining, putting = threads.submit(queue.join), waiting(threads.submit(queue.put, "next"))
    kill(process)
    putting.result(PATIENCE)
    assert queue.get_nowait() == "next" and queue.empty()
    queue.task_done()
    joining.result(PATIENCE)
    eventually(lambda: held_by(queue._reader) < 256 * KiB)
