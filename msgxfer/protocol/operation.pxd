cdef class Operation:
    cdef public bint woken
    cdef public object on_wake
    cpdef wake(self)
