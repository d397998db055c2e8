cimport cython

from msgxfer.arrays.base cimport Exported, Library, exported
from msgxfer.arrays.memory cimport fill, memory_at, owner_of, prefer_huge_pages
from msgxfer.header cimport Form, Frame, check_size, count_items
from msgxfer.system.intrinsics cimport plain_tuple

cdef dict _by_dtype, _by_spec
cdef object _tensor_class
cdef Py_ssize_t MAX_NUMPY_DIMENSIONS

@cython.final
cdef class TensorType:
    cdef readonly object dtype, spec, itemsize, numpy_dtype
    cdef object allocator
    cdef Form flat_form
    cdef bint is_complex, can_have_names
    cpdef empty(self, tuple shape, bint is_fortran)

cpdef bint is_tensor(obj)
cpdef bint is_exact_tensor(obj)
cpdef bint is_bare(obj)
@cython.locals(kind=TensorType, shape=tuple)
cpdef tuple export_flat(tensor, Py_ssize_t copy_below)
cpdef tuple strides_of(tuple shape, bint is_fortran)
cdef _memory_of(tensor, TensorType kind, reach, bint holds)
cpdef TensorType type_of(dtype)
cpdef TensorType type_named(spec)
@cython.locals(kind=TensorType, made=Exported, is_on_host=bint)
cpdef Exported export(tensor, bint writable, on_gpu)
@cython.locals(shape=tuple)
cdef _array_over(tensor, TensorType kind, bint holds)

cdef class TorchLibrary(Library):
    cpdef wrap(self, array, spec)
    cpdef allocate(self, Py_ssize_t nbytes)
    @cython.locals(kind=TensorType)
    cpdef adopt(self, Frame frame, memory)
    @cython.locals(kind=TensorType)
    cpdef copy(self, Frame frame, source, Py_ssize_t start)
