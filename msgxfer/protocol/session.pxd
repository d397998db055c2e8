cimport cython

from msgxfer.protocol.controls cimport Controls
from msgxfer.protocol.inbox cimport Inbox
from msgxfer.protocol.outbox cimport Outbox
from msgxfer.protocol.reader cimport Reader
from msgxfer.protocol.requests cimport Requests
from msgxfer.protocol.writer cimport Writer

@cython.final
cdef class Session:
    cdef readonly object peer, send_ending, receive_ending
    cdef readonly Controls controls
    cdef readonly Inbox inbox
    cdef readonly Outbox outbox
    cdef readonly Writer writer
    cdef readonly Reader reader
    cdef readonly Requests requests
    cdef readonly bint closing, peer_closing, over
    cdef readonly list channels
    cdef readonly set awaited_sends
    cdef bint _end_queued

    cpdef bint is_sending(self)
    cpdef bint has_writing_to_do(self)
    cpdef bint write(self)
    cpdef bint read(self)
