cimport cython

from msgxfer.arrays.memory cimport flat_view, memory_at

cdef dict _held

cdef class StorageHold:
    cdef readonly object storage
    cdef object _address
    cdef tuple _key

    cpdef bint has_moved(self)

cdef _deleter_of(storage)
