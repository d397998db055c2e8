cimport cython

from msgxfer.arrays.base cimport Library
from msgxfer.arrays.memory cimport flat_view, size_of
from msgxfer.codec.libraries cimport library_of
from msgxfer.header cimport Frame
from msgxfer.sink cimport Region

cdef int FLAT

@cython.no_gc
cdef class FlatRegion(Region):
    cdef object _memory
    cdef Py_ssize_t _start
    cdef int _use
    cpdef get_buffer(self)
    cpdef list contents(self)
    @cython.locals(checked=Frame, library=Library)
    cpdef value_of(self, frame, Py_ssize_t start)

@cython.locals(region=FlatRegion)
cpdef FlatRegion empty_region(memory, int use)
cpdef FlatRegion full_region(memory, Py_ssize_t start, int use)

@cython.no_gc
cdef class StridedRegion(Region):
    cdef object _array, _scratch, _pieces, _piece, _pieces_done, _in_scratch
    cpdef get_buffer(self)
    cpdef advance(self, Py_ssize_t count)
    cpdef list contents(self)

@cython.no_gc
cdef class SharedRegion(Region):
    cdef object _items
    cpdef list contents(self)
    cpdef value_of(self, frame, Py_ssize_t start)
