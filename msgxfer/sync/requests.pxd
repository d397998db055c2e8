cimport cython

from msgxfer.protocol.outgoing cimport Outgoing
from msgxfer.runtime.answerer cimport Answerer
from msgxfer.runtime.driver cimport Driver
from msgxfer.runtime.requester cimport Request, Requester
from msgxfer.runtime.sender cimport Sender
from msgxfer.sync.calls cimport Calls, deadline_of
from msgxfer.system.intrinsics cimport monotonic

cdef double _LATE_SECONDS

@cython.final
cdef class Requests:
    cdef Calls _calls
    cdef Driver _driver
    cdef Sender _sender
    cdef Requester _requester

    cpdef request(self, obj, tag, device, timeout)
    @cython.locals(request=Request)
    cdef _request(self, obj, tag, device, double deadline)
    cdef _serve_one(self, Answerer answerer, function, device, double deadline)
    cdef _answer(self, Answerer answerer, number, encoded, bint is_fixed, error)
    cdef _finish(self, Answerer answerer, number, Outgoing outgoing)
