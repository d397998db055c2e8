cimport cython

from msgxfer.codec.targets cimport target_on
from msgxfer.protocol.call_tags cimport request_tag
from msgxfer.runtime.delivery cimport Delivery
from msgxfer.runtime.driver cimport Driver
from msgxfer.runtime.items cimport Items
from msgxfer.runtime.receiver cimport Receiver
from msgxfer.runtime.requester cimport Requester, target_for
from msgxfer.runtime.sender cimport Sender
from msgxfer.runtime.thread_reactor cimport ThreadReactor
from msgxfer.sink cimport Target
from msgxfer.system.intrinsics cimport monotonic
from msgxfer.tags cimport encode_tag

cdef double NEVER, _POLLING_SECONDS
cdef object ANY_TAG

cpdef double deadline_of(timeout) except? -1

@cython.final
cdef class BlockingCalls:
    cdef ThreadReactor _reactor
    cdef Driver _driver
    cdef Sender _sender
    cdef Receiver _receiver
    cdef Requester _requester
    cdef bint _allow_pickle
    cdef object _overtime

    cpdef send(self, obj, tag, bint may_move, timeout)
    @cython.locals(key=bytes, target=Target, delivery=Delivery)
    cpdef Delivery receive(self, tag, Target into, device, timeout)
    cpdef request(self, obj, tag, device, into, timeout)
    @cython.locals(delivery=Delivery, item=Delivery)
    cpdef Delivery next_item(self, Items items, tag, timeout)
    cdef Delivery _take(self, bytes key, Target target, double deadline)
    cdef bint _work_overtime(self, double deadline) except -1
    cdef _turn_if_overdue(self)
    cdef _see_through(self, call)
    cdef _enter(self)
    cdef _leave(self)

cdef _note_polling(Target target, double deadline)
