cimport cython

from msgxfer.sink cimport Plan, Sink, Target
from msgxfer.protocol cimport records

@cython.final
cdef class Incoming:
    cdef readonly long long label, header_left, payload_size
    cdef public bytes tag
    cdef readonly Plan plan
    cdef readonly object failure
    cdef readonly bint is_in_out
    cdef public Sink sink
    cdef public object shared, stop_writers, on_whole, cancelled_copies
    cdef public long long number, cost, filled
    cdef public bint complete, stalled, is_credit_owed, is_in_channel
    cdef object _header

    cpdef check_room(self, long long size)
    cpdef bytes add_to_header(self, bytes part)
    cpdef set_whole(self, Sink sink)
    cpdef set_plan(self, Plan plan)
    cpdef bint is_whole(self)
    cpdef bint is_for(self, Target target)
    cpdef direct_to(self, Target target)
    cpdef discard(self)
    cpdef ensure_sink(self)
    cpdef get_buffer(self, retry)
    cpdef advance(self, long long count)
    cdef _replace(self, Sink sink, bint is_in_out)
