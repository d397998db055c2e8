cimport cython

from msgxfer.protocol cimport records
from msgxfer.protocol.call_tags cimport as_large, is_free, is_request, labelled
from msgxfer.protocol.controls cimport Controls
from msgxfer.protocol.outbox cimport Outbox
from msgxfer.protocol.outgoing cimport Outgoing
from msgxfer.system.packing cimport Packer

cdef object _pack_prefix
cdef Py_ssize_t MAX_BUFFERS, SMALL_BYTES, _SURE_BYTES, _LEAST_NESTED_BYTES

@cython.final
cdef class Writer:
    cdef readonly Outgoing current, nested
    cdef Outgoing _owner
    cdef readonly list backlog
    cdef readonly long long messages_sent, bytes_sent
    cdef readonly object promised
    cdef Packer _packer
    cdef object _wire, _write, _retry
    cdef list _channels
    cdef bint _holds_last_record
    cdef Outbox _outbox
    cdef Controls _controls
    cdef readonly long long channels_from
    cdef long long _chunk_bytes, _nested_bytes

    @cython.locals(size=cython.longlong, count=cython.longlong, is_next=bint, outgoing=Outgoing)
    cpdef Outgoing send(
        self, bytes tag, bytes header, list parts, long long nbytes, shared,
        bint is_revocable=*, long long label=*,
    )
    cpdef bint is_committed(self, Outgoing outgoing)
    cdef bint _has_room(self)
    cpdef bint idle(self)
    cpdef bint has_work(self)
    cpdef bint step(self)
    cdef bint _fits_a_record(self, list parts, long long size, long long nbytes)
    cdef Outgoing _queue(self, Outgoing outgoing)
    cdef _count_outgoing(self, Outgoing outgoing)
    cdef _count_whole(self, long long nbytes)
    cdef _vacate(self, Outgoing outgoing)
    cdef _queue_record(self)
    cdef bint _is_nesting_due(self, Outgoing outer)
    cdef bint _leave_to_channel(self, Outgoing outgoing)
    cdef _queue_first_record(self, Outgoing outgoing)
    cdef _queue_next_record(self, Outgoing outgoing)
    cdef tuple _take(self, Outgoing outgoing, long long limit)
