cimport cython

from msgxfer.payload cimport Target
from msgxfer.runtime.driver cimport Driver
from msgxfer.runtime.receiver cimport Receiver
from msgxfer.runtime.sender cimport Sender
from msgxfer.runtime.thread_reactor cimport ThreadReactor
from msgxfer.system.intrinsics cimport monotonic
from msgxfer.tags cimport encode_tag

cdef double NEVER
cdef object ANY_TAG, NOT_YET
cdef Target _ANYWHERE

cpdef double deadline_of(timeout) except? -1

@cython.final
cdef class Calls:
    cdef ThreadReactor _reactor
    cdef Driver _driver
    cdef Sender _sender
    cdef Receiver _receiver
    cdef readonly bint always_runs

    cpdef send(self, obj, tag, bint may_move, timeout)
    cpdef receive(self, tag, Target into, device, timeout)
    @cython.locals(target=Target)
    cpdef take(self, bytes key, Target into, device, double deadline)
    cdef _take_now(self, bytes key, Target target, double deadline)
    cdef bint _doze(self, double deadline)
    cpdef see_through(self, call)
    cpdef flush(self)
    cpdef turn_if_overdue(self)
    cdef _turn(self)
    cpdef enter(self)
    cpdef leave(self)
