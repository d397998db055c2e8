# cython: language_level=3
"""The compiled twin of `intrinsics.py`."""

from cpython.pythread cimport PyThread_get_thread_ident
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec


cpdef unsigned long get_ident() noexcept:
    return PyThread_get_thread_ident()


cpdef double monotonic() noexcept:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return now.tv_sec + now.tv_nsec * 1e-9
