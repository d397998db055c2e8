cdef class Operation:
    cdef public bint woken
    cdef public object on_wake
    cdef public double deadline
    cdef public int late_turns
    cpdef wake(self)
