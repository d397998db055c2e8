cimport cython

from msgxfer.payload cimport PartQueue
from msgxfer.protocol cimport records
from msgxfer.protocol.call_tags cimport is_free
from msgxfer.protocol.operation cimport Operation

@cython.final
cdef class Outgoing(Operation):
    cdef readonly bytes tag, header
    cdef readonly PartQueue parts
    cdef readonly long long label, nbytes, payload_size, cost
    cdef public long long number, turn, left
    cdef public bint pulled, may_overdraw, is_revocable, is_in_channel, stalled, has_left
    cdef readonly bint done, is_small
    cdef readonly object error, shared, first_source
    cdef public object failure, check_memory, on_whole

    cpdef set_parts(self, list parts, shared)
    cpdef long long header_left(self)
    cpdef bint is_all_queued(self)
    cpdef list take(self, long long limit, retry)
    cpdef skip(self, long long count)
    cpdef finish(self, error)
