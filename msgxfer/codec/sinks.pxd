cimport cython

from msgxfer.arrays.memory cimport fill, flat_view
from msgxfer.codec.targets cimport Destination
from msgxfer.payload cimport Sink, Plan, Target

@cython.final
cdef class SharedFrame:
    cdef object _items

@cython.no_gc
cdef class HostSink(Sink):
    cdef Plan _plan
    cdef Destination _into
    cpdef bint serves(self, Target target)
    cpdef close(self)

@cython.no_gc
cdef class BytesSink(HostSink):
    cdef bytes _data
    cdef Py_ssize_t _start
    @cython.locals(start=Py_ssize_t)
    cdef copy_to(self, Sink sink)
    cpdef build(self, bint allow_pickle)

@cython.no_gc
cdef class PlacedSink(Sink):
    cdef object _plan, _data, _placed
    cpdef build(self, bint allow_pickle)
    cpdef close(self)

@cython.no_gc
cdef class FlatSink(HostSink):
    cdef list _memories
    cdef object _result
    cdef Py_ssize_t _index, _filled, _size
    cpdef window(self)
    cpdef advance(self, Py_ssize_t count)
    cpdef build(self, bint allow_pickle)
    cpdef close(self)
    @cython.locals(memories=list)
    cdef _pass_shared(self)

@cython.no_gc
cdef class StridedSink(HostSink):
    cdef object _array, _scratch, _pieces, _piece, _piece_count, _filled
    cpdef window(self)
    cpdef advance(self, Py_ssize_t count)
    cpdef build(self, bint allow_pickle)

@cython.locals(sink=BytesSink)
cpdef BytesSink bytes_sink(Plan plan, bytes data, Py_ssize_t start)
@cython.locals(whole=BytesSink)
cpdef bytes flat_contents(Sink sink)
@cython.locals(sink=PlacedSink)
cpdef PlacedSink placed_sink(plan, data, placed)
@cython.locals(sink=FlatSink)
cpdef FlatSink flat_sink(Plan plan, list memories, result, Destination into)
