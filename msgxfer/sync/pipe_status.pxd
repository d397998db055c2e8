cimport cython

from msgxfer.transports.shm._counters cimport Counters as _Counters

cdef int _PENDING, _WITHDRAWN, _OWNER, _CLOSES, _PER_END

@cython.final
cdef class Status:
    cdef readonly object socket
    cdef _Counters _counters
    cdef int _ours, _theirs
    cdef long long _announced, _settled, _closes_seen

    cpdef withdraw_all_but(self, long long sent)
    @cython.locals(gone=cython.longlong)
    cpdef bint settle(self, long long taken)
    @cython.locals(before=cython.longlong)
    cpdef bint has_seen_close(self)
