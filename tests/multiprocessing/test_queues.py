"""Queues: the standard API, and what they promise beyond it. test_kills.py has the kills."""

import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import threading
import time
from queue import Empty, Full

import numpy as np
import pytest

import msgxfer.multiprocessing as mp
from msgxfer.queues import items
from tests.multiprocessing.support import (
    PATIENCE,
    eventually,
    every_method,
    finished,
    held_by,
    in_pieces,
)
from tests.support import commands
from tests.support.data import KiB, MiB, assert_same, pattern
from tests.sync.support import assert_uses_no_cpu, waiting

KINDS = ["Queue", "JoinableQueue", "SimpleQueue"]


def test_it_has_every_standard_name_and_changes_none():
    assert set(multiprocessing.__all__) < set(mp.__all__)
    replaced = {"Pipe", "Pool", "get_context", *KINDS}
    for name in multiprocessing.__all__:
        assert (getattr(mp, name) is getattr(multiprocessing, name)) == (name not in replaced)
    assert mp.connection is multiprocessing.connection
    assert mp.pool.ThreadPool and mp.shared_memory.SharedMemory and not hasattr(mp, "nothing")
    assert type(multiprocessing.SimpleQueue()).__module__ == "multiprocessing.queues"
    assert all(isinstance(getattr(mp, kind)(), getattr(mp.queues, kind)) for kind in KINDS)


def test_contexts_follow_the_start_method():
    program = """if True:
        import multiprocessing, msgxfer.multiprocessing as mp
        assert mp.get_start_method(allow_none=True) is None
        mp.set_start_method("spawn")
        context = mp.get_context()
        assert isinstance(context, multiprocessing.context.BaseContext)
        other = context.get_context("fork")
        print(context.get_start_method(), other.get_start_method(), type(other.Queue()).__module__)
    """
    output = commands.output_of(commands.run("-c", program))
    assert output == "spawn fork msgxfer.multiprocessing._queues\n"
    with pytest.raises(ValueError, match="cannot find context"):
        mp.get_context("thread")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [10, 100 * KiB, 5 * MiB])
def test_put_takes_its_copy_and_shows_at_once(kind, size):
    queue, values = getattr(mp, kind)(), pattern(size)
    assert queue.empty()
    queue.put({"values": values})
    values[:] = 0
    assert not queue.empty() and (kind == "SimpleQueue" or queue.qsize() == 1)
    assert_same(queue.get(), {"values": pattern(size)})
    assert queue.empty()


def test_what_cant_travel_raises_in_put_and_takes_no_place():
    queue = mp.JoinableQueue(1)
    with pytest.raises(TypeError, match=r"cannot pickle '_thread\.lock'"):
        queue.put([pattern(MiB), threading.Lock()])
    assert queue.empty() and not queue.full()
    queue.join()
    queue.put_nowait(range(3))
    assert queue.get_nowait() == range(3)


def test_sizes_around_every_boundary_keep_their_order():
    queue = mp.Queue()
    edges = [0, 4 * KiB, 32 * KiB, 64 * KiB, 128 * KiB, 1472 * KiB, 2 * MiB]
    sizes = [edge + step for edge in edges for step in range(-260, 20, 7) if edge + step >= 0]
    np.random.default_rng(0).shuffle(sizes)
    for first in range(0, len(sizes), 20):
        batch = sizes[first : first + 20]
        for size in batch:
            queue.put(pattern(size, size))
        assert queue.qsize() == len(batch)
        for size in batch:
            assert_same(queue.get_nowait(), pattern(size, size))


def put_all(queue, values):
    for item in values:
        queue.put(item)


@every_method
def test_items_outlive_the_processes_that_put_them(context, start):
    values = [*range(3000), pattern(40 * MiB), {1}, b"x" * MiB]
    queues = [getattr(context, kind)() for kind in KINDS]
    assert all(map(finished, [start(put_all, queue, values) for queue in queues]))
    for queue in queues:
        assert_same([queue.get() for _ in values], values)
        assert queue.empty()


def relay(tasks, results):
    for item in iter(tasks.get, None):
        results.put(item)


def numbered(producer):
    return [(producer, index, pattern(index % 50 * 2 * KiB, index)) for index in range(300)]


@every_method
def test_many_processes_and_threads_at_each_end(context, start, threads):
    tasks, results = context.Queue(5), context.Queue()
    relays = [start(relay, tasks, results) for _ in range(2)]
    relaying = [threads.submit(relay, tasks, results) for _ in range(2)]
    for putting in [threads.submit(put_all, tasks, numbered(each)) for each in range(4)]:
        putting.result(PATIENCE)
    put_all(tasks, [None] * 4)
    assert all(map(finished, relays)) and not any(each.result(PATIENCE) for each in relaying)
    got = sorted((results.get_nowait() for _ in range(1200)), key=lambda item: item[:2])
    assert_same(got, [item for producer in range(4) for item in numbered(producer)])
    assert results.empty()


def test_maxsize_and_timeouts(threads):
    queue = mp.Queue(2)
    for call in (queue.get_nowait, lambda: queue.get(True, -1), lambda: queue.get(False, 100)):
        with pytest.raises(Empty):
            call()
    put_all(queue, [pattern(MiB), 1])
    began = time.monotonic()
    with pytest.raises(Full):
        queue.put(2, timeout=0.05)
    assert queue.full() and time.monotonic() - began >= 0.05
    puts = [waiting(threads.submit(queue.put, each)) for each in (2, 3)]
    assert_uses_no_cpu()
    assert_same([queue.get(), queue.get()], [pattern(MiB), 1])
    assert [each.result(PATIENCE) for each in puts] == [None, None]
    assert {queue.get(), queue.get()} == {2, 3}
    assert not mp.Queue(-1).full()
    with pytest.raises(TypeError):
        queue.get(timeout="1")


