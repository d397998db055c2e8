"""A kill after each store that a call makes to the queue's state.

Random kills almost never land between two neighbouring stores, so these step through the call as a
debugger does.
"""

import ctypes
import itertools
import mmap
import os
import select
import signal
from functools import partial

import pytest

import msgxfer.multiprocessing as mp
from msgxfer.options import MAX_SIZE
from msgxfer.queues import trimming
from tests.multiprocessing.support import held_by
from tests.support.data import KiB, pattern

TRACE_ME, SINGLE_STEP = 0, 9
BLOCK = 64 * KiB
FIRST_BLOCK = 9 * BLOCK
SMALL, LARGE, LARGER = b"small", pattern(33 * KiB).tobytes(), pattern(200 * KiB).tobytes()

ptrace = ctypes.CDLL(None).ptrace


@pytest.fixture(autouse=True)
def _nothing_else_going_on(monkeypatch):
    """Stepping is also several times quicker on one core."""
    monkeypatch.setattr(trimming, "watch", id)
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    yield
    os.sched_setaffinity(0, cores)


def state_of(memory):
    """The lanes and the bitmap, and the start of the first few blocks."""
    starts = range(FIRST_BLOCK, FIRST_BLOCK + 6 * BLOCK, BLOCK)
    return [memory[: 2 * KiB], *[memory[start : start + 192] for start in starts]]


def kill_after_stores(count, queue, call):
    """Return False if the call ended first."""
    if not (child := os.fork()):
        try:
            if not ptrace(TRACE_ME, 0, None, None):
                os.kill(os.getpid(), signal.SIGSTOP)
                call()
        finally:
            os._exit(0)
    if not os.WIFSTOPPED(os.waitpid(child, 0)[1]):
        pytest.skip("this system doesn't let a process trace its child")
    with mmap.mmap(queue._counts.memory.descriptor, FIRST_BLOCK + 6 * BLOCK) as memory:
        state = state_of(memory)
        while count:
            ptrace(SINGLE_STEP, child, None, None)
            if not os.WIFSTOPPED(os.waitpid(child, 0)[1]):
                return False
            before, state = state, state_of(memory)
            count -= state != before
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    return True


def put(queue, data):
    return partial(queue._writer._port.put, [data], 0, len(data), 0, 0, None)


def get(queue):
    return partial(queue._reader._port.get, None, False, None, MAX_SIZE)


def trim(queue):
    return partial(queue._reader._port.memory.trim, True)


def drain(queue):
    count = queue.qsize()
    taken = [queue._reader.recv_bytes() for _ in range(count)]
    assert not queue._reader.poll()
    return taken


def unfinished(queue):
    return sum(iter(queue._counts.finish_task, False))


def assert_is_sound(queue):
    """Its descriptor, its places and its memory are as if nobody had died."""
    for _ in range(2):
        items = [SMALL, LARGER, LARGE]
        for data in items:
            assert not queue.full()
            queue._writer.send_bytes(data)
        assert queue.full() and select.select([queue._reader], [], [], 0)[0]
        assert drain(queue) == items and not select.select([queue._reader], [], [], 0)[0]
    trim(queue)()
    assert held_by(queue._reader) < 256 * KiB


CASES = {
    "put into a new batch": ([LARGE], partial(put, data=SMALL), [LARGE, SMALL]),
    "put into a batch": ([SMALL], partial(put, data=b"next"), [SMALL, b"next"]),
    "put a large item": ([SMALL], partial(put, data=LARGE), [SMALL, LARGE]),
    "get from a batch": ([SMALL, b"next"], get, [b"next"]),
    "get a batch's last": ([SMALL], get, []),
    "get a large item": ([LARGE, SMALL], get, [SMALL]),
    "move a batch down": ([SMALL], trim, [SMALL]),
}


@pytest.mark.parametrize("case", CASES)
def test_a_kill_leaves_the_queue_as_before_the_call_or_as_after_it(case):
    if "large" in case and not os.environ.get("MSGXFER_TEST_EVERYTHING"):
        pytest.skip("stepping through a copy is slow: set MSGXFER_TEST_EVERYTHING=1")
    before, make_call, after = CASES[case]
    outcomes = []
    for stores in itertools.count(1):
        queue = mp.JoinableQueue(3)
        queue._reader.fileno()
        # This has the pages made, and leaves the rest at a high address.
        queue._writer.send_bytes(LARGER)
        for data in before:
            queue._writer.send_bytes(data)
        queue._reader.recv_bytes()
        queue.task_done()
        was_killed = kill_after_stores(stores, queue, make_call(queue))
        outcomes.append(drain(queue))
        assert outcomes[-1] in (before, after)
        assert len(outcomes[-1]) <= unfinished(queue) <= max(len(before), len(outcomes[-1]))
        assert_is_sound(queue)
        if not was_killed:
            break
    assert len(outcomes) > 8 and (outcomes[0], outcomes[-1]) == (before, after)
