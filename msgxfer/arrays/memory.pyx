# cython: language_level=3, auto_pickle=False
"""The compiled form of `memory.py`, which says what each name does."""

cimport cython
cimport numpy as np
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_FillInfo, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.memoryview cimport PyMemoryView_FromObject
from cpython.ref cimport Py_INCREF, Py_XDECREF, PyObject, PyTypeObject
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM
from libc.string cimport memcpy

cdef extern from "numpy/arrayobject.h":
    PyTypeObject PyArray_Type
    # Takes over a reference to the dtype.
    object PyArray_NewFromDescr(
        PyTypeObject *, np.dtype, int, np.npy_intp *, np.npy_intp *, void *, int, PyObject *
    )
    object PyArray_Scalar(void *, np.dtype, PyObject *)

cdef extern from *:
    """
    #include <sys/mman.h>
    #ifdef MADV_HUGEPAGE
    #define advise_huge_pages(start, size) ((void)madvise(start, size, MADV_HUGEPAGE))
    #else
    #define advise_huge_pages(start, size) ((void)0)
    #endif
    """
    void advise_huge_pages(void *, size_t)

np.import_array()

cdef enum:
    MAX_DIMENSIONS = 64
    HUGE_PAGE = 2 << 20

# NumPy's own dtypes, which live for good.
cdef PyObject *BUILTIN_DTYPES[32]
for number in (*range(np.NPY_CDOUBLE + 1), np.NPY_FLOAT16):
    builtin = np.PyArray_DescrFromType(number)
    BUILTIN_DTYPES[<int>number] = <PyObject *>builtin


cdef struct Extent:
    char *start
    Py_ssize_t size
    bint is_read_only


@cython.final
@cython.freelist(8)
cdef class Span:
    """Offers bytes that its owner keeps valid. That is much quicker than NumPy's own buffers."""

    cdef Extent extent
    cdef object owner

    def __len__(self):
        return self.extent.size

    def __getbuffer__(self, Py_buffer *view, int flags):
        cdef Extent extent = self.extent
        cdef PyObject *placeholder = <PyObject *>view.obj  # Cython's, and about to be overwritten.
        PyBuffer_FillInfo(view, self, extent.start, extent.size, extent.is_read_only, flags)
        Py_XDECREF(placeholder)


cdef Span span_of(Extent extent, owner):
    cdef Span span = Span.__new__(Span)
    span.extent = extent
    span.owner = owner
    return span


cdef Extent extent_of(memory) except *:
    """Valid until Python code runs, if `memory` is of a type that can be resized."""
    cdef Py_buffer view
    cdef Extent extent
    cdef np.ndarray array
    cdef int axis
    if type(memory) is Span:
        return (<Span>memory).extent
    if type(memory) is bytes:
        return Extent(<char *><bytes>memory, len(<bytes>memory), True)
    if np.PyArray_Check(memory):
        array = <np.ndarray>memory
        if not np.PyArray_IS_C_CONTIGUOUS(array):
            raise ValueError("the array is not contiguous")
        extent.size = np.PyArray_ITEMSIZE(array)
        for axis in range(array.ndim):
            extent.size *= array.shape[axis]
        return Extent(array.data, extent.size, not np.PyArray_ISWRITEABLE(array))
    PyObject_GetBuffer(memory, &view, PyBUF_SIMPLE)
    extent = Extent(<char *>view.buf, view.len, view.readonly)
    PyBuffer_Release(&view)
    return extent


cdef np.ndarray new_array(tuple shape, np.dtype dtype, char *data):
    cdef np.npy_intp lengths[MAX_DIMENSIONS]
    cdef Py_ssize_t axis
    if len(shape) > MAX_DIMENSIONS or np.PyDataType_FLAGS(dtype) & 1:  # NPY_ITEM_REFCOUNT
        raise ValueError("the array has too many dimensions, or holds references")
    for axis in range(len(shape)):
        lengths[axis] = shape[axis]
    cdef int flags = 0 if data == NULL else np.NPY_ARRAY_WRITEABLE
    Py_INCREF(dtype)
    return PyArray_NewFromDescr(&PyArray_Type, dtype, len(shape), lengths, NULL, data, flags, NULL)


