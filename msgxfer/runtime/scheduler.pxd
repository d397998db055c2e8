cimport cython

from msgxfer.system.intrinsics cimport monotonic

cdef double _SLICE, _SHORTEST_SHARE, _CROWDED_LAG
cdef Py_ssize_t _MOST_SEARCHED

@cython.final
cdef class Scheduler:
    cdef readonly double share
    cdef readonly bint is_polling
    cdef public unsigned long checked_thread
    cdef object _reactor, _backlog, _woken, _turn_entry, _poll, __weakref__
    cdef list _callbacks
    cdef double _left_at
    cdef bint _was_slow, _is_turn_due, _is_turning
    cpdef at_next_turn(self, callback)
    cpdef start_polling(self, poll)
    cpdef stop_polling(self)
    cpdef leave(self)
    cpdef bint is_crowded(self)
    cpdef bint has_other_work(self)
    cpdef trust(self, unsigned long thread)
    cdef bint _has_lost_turn(self)
    cdef _ask_for_turn(self)
