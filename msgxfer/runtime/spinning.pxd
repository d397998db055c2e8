cimport cython

from msgxfer.runtime.scheduler cimport Scheduler
from msgxfer.system.intrinsics cimport monotonic

cdef double _TRIAL_FACTOR, _WAKING_FACTOR, _COLD_FACTOR
cdef double _SECONDS_PER_BYTE, _MOST_READING_FACTOR

@cython.final
cdef class SpinPolicy:
    cdef readonly double poll_seconds
    cdef Scheduler _scheduler
    cdef double _limit, _last_wait, _reading_time, _late_from
    cdef bint _is_paying
    cdef int _to_skip, _penalty, _long_spins, _late_answers
    cpdef sent(self, double nbytes)
    cpdef skipped_wait(self, double now)
    cpdef double budget(self, double now, bint is_writing)
    cdef double _usual_budget(self, double now)
    cpdef double patience(self)
    cpdef learn(self, bint found)
