"""Without memory or descriptors, a call fails clearly and loses nothing."""

import resource
from concurrent.futures.process import BrokenProcessPool

import numpy as np
import pytest

import msgxfer.multiprocessing as mp
from tests.faults.shortages import allocator_reserve_used_up, descriptors_left, limited, memory_left
from tests.multiprocessing.support import PATIENCE, finished, held_by
from tests.support.data import KiB, MiB, assert_same, pattern
from tests.support.leaks import open_descriptors

HUGE = 256 * MiB


def run_short_of_descriptors():
    before = open_descriptors()
    for make in (mp.Queue, mp.Pipe, mp.Pool):
        for count in range(3):
            with descriptors_left(count), pytest.raises(OSError, match="ulimit -n"):
                make()
    assert open_descriptors() == before
    queue = mp.Queue()
    with descriptors_left(0):
        queue.put(pattern(10 * MiB))
        got = queue.get()
    assert_same(got, pattern(10 * MiB))


def put_without_memory():
    queue, huge = mp.Queue(2), np.zeros(HUGE, np.uint8)
    queue.put("before")
    with memory_left(40 * MiB), pytest.raises(MemoryError, match="for the queue"):
        queue.put(huge)
    assert held_by(queue._reader) < 256 * KiB
    queue.put_nowait("after")
    assert [queue.get(), queue.get()] == ["before", "after"]


def get_without_memory():
    queue = mp.Queue()
    for item in (np.ones(HUGE // 2, np.uint8), {b"x" * (HUGE // 2)}):
        queue.put(item)
        with allocator_reserve_used_up(), memory_left(40 * MiB), pytest.raises(MemoryError):
            queue.get()
        assert_same(queue.get_nowait(), item)


def run_under_a_file_size_limit():
    with limited(resource.RLIMIT_FSIZE, 100 * KiB), pytest.raises(OSError, match="ulimit -f"):
        mp.Queue()
    with limited(resource.RLIMIT_FSIZE, MiB):
        a, b = mp.Pipe()
        with pytest.raises(OSError, match=r"ulimit -f\) of 1048576 bytes"):
            a.send(pattern(MiB))
        for _ in range(10):
            a.send(pattern(300 * KiB))
            assert_same(b.recv(), pattern(300 * KiB))


def starve_this_worker():
    global _shortage
    _shortage = memory_left(HUGE + 100 * MiB)
    _shortage.__enter__()


def give_a_pool_more_than_it_can_hold():
    """The worker has address space for the queue, but not for its own copy as well."""
    with mp.get_context("fork").Pool(1, starve_this_worker) as pool:
        with pytest.raises(MemoryError):
            pool.apply_async(len, (np.zeros(HUGE - 10 * MiB, np.uint8),)).get(PATIENCE)
        assert pool.apply_async(abs, (-1,)).get(PATIENCE) == 1


def take_a_result_that_cant_be_mapped():
    context = mp.get_context("fork")
    with context.Pool(1) as pool, mp.ProcessPoolExecutor(1, context) as executor:
        executor.submit(int).result(PATIENCE)
        with memory_left(100 * MiB):
            with pytest.raises(MemoryError):
                pool.apply_async(bytes, (HUGE,)).get(PATIENCE)
            assert isinstance(executor.submit(bytes, HUGE).exception(PATIENCE), BrokenProcessPool)
            pool.terminate()


@pytest.mark.parametrize("context", ["forkserver"], indirect=True)
@pytest.mark.parametrize(
    "program",
    [
        run_short_of_descriptors,
        put_without_memory,
        get_without_memory,
        run_under_a_file_size_limit,
        give_a_pool_more_than_it_can_hold,
        take_a_result_that_cant_be_mapped,
    ],
)
def test_in_a_process_of_its_own(start, program):
    assert finished(start(program))
