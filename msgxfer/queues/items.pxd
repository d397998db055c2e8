cimport cython

from msgxfer cimport frames
from msgxfer.arrays cimport torch
from msgxfer.arrays.memory cimport address_of, dtype_of, is_contiguous, numeric_code
from msgxfer.codec.plans cimport MessagePlan, PlanReader
from msgxfer.system.intrinsics cimport identity

cdef Py_ssize_t _MOST_VALUES, _DEEPEST, _LONGEST_REPEATED, _MOST_SET_ASIDE
cdef frozenset _SCALARS
cdef dict _REDUCERS, _COPYREG, BY_TYPE
cdef frames.Encoding _ENCODING
cdef list _idle_picklers, _idle_readers
cdef object ndarray

@cython.locals(
    parts=list, values=list, payload=list, header=bytes, name=bytes, pickle_size=cython.longlong,
    payload_size=cython.longlong, is_flat=bint, is_encoded=bint
)
cpdef bint put(port, obj, timeout, label=*, long long most=*, bint pickles=*) except -1
@cython.locals(seen=set)
cdef list _untied(list values)
@cython.locals(reader=PlanReader)
cdef MessagePlan _read_plan(bytes header)
@cython.locals(plan=MessagePlan)
cdef _decode(bytes header, bytes payload)
@cython.locals(survey=_Survey)
cdef bint _is_plain(obj) except -1

@cython.final
@cython.freelist(2)
cdef class _Survey:
    cdef Py_ssize_t left
    cdef object first, first_array
    cdef dict arrays
    cdef set seen

    @cython.locals(mapping=dict)
    cdef bint visit(self, value, Py_ssize_t depth) except -1
    cdef bint is_new(self, value) except -1
    cdef bint has_own_start(self, array) except -1

cdef _start_of(array)
cdef bytes _record_name(obj)
cdef bint _is_frame(value) except -1
cdef bint _is_torchs(reducer) except -1
cdef tuple _pickled(obj)
