cpdef long long cost_of(long long size)
