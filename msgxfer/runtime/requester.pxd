cimport cython

from msgxfer.codec.targets cimport target_on
from msgxfer.protocol.call_tags cimport answer_tag
from msgxfer.protocol.outgoing cimport Outgoing
from msgxfer.protocol.requests cimport Requests
from msgxfer.runtime.delivery cimport Delivery
from msgxfer.runtime.driver cimport Driver
from msgxfer.runtime.receiver cimport Receiver
from msgxfer.runtime.sender cimport Sender
from msgxfer.sink cimport Target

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
    cpdef Delivery build(self, Delivery delivery)
    cdef Outgoing _post(self, tuple encoded, bytes key, long long number, bytes answer)

cpdef Target target_for(device, into)