cpdef int numeric_code(dtype) except -2:
    cdef np.dtype descriptor = <np.dtype?>dtype
    cdef int code = descriptor.type_num
    if not (0 <= code <= np.NPY_CDOUBLE or code == np.NPY_FLOAT16) or code == np.NPY_LONGDOUBLE:
        return -1
    if <PyObject *>descriptor == BUILTIN_DTYPES[code]:
        return code
    if np.PyDataType_METADATA(descriptor) != NULL or np.PyDataType_HASFIELDS(descriptor):
        return -1
    if descriptor.typeobj != np.PyArray_DescrFromType(code).typeobj:
        return -1
    return code if np.PyArray_ISNBO(descriptor.byteorder) else -1


cpdef bint is_contiguous(array) except -1:
    return np.PyArray_IS_C_CONTIGUOUS(<np.ndarray?>array)


cpdef bint is_fillable(obj) except -1:
    if not np.PyArray_CheckExact(obj) or numeric_code((<np.ndarray>obj).descr) < 0:
        return False
    return np.PyArray_IS_C_CONTIGUOUS(<np.ndarray>obj) and np.PyArray_ISWRITEABLE(<np.ndarray>obj)


cpdef dtype_of(array):
    return (<np.ndarray?>array).descr


cpdef tuple shape_of(array):
    cdef np.ndarray checked = <np.ndarray?>array
    cdef tuple shape = PyTuple_New(checked.ndim)
    cdef int axis
    for axis in range(checked.ndim):
        length = <object>checked.shape[axis]
        Py_INCREF(length)
        PyTuple_SET_ITEM(shape, axis, length)
    return shape


cpdef Py_ssize_t size_of(memory) except -1:
    return extent_of(memory).size


cpdef empty(tuple shape, dtype):
    return new_array(shape, <np.dtype?>dtype, NULL)


cpdef array_in(memory, Py_ssize_t offset, tuple shape, dtype):
    cdef Extent extent = extent_of(memory)
    if extent.is_read_only or not 0 <= offset <= extent.size:
        raise ValueError("the memory is read-only, or too short for the array")
    cdef np.ndarray array = new_array(shape, <np.dtype?>dtype, extent.start + offset)
    if np.PyArray_NBYTES(array) > extent.size - offset:
        raise ValueError("the memory is too short for the array")
    np.set_array_base(array, memory)
    return array


cpdef size_t address_of(memory) except? 0:
    return <size_t>extent_of(memory).start


cpdef memory_at(size_t address, Py_ssize_t nbytes, owner):
    if not nbytes:
        return span_of(Extent("", 0, False), None)
    if not address:
        raise ValueError("there is no memory at address 0")
    return span_of(Extent(<char *>address, nbytes, False), owner)


cpdef owner_of(memory):
    return (<Span>memory).owner if type(memory) is Span else None


cpdef prefer_huge_pages(memory):
    cdef Extent extent = extent_of(memory)
    cdef Py_ssize_t lead = -<size_t>extent.start % HUGE_PAGE
    if extent.size >= 2 * HUGE_PAGE:
        advise_huge_pages(extent.start + lead, extent.size - lead)


cpdef flat_view(memory):
    if np.PyArray_Check(memory):
        memory = span_of(extent_of(memory), memory)
    return PyMemoryView_FromObject(memory)


cpdef append_to(Packer packer, memory):
    cdef Extent extent = extent_of(memory)
    memcpy(packer.room_for(extent.size), extent.start, extent.size)


cpdef fill(destination, source, Py_ssize_t start):
    cdef Extent place = extent_of(destination)
    cdef Extent data = extent_of(source)
    if not place.size:
        return
    if place.is_read_only or not 0 <= start <= data.size - place.size:
        raise ValueError("the destination is read-only, or the source too short")
    memcpy(place.start, data.start + start, place.size)


cpdef bytes scalar_bytes(scalar):
    cdef double value[2]
    cdef np.dtype dtype = np.PyArray_DescrFromScalar(<np.generic?>scalar)
    if numeric_code(dtype) < 0:
        raise ValueError("the scalar is not a plain number")
    np.PyArray_ScalarAsCtype(scalar, value)
    return PyBytes_FromStringAndSize(<char *>value, dtype.itemsize)


cpdef scalar_from(bytes data, dtype):
    cdef double value[2]
    if numeric_code(dtype) < 0 or len(data) != (<np.dtype>dtype).itemsize:
        raise ValueError("the bytes are not those of a plain number")
    memcpy(value, <char *>data, len(data))
    return PyArray_Scalar(value, <np.dtype>dtype, NULL)
