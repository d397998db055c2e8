cimport cython

from msgxfer.codec.targets cimport with_current_gpu
from msgxfer.protocol.inbox cimport Receive, new_receive
from msgxfer.protocol.session cimport Session
from msgxfer.runtime.delivery cimport Delivery, new_delivery
from msgxfer.runtime.driver cimport Driver
from msgxfer.sink cimport Copy, Sink, Target
from msgxfer.system.intrinsics cimport monotonic

@cython.final
cdef class Receiver:
    cdef Driver _driver
    cdef Session _session
    cdef object _hold_signals

    @cython.locals(is_placed=bint)
    cpdef Delivery take_now(self, bytes key, Target target, double deadline)
    cpdef Delivery take_queued(self, bytes key, Target target)
    cpdef Receive new_receive(self, bytes key, Target target, double deadline)
    cpdef nap(self, Receive receive)
    cpdef Delivery after_nap(self, Receive receive)
    @cython.locals(sink=Sink)
    cdef bint _place_now(self, Delivery delivery, Target target)
    @cython.locals(sink=Sink)
    cdef Delivery _take_filled(self, Receive receive)
    cdef bint _stop_waiting_unposted(self, Receive receive)

cdef Sink _sink_of(Receive receive)
cdef Receive _typed(Receive receive)
