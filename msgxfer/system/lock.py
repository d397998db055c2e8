"""The lock of a blocking connection. `lock.pyx` is the twin."""

import threading


class ReentrantLock:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self.acquire, self.release = self._lock.acquire, self._lock.release

    def try_acquire(self) -> bool:
        return self._lock.acquire(False)
