cimport cython

@cython.final
cdef class ReentrantLock:
    cdef object _queue
    cdef unsigned long _owner
    cdef int _depth, _waiting
    cdef bint _holds_queue

    cpdef bint try_acquire(self) noexcept
    cpdef acquire(self)
    cpdef release(self)
