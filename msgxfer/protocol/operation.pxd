cdef class Operation:
    cdef public bint woken
    cdef public object sleeper
    cpdef wake(self)
