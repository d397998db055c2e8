"""The lock of a blocking connection, in whichever form this build has it."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from msgxfer.system.lock import ReentrantLock


def test_its_owner_may_take_it_again_and_nobody_else():
    lock = ReentrantLock()
    with ThreadPoolExecutor(1) as other:
        lock.acquire()
        assert lock.try_acquire()
        for _ in range(2):
            assert not other.submit(lock.try_acquire).result()
            with pytest.raises(RuntimeError):
                other.submit(lock.release).result()
            lock.release()
        assert other.submit(lock.try_acquire).result()


def test_threads_hold_it_one_at_a_time():
    lock, counts = ReentrantLock(), [0]

    def count():
        for _ in range(300):
            if not lock.try_acquire():
                lock.acquire()
            before = counts[0]
            time.sleep(0)
            counts[0] = before + 1
            lock.release()

    with ThreadPoolExecutor(6) as pool:
        for counting in [pool.submit(count) for _ in range(6)]:
            counting.result()
    assert counts == [6 * 300]


def test_a_wait_that_a_signal_ends_leaves_it_usable():
    lock = ReentrantLock()
    with ThreadPoolExecutor(1) as owner:
        owner.submit(lock.acquire).result()
        main = threading.get_ident()
        with pytest.raises(KeyboardInterrupt):
            owner.submit(lambda: time.sleep(0.1) or signal.pthread_kill(main, signal.SIGINT))
            lock.acquire()
        owner.submit(lock.release).result()
        assert lock.try_acquire()
        waiting = owner.submit(lock.acquire)
        lock.release()
        waiting.result(timeout=10)
