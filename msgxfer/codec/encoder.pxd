cimport cython

from msgxfer cimport header
from msgxfer.arrays cimport base
from msgxfer.arrays.base cimport Exported, is_flat, order_of
from msgxfer.arrays.memory cimport flat_bytes, is_contiguous, numeric_code, scalar_bytes
from msgxfer.codec cimport libraries
from msgxfer.header cimport Form, Frame, form_of
from msgxfer.packing cimport Packer

cdef Py_ssize_t _LONG_BLOB, _SURVEY_AFTER
cdef dict _NUMERIC_FORMS, _SCALAR_NAMES
cdef object _TUPLE, _SCALAR, _REGISTERED, _ndarray

@cython.final
cdef class Encoder:
    cdef readonly list contents
    cdef readonly object nbytes
    cdef bint _allow_pickle
    cdef Py_ssize_t _copy_below, _kept_count, _until_survey
    cdef Packer _packer
    cdef list _frames, _alive, _ancestors
    cdef dict _references

    @cython.locals(single=bytes)
    cpdef bytes encode(self, message)
    cpdef value(self, value)
    cpdef inner(self, value)
    cpdef literal(self, value)
    cpdef begin(self, marker, Py_ssize_t count)
    @cython.locals(index=Py_ssize_t)
    cpdef sequence(self, marker, tuple values, step)
    @cython.locals(ancestors=list, depth=Py_ssize_t)
    cdef _nested(self, value, bint is_inner)
    @cython.locals(is_due=bint)
    cdef _count(self, Py_ssize_t count)
    @cython.locals(left=Py_ssize_t)
    cdef _dict(self, mapping, step)
    @cython.locals(nbytes=Py_ssize_t)
    cdef _blob(self, blob)
    @cython.locals(nbytes=Py_ssize_t)
    cdef _array(self, array)
    @cython.locals(frame=Frame)
    cdef _inner_array(self, array)
    @cython.locals(form=Form, nbytes=Py_ssize_t, is_on_host=bint)
    cdef _exported(self, value, Exported exported)
    @cython.locals(index=Py_ssize_t)
    cdef _frame(self, value, Form form, tuple shape, Py_ssize_t nbytes, content)
    cdef bint _refer(self, value)
    cdef _keep(self, value)
    cdef _other(self, value)
    cdef _registered(self, registration, value)

cdef bint _has_native_keys(mapping)
cdef _expanded_size(value, dict sizes, int depth)
