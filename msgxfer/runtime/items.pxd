cimport cython

from msgxfer.protocol.operation cimport Operation
from msgxfer.protocol.outgoing cimport Outgoing
from msgxfer.protocol.requests cimport weight_of
from msgxfer.protocol.session cimport Session
from msgxfer.runtime.delivery cimport Delivery
from msgxfer.runtime.driver cimport Driver
from msgxfer.runtime.receiver cimport Receiver
from msgxfer.runtime.requester cimport Requester
from msgxfer.sink cimport Sink, Target
from msgxfer.system.intrinsics cimport monotonic

cdef long long ITEM, FIRST_LIMIT, _MOST_AHEAD
cdef double _SLICE_SECONDS, _EXTRA_SECONDS

@cython.final
cdef class Items:
    cdef readonly bint is_closed
    cdef Driver _driver
    cdef Receiver _receiver
    cdef Requester _requester
    cdef long long _number, _taken, _limit
    cdef double _slice_ends
    cdef bytes _tag
    cdef Outgoing _request
    cdef Target _target
    cdef Operation _waiting
    cdef tuple _last
    cdef object _failure

    @cython.locals(driver=Driver)
    cpdef Delivery take_now(self, double deadline)
    cpdef Delivery unpack(self, Delivery delivery)
    cdef bint _is_over(self)
    @cython.locals(sink=Sink, session=Session, ahead=cython.longlong)
    cdef Delivery _count(self, Delivery delivery)
