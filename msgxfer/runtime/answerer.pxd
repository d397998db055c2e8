cimport cython

from msgxfer.protocol.call_tags cimport answer_tag
from msgxfer.protocol.outgoing cimport Outgoing
from msgxfer.protocol.requests cimport Requests, Running, weight_of
from msgxfer.protocol.session cimport Session
from msgxfer.runtime.driver cimport Driver
from msgxfer.runtime.sender cimport Sender
from msgxfer.system.intrinsics cimport monotonic

cdef long long ITEM

@cython.final
cdef class Answer:
    cdef tuple encoded
    cdef readonly bint is_fixed
    cdef object error, culprit

@cython.locals(answer=Answer)
cpdef Answer failure(error, culprit)

@cython.final
cdef class Answerer:
    cdef readonly object name
    cdef Driver _driver
    cdef Session _session
    cdef Requests _requests
    cdef dict _open
    cdef bint _tracebacks
    cdef Sender _sender
    cdef object _on_done, _look
    cdef double _look_seconds, _look_due

    cpdef bint is_wanted(self, number)
    @cython.locals(answer=Answer, is_fixed=bint)
    cpdef Answer encode(self, result)
    @cython.locals(outgoing=Outgoing)
    cpdef send(self, number, Answer answer, long long label)
    @cython.locals(now=double)
    cpdef bint send_item(self, Running call, Answer answer)
    cpdef bint may_send_item(self, Running call)
    cdef _watch(self, number, Outgoing outgoing)
    cpdef _on_left(self, number, Outgoing outgoing)
    @cython.locals(outgoing=Outgoing)
    cdef Outgoing _post(self, number, tuple encoded, long long label)

cdef bint _may_change(list parts)
