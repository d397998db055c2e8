cimport cython

@cython.final
cdef class PartQueue:
    cdef list _last_first
    cpdef bint is_empty(self)
    cpdef first(self)
    cpdef skip(self, Py_ssize_t count)
    cpdef close(self)
