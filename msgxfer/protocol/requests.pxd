cimport cython

from msgxfer.protocol.call_tags cimport as_small, is_answer, is_large_request
from msgxfer.protocol.controls cimport Controls
from msgxfer.protocol.inbox cimport Inbox
from msgxfer.protocol.incoming cimport Incoming
from msgxfer.protocol.operation cimport Operation
from msgxfer.protocol.outgoing cimport Outgoing
from msgxfer.protocol.writer cimport Writer

cdef long long ITEM, _LEAST_WEIGHT

cpdef long long weight_of(long long size)

cdef class Running(Operation):
    cdef readonly object number
    cdef public long long sent, limit

@cython.final
cdef class Requests:
    cdef readonly set awaited
    cdef readonly dict open, running, targets
    cdef public bint is_draining
    cdef Inbox _inbox
    cdef Writer _writer
    cdef Controls _controls

    cpdef on_abandon(self, number)
    cpdef wake(self, number)
    @cython.locals(last=Incoming)
    cpdef arrive(self, Incoming message)
    cpdef complete(self, Incoming message)
