"""The lock of a blocking connection, in whichever form this build has it."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from msgxfer.system.lock import Lock


def test_only_its_owner_may_release_it():
    lock = Lock()
    with ThreadPoolExecutor(1) as other:
        lock.acquire()
        assert lock.is_mine() and not other.submit(lock.is_mine).result()
        assert not lock.try_acquire() and not other.submit(lock.try_acquire).result()
        with pytest.raises(RuntimeError):
            other.submit(lock.release).result()
        lock.release()
        assert not lock.is_mine() and other.submit(lock.try_acquire).result()
        other.submit(lock.release).result()


def test_threads_hold_it_one_at_a_time():
    lock, counts = Lock(), [0]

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
