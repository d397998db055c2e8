cimport cython

@cython.final
cdef class Controls:
    cdef readonly bint pending
    cdef public bint muted
    cdef dict _records
    cdef long long _credit
