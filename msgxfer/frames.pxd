cimport cython

from msgxfer.arrays.base cimport is_flat
from msgxfer.arrays.memory cimport flat_view
from msgxfer.codec.encoder cimport Encoder

cdef Py_ssize_t _TINY_FRAME
cdef Encoder _spare_encoder

@cython.locals(encoder=Encoder, encoded=tuple, contents=list)
cpdef tuple encode(obj, bint allow_pickle, bint has_adapters=*)
@cython.locals(parts=list, start=Py_ssize_t, end=Py_ssize_t)
cpdef list parts_of(list contents)
