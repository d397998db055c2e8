# cython: language_level=3, auto_pickle=False
"""A shared mapping that, unlike `mmap.mmap`, doesn't hold a descriptor open."""

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_FillInfo, PyBuffer_Release, PyObject_GetBuffer
from cpython.exc cimport PyErr_SetFromErrno
from posix.mman cimport MAP_FAILED, MAP_SHARED, PROT_READ, PROT_WRITE, mmap, munmap


cdef class Mapping:
    cdef void *start
    cdef readonly Py_ssize_t size

    def __cinit__(self, int descriptor, Py_ssize_t size):
        cdef void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0)
        if start == MAP_FAILED:
            PyErr_SetFromErrno(OSError)
        self.start = start
        self.size = size

    def __dealloc__(self):
        if self.start != NULL:
            munmap(self.start, self.size)

    def offset_of(self, array):
        """Where the array's first item lies."""
        cdef Py_buffer view
        PyObject_GetBuffer(array, &view, PyBUF_STRIDES)
        cdef Py_ssize_t offset = <char *>view.buf - <char *>self.start
        PyBuffer_Release(&view)
        return offset

    def __getbuffer__(self, Py_buffer *view, int flags):
        PyBuffer_FillInfo(view, self, self.start, self.size, 0, flags)
