cimport cython

from msgxfer.arrays.memory cimport flat_view, memory_at

cdef dict _counts

@cython.no_gc
cdef class StorageLock:
    cdef readonly object storage
    cdef object _address

cdef _set_resizable(address, bint is_resizable)
