cimport cython

from msgxfer.gpu cimport copies
from msgxfer.gpu.gate cimport Gate
from msgxfer.gpu.layout cimport Run
from msgxfer.payload cimport Sink, Target

@cython.no_gc
cdef class DeviceSink(Sink):
    cdef object _serves, _build, _on_close, _stretches, _chunk, _device_window
    cdef Gate _gate
    cdef Py_ssize_t _index, _position, _chunk_filled
    cdef list _copies

    cpdef window(self)
    cpdef advance(self, Py_ssize_t count)
    cpdef bint settled(self)
    cpdef bint serves(self, Target target)
    cpdef build(self, bint allow_pickle)
    cpdef close(self)
    @cython.locals(copy=copies.Copy)
    cdef _reap(self)
    cdef bint _has_room(self)
    cdef _flush_chunk(self)
    cdef _start_copy(self, buffer)
    cdef _move_on(self, Py_ssize_t count)
