cimport cython

from msgxfer.arrays.base cimport is_flat
from msgxfer.arrays.memory cimport flat_view
from msgxfer.codec.encoder cimport Encoder
from msgxfer.gpu cimport at_once
from msgxfer.gpu.gate cimport Gate
from msgxfer.gpu.layout cimport DeviceArray

cdef Py_ssize_t _TINY_FRAME, MOST_AT_ONCE
cdef Encoder _spare_encoder

@cython.locals(encoder=Encoder, encoded=tuple, contents=list)
cpdef tuple encode(obj, bint allow_pickle, bint has_adapters=*, double poll_seconds=*)
@cython.locals(
    parts=list, gate=Gate, downloaded=bytes,
    start=Py_ssize_t, end=Py_ssize_t, taken=Py_ssize_t, nbytes=Py_ssize_t
)
cpdef list parts_of(list contents, double poll_seconds=*)
@cython.locals(array=DeviceArray, index=Py_ssize_t, nbytes=Py_ssize_t)
cdef Py_ssize_t _size_of(list contents, Py_ssize_t start, Py_ssize_t end)
cdef list _on_gpu(list contents)
