cimport cython

from msgxfer.packing cimport Packer
from msgxfer.protocol cimport records
from msgxfer.protocol.controls cimport Controls
from msgxfer.protocol.outbox cimport Outbox, Outgoing

cdef object _pack_prefix

@cython.final
cdef class Writer:
    cdef readonly Outgoing current
    cdef readonly list backlog
    cdef public bint stalled
    cdef public object lane, lender
    cdef bint _by_lane
    cdef readonly long long messages_sent, bytes_sent, bytes_moved
    cdef readonly object promised
    cdef Packer _packer
    cdef object _wire, _write, _retry, _parts
    cdef public object courier
    cdef Outbox _outbox
    cdef Controls _controls
    cdef long long _unqueued, _moved, _chunk_bytes

    @cython.locals(size=cython.longlong, cost=cython.longlong, count=cython.longlong, remaining=cython.longlong, lead=bytes)
    cpdef long long send_at_once(self, bytes tag, bytes header, list parts, long long nbytes)
    cpdef bint idle(self)
    cpdef bint has_work(self)
    cpdef bint step(self)
    cpdef bint in_last_record(self)
    cdef _count_sent(self, long long nbytes)
    cdef _count_whole(self, long long nbytes)
