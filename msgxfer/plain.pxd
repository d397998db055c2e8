cimport cython

cdef dict _headers, _layouts
cdef object _ndarray, _empty
cdef Py_ssize_t _REMEMBERED, _LONGEST_HEADER

@cython.final
cdef class Layout:
    cdef readonly object plan
    cdef readonly long long nbytes
    cdef object _shape, _dtype
    cdef bint _is_small
    cpdef bint fits(self, out)
    cpdef allocate(self)

@cython.locals(by_shape=dict)
cpdef bytes header_of(obj)
cpdef Layout layout_of(bytes header)
