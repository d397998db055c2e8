cimport cython

cdef object OrderedDict

@cython.final
cdef class Queues:
    cdef readonly dict by_tag
    cpdef first(self, bytes tag)
    cpdef last(self, bytes tag)
    cpdef append(self, bytes tag, entry)
    cpdef prepend(self, bytes tag, entry)
    cpdef discard(self, bytes tag, entry)
