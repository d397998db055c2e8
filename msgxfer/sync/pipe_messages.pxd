cimport cython

from msgxfer.arrays cimport torch
from msgxfer.arrays.memory cimport dtype_of, numeric_code
from msgxfer.system.intrinsics cimport identity

cdef Py_ssize_t _MOST_VALUES
cdef int _DEEPEST
cdef frozenset _OTHER_ATOMS
cdef dict BY_TYPE
cdef object ndarray

@cython.final
cdef class _Survey:
    cdef Py_ssize_t left
    cdef set seen
    @cython.locals(mapping=dict)
    cdef bint visit(self, value, int depth)

@cython.locals(survey=_Survey)
cpdef bint is_plain(message)
cdef bint _is_frame(value)
cpdef as_object(tag, content)
