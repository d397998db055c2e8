cdef dict _pool
cdef Py_ssize_t _UNUSED

cdef Py_ssize_t _references(tuple block) except -1
cpdef tuple take_block(nbytes)
