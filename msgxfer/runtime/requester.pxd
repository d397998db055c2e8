cimport cython

from msgxfer.protocol.call_tags cimport answer_tag
from msgxfer.protocol.requests cimport Requests
from msgxfer.runtime.delivery cimport Delivery
from msgxfer.runtime.driver cimport Driver
from msgxfer.runtime.receiver cimport Receiver
from msgxfer.runtime.sender cimport Sender

cdef long long RESULT

@cython.final
cdef class Requester:
    cdef Driver _driver
    cdef Requests _requests
    cdef Sender _sender
    cdef Receiver _receiver
    cdef bint _allow_pickle
    cdef long long _count

    cpdef tuple encode(self, obj)
    cpdef result_of(self, Delivery delivery)
