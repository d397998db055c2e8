from msgxfer.runtime.asyncio_sleep cimport Wakeups

cdef class AsyncioReactor:
    cdef readonly object loop, backlog, woken, cancellation
    cdef Wakeups _wakeups
    cdef object __weakref__
