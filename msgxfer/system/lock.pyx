# cython: language_level=3
"""The compiled twin of `lock.py`. An RLock would be a tenth of a small message's time.

No other thread runs between two compiled statements, so counting is enough until one has to wait.
"""

from cpython.pythread cimport PyThread_get_thread_ident

import threading


cdef class ReentrantLock:
    def __init__(self):
        self._queue = threading.Lock()

    cpdef bint try_acquire(self) noexcept:
        cdef unsigned long thread = PyThread_get_thread_ident()
        if self._owner != thread if self._depth else self._waiting:
            return False
        self._owner = thread
        self._depth += 1
        return True

    cpdef acquire(self):
        if self.try_acquire():
            return
        self._waiting += 1
        try:
            if self._depth and not self._holds_queue:
                self._queue.acquire()  # In the owner's name. It is free, as nobody else waits.
                self._holds_queue = True
            self._queue.acquire()
        finally:
            self._waiting -= 1
        self._owner, self._depth, self._holds_queue = PyThread_get_thread_ident(), 1, True

    cpdef release(self):
        if not self._depth or self._owner != PyThread_get_thread_ident():
            raise RuntimeError("cannot release un-acquired lock")
        self._depth -= 1
        if self._holds_queue and not self._depth:
            self._holds_queue = False
            self._queue.release()
