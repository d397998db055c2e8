cimport cython
from libc.stdint cimport uint64_t

@cython.final
cdef class Packer:
    cdef unsigned char *data
    cdef readonly Py_ssize_t size
    cdef Py_ssize_t capacity, limit
    cdef unsigned char small[256]

    cpdef bint atom(self, value, Py_ssize_t too_long) except -1
    cpdef bint atoms(self, container, Py_ssize_t too_long) except -1
    cpdef literal(self, value)
    cpdef array(self, Py_ssize_t count)
    cpdef map(self, Py_ssize_t count)
    cpdef binary(self, Py_ssize_t length)
    cpdef marker(self, int code)
    cpdef reference(self, int code, Py_ssize_t index)
    cpdef little_endian(self, uint64_t value, int width)
    cpdef raw(self, bytes data)
    cpdef extend(self, Packer other)
    cpdef bytes packed(self)
    cpdef clear(self)
    cdef unsigned char *room_for(self, Py_ssize_t count) except NULL
    cdef inline unsigned char *claim(self, Py_ssize_t count) except NULL
    cdef int grow(self, Py_ssize_t count) except -1
    cdef inline int put(self, unsigned char first, uint64_t rest, int width) except -1
    cdef inline int put_length(self, unsigned char first16, uint64_t length) except -1
    cdef inline bint put_atom(self, value, Py_ssize_t too_long) except -1
    cdef inline bint put_integer(self, value) except -1
    cdef inline int put_text(self, text) except -1

@cython.no_gc
cdef class Hooks:
    cdef public object marker_type
    cpdef extension(self, int code, Py_ssize_t index)
    cpdef marked(self, marker, tuple items)

cpdef uint64_t little_endian_at(bytes data, Py_ssize_t start, int width) except? 0xDEAD
cpdef bytes with_little_endian(bytes data, uint64_t value)
cpdef Py_ssize_t end_of(bytes data, Py_ssize_t start) except -1
cpdef unpack_literal(bytes data, Py_ssize_t start, Py_ssize_t stop)
cpdef unpack(bytes data, Py_ssize_t start, Py_ssize_t stop, Hooks hooks)
