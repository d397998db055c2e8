cimport cython

from msgxfer.payload cimport Landing, Plan, Target

@cython.final
cdef class Incoming:
    cdef readonly long long number, cost
    cdef readonly bytes tag
    cdef readonly Plan plan
    cdef readonly object failure
    cdef public Landing landing
    cdef public object loan
    cdef public long long filled
    cdef public object cancelled_copies
    cdef public bint complete
    cdef bint _borrowed, _is_moved

    cpdef bint is_for(self, Target target)
    cpdef land_for(self, Target target)
    cpdef land_anywhere(self)
    cpdef window(self, retry)
    cpdef advance(self, long long count, bint on_device)
    cdef _replace(self, Landing landing, bint borrowed)
