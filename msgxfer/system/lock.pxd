cimport cython
from cpython.pythread cimport PyThread_type_lock

@cython.final
cdef class Lock:
    cdef PyThread_type_lock _lock
    cdef unsigned long _owner

    cpdef bint try_acquire(self) noexcept
    cpdef acquire(self)
    cpdef release(self)
    cpdef bint is_mine(self) noexcept
