cimport cython

from msgxfer.gpu cimport copies
from msgxfer.gpu.gate cimport Gate
from msgxfer.gpu.layout cimport Run
from msgxfer.sink cimport Region, Staging

cdef class Uploads(Staging):
    cdef readonly list in_flight, fetches
    cdef bint _has_written
    cpdef bint settled(self)
    cpdef bint has_failed(self)
    cpdef bint has_room(self)
    cpdef stop(self)
    cdef _stop(self, list running)
    @cython.locals(copy=copies.Copy)
    cdef _reap(self)

@cython.no_gc
cdef class DeviceRegion(Region):
    cdef readonly Run run
    cdef readonly Gate gate
    cdef bint _has_fetched
    cdef Uploads _uploads
    cdef object _chunk, _device_buffer
    cdef Py_ssize_t _in_chunk

    cpdef get_buffer(self)
    cpdef advance(self, Py_ssize_t count)
    cpdef list contents(self)
    cdef _flush_chunk(self)
    cdef _start_copy(self, buffer)
