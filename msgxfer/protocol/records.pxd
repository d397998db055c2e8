cdef long long _MESSAGE_OVERHEAD

cpdef long long cost_of(long long size)
