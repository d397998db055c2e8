cimport cython

cdef int _READS

@cython.final
cdef class Doorbell:
    cdef object _socket, _early, _poller
    cdef bytes _next

    cpdef bint has_hung_up(self)
    @cython.locals(data=bytes, rest=bytes)
    cdef bint _skip_wakeups(self)
