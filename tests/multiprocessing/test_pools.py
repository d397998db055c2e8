"""`Pool` and `ProcessPoolExecutor`. test_cpython.py holds them to the standard API."""

import concurrent.futures
import itertools
import multiprocessing.pool
import os
import random
import signal
import threading
import time
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.pool import MaybeEncodingError

import psutil
import pytest

import msgxfer.multiprocessing as mp
from tests.multiprocessing.support import PATIENCE, eventually, every_method, kill
from tests.support.data import KiB, MiB, assert_same, pattern

FRAMES = [pattern(size, size) for size in (0, 10, 100 * KiB, 6 * MiB)] * 2


def reverse(frame):
    return frame[::-1]


def die(number=signal.SIGKILL):
    os.kill(os.getpid(), number)


def die_at_three(number):
    return die() if number == 3 else number


def refuse():
    raise LookupError("can't be rebuilt")


class Unloadable:
    def __reduce__(self):
        return refuse, ()


@every_method
def test_a_pool_maps_arrays(context):
    with context.Pool(2, maxtasksperchild=4) as pool:
        assert_same(pool.map(reverse, FRAMES, 2), list(map(reverse, FRAMES)))
        assert_same(list(pool.imap(reverse, FRAMES)), list(map(reverse, FRAMES)))
        pool.close()
        pool.join()


@every_method
def test_an_executor_maps_arrays(context):
    with mp.ProcessPoolExecutor(2, context) as pool:
        assert isinstance(pool, concurrent.futures.ProcessPoolExecutor)
        assert_same(list(pool.map(reverse, FRAMES)), list(map(reverse, FRAMES)))
        assert list(pool.map(abs, range(3000))) == list(range(3000))


@every_method
def test_the_standard_classes_take_our_context(context):
    with multiprocessing.pool.Pool(2, context=context) as pool:
        assert_same(pool.map(reverse, FRAMES), list(map(reverse, FRAMES)))
        pool.imap(abs, range(100_000))
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        assert_same(pool.submit(reverse, FRAMES[3]).result(PATIENCE), reverse(FRAMES[3]))


def test_an_executors_arguments_and_results_both_go_through_shared_memory():
    with mp.ProcessPoolExecutor(1) as pool:
        assert pool.submit(int).result(PATIENCE) == 0
        (worker,) = pool._processes
        parent = psutil.Process()
        before = parent.io_counters().read_chars + psutil.Process(worker).io_counters().read_chars
        pool.submit(reverse, pattern(20 * MiB)).result(PATIENCE)
        after = parent.io_counters().read_chars + psutil.Process(worker).io_counters().read_chars
        assert after - before < 5 * MiB


@every_method
def test_the_task_of_a_killed_worker_fails_and_the_pool_goes_on(context):
    with context.Pool(2) as pool:
        results = [pool.apply_async(die_at_three, (number,)) for number in range(6)]
        with pytest.raises(mp.ProcessError, match=r"signal 9 \(Killed\)"):
            results.pop(3).get(PATIENCE)
        assert [each.get(PATIENCE) for each in results] == [0, 1, 2, 4, 5]
        last = pool.map_async(os._exit, [7])
        pool.close()
        with pytest.raises(mp.ProcessError, match="exited with code 7"):
            last.get(PATIENCE)
        pool.join()


def test_workers_that_are_killed_at_random_fail_one_task_each_at_most(context):
    chance, kills = random.Random(0), 0
    with context.Pool(3) as pool:
        sizes = [chance.choice([1, 1, 200 * KiB]) for _ in range(4000)]
        results = [pool.apply_async(bytes, (size,)) for size in sizes]
        while kills < 20 and not results[-1].ready():
            time.sleep(chance.uniform(0, 0.005))
            for worker in list(pool._pool)[:1]:
                worker.kill()
                kills += 1
        for each in results:
            each.wait(PATIENCE)
        assert 0 < kills >= sum(not each.successful() for each in results)
        for each, size in zip(results, sizes, strict=True):
            assert not each.successful() or len(each.get()) == size


def test_what_cant_travel_fails_only_its_own_task(context):
    with context.Pool(1) as pool:
        for function, arguments, error in [
            (id, (threading.Lock(),), TypeError),
            (threading.Lock, (), MaybeEncodingError),
            (id, (Unloadable(),), LookupError),
            (Unloadable, (), LookupError),
        ]:
            with pytest.raises(error):
                pool.apply_async(function, arguments).get(PATIENCE)
            assert pool.apply_async(abs, (-1,)).get(PATIENCE) == 1


def test_what_an_executor_cant_pickle_fails_only_its_own_future(context):
    with mp.ProcessPoolExecutor(1, context) as pool:
        failing = [pool.submit(id, threading.Lock()) for _ in range(5)]
        failing.append(pool.submit(threading.Lock))
        assert all("cannot pickle" in str(each.exception(PATIENCE)) for each in failing)
        assert pool.submit(abs, -1).result(PATIENCE) == 1
        last = pool.submit(id, threading.Lock())
    assert isinstance(last.exception(0), TypeError)


@pytest.mark.parametrize("delay", [0, 0.01, 0.03])
def test_a_killed_worker_breaks_an_executor_whatever_it_was_copying(context, delay):
    with mp.ProcessPoolExecutor(2, context) as pool:
        futures = [pool.submit(reverse, FRAMES[3]) for _ in range(20)]
        futures += [pool.submit(time.sleep, 100) for _ in range(2)]
        time.sleep(delay)
        next(iter(pool._processes.values())).kill()
        assert isinstance(futures[-1].exception(PATIENCE), BrokenProcessPool)
        for each in futures[:-2]:
            if not isinstance(each.exception(PATIENCE), BrokenProcessPool):
                assert_same(each.result(), reverse(FRAMES[3]))


def linger(frame):
    time.sleep(100)


@pytest.mark.parametrize(("size", "most"), [(10, 1000), (MiB, 10)])
def test_imap_reads_only_a_little_ahead_and_terminate_ends_it(context, size, most):
    count = itertools.count()
    with context.Pool(2) as pool:
        pool.imap(linger, (pattern(size) for _ in count))
        time.sleep(0.2)
    assert 2 < next(count) < most


def abandon_a_pool(report):
    pool = mp.get_context("fork").Pool(2)
    report.put([worker.pid for worker in pool._pool])
    time.sleep(100)


def abandon_an_executor(report):
    pool = mp.ProcessPoolExecutor(2, mp.get_context("fork"))
    pool.submit(int).result()
    report.put(list(pool._processes))
    time.sleep(100)


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("program", [abandon_a_pool, abandon_an_executor])
def test_workers_exit_when_their_pools_process_is_killed(context, start, program):
    report = context.Queue()
    parent = start(program, report)
    workers = report.get(timeout=PATIENCE)
    kill(parent)
    eventually(lambda: all(map(has_exited, workers)))
