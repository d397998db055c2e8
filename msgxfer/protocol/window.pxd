cimport cython

from msgxfer.protocol.controls cimport Controls

@cython.final
cdef class Window:
    cdef readonly long long size, buffered
    cdef public bint is_closed
    cdef Controls _controls
    cdef long long _credit, _owed

    cpdef charge(self, long long cost, bint was_pulled)
    cpdef release(self, long long cost, bint is_owed, bint is_peer_blocked)
    cpdef grant(self)
