# cython: language_level=3, auto_pickle=False
"""The compiled form of `lock.py`. A `threading.Lock` would be a tenth of a small message's time."""

from cpython.pythread cimport (
    NOWAIT_LOCK,
    WAIT_LOCK,
    PyThread_acquire_lock,
    PyThread_allocate_lock,
    PyThread_free_lock,
    PyThread_get_thread_ident,
    PyThread_release_lock,
)


cdef class Lock:
    def __cinit__(self):
        self._lock = PyThread_allocate_lock()
        if self._lock == NULL:
            raise MemoryError

    def __dealloc__(self):
        if self._lock != NULL:
            PyThread_free_lock(self._lock)

    cpdef bint try_acquire(self) noexcept:
        if not PyThread_acquire_lock(self._lock, NOWAIT_LOCK):
            return False
        self._owner = PyThread_get_thread_ident()
        return True

    cpdef acquire(self):
        with nogil:
            PyThread_acquire_lock(self._lock, WAIT_LOCK)
        self._owner = PyThread_get_thread_ident()

    cpdef release(self):
        if not self.is_mine():
            raise RuntimeError("cannot release un-acquired lock")
        self._owner = 0
        PyThread_release_lock(self._lock)

    cpdef bint is_mine(self) noexcept:
        return self._owner == PyThread_get_thread_ident()
