cimport cython

from msgxfer.arrays.memory cimport (
    address_of, array_in, dtype_of, empty, fill, is_contiguous, numeric_code
)
from msgxfer.header cimport Form, Frame, check_size

cdef Py_ssize_t ALIGNED_FROM, MAX_NUMPY_DIMENSIONS

cdef dict NUMERIC, NUMERIC_NAMES
cdef object ndarray

@cython.final
@cython.freelist(4)
cdef class Exported:
    cdef readonly object library, dtype, device, data
    cdef public object on_write, hold

@cython.locals(made=Exported)
cpdef Exported exported(library, dtype, device, data)
cpdef Exported export(array, library)
cpdef order_of(array)
cpdef bint is_flat(array)
cpdef aligned_empty(Py_ssize_t nbytes)

cdef class Library:
    cpdef wrap(self, array, spec)
    cpdef allocate(self, Py_ssize_t nbytes)
    cpdef adopt(self, Frame frame, memory)
    @cython.locals(form=Form)
    cpdef copy(self, Frame frame, source, Py_ssize_t start)
    @cython.locals(form=Form)
    cpdef view(self, Frame frame, memory)

cdef _check(Frame frame, Py_ssize_t itemsize)
