cimport cython

from msgxfer.protocol.controls cimport Controls
from msgxfer.protocol.outgoing cimport Outgoing
from msgxfer.protocol.queues cimport Queues

@cython.final
cdef class Outbox:
    cdef public long long credit
    cdef readonly Queues queues
    cdef readonly object small_candidates, large_candidates
    cdef long long _window, _count, _turns
    cdef Controls _controls
    cdef object _codec, _retry, _blocked, _offered
    cdef list _by_need
    cdef dict _unready

    cpdef add(self, Outgoing outgoing)
    @cython.locals(outgoing=Outgoing)
    cpdef Outgoing begin_next(self, Outgoing outer)
    cpdef resume(self)

cdef long long _need(Outgoing outgoing)
