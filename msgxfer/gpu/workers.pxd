from msgxfer.system.intrinsics cimport monotonic

cdef class Outcome:
    cdef readonly bint done
    cdef readonly object error
    cdef dict _callbacks

    cdef _reset(self)
    cpdef bint poll(self)
    cpdef bint poll_for(self, double seconds)
    cpdef leave_to_worker(self)
    cpdef finish(self, error=*)
    cdef _advance(self)
    cdef _hand_over(self)
