cimport cython

from msgxfer.protocol.call_tags cimport request_tag
from msgxfer.runtime.asyncio_receiving cimport Receiving, new_receiving
from msgxfer.runtime.delivery cimport Delivery
from msgxfer.runtime.driver cimport Driver
from msgxfer.runtime.receiver cimport Receiver
from msgxfer.runtime.requester cimport Requester, target_for
from msgxfer.runtime.sender cimport Sender
from msgxfer.sink cimport Target
from msgxfer.tags cimport encode_tag

cdef double NEVER

@cython.final
cdef class Calls:
    cdef Driver _driver
    cdef Sender _sender
    cdef Receiver _receiver
    cdef Requester _requester
    cdef bint _allow_pickle

    cpdef send(self, obj, tag, bint may_move)
    @cython.locals(key=bytes, delivery=Delivery)
    cpdef receive(self, tag, Target target)
    @cython.locals(delivery=Delivery)
    cpdef received(self, Receiving receiving, tag)
