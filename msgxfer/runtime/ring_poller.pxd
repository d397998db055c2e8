cimport cython

from msgxfer.runtime.scheduler cimport Scheduler
from msgxfer.runtime.spinning cimport SpinPolicy
from msgxfer.system.intrinsics cimport identity, monotonic, yield_core

cdef int _COMPANY_FACTOR, _MOST_EMPTY_TURNS

@cython.final
cdef class PolledRing:
    cdef object stream, look
    cdef readonly object on_ready
    cdef double spin
    cdef bint reading, writing, expects_reply, is_polled, is_listed, is_armed
    cdef int empty_turns

@cython.final
cdef class RingPoller:
    cdef Scheduler _scheduler
    cdef SpinPolicy _policy
    cdef list _rings
    cdef int _polled_count
    cdef bint _found_several
    cdef size_t _last_id
    cdef double _last_at, _other_at
    cdef object _next_poll, __weakref__

    cpdef bint adopt(self, PolledRing ring, bint reading, bint writing)
    cpdef release(self, PolledRing ring)
    cdef bint _has_company(self, PolledRing ring)
    @cython.locals(ring=PolledRing)
    cdef list _arm_idle(self, int most_empty_turns)
    @cython.locals(ring=PolledRing)
    cdef list _ready_rings(self)
    @cython.locals(ring=PolledRing)
    cdef _forget_released(self)
    cdef list _spin(self)
