cimport cython

from msgxfer.arrays.base cimport Exported, Library
from msgxfer.arrays.memory cimport array_in, fill, memory_at, owner_of, prefer_huge_pages
from msgxfer.header cimport Frame, check_size, count_items

cdef dict _by_dtype, _by_spec

@cython.final
cdef class TensorType:
    cdef readonly object dtype, spec, itemsize, numpy_dtype, template
    cdef bint is_complex

cpdef bint is_tensor(obj)
cpdef TensorType type_of(dtype)
cpdef TensorType type_named(spec)
@cython.locals(kind=TensorType, exported=Exported, is_on_host=bint)
cpdef Exported export(tensor, bint writable, on_gpu)
@cython.locals(shape=tuple)
cdef _array_over(tensor, TensorType kind)

cdef class TorchLibrary(Library):
    cpdef wrap(self, array, spec)
    cpdef allocate(self, Py_ssize_t nbytes)
    @cython.locals(kind=TensorType)
    cpdef adopt(self, Frame frame, memory)
    @cython.locals(kind=TensorType)
    cpdef copy(self, Frame frame, source, Py_ssize_t start)
