cimport cython

from msgxfer.intrinsics cimport monotonic

cdef double _SLICE, _SHORTEST_SHARE, _CROWDED_LAG, _TRIAL_FACTOR, _WAKING_FACTOR, _COLD_FACTOR
cdef double _SECONDS_PER_BYTE, _MOST_READING_FACTOR

@cython.final
cdef class Pacer:
    cdef readonly double share
    cdef object _loop, _ready, __weakref__
    cdef dict _callbacks
    cdef double _left_at
    cdef bint _was_slow
    cpdef at_next_turn(self, callback)
    cpdef leave(self)
    cpdef bint is_crowded(self)

@cython.final
cdef class SpinPolicy:
    cdef Pacer _pacer
    cdef double _limit, _last_wait, _reading_time, _late_from
    cdef bint _is_paying
    cdef int _to_skip, _penalty, _long_spins, _late_answers
    cpdef sent(self, double nbytes)
    @cython.locals(usual=double, reading_time=double)
    cpdef double budget(self, double now, bint is_writing)
    cdef double _usual_budget(self, double now)
    cpdef double patience(self)
    @cython.locals(late_from=double)
    cpdef learn(self, bint found)
