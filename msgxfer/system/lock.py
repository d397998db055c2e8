"""The lock of a blocking connection. `lock.pyx` replaces this where it compiles."""

import threading


class Lock:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._owner = 0

    def try_acquire(self) -> bool:
        if not self._lock.acquire(blocking=False):
            return False
        self._owner = threading.get_ident()
        return True

    def acquire(self) -> None:
        self._lock.acquire()
        self._owner = threading.get_ident()

    def release(self) -> None:
        if not self.is_mine():
            raise RuntimeError("cannot release un-acquired lock")
        self._owner = 0
        self._lock.release()

    def is_mine(self) -> bool:
        return self._owner == threading.get_ident()
