cdef class AsyncioReactor:
    cdef readonly object loop, backlog, cancellation
    cdef object _new_future, __weakref__
