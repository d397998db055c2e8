cimport cython

from msgxfer.payload cimport Target
from msgxfer.runtime.driver cimport Driver
from msgxfer.runtime.receiver cimport Receiver
from msgxfer.runtime.sender cimport Sender
from msgxfer.runtime.thread_reactor cimport ThreadReactor
from msgxfer.system.intrinsics cimport monotonic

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
    cdef bint _always_runs

    cpdef send(self, obj, tag, bint may_move, timeout)
    @cython.locals(target=Target)
    cpdef receive(self, tag, Target into, device, timeout)
    cdef _receive_now(self, tag, Target target, double deadline)
    cdef bint _doze(self, double deadline)
    cdef _run(self, call)
    cdef _turn(self)
    cdef _enter(self)
    cdef _leave(self)
