cimport cython

from msgxfer.frames cimport encode
from msgxfer.protocol.outgoing cimport Outgoing
from msgxfer.protocol.session cimport Session
from msgxfer.runtime.driver cimport Driver
from msgxfer.tags cimport encode_tag

cdef double NEVER
cdef long long NO_LABEL

@cython.final
cdef class Sender:
    cdef public object announce
    cdef Driver _driver
    cdef Session _session
    cdef bint _allow_pickle, _has_adapters
    cdef long long _max_size

    cpdef start(self, obj, tag, bint may_move, double deadline=*)
    cpdef tuple encode(self, obj)
    @cython.locals(header=bytes, nbytes=cython.longlong)
    cpdef Outgoing post(self, tuple encoded, bytes key, long long label, shared, bint is_revocable)
    cpdef Outgoing begin(self, obj, bytes key, long long label, bint may_move, bint is_revocable)
