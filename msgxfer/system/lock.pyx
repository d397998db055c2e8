# cython: language_level=3, auto_pickle=False
"""The compiled form of `lock.py`. A `threading.Lock` would be a tenth of a small message's time."""

from cpython.pythread cimport PyThread_get_thread_ident


cdef class Lock:
    def __cinit__(self):
        pthread_mutex_init(&self._mutex, NULL)

    cpdef bint try_acquire(self) noexcept:
        if pthread_mutex_trylock(&self._mutex):
            return False
        self._owner = PyThread_get_thread_ident()
        return True

    cpdef acquire(self):
        with nogil:
            pthread_mutex_lock(&self._mutex)
        self._owner = PyThread_get_thread_ident()

    cpdef release(self):
        if not self.is_mine():
            raise RuntimeError("cannot release un-acquired lock")
        self._owner = 0
        pthread_mutex_unlock(&self._mutex)

    cpdef bint is_mine(self) noexcept:
        return self._owner == PyThread_get_thread_ident()