def test_join_waits_for_every_task(threads):
    queue = mp.JoinableQueue()
    put_all(queue, [1, pattern(MiB)])
    joins = [threads.submit(queue.join) for _ in range(2)]
    for _ in range(2):
        queue.get()
        waiting(joins[0])
        queue.task_done()
    queue.put("a later task")
    assert [each.result(PATIENCE) for each in joins] == [None, None]
    queue.task_done()
    with pytest.raises(ValueError, match="too many times"):
        queue.task_done()


def test_counting_and_joining_work_after_close(context, start):
    queue = context.JoinableQueue(1)
    go = context.Event()
    start(lambda: (go.wait(), queue.get(), queue.task_done()))
    queue.put(1)
    queue.close()
    queue.join_thread()
    assert (queue.qsize(), queue.empty(), queue.full()) == (1, False, True)
    go.set()
    queue.join()
    assert queue.empty()


def test_a_waiting_get_uses_no_cpu_and_closing_ends_it(threads):
    queue = mp.Queue()
    gets = [threads.submit(queue.get) for _ in range(4)]
    assert_uses_no_cpu()
    queue.close()
    assert all(isinstance(each.exception(PATIENCE), OSError | EOFError) for each in gets)
    for call in (queue.get, lambda: queue.put(1)):
        with pytest.raises(ValueError, match="is closed"):
            call()


def test_an_emptied_queue_gives_its_memory_back():
    before = set(os.listdir("/dev/shm"))
    queue = mp.Queue()
    for values in ([pattern(20 * MiB)] * 3, [b"x" * 1000] * 30_000):
        put_all(queue, values)
        assert held_by(queue._reader) > 25 * MiB and set(os.listdir("/dev/shm")) <= before
        for item in values:
            assert_same(queue.get(), item)
        eventually(lambda: held_by(queue._reader) < 256 * KiB)
    eventually(lambda: "msgxfer-trim" not in [each.name for each in threading.enumerate()])


def test_an_item_that_is_left_over_keeps_no_bursts_memory():
    queue = mp.Queue()
    put_all(queue, [pattern(50 * MiB), "left", "over"])
    queue.get()
    eventually(lambda: held_by(queue._reader) < 256 * KiB)
    queue.put("next")
    assert [queue.get() for _ in range(3)] == ["left", "over", "next"]


def test_a_trickle_keeps_no_bursts_memory():
    queue = mp.Queue()
    put_all(queue, [pattern(50 * MiB), 0])

    def has_shrunk():
        queue.put(0)
        queue.get()
        return held_by(queue._reader) < 256 * KiB

    eventually(has_shrunk)


@every_method
def test_memory_comes_back_when_only_exited_processes_used_it(context, start):
    queue = context.Queue()
    assert finished(start(queue.put, pattern(20 * MiB)))
    assert held_by(queue._reader) > 20 * MiB
    assert finished(start(queue.get))
    assert held_by(queue._reader) < 256 * KiB


def test_the_reader_can_be_waited_on(threads):
    queues = [mp.Queue(), mp.SimpleQueue()]
    readers = [each._reader for each in queues]
    pending = waiting(threads.submit(mp.connection.wait, readers))
    queues[1].put(1)
    assert pending.result(PATIENCE) == readers[1:]
    queues[1].get()
    assert mp.connection.wait(readers, 0) == []


def test_it_travels_only_to_a_new_process():
    with pytest.raises(RuntimeError, match="through inheritance"):
        pickle.dumps(mp.Queue())
    with pytest.raises(RuntimeError, match="through inheritance"):
        mp.Queue().put(mp.SimpleQueue())


class Alarm(Exception):
    pass


@pytest.fixture
def alarm():
    def sound(*details):
        raise Alarm

    previous = signal.signal(signal.SIGUSR1, sound)
    main = threading.main_thread().ident
    yield lambda delay: threading.Timer(delay, signal.pthread_kill, (main, signal.SIGUSR1)).start()
    signal.signal(signal.SIGUSR1, previous)


def test_a_signal_ends_every_wait(alarm):
    empty, full = mp.Queue(), mp.JoinableQueue(1)
    full.put(1)
    for call in (empty.get, lambda: full.put(2), full.join):
        with pytest.raises(Alarm):
            alarm(0.02)
            call()
    assert full.get() == 1 and full.empty()


def test_an_interrupted_copy_puts_nothing_and_gets_nothing(monkeypatch):
    def interrupted(iterate):
        def pieces(source):
            yield next(iter(iterate(source)))
            raise KeyboardInterrupt

        return pieces

    queue = mp.Queue(2)
    queue.put(in_pieces())
    with monkeypatch.context() as patch:
        patch.setattr(items, "pieces_of", interrupted(items.pieces_of))
        patch.setattr(items.Landing, "__iter__", interrupted(items.Landing.__iter__))
        for call in (lambda: queue.put(in_pieces()), queue.get):
            with pytest.raises(KeyboardInterrupt):
                call()
    queue.put_nowait("next")
    assert queue.qsize() == 2
    assert_same([queue.get(), queue.get()], [in_pieces(), "next"])
