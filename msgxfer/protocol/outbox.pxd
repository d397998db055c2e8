cimport cython

from msgxfer.protocol.controls cimport Controls
from msgxfer.protocol.operation cimport Operation

@cython.final
cdef class Outgoing(Operation):
    cdef readonly bytes tag, header
    cdef readonly list parts, sources
    cdef readonly long long nbytes, cost
    cdef public long long number
    cdef public bint pulled, may_overdraw
    cdef readonly bint done
    cdef readonly object error, move

@cython.final
cdef class Outbox:
    cdef public long long credit
    cdef readonly dict queues
    cdef readonly list candidates
    cdef long long _window, _count
    cdef Controls _controls
    cdef object _retry
    cdef dict _blocked, _offered
    cdef list _unready

    @cython.locals(outgoing=Outgoing)
    cpdef Outgoing begin_next(self)
    @cython.locals(outgoing=Outgoing, left=cython.longlong)
    cpdef on_credit(self, long long credit)
