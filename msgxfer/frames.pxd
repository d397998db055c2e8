cimport cython

from msgxfer.arrays.base cimport is_flat
from msgxfer.arrays.memory cimport flat_view
from msgxfer.codec.encoder cimport Encoder
from msgxfer.gpu cimport at_once
from msgxfer.gpu.gate cimport Gate
from msgxfer.gpu.layout cimport DeviceArray
from msgxfer.sink cimport Sink
from msgxfer.system.lock cimport Lock

cdef Py_ssize_t _TINY_FRAME, MOST_AT_ONCE

@cython.final
cdef class Encoding:
    cdef bint _allow_pickle
    cdef double _poll_seconds
    cdef Encoder _encoder
    cdef Lock _lock

    @cython.locals(encoder=Encoder, contents=list)
    cpdef tuple encode(self, obj)

cdef tuple _encode_with(Encoder encoder, obj, bint allow_pickle)
cpdef build(Sink sink, bint allow_pickle)
@cython.locals(
    parts=list, gate=Gate, downloaded=bytes,
    start=Py_ssize_t, end=Py_ssize_t, taken=Py_ssize_t, nbytes=Py_ssize_t
)
cpdef list parts_of(list contents, double poll_seconds=*)
@cython.locals(array=DeviceArray, index=Py_ssize_t, nbytes=Py_ssize_t)
cdef Py_ssize_t _size_of(list contents, Py_ssize_t start, Py_ssize_t end)
cdef list _on_gpu(list contents)
