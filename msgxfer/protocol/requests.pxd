cimport cython

from msgxfer.protocol.call_tags cimport as_small, is_answer, is_large_request
from msgxfer.protocol.controls cimport Controls
from msgxfer.protocol.inbox cimport Inbox
from msgxfer.protocol.incoming cimport Incoming
from msgxfer.protocol.writer cimport Writer

@cython.final
cdef class Requests:
    cdef readonly set awaited
    cdef readonly dict open
    cdef Inbox _inbox
    cdef Writer _writer
    cdef Controls _controls

    cpdef arrive(self, Incoming message)
    cpdef complete(self, Incoming message)
