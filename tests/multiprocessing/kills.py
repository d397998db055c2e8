"""Rounds in which producers and consumers of one queue are killed at random moments."""

import itertools
import mmap
import time

import numpy as np

import msgxfer.multiprocessing as mp
from tests.multiprocessing.support import PATIENCE, finished

PRODUCERS = CONSUMERS = 3
MOST_ITEMS = 50_000
# In words. Small items are copied under the lock, and large ones without it.
MIXES = [[1], [1, 40, 3000], [1, 1, 1, 9000, 70_000], [5000, 400_000]]

_FORK = mp.get_context("fork")


def _shared(*shape):
    return np.frombuffer(mmap.mmap(-1, 8 * int(np.prod(shape))), np.int64).reshape(shape)


class Round:
    """Its books are in shared memory, and each has one writer, so they outlast any kill."""

    def __init__(self, queue, random):
        self._queue, self._random = queue, random
        self._lengths = random.choice(MIXES)
        self._is_ending = _shared(1)
        self._put = _shared(PRODUCERS)
        self._got = _shared(CONSUMERS, PRODUCERS, MOST_ITEMS)

    def play(self):
        """Return how many were killed, and how many items were got and lost."""
        producers = [self._start(self._produce, each) for each in range(PRODUCERS)]
        consumers = [self._start(self._consume, each) for each in range(CONSUMERS)]
        try:
            victims = self._random.sample([*producers, *consumers[1:]], self._random.randint(1, 4))
            for victim in victims:
                time.sleep(self._random.uniform(0, 0.015))
                victim.kill()
            self._end(producers, consumers, victims)
        finally:
            for process in producers + consumers:
                process.kill()
                process.join()
        got, lost = self._check(sum(each in victims for each in consumers))
        return len(victims), got, lost

    def _start(self, program, number):
        process = _FORK.Process(target=program, args=(number,))
        process.start()
        return process

    def _words(self, producer, index):
        length = self._lengths[index % len(self._lengths)] + index % 7
        return np.arange(length) + (producer << 40 | index << 20)

    def _produce(self, producer):
        for index in itertools.takewhile(lambda _: not self._is_ending[0], range(MOST_ITEMS)):
            self._queue.put((producer, index, self._words(producer, index)))
            self._put[producer] = index + 1

    def _consume(self, consumer):
        last = [-1] * PRODUCERS
        for producer, index, words in iter(self._queue.get, None):
            self._got[consumer, producer, index] += 1
            assert np.array_equal(words, self._words(producer, index)), "an item is torn"
            assert index > last[producer], "a producer's items are out of order"
            last[producer] = index
            self._queue.task_done()
        self._queue.task_done()

    def _end(self, producers, consumers, victims):
        self._is_ending[0] = 1
        for victim in victims:
            victim.join()
            assert victim.exitcode <= 0, "a process failed before it was killed"
        survivors = [each for each in consumers if each not in victims]
        assert all(finished(each) for each in producers if each not in victims), "put is wedged"
        for _ in survivors:
            self._queue.put(None, timeout=PATIENCE)
        assert all(map(finished, survivors)), "get is wedged, or has failed"

    def _check(self, consumers_killed):
        got, lost = self._got.sum(axis=0), 0
        assert got.max() <= 1, "an item came twice"
        for producer, count in enumerate(self._put):
            lost += int(count - got[producer, :count].sum())
            assert not got[producer, count + 1 :].any(), "an item came that was never put"
        assert lost <= consumers_killed, f"{lost} items were lost"
        assert self._queue.qsize() == 0 and not self._queue.full(), "the queue has lost count"
        # A consumer that was killed after its get still owes a task_done.
        for _ in range(consumers_killed + 1):
            try:
                self._queue.task_done()
            except ValueError:
                return int(got.sum()), lost
        raise AssertionError("join would wait for items that are gone")


def queues():
    """Each serves many rounds, so that whatever a kill spoils adds up."""
    return [_FORK.JoinableQueue(maxsize) for maxsize in (0, 1, 16)]
