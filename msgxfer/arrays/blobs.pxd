cimport cython

from msgxfer.arrays.base cimport Library
from msgxfer.arrays.memory cimport address_of, flat_view, memory_at, owner_of
from msgxfer.header cimport Frame

cdef class BlobLibrary(Library):
    cdef readonly object cls
    cpdef allocate(self, Py_ssize_t nbytes)
    cpdef adopt(self, Frame frame, memory)
    @cython.locals(whole=bytes)
    cpdef copy(self, Frame frame, source, Py_ssize_t start)
    cpdef view(self, Frame frame, memory)
