cimport cython

from msgxfer.frames cimport Encoding
from msgxfer.protocol.outgoing cimport Outgoing
from msgxfer.protocol.session cimport Session
from msgxfer.runtime.driver cimport Driver

cdef double NEVER
cdef long long NO_LABEL

@cython.final
cdef class Sender:
    cdef readonly Encoding encoding
    cdef Driver _driver
    cdef Session _session
    cdef long long _max_size

    cpdef tuple encode(self, obj, bint may_move)
    cpdef start(self, tuple encoded, bytes key, bint may_move, double deadline)
    @cython.locals(header=bytes, nbytes=cython.longlong)
    cpdef Outgoing post(self, tuple encoded, bytes key, long long label, shared, bint is_revocable)
