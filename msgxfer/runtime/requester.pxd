cimport cython

from msgxfer.codec.targets cimport host_target, make_target
from msgxfer.protocol.call_tags cimport answer_tag, request_tag
from msgxfer.protocol.outgoing cimport Outgoing
from msgxfer.protocol.requests cimport Requests
from msgxfer.runtime.driver cimport Driver
from msgxfer.runtime.receiver cimport Receiver
from msgxfer.runtime.sender cimport Sender
from msgxfer.tags cimport encode_tag

cdef long long RESULT
cdef object NOT_YET

@cython.final
cdef class Request:
    cdef readonly long long number
    cdef readonly bytes answer
    cdef readonly Outgoing outgoing

@cython.final
cdef class Requester:
    cdef Driver _driver
    cdef Requests _requests
    cdef Sender _sender
    cdef Receiver _receiver
    cdef long long _count

    @cython.locals(request=Request)
    cpdef Request begin(self, obj, tag, device)
    cpdef finish(self, Request request, answer)
