cdef class AsyncioReactor:
    cdef readonly object loop, backlog
    cdef object _new_future, __weakref__
