from msgxfer.system.lock cimport Lock

cdef dict _pool
cdef Lock _pool_lock
cdef Py_ssize_t _UNUSED

cdef Py_ssize_t _references(tuple block) except -1
cpdef tuple take_block(nbytes)
